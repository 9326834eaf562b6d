"""A full queue, a reader that stops, a client that pings, and the load that balancers are told."""

import json
import struct
import time
from types import SimpleNamespace

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status
from slotline.server.app.settings import Settings
from slotline.server.engine.request import Load
from slotline.server.generation import call, workload
from slotline.server.generation.backlog import Backlog
from slotline.server.rpc import load_reports
from slotline.v1 import inference_pb2 as pb

from tests.e2e.helpers import ENDLESS, Steps, live_call, random_ids, refused
from tests.serving import Connection, joined, serve, wait_until

SHORT = ENDLESS | {"max_new_tokens": 2}
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
WORDY = ENDLESS | {"output": {"top_logprobs": 20}}  # each token counts 22 times in a stream's buffer


@pytest.fixture(scope="module")
def narrow(tiny_folder):
    flags = ("--device", "cpu", "--kv-slots", 4096, "--max-running", 1, "--max-waiting", 2)
    with serve(tiny_folder, *flags) as server:
        yield server


@pytest.fixture
def blocked(narrow):
    """One request is in a step that does not end, and the queue is empty."""
    with Steps(narrow) as steps:
        steps.hold_at(1)
        running = narrow.enqueue(**SHORT)
        steps.wait_until_held()
        wait_until(lambda: narrow.health().load.running_requests == 1)
        yield steps
    next(running)
    narrow.wait_until_idle()
    assert narrow.server.generator.levels().queued_tokens == 0


def test_a_full_queue_refuses_at_once_with_pushback(narrow, blocked):
    waiting = [narrow.enqueue(request_id=name, **SHORT) for name in "ab"]
    with refused("RESOURCE_EXHAUSTED", "2 requests") as caught:
        narrow.generate(request_id="c", **SHORT)
    assert not caught.value.initial_metadata()  # or a proxy would not retry
    retry = error_details_pb2.RetryInfo()
    assert rpc_status.from_call(caught.value).details[1].Unpack(retry)
    assert 250 <= retry.retry_delay.ToMilliseconds() <= 750
    pushback = dict(caught.value.trailing_metadata())["grpc-retry-pushback-ms"]
    assert int(pushback) == retry.retry_delay.ToMilliseconds()

    assert narrow.health().state == pb.SERVER_STATE_SERVING
    assert not narrow.abort("c").aborted
    aborting = narrow.inference.Abort.future(pb.AbortRequest(request_id="b"))
    wait_until(lambda: live_call(narrow, "b").aborting)
    blocked.resume()
    assert aborting.result().aborted
    assert [len(next(queued).token_ids) for queued in waiting] == [2, 0]
    assert narrow.generate(request_id="c", **SHORT).token_ids


def test_a_client_with_a_retry_policy_gets_in_after_the_pushback(narrow, blocked):
    waiting = [narrow.enqueue(**SHORT) for _ in range(2)]
    # Its own backoff would outlast the test.
    policy = {"maxAttempts": 5, "initialBackoff": "9000s", "maxBackoff": "9000s", "backoffMultiplier": 1}
    policy["retryableStatusCodes"] = ["RESOURCE_EXHAUSTED"]
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    client = Connection(narrow.target, [("grpc.service_config", config)])
    pacer = narrow.server.generator.pacer
    arrivals = pacer.arrivals
    with client.channel:
        retried = client.submit(**SHORT)
        wait_until(lambda: pacer.arrivals > arrivals)
        blocked.resume()
        assert retried.result().token_ids == next(waiting[0]).token_ids


def test_the_queue_is_bounded_in_tokens(narrow, blocked):
    long = narrow.enqueue(tokens={"ids": random_ids(2040, 1)}, max_new_tokens=1)
    # The last one passes on a guess from its length, and is refused once it has been tokenized.
    for prompt in ({"tokens": {"ids": [5] * 9}}, {"prompt": "word " * 99}, {"prompt": "1" * 20}):
        with refused("RESOURCE_EXHAUSTED", "2048 prompt tokens"):
            narrow.generate(**prompt)
    fitting = narrow.enqueue(tokens={"ids": [5] * 8}, max_new_tokens=1)
    assert narrow.server.generator.levels().queued_tokens == 2048
    long.cancel()
    wait_until(lambda: len(narrow.server.generator._by_id) == 2)
    blocked.resume()
    assert next(fitting).token_ids


