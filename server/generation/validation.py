"""Turns a query and its prompt into a request that the engine can trust, or refuses it."""

from collections.abc import Sequence

from .. import limits
from ..engine.options import EngineInfo
from ..engine.request import Request
from ..errors import CallError, Code, ContextLengthError, FieldPath, invalid, quote
from ..security import Caller
from ..text.constraints import grammars
from ..text.conversation import Chat
from . import sampling
from .model import ServedModel
from .query import Query, Text, Tokens

_INPUT_FIELDS = {Text: "prompt", Chat: "chat", Tokens: "tokens"}
_MAX_NEW_TOKENS, _MIN_NEW_TOKENS = FieldPath("max_new_tokens"), FieldPath("stopping.min_new_tokens")


def check_query(query: Query, model: ServedModel) -> None:
    """The checks that are worth making before the prompt is tokenized."""
    if query.model not in ("", model.name):
        message = f"{quote(query.model)} is not served here; use {model.name!r}, or leave it empty"
        raise CallError(Code.NOT_FOUND, message, "model")
    limits.check_bytes("cache_salt", len(query.cache_salt.encode()), limits.ID_BYTES)
    if query.keep_last_prompt_tokens is not None and query.keep_last_prompt_tokens < 1:
        raise invalid(
            "keep_last_prompt_tokens", "must be at least 1; leave it unset to keep the whole prompt"
        )
    if not 0 <= query.top_logprobs <= limits.TOP_LOGPROBS:
        raise invalid("output.top_logprobs", f"is {query.top_logprobs}; the limit is {limits.TOP_LOGPROBS}")
    if query.prompt_logprobs and model.info.encoder_decoder:
        raise invalid("output.prompt_logprobs", "is not available: an encoder does not predict its prompt")

    limits.check_count("stopping.token_ids", query.stop_ids, limits.LISTED_IDS)
    limits.check_token_ids("stopping.token_ids", query.stop_ids, model.info.vocab_size)
    limits.check_count("stopping.strings", query.stop_strings, limits.STOP_STRINGS)
    for string in query.stop_strings:
        model.require_tokenizer("stopping.strings")
        if not string:
            raise invalid("stopping.strings", "has an empty string, which would match at once: remove it")
        limits.check_bytes("stopping.strings", len(string.encode()), limits.STOP_STRING_BYTES)

    if field := grammars.constrained_field(query.constraint, query.chat):
        if query.min_new_tokens or query.ignore_eos:
            other = "stopping.ignore_eos" if query.ignore_eos else _MIN_NEW_TOKENS
            raise invalid(
                other, "cannot be used with ", FieldPath(field), ", which decides where the answer may end"
            )
        grammars.check(query.constraint, query.chat, field)
        model.require_compiler(field)


def build_request(caller: Caller, query: Query, prompt: Sequence[int], model: ServedModel) -> Request:
    info, defaults, field = model.info, model.defaults, _INPUT_FIELDS[type(query.input)]
    length = min(len(prompt), query.keep_last_prompt_tokens or len(prompt))
    max_new_tokens = _fit_context(field, length, query.max_new_tokens, info)
    if query.max_new_tokens is None and defaults.max_new_tokens:
        max_new_tokens = min(max_new_tokens, max(defaults.max_new_tokens, query.min_new_tokens))
    ids = list(prompt[-length:])
    limits.check_token_ids(field, ids, info.vocab_size)

    stop_ids = frozenset(query.stop_ids) if query.ignore_eos else model.eos_ids.union(query.stop_ids)
    if not 0 <= query.min_new_tokens <= max_new_tokens:
        problem = f"is {query.min_new_tokens}; it cannot pass "
        raise invalid(_MIN_NEW_TOKENS, problem, _MAX_NEW_TOKENS, f", which is {max_new_tokens}")
    if query.min_new_tokens and len(stop_ids) == info.vocab_size:
        raise invalid("stopping.token_ids", "leaves no token to generate before ", _MIN_NEW_TOKENS)

    return Request(
        prompt=ids,
        max_new_tokens=max_new_tokens,
        sampling=sampling.resolve(query.sampling, defaults.sampling, defaults.logit_bias, info.vocab_size),
        stop_ids=stop_ids,
        min_new_tokens=query.min_new_tokens,
        logprobs=query.logprobs or (query.top_logprobs > 0 and not query.prompt_logprobs),
        prompt_logprobs=query.prompt_logprobs,
        top_logprobs=query.top_logprobs,
        priority=query.priority,
        cache_salt=caller.scope(query.cache_salt),
        # A caller's own constraint takes the place of these, since the two together might allow no token.
        constraint=defaults.bans(() if info.encoder_decoder else ids),
    )


def _fit_context(field: str, length: int, max_new_tokens: int | None, info: EngineInfo) -> int:
    """Returns how many tokens may follow a prompt of this length."""
    if length == 0:
        raise invalid(field, "has no tokens; at least one is needed")
    remedy = ("shorten it, or set ", FieldPath("keep_last_prompt_tokens"))
    room = info.context_length - length
    if max_new_tokens is None:
        max_new_tokens = max(room, 1)
    if max_new_tokens < 0:
        raise invalid(_MAX_NEW_TOKENS, "must be 0 or more")
    if max_new_tokens > room:
        raise ContextLengthError(
            field,
            f"has {length} tokens, which with {max_new_tokens} new makes {length + max_new_tokens}; "
            f"the context length is {info.context_length}: ",
            *(("lower ", _MAX_NEW_TOKENS, f" to {room}") if room > 0 else remedy),
        )
    if length > info.max_prompt_tokens:
        raise invalid(field, f"has {length} tokens; the limit is {info.max_prompt_tokens}: ", *remedy)
    return max_new_tokens
