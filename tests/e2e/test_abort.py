"""However a call ends early, and at whatever stage, its slots come back and no later step holds it."""

import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from slotline.v1 import inference_pb2 as pb

from tests.e2e.helpers import ENDLESS, live_call, random_ids, refused
from tests.models.tiny import tiny as tiny_model
from tests.serving import PATIENCE, Connection, joined, serve, wait_until

ABORTED = pb.FINISH_REASON_ABORTED


def test_when_abort_returns_the_slots_are_free_and_no_later_step_holds_it(bare, steps):
    stream = bare.stream(request_id="job", **ENDLESS)
    first = next(stream)
    result = bare.abort("job")
    assert bare.is_idle()
    launched = len(steps.launched)

    answer = joined([first, *stream])
    assert (result.aborted, answer.finish_reason, stream.code().name) == (True, ABORTED, "OK")
    assert answer.usage.generated_tokens == len(answer.token_ids) > 0
    # The last token has a slot only if the abort came during the step that read it.
    assert result.freed_kv_slots - (3 + len(answer.token_ids)) in (-1, 0)
    assert bare.generate(request_id="job", tokens={"ids": [9]}, max_new_tokens=1).token_ids
    assert steps.launched[launched:] == [[[9]]]


def test_freed_slots_leave_out_those_that_another_request_shares(bare):
    request = ENDLESS | {"tokens": {"ids": random_ids(100, "shared")}}
    streams = [bare.stream(request_id="leader", **request)]
    next(streams[0])
    streams.append(bare.stream(request_id="follower", **request))
    next(streams[1])
    freed = [bare.abort(name).freed_kv_slots for name in ("leader", "follower")]
    leader, follower = (joined(stream).usage for stream in streams)
    assert follower.cached_prompt_tokens == 99
    assert freed[0] <= leader.generated_tokens + 1
    assert freed[1] - (100 + follower.generated_tokens) in (-1, 0)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_abort_returns_in_the_middle_of_a_step_and_harms_no_other_request(family):
    other = {"tokens": {"ids": random_ids(20, "other")}, "max_new_tokens": 4, "sampling": {"temperature": 0}}
    with serve(tiny_model(family).folder, "--no-prefix-cache") as server:
        expected = server.generate(**other).token_ids
        worker = server.server.engine._runner._worker
        listen, calls, results = worker.between_layers, [], []

        def abort_and_hold():
            """The step's next layer does not start until Abort has returned."""
            worker.between_layers = listen
            if not calls:
                abort = server.inference.Abort.future(pb.AbortRequest(request_id="job"), timeout=PATIENCE)
                calls.append(server.enqueue(**other))
                wait_until(lambda: listen() or abort.done(), "Abort")
                results.append(abort.result())

        worker.between_layers = abort_and_hold
        answer = server.generate(request_id="job", **ENDLESS)
        assert (answer.finish_reason, answer.token_ids) == (ABORTED, [])
        assert next(calls[0]).token_ids == expected
        assert results[0].freed_kv_slots == 3 + (family == "t5")
        assert server.is_idle()


def give_up(server, kind, how, **request):
    """Starts a call, and returns a function that returns once the server has seen its caller give up."""
    call = getattr(server, kind)(
        request_id="quitter", timeout=0.5 if how == "deadline" else PATIENCE, **request
    )
    assert dict(call.initial_metadata())["slotline-request-id"] == "quitter"

    def finish():
        if how == "cancel":
            call.cancel()
        assert call.code().name == {"cancel": "CANCELLED", "deadline": "DEADLINE_EXCEEDED"}[how]
        wait_until(lambda: not live_call(server, "quitter"))

    return finish


@pytest.mark.parametrize("how", ["cancel", "deadline"])
@pytest.mark.parametrize("kind", ["enqueue", "stream"])
def test_work_given_up_in_the_queue_never_runs(bare, steps, kind, how):
    steps.hold_at(1)
    ahead = bare.submit(tokens={"ids": [1]}, max_new_tokens=2)
    steps.wait_until_held()
    give_up(bare, kind, how, tokens={"ids": [8, 8]})()
    steps.resume()
    assert len(ahead.result().token_ids) == 2
    bare.wait_until_idle()
    assert steps.holding([8, 8]) == 0


@pytest.mark.parametrize("how", ["cancel", "deadline"])
@pytest.mark.parametrize("kind", ["enqueue", "stream"])
def test_a_prefill_given_up_stops_at_the_next_chunk(bare, steps, kind, how):
    prompt = random_ids(2000, kind + how)
    steps.hold_at(2)
    finish = give_up(bare, kind, how, tokens={"ids": prompt})
    steps.wait_until_held()
    finish()
    steps.resume()
    bare.wait_until_idle()
    assert steps.holding(prompt) == 2