def test_an_empty_queue_takes_any_prompt_and_refusals_keep_no_place(narrow, blocked):
    for _ in range(3):
        with refused("INVALID_ARGUMENT"):
            narrow.generate(tokens={"ids": [5] * 5000})
    long = narrow.enqueue(tokens={"ids": [5] * 3000})
    assert narrow.server.generator.levels().queued_tokens == 3000
    long.cancel()
    wait_until(lambda: len(narrow.server.generator._by_id) == 1)


@pytest.mark.parametrize(("count", "tokens"), [(2000, 1000), (64, 32768)])
def test_the_default_queue_holds_a_burst(count, tokens):
    backlog = Backlog(Settings.max_waiting)
    for stand_in in range(count):
        backlog.hold({stand_in: tokens}, "caller", priority=0)
    assert backlog.tokens == count * tokens


def test_a_reader_that_stops_loses_nothing_up_to_the_limit_and_holds_up_nobody(bare, monkeypatch):
    monkeypatch.setattr(call, "STREAM_BUFFER", 22 * 100)
    slow = Connection(bare.target, SMALL_WINDOW)
    with slow.channel:
        within = slow.stream(max_new_tokens=100, **WORDY)
        beyond = slow.stream(request_id="beyond", **WORDY)
        within.initial_metadata(), beyond.initial_metadata()
        expected = joined(bare.stream(max_new_tokens=100, **WORDY))
        bare.wait_until_idle()  # with nothing read yet

        messages = list(within)
        assert len(messages) < 50, "the window never filled"
        assert joined(messages).token_ids == expected.token_ids
        assert [entry.token_id for entry in joined(messages).logprobs] == expected.token_ids
        received = []
        with refused("RESOURCE_EXHAUSTED", "fell behind"):
            for message in beyond:
                received += message.token_ids
        assert 0 < len(received) < 100
        assert received == expected.token_ids[: len(received)]


def test_the_buffer_does_not_limit_a_unary_call_or_a_reader_that_keeps_up(bare, steps, monkeypatch):
    monkeypatch.setattr(call, "STREAM_BUFFER", 4)
    assert len(bare.generate(max_new_tokens=20, **ENDLESS).token_ids) == 20
    steps.hold_at(2)
    stream = bare.stream(max_new_tokens=20, **ENDLESS)
    for _ in range(19):
        assert len(next(stream).token_ids) == 1
        steps.wait_until_held()
        steps.hold_at(1)
    assert joined(stream).finish_reason == pb.FINISH_REASON_LENGTH


def test_a_client_may_ping_through_a_long_unary_call(bare, steps):
    # grpc's default cuts a client off at its third early ping, and its client pings once a second at most.
    pings = {"grpc.keepalive_time_ms": 100, "grpc.http2.max_pings_without_data": 0}
    client = Connection(bare.target, [*pings.items(), ("grpc.http2.min_time_between_pings_ms", 100)])
    with client.channel:
        steps.hold_at(1)
        answer = client.submit(**SHORT)
        steps.wait_until_held()
        time.sleep(6)
        steps.resume()
        assert len(answer.result().token_ids) == 2


def test_every_generate_call_carries_a_load_report(bare, monkeypatch):
    monkeypatch.setattr(load_reports, "TRAILER", "report-bin")  # grpcio keeps the real one for its balancer

    def report(finished):
        fields = struct.iter_unpack("<Bd", dict(finished.trailing_metadata())["report-bin"])
        return {key >> 3: value for key, value in fields}

    stream = bare.stream(**SHORT)
    list(stream)
    with pytest.raises(grpc.RpcError) as caught:
        bare.generate(tokens={"ids": [999]})
    for finished in (stream, bare.submit(**SHORT), caught.value):
        assert min(report(finished)[field] for field in (1, 6, 9)) > 0
        assert report(finished)[2] == 0


def test_a_load_report_converges_on_the_rates_and_the_utilization(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    for module in (load_reports, workload):
        monkeypatch.setattr(module, "time", clock)
    now = 0.0
    generator = SimpleNamespace(workload=workload.Workload(), load=Load(8, 4, 100, 25, 0))
    generator.workload.update(generator.load, max_running=8)
    reports = load_reports.LoadReports(generator)
    for index in range(4000):
        now += 0.05
        report = reports.after_call(failed=index % 4 == 0)
    fields = {key >> 3: value for key, value in struct.iter_unpack("<Bd", report)}
    assert fields == pytest.approx({1: 1, 2: 0.75, 6: 20, 7: 5, 9: 1.5}, rel=0.01)
