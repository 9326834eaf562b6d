"""Servers that start their own ranks. They start slowly, so each test also ends its own in another way."""

import os
import re
import signal
from contextlib import ExitStack

import grpc
import psutil
import pytest
import torch
from slotline.server.errors import StartupError
from slotline.v1.inference_pb2 import FINISH_REASON_ABORTED, FINISH_REASON_LENGTH

from tests.models.test_families import converse, oracle_logprobs, served_logprobs
from tests.models.tiny import CONTEXT, Tiny, random_model, tiny
from tests.serving import PATIENCE, SMOL, joined, serve, serve_process, wait_until

CPU = ("--device", "cpu", "--dtype", "float32", "--kv-slots", 1024, "--max-running", 4, "--step-tokens", 32)
LONG = {"tokens": {"ids": [5]}, "max_new_tokens": CONTEXT - 1, "stopping": {"ignore_eos": True}}

# A follower freezes while it loads. The leader's patience is short, so that the test is.
IMPATIENT = """
import datetime
from slotline.server import cli
from slotline.server.parallel import group, heartbeat
heartbeat.PATIENCE, group._REMINDER_SECONDS = datetime.timedelta(seconds=5), 0.5
cli.main()
"""


def assert_matches(server, model):
    exchanges = converse(server, encoder_decoder=False)
    torch.testing.assert_close(
        served_logprobs(exchanges), oracle_logprobs(exchanges, model), atol=1e-4, rtol=0
    )


def followers(server):
    return [
        child for child in psutil.Process(server.process.pid).children() if "follower" in str(child.cmdline())
    ]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_ends(server, ranks, code):
    assert server.process.wait(PATIENCE) == code, server.log
    wait_until(lambda: all(map(has_exited, ranks)), "every rank to exit")


@pytest.fixture(scope="module")
def side_by_side(tmp_path_factory):
    """Three servers of two ranks, started at the same moment on one host."""
    folder = tmp_path_factory.mktemp("alibi")
    sizes = {"vocab_size": 517, "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
    alibi = Tiny(folder, random_model("bloom", sizes))
    alibi.oracle.save_pretrained(folder)
    models = {"dense": tiny("llama-biased"), "alibi": alibi, "experts": tiny("qwen3-moe")}
    with ExitStack() as stack:
        yield {
            name: (stack.enter_context(serve_process(m.folder, *CPU, "--tensor-parallel", 2, wait=False)), m)
            for name, m in models.items()
        }


def ready(servers, name):
    server, model = servers[name]
    server.wait_for_log("grpcurl")
    return server, model


def test_dense_then_a_follower_dies(side_by_side):
    server, model = ready(side_by_side, "dense")
    assert_matches(server, model)
    (follower,) = ranks = followers(server)
    leader = psutil.Process(server.process.pid)
    for process in (leader, *leader.children()):
        listening = [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {address.removeprefix("::ffff:") for address in listening} <= {"127.0.0.1", "::1"}

    follower.suspend()  # so that these calls are still live when it dies
    calls = [server.enqueue(**LONG) for _ in range(6)]
    follower.kill()
    for call in calls:
        with pytest.raises(grpc.RpcError) as ended:
            next(call)
        assert ended.value.code() == grpc.StatusCode.UNAVAILABLE
    assert_ends(server, ranks, 1)


def test_windows_then_the_leader_is_stopped_while_its_follower_is_frozen():
    model = tiny("gemma3-five-to-one")
    with serve_process(model.folder, *CPU, "--tensor-parallel", 2) as server:
        assert_matches(server, model)
        (follower,) = ranks = followers(server)
        follower.suspend()
        server.process.terminate()
        assert_ends(server, ranks, 0)


def test_alibi_then_the_leader_dies_while_its_follower_is_frozen(side_by_side):
    server, model = ready(side_by_side, "alibi")
    assert_matches(server, model)
    (follower,) = ranks = followers(server)
    follower.suspend()
    server.process.kill()
    assert_ends(server, ranks, -signal.SIGKILL)


def test_experts_then_every_rank_is_told_to_stop(side_by_side):
    server, model = ready(side_by_side, "experts")
    assert_matches(server, model)
    (follower,) = ranks = followers(server)
    follower.suspend()
    aborted, drained = server.enqueue(request_id="r", **LONG), server.enqueue(**LONG)
    follower.resume()
    assert server.abort("r").aborted
    assert next(aborted).finish_reason == FINISH_REASON_ABORTED
    for pid in (follower.pid, server.process.pid):  # as systemd and torchrun do
        os.kill(pid, signal.SIGTERM)
    assert next(drained).finish_reason == FINISH_REASON_LENGTH
    assert_ends(server, ranks, 0)
    assert "ERROR" not in server.log


def test_three_ranks_of_smollm2_match_one_then_an_idle_follower_dies(smol):
    request = {
        "chat": {"messages": [{"role": "user", "content": "Name three rivers."}]},
        "max_new_tokens": 12,
        "sampling": {"temperature": 0.9, "seed": 4},
        "constraint": {"regex": "[A-Za-z ,]+"},
        "output": {"logprobs": True, "prompt_logprobs": True},
    }
    with serve_process(SMOL, *CPU, "--tensor-parallel", 3) as server:
        three, one = joined(server.stream(**request)), smol.generate(**request)
        ranks = followers(server)
        ranks[1].kill()
        assert_ends(server, ranks, 1)
        assert re.search(r"must be restarted: rank \d", server.log)
    assert (three.text, three.token_ids) == (one.text, one.token_ids)
    torch.testing.assert_close(*(served_logprobs([(None, r)]) for r in (three, one)), atol=1e-3, rtol=0)


def test_a_rank_that_freezes_while_starting_is_named_and_ends_the_server():
    with serve_process(
        tiny("llama").folder, *CPU, "--tensor-parallel", 2, wait=False, entry=("-c", IMPATIENT)
    ) as server:
        server.wait_for_log("Waiting for rank 1 to join")
        (follower,) = ranks = followers(server)
        server.wait_for_log("Loading /")
        follower.suspend()
        assert_ends(server, ranks, 1)
        assert "rank 1 has exited or stopped answering" in server.log


def test_a_size_that_cannot_work_starts_no_rank():
    before = psutil.Process().children()
    with pytest.raises(StartupError, match="These sizes can: 1, 3"), serve(SMOL, "--tensor-parallel", 2):
        pass
    assert psutil.Process().children() == before