def test_abort_of_a_request_that_waits_for_a_row(bare, steps):
    running = [bare.stream(max_new_tokens=2000, **ENDLESS) for _ in range(8)]
    for stream in running:
        next(stream)
    waiting = bare.submit(request_id="waiting", tokens={"ids": [8, 8]})
    wait_until(lambda: bare.health().load.waiting_requests == 1)
    assert bare.abort("waiting") == pb.AbortResponse(aborted=True, freed_kv_slots=0)
    assert (waiting.result().finish_reason, steps.holding([8, 8])) == (ABORTED, 0)
    assert not waiting.result().timing.HasField("first_token")
    for stream in running:
        stream.cancel()


def test_prompts_aborted_at_random_moments_leave_a_true_cache(bare):
    chance = random.Random(0)
    stems = [random_ids(100, stem) for stem in range(20)]
    prompts = [chance.choice(stems) + random_ids(chance.randrange(20, 80), -i) for i in range(200)]
    pauses = [chance.random() * 0.03 for _ in prompts]

    def interrupt(index):
        call = bare.enqueue(request_id=f"r{index}", **ENDLESS | {"tokens": {"ids": prompts[index]}})
        threading.Event().wait(pauses[index])
        assert bare.abort(f"r{index}").aborted
        assert next(call).finish_reason == ABORTED

    def run_all(salt):
        request = {"max_new_tokens": 2, "cache_salt": salt, "output": {"logprobs": True}}
        return [call.result() for call in [bare.submit(tokens={"ids": ids}, **request) for ids in prompts]]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(interrupt, range(200)))
    assert bare.is_idle()
    reruns, cold = run_all(""), run_all("cold")
    assert sum(a.usage.cached_prompt_tokens for a in reruns) > sum(a.usage.cached_prompt_tokens for a in cold)
    for rerun, expected in zip(reruns, cold, strict=True):
        assert rerun.token_ids == expected.token_ids
        assert [e.logprob for e in rerun.logprobs] == pytest.approx(
            [e.logprob for e in expected.logprobs], abs=1e-4
        )


def test_abort_racing_the_last_token_has_one_outcome(bare):
    for _ in range(100):
        call = bare.submit(request_id="racer", max_new_tokens=1, **ENDLESS)
        aborted = bare.abort("racer").aborted
        assert call.result().finish_reason == (ABORTED if aborted else pb.FINISH_REASON_LENGTH)
        assert bare.is_idle()


def test_of_several_aborts_one_succeeds(bare):
    call = bare.enqueue(request_id="job", **ENDLESS)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(bare.abort, ["job"] * 4))
    assert sorted(result.aborted for result in results) == [False, False, False, True]
    assert bare.abort("job") == pb.AbortResponse(aborted=False, freed_kv_slots=0)
    assert next(call).finish_reason == ABORTED


def test_abort_while_the_prompt_is_being_tokenized(tiny, monkeypatch):
    entered, leave = threading.Event(), threading.Event()

    def stuck(*_):
        entered.set()
        leave.wait(PATIENCE)
        return [1]

    monkeypatch.setattr(tiny.server.generator.model.tokenizer, "encode", stuck)
    call = tiny.submit(request_id="job", prompt="word " * 1000)
    assert entered.wait(PATIENCE)
    try:
        assert tiny.abort("job") == pb.AbortResponse(aborted=True, freed_kv_slots=0)
        assert (call.result().finish_reason, list(call.result().token_ids)) == (ABORTED, [])
    finally:
        leave.set()


def test_ids_match_exactly(bare):
    stream = bare.stream(request_id="job-10", **ENDLESS)
    next(stream)
    assert not bare.abort("job-1").aborted
    with refused("INVALID_ARGUMENT", "request_id"):
        bare.abort("")
    with refused("ALREADY_EXISTS", "job-10"):
        bare.generate(request_id="job-10", **ENDLESS)
    assert bare.abort("job-10").aborted
    assert joined(stream).finish_reason == ABORTED


def test_a_closed_channel_frees_the_slots(bare, steps):
    other = Connection(bare.target)
    stream = other.stream(**ENDLESS)
    next(stream)
    other.channel.close()
    bare.wait_until_idle()
    assert len(steps.launched) < 8000  # so it did not just run to its end


CLIENT = """
import os, sys, grpc
from slotline.v1 import inference_pb2 as pb, inference_pb2_grpc as rpc
stub = rpc.InferenceServiceStub(grpc.insecure_channel(sys.argv[1]))
stream = stub.GenerateStream(pb.GenerateRequest(request_id="dying", tokens={"ids": [5]}))
next(stream)
os.kill(os.getpid(), 9)
"""


def test_a_client_that_dies_frees_its_slots_within_a_step(bare, steps):
    steps.hold_at(2)
    assert subprocess.run([sys.executable, "-c", CLIENT, bare.target], timeout=PATIENCE).returncode == -9
    wait_until(lambda: not live_call(bare, "dying"))
    steps.resume()
    bare.wait_until_idle()
    assert steps.holding([5]) == 2
