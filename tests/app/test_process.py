"""The server as a process, in the surroundings that shells, supervisors and hosts give it."""

import fcntl
import os
import re
import signal
import socket
import subprocess
from contextlib import closing, contextmanager, suppress

import grpc
import httpx
import psutil
import pytest
from slotline.v1 import inference_pb2 as pb

from tests.e2e.conftest import bare_folder  # noqa: F401
from tests.e2e.helpers import ENDLESS
from tests.serving import (
    PATIENCE,
    SMOL,
    Connection,
    joined,
    serve_command,
    serve_process,
    settings_from,
    wait_until,
)
from tests.telemetry.collector import Collector

SMALL_BUFFER = """
from slotline.server import cli
from slotline.server.telemetry import stderr
stderr._HELD_BYTES = 8192
cli.main()
"""
FAULTY = """
from slotline.server import cli
from slotline.server.app import loading
loading._load = lambda *_: {}
cli.main()
"""


@pytest.fixture
def folder(bare_folder):  # noqa: F811
    return bare_folder


@contextmanager
def serve_unheard(command, home, **streams):
    """For a server whose log cannot say when it is ready. It listens in its home folder."""
    env = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": os.path.expanduser("~/.cache")}  # noqa: PTH111
    flags = ["--listen=unix:~/socket", "--kv-slots=1024"]
    server = Connection(f"unix:{home}/socket", [("grpc.max_reconnect_backoff_ms", 100)])

    def is_serving():
        assert server.process.poll() is None
        with suppress(grpc.RpcError):
            return server.health().state == pb.SERVER_STATE_SERVING

    with subprocess.Popen([*command, *flags], env=env, **streams) as server.process, server.channel:
        try:
            wait_until(is_serving)
            yield server
        finally:
            server.process.kill()


def test_a_log_that_nobody_reads_stops_nothing(folder, tmp_path_factory):
    command = serve_command(folder, "--http", "127.0.0.1:0", entry=("-c", SMALL_BUFFER))
    with serve_unheard(command, tmp_path_factory.mktemp("h"), stderr=subprocess.PIPE) as server:
        fcntl.fcntl(server.process.stderr, fcntl.F_SETPIPE_SZ, 8192)
        for _ in range(300):
            assert len(server.generate(max_new_tokens=1, **ENDLESS).token_ids) == 1
        (port,) = {c.laddr.port for c in psutil.Process(server.process.pid).net_connections()}
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        lost = float(re.search(r"^slotline_log_lost_lines_total (\S+)", metrics, re.MULTILINE)[1])
        assert 200 < lost < 300
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_closed_streams_and_nohup(folder, tmp_path_factory):
    command = ["sh", "-c", 'trap "" HUP; exec "$@" <&- >&- 2>&-', "sh", *serve_command(folder)]
    with serve_unheard(command, tmp_path_factory.mktemp("h")) as server:
        server.process.send_signal(signal.SIGHUP)
        for _ in range(2):
            assert len(server.generate(max_new_tokens=20, **ENDLESS).token_ids) == 20
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_a_closing_terminal_drains_and_a_proxy_hides_no_local_collector(folder):
    with socket.socket() as proxy, closing(Collector("grpc")) as collector:
        proxy.bind(("127.0.0.1", 0))  # It never listens.
        env = {"https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": "", "NO_PROXY": ""}
        flags = ("--drain-seconds", PATIENCE, "--kv-slots", 1024)
        default_hup = (
            "import signal; signal.signal(1, signal.SIG_DFL); import slotline.server.cli as c; c.main()"
        )
        with serve_process(folder, *flags, env=env | collector.env, entry=("-c", default_hup)) as server:
            stream = server.stream(max_new_tokens=1000, **ENDLESS)
            first = next(stream)
            server.process.send_signal(signal.SIGHUP)
            server.wait_for_log("Stopping")
            server.process.send_signal(signal.SIGHUP)
            assert len(joined([first, *stream]).token_ids) == 1000
            assert server.process.wait(PATIENCE) == 0
        assert collector.spans() and collector.metrics


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("{}['key']", r"Cannot start\. KeyError: 'key' \(<string>:4\)\n.*PYTHONDEVMODE"),
        ("exit('no luck')", r"Cannot start\. .*SystemExit: no luck"),
        ("open('/dev/full', 'wb', 0).write(b'x')", r"Cannot start\. The disk is full.*TMPDIR"),
    ],
)
def test_any_failure_to_start_takes_a_few_lines(folder, fault, cause):
    command = serve_command(folder, entry=("-c", FAULTY.format(fault)))
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    assert re.search(cause, result.stderr)
    assert len(result.stderr.splitlines()) <= 3


def test_an_address_in_use_takes_one_line(folder):
    with socket.create_server(("127.0.0.1", 0)) as other:
        command = serve_command(folder, "--listen", f"127.0.0.1:{other.getsockname()[1]}")
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    (line,) = result.stderr.splitlines()  # gRPC's core has not written its own
    assert "it is in use" in line


def test_a_tilde_in_any_files_variable_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CHAT_TEMPLATE", "TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA", "API_KEY_FILE"):
        monkeypatch.setenv(f"SLOTLINE_{name}", "~/file")
    settings = settings_from()
    assert {settings.chat_template, settings.api_key_file, *vars(settings.tls).values()} == {
        tmp_path / "file"
    }


def test_too_little_memory_is_not_blamed_on_the_model():
    command = ["sh", "-c", 'ulimit -d 900000; exec "$@"', "sh", *serve_command(SMOL, "--dtype", "float32")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    # Where more cores' threads leave less of it, the weights are refused by their size.
    assert re.search(r"Cannot start\. (Not enough memory\. Raise `ulimit -d`|The weights of)", result.stderr)
    assert len(result.stderr.splitlines()) <= 4
