"""The metrics, as Prometheus and an OTLP receiver read them."""

import re
from collections import Counter
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from slotline.v1 import inference_pb2 as pb

from tests.e2e.helpers import ENDLESS, Steps, live_call, random_ids, refused
from tests.serving import PATIENCE, wait_until


def families(server):
    text = httpx.get(f"http://{server.http}/metrics", timeout=PATIENCE).text
    return list(text_string_to_metric_families(text))


def scrape(server):
    """Each name's sum over its series, and each (name, label value)'s."""
    sums = Counter()
    for sample in (sample for family in families(server) for sample in family.samples):
        for key in (sample.name, *((sample.name, value) for value in set(sample.labels.values()))):
            sums[key] += sample.value
    return sums


def test_counters_and_histograms_agree_with_the_answers(traced):
    before = scrape(traced)
    request = {"tokens": {"ids": random_ids(30, 1)}, "max_new_tokens": 5, "stopping": {"ignore_eos": True}}
    timings = [traced.generate(**request).timing for _ in range(2)]
    with refused("NOT_FOUND"):
        traced.generate(model="other", **request)
    grown = scrape(traced) - before

    counts = {
        "slotline_prompt_tokens_total": 60,
        "slotline_cached_prompt_tokens_total": 29,
        "slotline_generated_tokens_total": 10,
        "slotline_outcomes_total": 3,
        ("slotline_outcomes_total", "length"): 2,
        ("slotline_outcomes_total", "not_found"): 1,
        ("rpc_server_call_duration_seconds_count", "OK"): 2,
        ("rpc_server_call_duration_seconds_count", "NOT_FOUND"): 1,
    }
    assert {key: grown[key] for key in counts} == counts
    total, first, queued = (
        sum(getattr(timing, name).ToNanoseconds() for timing in timings) / 1e9
        for name in ("total", "first_token", "queued")
    )
    for name, seconds in {
        "gen_ai_server_request_duration": total,
        "gen_ai_server_time_to_first_token": first,
        "gen_ai_server_time_per_output_token": (total - first) / 4,
        "slotline_queue_duration": queued,
    }.items():
        assert grown[f"{name}_seconds_count"] == 2
        assert grown[f"{name}_seconds_sum"] == pytest.approx(seconds, abs=1e-8)


def test_gauges_follow_the_load_and_aborts_are_timed(traced):
    before = scrape(traced)
    with Steps(traced) as steps:
        steps.hold_at(1)
        calls = [traced.enqueue(request_id=f"job-{n}", max_new_tokens=99, **ENDLESS) for n in range(3)]
        steps.wait_until_held()
        steps.hold_at(3)
        steps.wait_until_held()
        load = wait_until(lambda: (load := traced.health().load).running_requests == 2 and load)
        now, used = scrape(traced), load.total_kv_slots - load.free_kv_slots
        assert (now["slotline_requests_running"], now["slotline_requests_waiting"]) == (2, 1)
        assert (now["slotline_queue_tokens"], now["slotline_kv_slots"]) == (3, 512)
        assert now["slotline_kv_slots", "used"] == now["slotline_kv_utilization"] * 512 > 0
        assert abs(now["slotline_kv_slots", "used"] - used) <= 4  # Health may have been two reports earlier.
        aborting = traced.inference.Abort.future(pb.AbortRequest(request_id="job-0"))
        calls[1].cancel()
        calls[2].cancel()
        wait_until(lambda: live_call(traced, "job-0").aborting and len(traced.server.generator._by_id) == 1)
    assert aborting.result().aborted
    next(calls[0])
    traced.wait_until_idle()
    now = scrape(traced)
    grown = now - before
    assert (grown["slotline_outcomes_total", "aborted"], grown["slotline_outcomes_total", "cancelled"]) == (
        1,
        2,
    )
    assert grown["slotline_abort_duration_seconds_count"] == 3
    assert grown["gen_ai_server_request_duration_seconds_count", "CANCELLED"] == 2
    assert now["slotline_requests_running"] == now["slotline_queue_tokens"] == 0
    assert now["slotline_kv_slots", "cached"] == traced.health().load.cached_kv_slots


def test_otlp_and_prometheus_have_the_metrics_that_the_manual_lists(traced):
    httpx.get(f"http://{traced.http}/v1/models", timeout=PATIENCE)
    traced.generate(max_new_tokens=2, **ENDLESS)
    with Steps(traced) as steps:
        steps.hold_at(1)
        traced.enqueue(request_id="job", **ENDLESS).cancel()
        wait_until(lambda: not live_call(traced, "job"))
    traced.wait_until_idle()

    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    rows = re.findall(r"^\| `([\w.]+)` \| `(\w+)` \| (counter|gauge|histogram) \|", manual, re.MULTILINE)
    served = {(f.name + "_total" * (f.type == "counter"), f.type) for f in families(traced)}
    assert served - {("target_info", "gauge")} == {row[1:] for row in rows}
    seen = len(traced.collector.metrics)
    wait_until(lambda: len(traced.collector.metrics) > seen + 1)  # One may have been on its way.
    exported = traced.collector.latest_metrics()
    assert set(exported) == {row[0] for row in rows}
    bounds = exported["gen_ai.server.time_per_output_token"].histogram.data_points[0].explicit_bounds
    assert {0.00075, 0.001, 0.0015} <= set(bounds)
