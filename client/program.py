"""The `slotline` program, as slotline-client installs it. The whole distribution adds the real `serve`."""

from typing import Annotated

import typer

from ._batch.command import batch
from ._errors import NO_SERVER
from .commands import commands


def new_program(distribution: str) -> typer.Typer:
    """A program with the client's commands, whose --version is that of the installed `distribution`."""
    program = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    def print_version(asked: bool) -> None:
        if asked:
            from importlib.metadata import version

            print(distribution, version(distribution))
            raise typer.Exit

    option = typer.Option(
        "--version", help="Show the version and exit.", callback=print_version, is_eager=True
    )

    @program.callback()
    def slotline(version: Annotated[bool, option] = False) -> None:
        """A gRPC inference service for language models."""

    program.command()(batch)
    program.add_typer(commands)
    return program


def main() -> None:
    program = new_program("slotline-client")

    @program.command(hidden=True, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
    def serve() -> None:
        typer.echo(f"error: {NO_SERVER}", err=True)
        raise typer.Exit(1)

    program(prog_name="slotline")
