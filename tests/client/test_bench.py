import json
import multiprocessing
import threading
from array import array

import grpc
import pytest
from slotline.client._bench.report import figures
from slotline.client._bench.run import _arrivals
from slotline.client._bench.sender import Outcome, Trace
from slotline.client._bench.workloads import built_in
from slotline.v1 import inference_pb2 as pb

from .scripted import PATIENCE, until_cancelled


def runs(result):
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("name", "concurrency", "requests", "prompt_tokens", "new_tokens"),
    [
        ("single", 1, 4, 512, 1024),
        ("chat", 1000, 1000, 237_468, 262_368),
        ("steady", 64, 256, 264_144, 64_671),
        ("long", 8, 8, 131_072, 1024),
        ("prefix", 64, 512, 1_081_344, 32_768),
    ],
)
def test_the_built_in_lengths_never_change(name, concurrency, requests, prompt_tokens, new_tokens):
    workload = built_in(name, 128_256, "any seed")
    assert (workload.concurrency, len(workload.requests)) == (concurrency, requests)
    assert sum(len(request.tokens.ids) for request in workload.requests) == prompt_tokens
    assert sum(request.max_new_tokens for request in workload.requests) == new_tokens


def test_the_seed_picks_the_ids_within_a_small_vocabulary():
    first, again, other = (built_in("single", 300, seed).requests for seed in "112")
    assert first == again != other
    assert max(max(request.tokens.ids) for request in first) < 300


def test_figures():
    merged = Trace(10.0, array("d", [10.1, 10.2, 10.5]), 10.5, 30, 20, 5, 1)
    one_token = Trace(11.0, array("d", [11.3]), 12.0, 10, 0, 1, 0)
    result = figures([Outcome([merged], 0.5), Outcome([one_token], 1.0)], [])
    expected = {
        "wall_s": 2,
        "output_tok_s": 3,
        "cached_prompt_tokens": 20,
        "messages": 4,
        "client_cpu_share": 0.5,
    }
    expected |= {
        "ttft_p50_ms": 200,
        "tpot_p50_ms": 100,
        "gap_p50_ms": 200,
        "gap_p99_ms": 298,
        "abort_p99_ms": None,
    }
    assert {key: result[key] for key in expected} == expected


def test_requests_without_a_constraint_are_also_timed_apart():
    free = Trace(0.0, array("d", [1, 2]), 2.0, 1, 0, 2, 0)
    constrained = Trace(0.0, array("d", [1, 4]), 4.0, 1, 0, 2, 0, constrained=True)
    mixed = figures([Outcome([free, constrained], 0.5)], None)
    assert (mixed["tpot_p50_ms"], mixed["free_tpot_p50_ms"]) == (2000, 1000)
    assert "free_tpot_p50_ms" not in figures([Outcome([free], 0.5)], None)


def test_arrivals_average_the_rate():
    assert _arrivals(10_000, 50, seed=0)[-1] == pytest.approx(200, rel=0.03)


def test_a_real_server_misses_its_cache_on_each_run_of_a_file(slotline, smol, tmp_path):
    path = tmp_path / "sharegpt.json"
    turns = [{"from": "human", "value": "one, two, three,"}, {"from": "gpt", "value": " four,"}]
    path.write_text(json.dumps([{"conversations": turns}] * 2))
    results = runs(slotline(smol, "bench", path, path, "--concurrency", 1, "--json"))
    counts = [(run["prompt_tokens"], run["cached_prompt_tokens"], run["output_tokens"]) for run in results]
    assert counts == [(12, 5, 4)] * 2  # only a run's second request finds its prompt, less one token


