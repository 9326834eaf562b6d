"""Two replicas behind HAProxy, as deploy/haproxy.cfg configures it."""

import csv
import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest

from tests.e2e.helpers import ENDLESS
from tests.interop.programs import ROOT, find, run
from tests.interop.replicas import FLAGS, ID, Proxy, abort_all, outcomes, running, spread, traffic
from tests.manual import commands
from tests.serving import PATIENCE, Connection, joined, serve_process, wait_until

pytestmark = pytest.mark.interop


class HAProxy(Proxy):
    def __init__(self, target, admin_socket):
        super().__init__(target)
        self._admin_socket = admin_socket

    def command(self, line):
        with socket.socket(socket.AF_UNIX) as admin:
            admin.connect(self._admin_socket)
            admin.sendall(line.encode() + b"\n")
            return admin.makefile().read()

    def drain_a(self):
        """With the manual's command."""
        (line,) = (line for _, line in commands() if "state drain" in line)
        run("sh", "-c", line, cwd=Path(self._admin_socket).parent)

    def wait_for(self, name, column, value):
        """Waits for a value in a replica's row of the statistics."""

        def row():
            rows = csv.DictReader(self.command("show stat").splitlines())
            return next(row for row in rows if row["svname"] == name)

        wait_until(lambda: row()[column] == str(value), f"{column} of {name} to be {value}")


@contextmanager
def haproxy(a, b):
    # A socket's path is limited to about 100 bytes, which pytest's folders can pass.
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as folder:
        env = {"LISTEN": f"fd@{listener.fileno()}", "ADMIN_SOCKET": f"{folder}/haproxy.sock"}
        for name, replica in (("A", a), ("B", b)):
            env[name], env[f"{name}_PORT"] = replica.target.split(":")
            env[f"{name}_HTTP_PORT"] = replica.http.split(":")[1]
        command = [find("haproxy"), "-db", "-f", ROOT / "deploy/haproxy.cfg"]
        with subprocess.Popen(command, env=os.environ | env, pass_fds=[listener.fileno()]) as process:
            proxy = HAProxy(f"127.0.0.1:{listener.getsockname()[1]}", env["ADMIN_SOCKET"])
            listener.close()
            try:
                with proxy.channel:
                    proxy.health()
                    yield proxy
            finally:
                process.kill()


@pytest.fixture
def proxy(a, b):
    with haproxy(a, b) as proxy:
        yield proxy


def test_abort_reaches_the_replica_by_its_metadata(proxy, a, b):
    on_a, on_b = spread(proxy, a)
    with haproxy(a, b) as other_proxy:  # It has seen none of them, and has only the hash.
        abort_all(other_proxy, on_a, "a")
    assert a.is_idle()
    assert running(b) == len(on_b)
    abort_all(proxy, on_b, "b")
    assert b.is_idle()


def test_abort_finds_an_id_that_the_server_made(proxy):
    replicas = set()
    for _ in range(8):
        call = proxy.enqueue(**ENDLESS)
        assert proxy.abort(dict(call.initial_metadata())[ID]).aborted
        replicas.add(next(call).model)
    assert replicas == {"a", "b"}


@pytest.mark.parametrize("ending", ["cancel a stream", "cancel a unary call", "close the channel"])
def test_leaving_frees_slots(proxy, a, b, ending):
    caller = Connection(proxy.target, [("grpc.use_local_subchannel_pool", 1)])
    with caller.channel:
        start = caller.stream if ending == "cancel a stream" else caller.submit
        calls = [start(timeout=None, **ENDLESS) for _ in range(12)]
        wait_until(lambda: running(a) + running(b) == 12, "every call to run")
        if ending == "close the channel":
            caller.channel.close()
        else:
            for call in calls:
                call.cancel()
        for replica in (a, b):
            replica.wait_until_idle()
            assert outcomes(replica) == ["cancelled"]  # and not its length


def test_draining_at_the_proxy_first_fails_no_call(proxy, a):
    on_a, on_b = spread(proxy, a)
    with traffic(proxy) as wait_for_answers:
        wait_for_answers("a")
        proxy.drain_a()
        proxy.wait_for("a", "scur", len(on_a))  # No call is still on its way there.
        a.stop()
        proxy.wait_for("a", "status", "DOWN")
        wait_for_answers("b")
        abort_all(proxy, on_a, "a")  # They outlived its readiness, and Abort still finds them.
        a.finished.result(PATIENCE)
        wait_for_answers("b")
    abort_all(proxy, on_b, "b")


def test_a_bare_sigterm_fails_no_call_of_a_client_that_retries(proxy, a):
    config = (ROOT / "deploy/service-config.json").read_text()
    caller = Connection(proxy.target, [("grpc.service_config", config)])
    with caller.channel, traffic(caller) as wait_for_answers:
        wait_for_answers("a")
        a.stop()
        a.finished.result(PATIENCE)
        proxy.wait_for("a", "status", "DOWN")
        wait_for_answers("b")


def test_killing_a_replica_fails_only_its_own_calls(folder, b):
    with serve_process(folder, *FLAGS, "--served-name", "a") as a, haproxy(a, b) as proxy:
        on_a, on_b = spread(proxy, a)
        a.kill()
        with traffic(proxy) as wait_for_answers:  # at once, before a health check has noticed
            for call in on_a.values():
                with pytest.raises(grpc.RpcError):
                    joined(call)
            proxy.wait_for("a", "status", "DOWN")
            wait_for_answers("b")
        abort_all(proxy, on_b, "b")
        b.wait_until_idle()
