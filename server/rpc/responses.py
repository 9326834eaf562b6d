"""The generation layer's answers as protobuf responses."""

from collections.abc import Sequence
from importlib.metadata import version

from google.protobuf.duration_pb2 import Duration
from slotline.v1 import inference_pb2 as pb

from ..generation.call import Call
from ..generation.delta import Delta, Finish, TokenLogprob, Usage
from ..generation.generator import Generator, State

_VERSION = version("slotline")


def write_delta(delta: Delta, request_id: str, model: str) -> pb.GenerateResponse:
    response = pb.GenerateResponse(request_id=request_id, text=delta.text, token_ids=delta.token_ids)
    if delta.reasoning:
        response.reasoning = delta.reasoning
    if delta.logprobs or delta.prompt_logprobs:
        response.logprobs.extend(_logprobs(delta.logprobs))
        response.prompt_logprobs.extend(_logprobs(delta.prompt_logprobs))
    for call in delta.tool_calls:
        response.tool_calls.add(id=call.id, name=call.name, arguments_json=call.arguments_json)
    if delta.finish is not None:
        response.MergeFrom(_finish(delta.finish, model))
    return response


def _logprobs(entries: Sequence[TokenLogprob]) -> list[pb.TokenLogprob]:
    return [
        pb.TokenLogprob(
            token_id=e.token_id, text=e.text, utf8=e.utf8, logprob=e.logprob, top=_logprobs(e.top)
        )
        for e in entries
    ]


def _finish(finish: Finish, model: str) -> pb.GenerateResponse:
    timing = finish.timing
    return pb.GenerateResponse(
        finish_reason=pb.FinishReason.Value(f"FINISH_REASON_{finish.reason.name}"),
        stop_string=finish.stop_string,
        usage=write_usage(finish.usage),
        timing=pb.Timing(
            queued=_duration(timing.total if timing.queued is None else timing.queued),
            first_token=_duration(timing.first_token),
            total=_duration(timing.total),
        ),
        seed=finish.seed,
        model=model,
    )


def write_live(call: Call) -> pb.LiveRequest:
    return pb.LiveRequest(
        request_id=call.id,
        running=call.running,
        priority=call.priority,
        usage=write_usage(call.usage_so_far()),
        age=_duration(call.age()),
    )


def write_usage(usage: Usage) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=usage.prompt_tokens,
        cached_prompt_tokens=usage.cached_prompt_tokens,
        generated_tokens=usage.generated_tokens,
        preemptions=usage.preemptions,
        reasoning_tokens=usage.reasoning_tokens,
        draft_tokens=usage.draft_tokens,
        accepted_draft_tokens=usage.accepted_draft_tokens,
    )


def _duration(seconds: float | None) -> Duration | None:
    return None if seconds is None else Duration(seconds=int(seconds), nanos=int(seconds % 1 * 1e9))


def write_health(generator: Generator) -> pb.HealthResponse:
    model, load = pb.ModelInfo(name=generator.name), generator.load
    if generator.model is not None:
        info = generator.model.info
        model.architecture = info.architecture
        model.device = info.device
        model.dtype = info.dtype
        model.context_length = info.context_length
        model.vocab_size = info.vocab_size
        model.has_chat_template = generator.model.chat_template is not None
        model.adapters.extend(generator.model.adapter_names)
        model.accepts_images = info.images is not None and generator.model.chat_template is not None
        model.tasks.append(info.task)
    return pb.HealthResponse(
        state=pb.ServerState.Value(f"SERVER_STATE_{generator.state.name}"),
        # Health needs no key, and the error that stopped the engine may quote any caller's request.
        detail="the server's log has the cause" if generator.state is State.FAILED else generator.detail,
        model=model,
        load=pb.Load(
            running_requests=load.running,
            waiting_requests=load.waiting,
            total_kv_slots=load.total_slots,
            free_kv_slots=load.free_slots,
            cached_kv_slots=load.cached_slots,
        ),
        version=_VERSION,
    )
