"""Turns a query into a request that the engine can trust, or refuses it.

`check_query` is quick, and comes before the call takes a place in the queue. `prepare` then tokenizes the
prompt, makes the checks that need its tokens, fills in the checkpoint's defaults and compiles the constraint.
"""

import asyncio
import dataclasses
import math
import secrets
from collections.abc import Awaitable, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeVar

from .. import limits
from ..engine.options import EngineInfo
from ..engine.request import Request, Sampling
from ..errors import ContextLengthError, FieldPath, invalid
from ..security import Caller
from ..text.answers.thoughts import Place
from ..text.constraints import grammars
from ..text.constraints.matcher import Matcher
from ..text.constraints.thought_limit import ThoughtLimit
from ..text.conversation import Chat
from . import texts
from .images import Prompt
from .ledger import Hold
from .model import ServedModel
from .query import SAMPLING_RANGES, Query, SamplingChoices, Text, Tokens

T = TypeVar("T")

_STOP_STRINGS = 64
_STOP_STRING_BYTES = 1024
_LISTED_IDS = 1024  # stop ids, and biases
_TOP_LOGPROBS, _NAMED_LOGPROBS = 20, 128
# Below this temperature, sampling cannot be told from greedy decoding, and dividing by it overflows.
_COLDEST = 1e-5
# Values are clamped to this size, and its inverse. It outweighs any logit, yet no sum or product of such
# values overflows float32.
_HUGE = 1e9

_INPUT_FIELDS = {Text: "prompt", Chat: "chat", Tokens: "tokens"}
_MAX_NEW_TOKENS, _MIN_NEW_TOKENS = FieldPath("max_new_tokens"), FieldPath("stopping.min_new_tokens")


def check_query(query: Query, model: ServedModel) -> None:
    if not model.may_be_adapter(query.model):  # `prepare` looks for it.
        model.check_name(query.model)
    model.require_task("generate")
    limits.check_bytes("cache_salt", len(query.cache_salt.encode()), limits.ID_BYTES)
    if query.keep_last_prompt_tokens is not None and query.keep_last_prompt_tokens < 1:
        raise invalid(
            "keep_last_prompt_tokens", "must be at least 1; leave it unset to keep the whole prompt"
        )
    if not 0 <= query.top_logprobs <= _TOP_LOGPROBS:
        raise invalid("output.top_logprobs", f"is {query.top_logprobs}; the limit is {_TOP_LOGPROBS}")
    limits.check_count("output.logprob_token_ids", query.logprob_token_ids, _NAMED_LOGPROBS)
    limits.check_token_ids("output.logprob_token_ids", query.logprob_token_ids, model.info.vocab_size)
    if query.prompt_logprobs and model.info.encoder_decoder:
        raise invalid("output.prompt_logprobs", "is not available: an encoder does not predict its prompt")

    limits.check_count("stopping.token_ids", query.stop_ids, _LISTED_IDS)
    limits.check_token_ids("stopping.token_ids", query.stop_ids, model.info.vocab_size)
    limits.check_count("stopping.strings", query.stop_strings, _STOP_STRINGS)
    for string in query.stop_strings:
        model.require_tokenizer("stopping.strings")
        if not string:
            raise invalid("stopping.strings", "has an empty string, which would match at once: remove it")
        limits.check_bytes("stopping.strings", len(string.encode()), _STOP_STRING_BYTES)

    if field := grammars.constrained_field(query.constraint, query.chat):
        if query.min_new_tokens or query.ignore_eos:
            other = "stopping.ignore_eos" if query.ignore_eos else _MIN_NEW_TOKENS
            raise invalid(
                other, "cannot be used with ", FieldPath(field), ", which decides where the answer may end"
            )
        grammars.check(query.constraint, query.chat, field)
        model.require_compiler(field)


def prepare(
    caller: Caller, queries: Sequence[Query], model: ServedModel, hold: Hold
) -> asyncio.Future[list[Request]]:
    """The slow part, which a short, unconstrained query skips. Cancelling the future abandons the work."""
    first = queries[0]
    prompt = _tokens(first, model, hold)
    plain = first.constraint is None and first.chat is None and not model.may_be_adapter(first.model)
    if prompt.done() and len(queries) == 1 and plain:
        return _done([_build_request(caller, first, _fit_prompt(first, prompt.result(), model), model)])
    task = asyncio.create_task(_prepare_each(caller, queries, prompt, model, hold))
    task.add_done_callback(lambda _: prompt.cancel())  # The task may be cancelled before it awaits it.
    return task


