import pytest
from slotline.client import Client
from slotline.server.cli import app
from typer.testing import CliRunner

from .scripted import serve_scripted


@pytest.fixture
def scripted():
    with serve_scripted() as server:
        yield server


@pytest.fixture
def client(smol):
    with Client(smol.target) as client:
        yield client
    smol.wait_until_idle()


@pytest.fixture
def slotline():
    """Runs a command against a server, in this process."""

    def run(server, *arguments, input=None, env=None):
        # The runner restores what it is given, and `bench` sets PYTHONSAFEPATH for its children.
        env = {"SLOTLINE_TARGET": getattr(server, "target", server), "PYTHONSAFEPATH": None, **(env or {})}
        return CliRunner().invoke(
            app, list(map(str, arguments)), input=input, env=env, catch_exceptions=False
        )

    return run
