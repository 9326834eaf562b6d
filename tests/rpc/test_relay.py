"""The process that speaks gRPC: its life beside the server's, and the order of its writes."""

import asyncio
import time

import grpc
import psutil
import pytest
from slotline.server.rpc.relay import writes

from tests.e2e.helpers import ENDLESS
from tests.serving import PATIENCE, serve_process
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


IMPATIENT = """
from slotline.server import cli
from slotline.server.rpc.relay import calls

calls._HEARTBEAT_SECONDS = 0.04
cli.main()
"""


def test_a_hung_relay_ends_its_calls_and_the_server_but_an_idle_one_does_not(folder):
    with serve_process(folder, "--device", "cpu", "--kv-slots", 8192, entry=("-c", IMPATIENT)) as server:
        time.sleep(3)  # more than 60 heartbeats
        stream = server.stream(**ENDLESS)
        assert next(stream).token_ids
        psutil.Process(server.process.pid).children()[0].suspend()
        assert_unavailable(stream)
        assert server.process.wait(PATIENCE) == 1
        assert "The process that speaks gRPC is hung" in server.log and "Traceback" not in server.log


def test_even_a_frozen_relay_ends_with_a_server_that_is_killed(streaming):
    server, relay, stream = streaming
    relay.suspend()
    server.kill()
    assert_unavailable(stream)


def test_a_frozen_relay_cannot_keep_a_server_from_stopping(streaming):
    server, relay, _ = streaming
    relay.suspend()
    server.process.terminate()
    server.wait_for_log("Stopping")
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0
    assert not relay.is_running() and "Traceback" not in server.log


def test_writes_start_a_few_at_a_time_in_order_and_skip_callers_that_left():
    async def run():
        spread = writes.Writes()
        turns = [spread.turn() for _ in range(8)]
        turns[5].cancel()
        await asyncio.sleep(0)
        assert [turn.done() for turn in turns[:5]] == [True, True, False, False, False]
        await turns[-1]
        assert all(turn.done() for turn in turns)

    asyncio.run(run())


def test_writes_give_way_to_an_abort_but_a_flood_of_them_cannot_stop_writes(monkeypatch):
    async def run():
        spread = writes.Writes()
        spread.give_way()
        turn = spread.turn()
        for _ in range(20):
            await asyncio.sleep(0)
        assert not turn.done()
        async with asyncio.timeout(PATIENCE):
            while not turn.done():
                spread.give_way()
                await asyncio.sleep(0)

    monkeypatch.setattr(writes, "_PAUSE_SECONDS", 0.5)
    asyncio.run(run())
