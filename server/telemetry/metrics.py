"""Every metric, defined once for OTLP and for Prometheus."""

from collections import Counter
from collections.abc import Callable, Iterable

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackOptions, Histogram, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricExporter, MetricReader, PeriodicExportingMetricReader
from prometheus_client import CollectorRegistry, generate_latest

from . import logs
from .record import Generation, Levels, Record
from .resource import gen_ai_attributes, resource

# Seconds. Steps of about 1.4 where a token's time falls, and coarser ones up to a long answer's.
_TOKEN_BUCKETS = (
    *(0.00025, 0.0005, 0.00075, 0.001, 0.0015, 0.002, 0.003, 0.004, 0.005, 0.0075),
    *(0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5),
)
_WAIT_BUCKETS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 320),
)
_MOST_CALLERS = 256  # A header may hold any name. Those that come later are counted together.
_OTHER_CALLERS = "_OTHER"
_TOTALS = {
    "slotline.prompt_tokens": "Prompt tokens of the requests that ran.",
    "slotline.cached_prompt_tokens": "Prompt tokens that came from the prefix cache.",
    "slotline.generated_tokens": "Tokens generated.",
    "slotline.draft_tokens": "Tokens that speculation guessed.",
    "slotline.accepted_draft_tokens": "Guessed tokens that proved right.",
    "slotline.preemptions": "Times that a request gave up its slots, to be recomputed.",
}


