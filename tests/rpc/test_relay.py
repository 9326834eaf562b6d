"""The process that speaks gRPC: its life beside the server's, and the order of its writes."""

import asyncio
import socket
from functools import partial

import grpc
import psutil
import pytest
from slotline.server.rpc.relay import writes

from tests.e2e.helpers import ENDLESS
from tests.serving import PATIENCE, serve_process, wait_until
from tests.soak import model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return model.save(tmp_path_factory.mktemp("relay"), context=8192)


@pytest.fixture
def streaming(folder):
    """A server, its relay, and a stream that has begun."""
    with serve_process(folder, "--device", "cpu", "--kv-slots", 8192) as server:
        (relay,) = psutil.Process(server.process.pid).children()
        stream = server.stream(**ENDLESS)
        assert next(stream).token_ids
        yield server, relay, stream


def assert_unavailable(stream):
    with pytest.raises(grpc.RpcError) as ended:
        list(stream)
    assert ended.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_server_that_loses_its_relay_exits(streaming):
    server, relay, stream = streaming
    relay.kill()
    assert_unavailable(stream)
    assert server.process.wait(PATIENCE) == 1
    assert "the process that speaks gRPC has exited" in server.log and "Traceback" not in server.log


def test_even_a_frozen_relay_ends_with_a_server_that_is_killed(streaming):
    server, relay, stream = streaming
    relay.suspend()
    server.process.kill()
    assert_unavailable(stream)

    def is_free():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(server.target.rpartition(":")[2]))) != 0

    wait_until(is_free, "the port to be free")


def test_a_frozen_relay_cannot_keep_a_server_from_stopping(streaming):
    server, relay, _ = streaming
    relay.suspend()
    server.process.terminate()
    server.wait_for_log("Stopping")
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0
    assert not relay.is_running() and "Traceback" not in server.log


def test_an_abort_passes_the_writes_that_wait_and_slows_them_but_never_stops_them(monkeypatch):
    async def run():
        started, spread, last = [], writes.Writes(), asyncio.Event()
        for call in range(16):
            spread.add(call, partial(started.append, call))
        spread.urgent.add(99)
        spread.add(99, partial(started.append, 99))
        with monkeypatch.context() as patch:
            patch.setattr(writes, "_PAUSE_SECONDS", 0.5)
            for _ in range(50):
                await asyncio.sleep(0)
            assert started == [99, 0, 1]
        spread.add(16, last.set)
        await last.wait()
        assert started == [99, *range(16)]

    asyncio.run(run())
