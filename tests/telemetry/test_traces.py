"""The spans that a real OTLP receiver gets."""

import socket
from contextlib import closing

import httpx
import numpy as np
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.trace import TracerProvider
from slotline.client import Client
from slotline.server.engine.scheduler.admission import OutputLengths
from slotline.server.errors import StartupError
from slotline.server.telemetry import environment, telemetry
from slotline.v1 import inference_pb2 as pb

from tests.e2e.helpers import ENDLESS, Steps, live_call, random_ids, refused
from tests.serving import PATIENCE, joined, wait_until
from tests.telemetry.collector import Collector, attributes
from tests.telemetry.conftest import serve_traced, serve_with

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = ("traceparent", f"00-{TRACE}-{CALLER}-01")
SHORT = ENDLESS | {"max_new_tokens": 3}


def lineage(span):
    return span.trace_id.hex(), span.parent_span_id.hex()


def test_a_call_is_one_span_with_three_stages(traced):
    request = {"tokens": {"ids": random_ids(20, 1)}, "max_new_tokens": 9, "stopping": {"ignore_eos": True}}
    traced.generate(**request)
    metadata = (TRACEPARENT, ("tracestate", "vendor=1"))
    answer = joined(
        traced.inference.GenerateStream(pb.GenerateRequest(request_id="tree", **request), metadata=metadata)
    )
    root, stages = traced.collector.tree("tree")
    assert (root.name, root.kind) == ("slotline.v1.InferenceService/GenerateStream", Span.SPAN_KIND_SERVER)
    assert (lineage(root), root.trace_state, root.status.code) == ((TRACE, CALLER), "vendor=1", 0)
    assert attributes(root) == {
        "rpc.system.name": "grpc",
        "rpc.method": root.name,
        "rpc.status_code": "OK",
        "slotline.request_id": "tree",
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "slotline",
        "gen_ai.request.model": "bare",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.temperature": 0.0,
        "gen_ai.response.id": "tree",
        "gen_ai.response.model": "bare",
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 19,
        "gen_ai.usage.output_tokens": 9,
    }
    assert list(stages) == ["queue", "prefill", "decode"]
    edges = [t for span in stages.values() for t in (span.start_time_unix_nano, span.end_time_unix_nano)]
    edges = [root.start_time_unix_nano, *edges, root.end_time_unix_nano]
    assert edges == sorted(edges)
    decoding = answer.timing.total.ToNanoseconds() - answer.timing.first_token.ToNanoseconds()
    assert edges[6] - edges[5] == pytest.approx(decoding, abs=1000)  # a double's rounding
    assert attributes(traced.collector.traces[0].resource_spans[0].resource)["service.name"] == "slotline"


def test_each_span_is_under_its_own_caller_and_a_malformed_one_is_ignored(traced):
    other = "1" * 32, "2" * 16
    with Steps(traced) as steps:
        steps.hold_at(1)
        kept = traced.enqueue(request_id="kept", metadata=[TRACEPARENT], **SHORT)
        parent = ("traceparent", "00-{}-{}-01".format(*other))
        cancelled = traced.enqueue(request_id="cancelled", metadata=[parent], **ENDLESS)
        odd = traced.enqueue(request_id="odd", metadata=[("traceparent", f"00-{TRACE}-zz")], **SHORT)
        cancelled.cancel()
        wait_until(lambda: not live_call(traced, "cancelled"))
    assert len(next(kept).token_ids) == len(next(odd).token_ids) == 3
    kept, cancelled, odd = (traced.collector.tree(name)[0] for name in ("kept", "cancelled", "odd"))
    assert (lineage(kept), lineage(cancelled)) == ((TRACE, CALLER), other)
    assert (attributes(cancelled)["rpc.status_code"], cancelled.status.code) == ("CANCELLED", 0)
    assert [event.name for event in cancelled.events] == ["abort"]
    assert odd.trace_id.hex() not in (TRACE, other[0])
    assert not odd.parent_span_id


@pytest.mark.parametrize(
    "metadata",
    [
        [("b3", f"{TRACE}-{CALLER}-1")],
        [("x-b3-traceid", TRACE), ("x-b3-spanid", CALLER), ("x-b3-sampled", "1")],
        [TRACEPARENT, ("b3", f"{'1' * 32}-{'2' * 16}-1")],
    ],
)
def test_b3_parents_a_span_unless_there_is_a_traceparent(traced, metadata):
    answer = next(traced.enqueue(metadata=metadata, **SHORT))
    assert lineage(traced.collector.tree(answer.request_id)[0]) == (TRACE, CALLER)


