"""How every child process is started, and how it ends."""

import os
import signal

import pytest
from slotline.server.children import GONE, Child

from tests.serving import PATIENCE

ECHO = """
import json
from slotline.server.children import connect_to_parent
parent = connect_to_parent()
while True:
    print("noise", flush=True)
    parent.send(json.dumps(parent.recv()))
"""


@pytest.fixture
def echo(tmp_path, monkeypatch):
    """Started in a folder that has a `json.py` of its own."""
    (tmp_path / "installed").mkdir()
    (tmp_path / "installed/echo.py").write_text(ECHO)
    (tmp_path / "json.py").write_text("raise SystemExit")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    child = Child("echo", quiet=True)
    child.connection.send([1])
    assert child.connection.recv() == "[1]"
    yield child
    child.process.kill()
    child.process.wait()


def test_a_child_outlasts_sigterm_but_not_its_connection(echo):
    echo.process.send_signal(signal.SIGTERM)
    echo.process.send_signal(signal.SIGHUP)
    echo.connection.send("x" * 1_000_000)
    assert len(echo.connection.recv()) == 1_000_002
    echo.connection.close()
    assert echo.process.wait(PATIENCE) == 1


def test_a_dead_child_is_noticed(echo):
    echo.process.kill()
    with pytest.raises(GONE):
        echo.connection.recv()