async def _prepare_each(
    caller: Caller,
    queries: Sequence[Query],
    first_prompt: Awaitable[Sequence[int]],
    model: ServedModel,
    hold: Hold,
) -> list[Request]:
    """The choices of one prompt share its tokens, and the work of compiling its constraint."""
    requests: list[Request] = []
    if model.may_be_adapter(queries[0].model):
        model = dataclasses.replace(model, adapter=await model.find_adapter(queries[0].model))
    for _, (first, *others) in groupby(queries, key=lambda query: id(query.input)):
        ids = _fit_prompt(first, await (_tokens(first, model, hold) if requests else first_prompt), model)
        request, matcher = _build_request(caller, first, ids, model), None
        format = model.require_chat_template().format if first.chat else None
        place = format.place(first.chat, ids) if format and first.chat else Place.ANSWER
        if field := grammars.constrained_field(first.constraint, first.chat):
            matcher = await model.require_compiler(field).compile(
                first.constraint, first.chat, first.stop_ids, field, format, place, request.cache_salt
            )
        requests.append(_constrain(request, first, matcher, model))
        for query in others:
            await asyncio.sleep(0)
            request = _build_request(caller, query, ids, model)
            requests.append(_constrain(request, query, matcher and matcher.copy(), model))
        if len(requests) < len(queries):
            await asyncio.sleep(0)
    return requests


def _constrain(request: Request, query: Query, matcher: Matcher | None, model: ServedModel) -> Request:
    constraint, chat = matcher or request.constraint, query.chat
    if chat and chat.max_reasoning_tokens is not None and chat.max_reasoning_tokens < request.max_new_tokens:
        format = model.require_chat_template().format
        if (place := format.place(chat, request.prompt)) in (Place.START, Place.THOUGHT):
            constraint = ThoughtLimit(format, chat, place, model.info.vocab_size, constraint)
    return dataclasses.replace(request, constraint=constraint)


def _tokens(query: Query, model: ServedModel, hold: Hold) -> asyncio.Future[Any]:
    return (
        _done(query.input.ids)
        if isinstance(query.input, Tokens)
        else texts.tokenize(query.input, model, hold)
    )


def _done(result: T) -> asyncio.Future[T]:
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    future.set_result(result)
    return future


def _fit_prompt(query: Query, prompt: Sequence[int], model: ServedModel) -> list[int]:
    field = _INPUT_FIELDS[type(query.input)]
    length = min(len(prompt), query.keep_last_prompt_tokens or len(prompt))
    _fit_context(field, length, query, model.info)
    if isinstance(prompt, Prompt):
        if length < len(prompt):
            raise invalid("keep_last_prompt_tokens", "cannot cut a prompt that has images: remove it")
        limits.check_token_ids(field, prompt, model.info.vocab_size)
        return prompt
    ids = list(prompt[-length:])
    limits.check_token_ids(field, ids, model.info.vocab_size)
    return ids


def _build_request(caller: Caller, query: Query, ids: list[int], model: ServedModel) -> Request:
    info, defaults = model.info, model.defaults
    max_new_tokens = _fit_context(_INPUT_FIELDS[type(query.input)], len(ids), query, info)
    if query.max_new_tokens is None and defaults.max_new_tokens:
        max_new_tokens = min(max_new_tokens, max(defaults.max_new_tokens, query.min_new_tokens))

    stop_ids = frozenset(query.stop_ids) if query.ignore_eos else model.eos_ids.union(query.stop_ids)
    if not 0 <= query.min_new_tokens <= max_new_tokens:
        problem = f"is {query.min_new_tokens}; it cannot pass "
        raise invalid(_MIN_NEW_TOKENS, problem, _MAX_NEW_TOKENS, f", which is {max_new_tokens}")
    if query.min_new_tokens and len(stop_ids) == info.vocab_size:
        raise invalid("stopping.token_ids", "leaves no token to generate before ", _MIN_NEW_TOKENS)
    if query.prompt_logprobs_start >= len(ids):
        problem = f"is {query.prompt_logprobs_start}, and the prompt's tokens are 0 to {len(ids) - 1}"
        raise invalid("output.prompt_logprobs_start", problem)

    return Request(
        prompt=ids,
        max_new_tokens=max_new_tokens,
        sampling=resolve_sampling(query.sampling, defaults.sampling, defaults.logit_bias, info.vocab_size),
        stop_ids=stop_ids,
        min_new_tokens=query.min_new_tokens,
        logprobs=query.logprobs
        or (bool(query.top_logprobs or query.logprob_token_ids) and not query.prompt_logprobs),
        prompt_logprobs=query.prompt_logprobs,
        prompt_logprobs_start=max(1, query.prompt_logprobs_start),
        top_logprobs=query.top_logprobs,
        logprob_token_ids=tuple(query.logprob_token_ids),
        priority=query.priority,
        caller=caller.identity,
        max_running=caller.max_running,
        cache_salt=caller.scope(query.cache_salt),
        adapter=model.adapter,
        pictures=ids.pictures if isinstance(ids, Prompt) else (),
        # A caller's own constraint takes the place of these, since the two together might allow no token.
        constraint=defaults.bans(() if info.encoder_decoder else ids),
    )