def test_an_unsampled_caller_and_health_leave_no_span(traced):
    unsampled = [("traceparent", f"00-{'3' * 32}-{CALLER}-00")]
    next(traced.enqueue(metadata=unsampled, **SHORT))
    traced.health()
    traced.collector.tree(traced.generate(**SHORT).request_id)  # Spans leave in order.
    assert not [s for s in traced.collector.spans() if s.trace_id.hex() == "3" * 32 or "Health" in s.name]


def test_the_python_client_propagates_its_context(traced):
    with Client(traced.target) as client, TracerProvider().get_tracer("x").start_as_current_span("x") as span:
        answer = client.generate([5, 6], max_new_tokens=1)
    ours = span.get_span_context()
    root, _ = traced.collector.tree(answer.request_id)
    assert lineage(root) == (f"{ours.trace_id:032x}", f"{ours.span_id:016x}")


def test_an_http_call_has_the_same_tree(traced):
    body = {"model": "bare", "prompt": [5, 6], "max_tokens": 3, "ignore_eos": True}
    headers = [TRACEPARENT, ("x-request-id", "web"), ("slotline-request-id", "web")]
    httpx.post(f"http://{traced.http}/v1/completions", json=body, headers=headers, timeout=PATIENCE)
    root, stages = traced.collector.tree("web", "POST /v1/completions")
    assert (lineage(root), list(stages)) == ((TRACE, CALLER), ["queue", "prefill", "decode"])
    wanted = {
        "http.route": "/v1/completions",
        "url.scheme": "http",
        "http.response.status_code": 200,
        "gen_ai.usage.input_tokens": 2,
    }
    assert wanted.items() <= attributes(root).items()


def test_a_failed_step_is_an_error(traced):
    with Steps(traced) as steps:
        steps.hold_at(3)
        failing = traced.enqueue(request_id="failing", **ENDLESS)
        steps.wait_until_held()
        steps.error = RuntimeError("out of luck")
    with refused("INTERNAL"):
        next(failing)
    root, _ = traced.collector.tree("failing")
    assert (root.status.code, attributes(root)["error.type"]) == (Status.STATUS_CODE_ERROR, "INTERNAL")


def test_a_preemption_is_an_event(traced, monkeypatch):
    # Both are expected to end at once, so they are admitted, and outgrow the pool.
    monkeypatch.setattr(OutputLengths, "remaining", lambda _, running, *__: np.ones(len(running), np.int64))
    request = {"max_new_tokens": 12, "stopping": {"ignore_eos": True}}
    with Steps(traced) as steps:
        steps.hold_at(1)
        pair = [traced.enqueue(tokens={"ids": random_ids(250, seed)}, **request) for seed in (2, 3)]
    answer = [next(call) for call in pair][1]
    assert answer.usage.preemptions > 0
    root, _ = traced.collector.tree(answer.request_id)
    assert [event.name for event in root.events] == ["preempted"] * answer.usage.preemptions


def test_an_abort_is_an_event(traced):
    with Steps(traced) as steps:
        steps.hold_at(3)
        call = traced.enqueue(request_id="aborted", **ENDLESS)
        steps.wait_until_held()
        aborting = traced.inference.Abort.future(pb.AbortRequest(request_id="aborted"))
        wait_until(lambda: live_call(traced, "aborted").aborting)
    assert aborting.result().aborted
    assert next(call).finish_reason == pb.FINISH_REASON_ABORTED
    root, _ = traced.collector.tree("aborted")
    assert [event.name for event in root.events] == ["abort"]
    assert attributes(root)["gen_ai.response.finish_reasons"] == ["aborted"]
    assert not traced.collector.tree("aborted", "Abort")[1]


def test_a_refusal_and_a_missed_deadline(traced):
    with refused("INVALID_ARGUMENT"):
        traced.generate(request_id="refused", tokens={"ids": [999]})
    root, stages = traced.collector.tree("refused")
    assert (attributes(root)["rpc.status_code"], root.status.code, stages) == ("INVALID_ARGUMENT", 0, {})

    with Steps(traced) as steps:
        steps.hold_at(1)
        ahead = traced.enqueue(**SHORT)
        steps.wait_until_held()
        with refused("DEADLINE_EXCEEDED"):
            traced.generate(request_id="late", timeout=1, **ENDLESS)
        root, stages = traced.collector.tree("late")
    next(ahead)
    assert (attributes(root)["error.type"], list(stages)) == ("DEADLINE_EXCEEDED", ["queue"])


