"""The command's flags. It calls the HTTP port, so it has none of those that only gRPC needs."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from .._errors import CommandError
from .._flags import flag, read_path

_file = functools.partial(flag, metavar="FILE", parser=read_path)
_seconds = functools.partial(flag, metavar="SECONDS", min=0)


def batch(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The requests, one a line.", parser=read_path)],
    output: Annotated[Path, _file("--output", "The results. A rerun adds to it.")],
    url: Annotated[str, flag("--url", "The server's HTTP address.", metavar="http://HOST:PORT")],
    concurrency: Annotated[int, flag("--concurrency", "Requests kept in flight.", min=1)] = 256,
    wait: Annotated[float, _seconds("--wait", "How long to wait for a server that is away.")] = 300,
    timeout: Annotated[float | None, _seconds("--timeout", "How long one attempt may take.")] = None,
    api_key: Annotated[str | None, flag("--api-key", "A bearer key.", metavar="KEY")] = None,
    tls_ca: Annotated[Path | None, _file("--tls-ca", "The authorities to trust.")] = None,
    tls_client_cert: Annotated[
        Path | None, _file("--tls-client-cert", "A certificate for mutual TLS.")
    ] = None,
    tls_client_key: Annotated[Path | None, _file("--tls-client-key", "That certificate's key.")] = None,
) -> None:
    """Run a file in OpenAI's batch format. Rerun it to continue. Exits 1 if any request fails."""
    from .._endpoint import Endpoint
    from .run import run

    try:
        endpoint = Endpoint(url, api_key, False, tls_ca, tls_client_cert, tls_client_key)
        failed = run(file, output, endpoint, concurrency, timeout or None, wait)
    except (CommandError, ValueError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    raise typer.Exit(1 if failed else 0)