def _fit_context(field: str, length: int, query: Query, info: EngineInfo) -> int:
    """Returns how many tokens may follow a prompt of this length."""
    if length == 0:
        raise invalid(field, "has no tokens; at least one is needed")
    # Cutting the front off a chat would take its system message, and break its markup.
    remedy: tuple[str, ...] = ("shorten it",)
    if query.chat is None:
        remedy += (", or set ", FieldPath("keep_last_prompt_tokens"))
    room, max_new_tokens = info.context_length - length, query.max_new_tokens
    if max_new_tokens is None or (query.lower_to_fit and max_new_tokens > room):
        max_new_tokens = max(room, 1)
    if max_new_tokens < 0:
        raise invalid(_MAX_NEW_TOKENS, "must be 0 or more")
    if max_new_tokens > room:
        remedy = ("lower ", _MAX_NEW_TOKENS, f" to {room}") if room > 0 else remedy
        raise ContextLengthError(field, length, max_new_tokens, info.context_length, remedy)
    if length > info.max_prompt_tokens:
        raise invalid(field, f"has {length} tokens; the limit is {info.max_prompt_tokens}: ", *remedy)
    return max_new_tokens


def resolve_sampling(
    choices: SamplingChoices, defaults: Mapping[str, float], own_bias: Mapping[int, float], vocab_size: int
) -> Sampling:
    """`own_bias` is the checkpoint's, to which the caller's is added."""
    values = dict(defaults)
    for name, (allows, rule) in SAMPLING_RANGES.items():
        if (value := getattr(choices, name)) is not None:
            if not allows(value):
                raise invalid(f"sampling.{name}", f"is {value:g}; it must be {rule}")
            values[name] = value

    if choices.seed is not None and not 0 <= choices.seed < 1 << 64:
        raise invalid("sampling.seed", "must be from 0 to 2^64 - 1")
    implies_sampling = (choices.top_p, choices.top_k, choices.min_p, choices.seed) != (None,) * 4
    temperature = values.get("temperature", 1.0 if implies_sampling else 0.0)
    top_k = int(values.get("top_k", 0))
    return Sampling(
        temperature=0.0 if temperature < _COLDEST else min(temperature, _HUGE),
        top_p=max(values.get("top_p", 1.0), 1 / _HUGE),
        top_k=top_k if top_k < vocab_size else 0,
        min_p=values.get("min_p", 0.0),
        repetition_penalty=max(_clamp(values.get("repetition_penalty", 1.0)), 1 / _HUGE),
        presence_penalty=_clamp(values.get("presence_penalty", 0.0)),
        frequency_penalty=_clamp(values.get("frequency_penalty", 0.0)),
        # 53 bits survive a trip through JSON and JavaScript.
        seed=secrets.randbits(53) if choices.seed is None else choices.seed,
        logit_bias=_logit_bias(choices.logit_bias, own_bias, vocab_size),
    )


def _logit_bias(bias: Mapping[int, float], own: Mapping[int, float], vocab_size: int) -> dict[int, float]:
    if not bias and not own:
        return {}
    limits.check_count("sampling.logit_bias", bias, _LISTED_IDS)
    limits.check_token_ids("sampling.logit_bias", bias.keys(), vocab_size)
    if not all(map(math.isfinite, bias.values())):
        raise invalid("sampling.logit_bias", "must be finite; -100 is enough to ban a token")
    return {token: _clamp(bias.get(token, 0) + own.get(token, 0)) for token in {*bias, *own}}


def _clamp(value: float) -> float:
    return max(-_HUGE, min(value, _HUGE))