def test_no_process_imports_from_the_working_folder(slotline, scripted, tmp_path, monkeypatch):
    (tmp_path / "multiprocessing.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    assert runs(slotline(scripted, "bench", "single", "--json"))


def test_one_closed_loop_spans_the_processes(slotline, scripted):
    """One request stalls until all the others have ended, so its process must not hold any of them back."""
    answer, others_done, lock, started = scripted.answer, threading.Event(), threading.Lock(), []

    def stall_the_first(request, context):
        if request.cache_salt == "bench 5":
            with lock:
                started.append(context.peer())
                position = len(started)
            if position == 10:
                others_done.set()
            assert position > 1 or others_done.wait(PATIENCE)
        yield from answer(request, context)

    scripted.answer = stall_the_first
    flags = "--requests 10 --concurrency 2 --processes 2 --max-new-tokens 20 --seed 5"
    flags += " --temperature 0.5 --top-p 0.25"
    [run] = runs(slotline(scripted, "bench", "steady", "--json", *flags.split()))

    assert started.count(started[0]) == 1
    assert (run["requests"], run["output_tokens"], run["messages"], run["preemptions"]) == (10, 200, 100, 20)
    assert (run["draft_tokens"], run["accepted_draft_tokens"]) == (50, 30)
    assert [request.max_new_tokens for request in scripted.requests] == [16] * 2 + [20] * 10
    assert len({tuple(request.tokens.ids) for request in scripted.requests}) == 12
    sampling = {(r.sampling.temperature, r.sampling.top_p, r.stopping.ignore_eos) for r in scripted.requests}
    assert sampling == {(0.5, 0.25, True)}


def test_a_rate_does_not_wait_for_answers(slotline, scripted):
    answer, all_open = scripted.answer, threading.Barrier(4, timeout=PATIENCE)

    def gather(request, context):
        if "warm-up" not in request.cache_salt:
            all_open.wait()
        yield from answer(request, context)

    scripted.answer = gather
    result = slotline(scripted, "bench", "single", "--rate", 100, "--processes", 2)
    assert result.exit_code == 0
    assert ["output", "tokens", "1,024"] in [line.split() for line in result.stdout.splitlines()]


def test_probes_time_abort_and_stay_out_of_the_totals(slotline, scripted):
    answer, aborted, enough = scripted.answer, [], threading.Event()

    def hold(request, context):
        if not request.cache_salt:
            yield pb.GenerateResponse(token_ids=[1])
            until_cancelled(context)
            return
        assert "warm-up" in request.cache_salt or enough.wait(PATIENCE)
        yield from answer(request, context)

    def on_abort(request_id):
        aborted.append(request_id)
        if len(aborted) == 3:
            enough.set()
        return len(aborted) > 1  # the first probe had already ended

    scripted.answer, scripted.on_abort = hold, on_abort
    [run] = runs(slotline(scripted, "bench", "single", "--abort-every", 0.01, "--json"))
    assert (run["aborts"], run["output_tokens"]) == (len(aborted) - 1, 1024)
    assert run["abort_p50_ms"] > 0


def refuse(request, context):
    context.abort(grpc.StatusCode.INTERNAL, "the step failed")


def fall_short(request, context):
    usage = pb.Usage(generated_tokens=16)
    return [pb.GenerateResponse(token_ids=[1], finish_reason=pb.FINISH_REASON_LENGTH, usage=usage)]


def kill_the_sender(request, context):
    for process in multiprocessing.active_children():
        process.kill()
    return []


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [(refuse, "INTERNAL: the step failed"), (fall_short, "16 tokens and got 1;"), (kill_the_sender, "died")],
)
def test_a_failure_stops_the_run(slotline, scripted, answer, complaint):
    scripted.answer = answer
    result = slotline(scripted, "bench", "single")
    assert (result.exit_code, result.stdout) == (1, "")
    assert complaint in result.stderr
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("sinlge", "neither a file nor one of single, few"),
        ("single long", "long needs a context of 16,512 tokens; the server's is 4,096"),
        ("single --rate 1 --concurrency 1", "not both"),
        ("single --rate inf", "--rate must be"),
    ],
)
def test_a_bad_plan_sends_nothing(slotline, scripted, arguments, complaint):
    result = slotline(scripted, "bench", *arguments.split())
    assert (result.exit_code, scripted.requests) == (1, [])
    assert complaint in result.stderr