class Metrics:
    """Counters are plain integers that the SDK reads when it collects, which costs a call nothing."""

    def __init__(
        self, model: str, instance: str, levels: Callable[[], Levels], protocol: str | None, prometheus: bool
    ) -> None:
        self._model = model
        self._levels = levels
        self._registry = CollectorRegistry()
        self._totals = {"": dict.fromkeys(_TOTALS, 0)}  # by caller
        self._outcomes: Counter[tuple[str, str]] = Counter()  # by caller and outcome
        readers: list[MetricReader] = []
        if prometheus:
            readers.append(PrometheusMetricReader(scope_info_enabled=False, registry=self._registry))
        if protocol is not None:
            readers.append(PeriodicExportingMetricReader(_exporter(protocol)))
        self._provider = MeterProvider(
            readers, resource(instance), exemplar_filter=AlwaysOffExemplarFilter(), shutdown_on_exit=False
        )
        self._meter = self._provider.get_meter("slotline")
        self._define_histograms()
        self._define_readings()

    def add_call(self, record: Record) -> None:
        duration = self._http_duration if record.is_http else self._rpc_duration
        duration.record(record.seconds, record.protocol_attributes())
        for generation in record.generations:
            self._add_generation(generation, self._label(record.caller), record.outcome(generation))
        if record.generates and not record.generations:
            self._outcomes[self._label(record.caller), record.code.lower()] += 1

    def add_abort(self, seconds: float) -> None:
        self._abort_duration.record(seconds)

    def prometheus(self) -> bytes:
        return generate_latest(self._registry)

    def close(self) -> None:
        """Exports once more, which blocks for as long as the collector does."""
        self._provider.shutdown()

    def _label(self, caller: str) -> str:
        if caller not in self._totals:
            caller = caller if len(self._totals) <= _MOST_CALLERS else _OTHER_CALLERS
            self._totals.setdefault(caller, dict.fromkeys(_TOTALS, 0))
        return caller

    def _add_generation(self, generation: Generation, caller: str, outcome: str) -> None:
        self._outcomes[caller, outcome] += 1
        self._queue_duration.record(generation.queued)
        attributes = gen_ai_attributes(generation.operation, self._model)
        if generation.admitted is not None:
            totals = self._totals[caller]
            totals["slotline.prompt_tokens"] += generation.prompt_tokens
            totals["slotline.cached_prompt_tokens"] += generation.cached_prompt_tokens
            totals["slotline.generated_tokens"] += generation.generated_tokens
            totals["slotline.draft_tokens"] += generation.draft_tokens
            totals["slotline.accepted_draft_tokens"] += generation.accepted_draft_tokens
            totals["slotline.preemptions"] += len(generation.preempted)
        if generation.first_token is not None:
            self._first_token.record(generation.first_token, attributes)
            if generation.finish_reason and generation.generated_tokens > 1:
                decoding = generation.total - generation.first_token
                self._per_token.record(decoding / (generation.generated_tokens - 1), attributes)
        if not generation.finish_reason:
            attributes = attributes | {"error.type": outcome.upper()}
        self._request_duration.record(generation.total, attributes)

    def _define_histograms(self) -> None:
        def seconds(name: str, description: str, buckets: tuple[float, ...] = _WAIT_BUCKETS) -> Histogram:
            return self._meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=buckets
            )

        self._request_duration = seconds("gen_ai.server.request.duration", "From arrival to the last token.")
        self._first_token = seconds("gen_ai.server.time_to_first_token", "From arrival to the first token.")
        self._per_token = seconds(
            "gen_ai.server.time_per_output_token", "A request's mean, after its first token.", _TOKEN_BUCKETS
        )
        self._queue_duration = seconds(
            "slotline.queue.duration", "From arrival to the first step, or the end."
        )
        self._abort_duration = seconds(
            "slotline.abort.duration", "From an abort or a cancellation to free slots.", _TOKEN_BUCKETS
        )
        self._rpc_duration = seconds("rpc.server.call.duration", "A gRPC call, from start to status.")
        self._http_duration = seconds("http.server.request.duration", "An HTTP call, to its last byte.")

    def _define_readings(self) -> None:
        """Their callbacks run on the SDK's threads."""

        def gauge(name: str, description: str, read: Callable[[Levels], float]) -> None:
            self._meter.create_observable_gauge(
                name, [lambda _: [Observation(read(self._levels()))]], description=description
            )

        def total(name: str, description: str) -> None:
            def read(_: CallbackOptions) -> Iterable[Observation]:
                return [
                    Observation(sums[name], _whose(caller)) for caller, sums in dict(self._totals).items()
                ]

            self._meter.create_observable_counter(name, [read], description=description)

        gauge("slotline.requests.running", "Requests that hold slots.", lambda now: now.running)
        gauge("slotline.requests.waiting", "Requests that wait for slots.", lambda now: now.waiting)
        gauge("slotline.queue.tokens", "Prompt tokens yet to start.", lambda now: now.queued_tokens)
        gauge(
            "slotline.kv.utilization",
            "The share of KV slots that live requests hold.",
            lambda now: (now.total_slots - now.free_slots) / max(1, now.total_slots),
        )
        self._meter.create_observable_gauge(
            "slotline.kv.slots", [self._read_slots], description="KV slots, by state."
        )
        self._meter.create_observable_counter(
            "slotline.outcomes", [self._read_outcomes], description="Requests to generate, by how they ended."
        )
        self._meter.create_observable_counter(
            "slotline.log.lost_lines",
            [lambda _: [Observation(logs.lost_lines())]],
            description="Lines of the log that standard error did not take.",
        )
        for name, description in _TOTALS.items():
            total(name, description)

    def _read_slots(self, _: CallbackOptions) -> Iterable[Observation]:
        now = self._levels()
        yield Observation(now.total_slots - now.free_slots, {"state": "used"})
        yield Observation(now.cached_slots, {"state": "cached"})
        yield Observation(now.free_slots - now.cached_slots, {"state": "empty"})

    def _read_outcomes(self, _: CallbackOptions) -> Iterable[Observation]:
        counts = dict(self._outcomes).items()
        return [Observation(count, {"outcome": name} | _whose(caller)) for (caller, name), count in counts]


def _whose(caller: str) -> dict[str, str]:
    return {"caller": caller} if caller else {}


def _exporter(protocol: str) -> MetricExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as over_grpc

        return over_grpc.OTLPMetricExporter()
    from opentelemetry.exporter.otlp.proto.http import metric_exporter as over_http

    return over_http.OTLPMetricExporter()
