"""The flags and the error handling that every client command shares."""

import functools
import inspect
import io
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ._errors import CommandError, describe

if TYPE_CHECKING:
    from ._clients import Client


def flag(name: str, help: str, **settings: Any) -> Any:
    """An option that also reads SLOTLINE_ plus its name from the environment."""
    variable = "SLOTLINE_" + name.removeprefix("--").partition("/")[0].replace("-", "_").upper()
    return typer.Option(name, envvar=variable, help=help, **settings)


def read_path(text: str) -> Path:
    """No shell has expanded the ~ in a variable, or in --flag=~/file."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 - which raises for ~nobody


def _existing_file(text: str) -> Path:
    if not (path := read_path(text)).is_file():
        raise typer.BadParameter(f"{text} is not a file.")
    return path


file_flag = functools.partial(flag, parser=_existing_file, metavar="FILE")
_connection = functools.partial(flag, rich_help_panel="Connection")
_pem = functools.partial(file_flag, rich_help_panel="Connection")


@dataclass(frozen=True)
class Common:
    target: Annotated[str, _connection("--target", "The server.", metavar="HOST:PORT")] = "127.0.0.1:50051"
    timeout: Annotated[
        float | None, _connection("--timeout", "The deadline of each call.", metavar="SECONDS", min=0)
    ] = None
    api_key: Annotated[str | None, _connection("--api-key", "A bearer key.", metavar="KEY")] = None
    tls: Annotated[bool, _connection("--tls", "Use TLS. The files below imply it.")] = False
    tls_ca: Annotated[Path | None, _pem("--tls-ca", "The authorities to trust.")] = None
    tls_client_cert: Annotated[Path | None, _pem("--tls-client-cert", "A certificate for mutual TLS.")] = None
    tls_client_key: Annotated[Path | None, _pem("--tls-client-key", "That certificate's key.")] = None
    json: Annotated[bool, flag("--json", "Print JSON, one object a line.")] = False

    def connection(self) -> dict[str, Any]:
        """The arguments of Client and of Endpoint."""
        return {name: value for name, value in vars(self).items() if name not in ("timeout", "json")}

    def connect(self) -> "Client":
        from ._clients import Client

        try:
            return Client(**self.connection())
        except (ValueError, OSError) as error:
            raise CommandError(str(error)) from None


def client_command(body: Callable[..., None]) -> Callable[..., None]:
    """Shows typer Common's fields in place of `body`'s first parameter, and reports failures in a line."""
    shared = inspect.signature(Common).parameters
    parameters = [*list(inspect.signature(body).parameters.values())[1:], *shared.values()]

    @functools.wraps(body)
    def command(**arguments: Any) -> None:
        import grpc

        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a model writes characters that the locale may lack
        common = Common(**{name: arguments[name] for name in shared})
        try:
            for name, value in arguments.items():
                _check(name, value)
            return body(common, **{name: value for name, value in arguments.items() if name not in shared})
        except grpc.RpcError as error:
            message = describe(error, common.target)
        except UnicodeError:
            message = "the input is not valid UTF-8"
        except CommandError as error:
            message = str(error)
        typer.echo(f"error: {message}", err=True)
        raise typer.Exit(1)

    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _check(name: str, value: object) -> None:
    """Refuses what typer lets through: infinite numbers, and arguments that are not UTF-8."""
    if isinstance(value, float) and not math.isfinite(value):
        raise CommandError(f"--{name.replace('_', '-')} must be a finite number")
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):
            item.encode()
