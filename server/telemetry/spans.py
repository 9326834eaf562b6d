"""The exporting process: it takes records from the server, and makes and sends their spans."""

from contextlib import suppress

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.util.types import AttributeValue

from ..children import GONE, connect_to_parent
from . import logs
from .record import SERVER_FAULTS, Generation, Record
from .resource import gen_ai_attributes, resource


class _ChosenIds(RandomIdGenerator):
    """The server has chosen each trace's id already, and has logged it."""

    trace_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id


class Spans:
    def __init__(self, model: str, instance: str, exporter: SpanExporter) -> None:
        self._model = model
        self._ids = _ChosenIds()
        self._epoch = 0.0  # the wall clock's time when the server's monotonic clock read 0
        provider = TracerProvider(resource=resource(instance), id_generator=self._ids)  # flushes at exit
        provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = provider.get_tracer("slotline")

    def add(self, epoch: float, records: list[Record]) -> None:
        self._epoch = epoch
        for record in records:
            self._add_call(record)

    def _add_call(self, record: Record) -> None:
        self._ids.trace_id = record.trace_id
        span = self._tracer.start_span(
            record.name,
            _callers_context(record),
            trace.SpanKind.SERVER,
            record.protocol_attributes(),
            start_time=self._nanoseconds(record.started),
        )
        if record.request_id:
            span.set_attribute("slotline.request_id", record.request_id)
        if record.caller:
            span.set_attribute("caller", record.caller)
        if record.generations:
            span.set_attributes(self._gen_ai_attributes(record))
        for generation in record.generations:
            self._add_stages(span, generation)
        if record.code in SERVER_FAULTS:
            span.set_status(trace.StatusCode.ERROR)
        span.end(self._nanoseconds(record.started + record.seconds))

    def _gen_ai_attributes(self, record: Record) -> dict[str, AttributeValue]:
        generations, first = record.generations, record.generations[0]
        attributes = {
            **gen_ai_attributes(first.operation, self._model),
            "gen_ai.request.max_tokens": first.max_new_tokens,
            "gen_ai.request.temperature": first.temperature,
            "gen_ai.response.id": first.request_id,
            "gen_ai.response.model": self._model,
            "gen_ai.response.finish_reasons": [record.outcome(generation) for generation in generations],
            "gen_ai.usage.input_tokens": sum(g.prompt_tokens for g in generations),
            "gen_ai.usage.cache_read.input_tokens": sum(g.cached_prompt_tokens for g in generations),
            "gen_ai.usage.output_tokens": sum(g.generated_tokens for g in generations),
        }
        return {name: value for name, value in attributes.items() if value is not None}

    def _add_stages(self, span: trace.Span, generation: Generation) -> None:
        def at(age: float) -> int:
            return self._nanoseconds(generation.arrived + age)

        context, whose = trace.set_span_in_context(span), {"slotline.request_id": generation.request_id}
        for name, start, end in (
            ("queue", generation.submitted, generation.admitted),
            ("prefill", generation.admitted, generation.first_token),
            ("decode", generation.first_token, None),
        ):
            if start is not None:
                stage = self._tracer.start_span(name, context, attributes=whose, start_time=at(start))
                stage.end(at(generation.total if end is None else end))
        for age in generation.preempted:
            span.add_event("preempted", whose, at(age))
        if generation.aborted is not None:
            span.add_event("abort", whose, at(generation.aborted))

    def _nanoseconds(self, moment: float) -> int:
        return int((self._epoch + moment) * 1e9)


def _callers_context(record: Record) -> Context:
    if record.parent is None:
        return Context()
    span_id, flags, state = record.parent
    caller = trace.SpanContext(
        record.trace_id, span_id, True, trace.TraceFlags(flags), trace.TraceState.from_header([state])
    )
    return trace.set_span_in_context(trace.NonRecordingSpan(caller))


def _exporter(protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def main() -> None:
    """Its one message to the server says why it cannot start, and is empty if it can."""
    with suppress(*GONE), connect_to_parent() as server:
        model, instance, protocol, log_format = server.recv()
        logs.configure(log_format)
        try:
            spans = Spans(model, instance, _exporter(protocol))
        except Exception as error:
            server.send(repr(error))
            return
        server.send("")
        while True:
            spans.add(*server.recv())


if __name__ == "__main__":
    main()
