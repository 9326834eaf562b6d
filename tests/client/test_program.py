from importlib.metadata import version

from slotline.server.cli import app
from typer.testing import CliRunner


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"slotline {version('slotline')}\n")