def test_otlp_over_http_and_what_is_left_at_shutdown(bare_folder, monkeypatch):
    monkeypatch.setattr(telemetry, "_FLUSH_SECONDS", PATIENCE)
    never = {"OTEL_BSP_SCHEDULE_DELAY": "3600000", "OTEL_METRIC_EXPORT_INTERVAL": "3600000"}
    env = never | {"OTEL_SERVICE_NAME": "ours"}
    with serve_traced("http/protobuf", bare_folder, "--kv-slots", 64, env=env) as server:
        server.generate(request_id="last", **SHORT)
    assert [span.name for span in server.collector.spans()][:3] == ["queue", "prefill", "decode"]
    assert server.collector.latest_metrics()["slotline.generated_tokens"].sum.data_points[0].as_int == 3
    sources = server.collector.traces[0].resource_spans[0], server.collector.metrics[0].resource_metrics[0]
    assert attributes(sources[0].resource) == attributes(sources[1].resource)
    assert attributes(sources[0].resource)["service.name"] == "ours"


def test_calls_and_shutdown_do_not_wait_for_a_dead_collector_or_exporter(bare_folder, monkeypatch, caplog):
    monkeypatch.setattr(telemetry, "_FLUSH_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:  # It takes connections and never answers.
        silent.settimeout(PATIENCE)
        env = {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        with serve_with(env, bare_folder, "--kv-slots", 64) as server:
            exporter = server.server.generator.telemetry._spans._child.process
            server.generate(**SHORT)
            stuck, _ = silent.accept()
            assert all(len(server.generate(**SHORT).token_ids) == 3 for _ in range(10))
        stuck.close()
        assert exporter.returncode is not None

        with serve_with(env, bare_folder, "--kv-slots", 64) as server:
            server.server.generator.telemetry._spans._child.process.kill()
            wait_until(lambda: server.generate(**SHORT).token_ids and "Dropping spans" in caplog.text)


@pytest.mark.parametrize(
    ("env", "protocols"),
    [
        ({}, (None, None)),
        ({"EXPORTER_OTLP_PROTOCOL": "grpc", "SERVICE_NAME": "x"}, (None, None)),
        ({"EXPORTER_OTLP_ENDPOINT": "x"}, ("grpc", "grpc")),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "SDK_DISABLED": "TRUE"}, (None, None)),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "METRICS_EXPORTER": "none"}, ("grpc", None)),
        ({"EXPORTER_OTLP_METRICS_ENDPOINT": "x"}, (None, "grpc")),
        (
            {"TRACES_EXPORTER": "otlp", "EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            ("http/protobuf", None),
        ),
    ],
)
def test_what_the_variables_switch_on(monkeypatch, env, protocols):
    for name, value in env.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert (environment.otlp_protocol("TRACES"), environment.otlp_protocol("METRICS")) == protocols


UNKNOWN = {
    "OTEL_TRACES_EXPORTER": "zipkin",
    "OTEL_METRICS_EXPORTER": "console, OTLP",
    "OTEL_PROPAGATORS": "xray,tracecontext",
    "OTEL_SDK_DISABLED": "maybe",
    "OTEL_EXPORTER_OTLP_COMPRESSION": "zstd",
    "OTEL_EXPORTER_OTLP_TIMEOUT": "10s",
    "OTEL_BSP_MAX_QUEUE_SIZE": "-1",
    "OTEL_METRIC_EXPORT_TIMEOUT": "0",
    "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
}
KNOWN = {"OTEL_EXPORTER_OTLP_TRACES_COMPRESSION": "None", "OTEL_EXPORTER_OTLP_METRICS_TIMEOUT": ""}


@pytest.mark.parametrize(("protocol", "unknown"), [("grpc", "thrift"), ("http/protobuf", "http/json")])
def test_an_unknown_value_gives_a_warning_and_the_rest_is_exported(bare_folder, caplog, protocol, unknown):
    wrong = UNKNOWN | {"OTEL_EXPORTER_OTLP_PROTOCOL": unknown}
    with serve_traced(protocol, bare_folder, env=wrong | KNOWN) as server:
        server.generate(max_new_tokens=1, **ENDLESS)
        wait_until(lambda: server.collector.spans() and server.collector.metrics)
    warned = [record.args[0] for record in caplog.records if record.name == environment.__name__]
    assert sorted(warned) == sorted(wrong)


def test_variables_that_contradict_each_other_stop_the_start(bare_folder):
    with (
        closing(Collector("grpc")) as collector,
        pytest.raises(StartupError, match=r"Cannot export traces.*max_queue_size"),
        serve_with(collector.env | {"OTEL_BSP_MAX_QUEUE_SIZE": "1"}, bare_folder),
    ):
        pass
