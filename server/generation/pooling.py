"""A call that embeds or reranks. Each of its texts is one request to the engine."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from .. import lanes, limits
from ..engine.request import Ending, Outcome, Request
from ..errors import CallError, Code, FieldPath, invalid, quote
from ..security import Caller
from .call import Call
from .delta import FinishReason
from .ledger import Hold
from .model import ServedModel

Vectors = NDArray[np.float32]  # [texts, width]

_BATCH_BYTES = 64 << 10  # are tokenized at a time, while the engine has those before
_BATCHES_AT_ONCE = 2  # One thread tokenizes more slowly than a GPU embeds.
_LEAST_CHARGE = 64  # tokens of the queue for one text, which costs something however short it is


@dataclass(slots=True)
class PoolingQuery:
    texts: Sequence[str | list[int]]  # all of one kind; ids are used as they are
    query: str | None = None  # With one, the texts are documents to rank against it.
    request_id: str = ""
    model: str = ""
    priority: int = 0
    truncate: bool = False
    prompt_name: str = ""
    dimensions: int | None = None
    top_n: int | None = None
    document_tokens: int | None = None  # a longer one is cut

    @property
    def field(self) -> str:
        return "texts" if self.query is None else "documents"


class PoolingCall(Call):
    def __init__(
        self,
        caller: Caller,
        request_id: str,
        query: PoolingQuery,
        hold: Hold,
        abort: Callable[[Request], None],
    ) -> None:
        super().__init__(caller, request_id, caller.allowed_priority(query.priority), hold, None, abort)
        self.unstarted = self._unended = len(query.texts)
        self._query = query
        self._vectors: dict[Request, bytes] = {}  # in the texts' order
        self._in_engine: set[Request] = set()
        self._ending = Ending(Outcome.LENGTH, freed_slots=0)

    def add(self, prompts: list[list[int]]) -> list[Request]:
        """Returns the requests for these texts, which must be submitted at once."""
        caller, self._submitted_at = self.caller, self._submitted_at or self.age()
        self.usage.prompt_tokens += sum(map(len, prompts))
        if self.usage.prompt_tokens > limits.TEXTS_TOKENS:
            raise invalid(self._query.field, f"has over {limits.TEXTS_TOKENS} tokens in all: split the call")
        self._hold.count_prompt(sum(map(len, prompts)))
        new = partial(Request, priority=self.priority, caller=caller.identity, max_running=caller.max_running)
        requests = [new(prompt, 0, cache_salt=caller.scope("")) for prompt in prompts]
        self._vectors |= dict.fromkeys(requests, b"")
        self._in_engine.update(requests)
        return requests

    def admit(self, cached_tokens: int) -> None:
        self.running, self.unstarted = True, self.unstarted - 1
        self.timing.queued = self.timing.queued or self.age()
        self.usage.cached_prompt_tokens += cached_tokens

    def preempt(self) -> None:
        super().preempt()
        self.unstarted += 1

    def add_vector(self, request: Request, vector: bytes) -> None:
        self._vectors[request] = vector

    def end_request(self, request: Request, ending: Ending) -> Ending | None:
        self._in_engine.remove(request)
        self._unended -= 1
        if ending.outcome is Outcome.FAILED and self._ending.outcome is Outcome.LENGTH:
            self._ending = ending
            self._leave_engine()
        elif ending.outcome is Outcome.ABORTED and self._ending.outcome is not Outcome.FAILED:
            self._ending = Ending(Outcome.ABORTED, self._ending.freed_slots + ending.freed_slots)
        if self._in_engine or (self._unended and not self.ending):
            return None
        cut_short = self._unended and self._ending.outcome is Outcome.LENGTH
        return Ending(Outcome.ABORTED, freed_slots=0) if cut_short else self._ending

    def end(self, ending: Ending) -> None:
        super().end(ending)
        if self.reason is FinishReason.LENGTH:  # as the engine calls it
            self.reason = FinishReason.STOP

    @property
    def ending(self) -> bool:
        """Whether it takes no more texts."""
        return self.aborting or self.ended.done() or self._ending.outcome is Outcome.FAILED

    def _leave_engine(self) -> bool:
        for request in self._in_engine:
            self._abort(request)
        return bool(self._in_engine)

    async def vectors(self, model: ServedModel) -> Vectors:
        """Waits for its end."""
        await anext(self)
        if self.reason is FinishReason.ABORTED:
            raise CallError(Code.CANCELLED, "the call was aborted")
        size = sum(map(len, self._vectors.values()))
        self._hold.count_answer(2 * size)
        return await lanes.run(size, partial(_finished, list(self._vectors.values()), self._query, model))


def _finished(rows: list[bytes], query: PoolingQuery, model: ServedModel) -> Vectors:
    assert model.pooling is not None
    vectors = np.frombuffer(b"".join(rows), np.float32).reshape(len(rows), -1)[:, : query.dimensions]
    if model.pooling.normalize:
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


def rank(logits: Vectors, top_n: int | None) -> list[tuple[int, float, float]]:
    """Each document's index, logit and relevance, the best first."""
    order = np.argsort(-logits[:, 0], kind="stable")[:top_n]
    best = logits[order, 0]
    return list(zip(order.tolist(), best.tolist(), np.exp(-np.logaddexp(0, -best)).tolist(), strict=True))


def check(query: PoolingQuery, model: ServedModel) -> int:
    """Returns about how many tokens of the queue it takes."""
    model.check_name(query.model)
    model.require_task("embed" if query.query is None else "rerank")
    assert model.pooling is not None
    if not query.texts:
        raise invalid(query.field, "is empty: give at least one")
    limits.check_count(query.field, query.texts, limits.TEXTS)
    if query.prompt_name and query.prompt_name not in model.pooling.prompts:
        names = ", ".join(filter(None, model.pooling.prompts)) or "none"
        raise invalid("prompt_name", f"is {quote(query.prompt_name)}; this checkpoint's are: {names}")
    if query.dimensions is not None and not 1 <= query.dimensions <= model.info.hidden_size:
        raise invalid("dimensions", f"is {query.dimensions}; it must be from 1 to {model.info.hidden_size}")
    if query.top_n is not None and query.top_n < 1:
        raise invalid("top_n", "must be at least 1; leave it unset for all")
    longest, tokens = model.info.context_length, 0
    if query.query is not None:
        _check_text("query", query.query, model)
    for index, text in enumerate(query.texts):
        _check_text(f"{query.field}[{index}]", text, model)
        guess = (len(text) + len(query.query or "")) // 4 if isinstance(text, str) else len(text)
        tokens += max(_LEAST_CHARGE, min(guess, longest))
    return tokens


def _check_text(field: str, text: str | list[int], model: ServedModel) -> None:
    if not text:
        raise invalid(field, "is empty")
    if isinstance(text, str):
        model.require_tokenizer(field)
        limits.check_bytes(field, len(text.encode()), limits.text_bytes(model.info.context_length))
    else:
        limits.check_token_ids(field, text, model.info.vocab_size)


async def prompts(query: PoolingQuery, model: ServedModel) -> AsyncIterator[list[list[int]]]:
    """The texts as the model reads them, some at a time."""
    asked = None
    if query.query is not None:
        (asked,) = await lanes.run(len(query.query), partial(_tokenize, [query.query], query, model))
    begun: deque[asyncio.Future[list[list[int]]]] = deque()
    try:
        for first, texts, size in _batches(query.texts):
            begun.append(lanes.run(size, partial(_frame_all, first, texts, asked, query, model)))
            if len(begun) == _BATCHES_AT_ONCE:
                yield await begun.popleft()
        while begun:
            yield await begun.popleft()
    finally:
        for batch in begun:
            batch.cancel()


def _batches(texts: Sequence[str | list[int]]) -> Iterator[tuple[int, list[str | list[int]], int]]:
    first = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text) + _LEAST_CHARGE
        if size >= _BATCH_BYTES or end == len(texts):
            yield first, list(texts[first:end]), size
            first, size = end, 0


def _tokenize(
    texts: list[str], query: PoolingQuery, model: ServedModel, prompted: bool = True
) -> list[list[int]]:
    assert model.pooling is not None
    start = model.pooling.prompts.get(query.prompt_name, "") if prompted else ""
    whole = [(start + text).lower() if model.pooling.lower_case else start + text for text in texts]
    return model.require_tokenizer(query.field).encode_bare(whole)


def _frame_all(
    first: int, texts: list[str | list[int]], asked: list[int] | None, query: PoolingQuery, model: ServedModel
) -> list[list[int]]:
    places = [f"{query.field}[{first + at}]" for at in range(len(texts))]
    if given := [ids for ids in texts if not isinstance(ids, str)]:
        return [_fit(place, [ids], 0, query, model)[0] for place, ids in zip(places, given, strict=True)]
    tokenizer, framed = model.require_tokenizer(query.field), []
    for place, ids in zip(places, _tokenize(list(map(str, texts)), query, model, asked is None), strict=True):
        if asked is None:
            (ids,) = _fit(place, [ids], len(tokenizer.prefix + tokenizer.suffix), query, model)
            framed.append(tokenizer.prefix + ids + tokenizer.suffix)
            continue
        pair = iter(
            _fit(place, [asked, ids[: query.document_tokens]], len(tokenizer.pair_frame) - 2, query, model)
        )
        framed.append([])
        for token, kind in tokenizer.pair_frame:  # models/encoder.py says how a token carries its type.
            shift = min(kind, model.info.token_types - 1) * model.info.vocab_size
            framed[-1] += [each + shift for each in (next(pair) if token is None else [token])]
    return framed


def _fit(
    place: str, parts: list[list[int]], around: int, query: PoolingQuery, model: ServedModel
) -> list[list[int]]:
    """One text, or a query and a document, with room for so many tokens around them."""
    length, room = sum(map(len, parts)), model.info.context_length - around
    if length + around == 0:
        raise invalid(place, "has no tokens")
    if length <= room:
        return parts
    if not query.truncate or room < len(parts):
        together = " with the query" if len(parts) > 1 else ""
        problem = f"has {length + around} tokens{together}; the limit is {room + around}"
        raise invalid(place, f"{problem}: shorten it, or set ", FieldPath("truncate"))
    if len(parts) == 1:
        return [parts[0][:room]]
    shorter = min(*map(len, parts), room // 2)
    kept = (room - shorter, shorter) if len(parts[0]) > len(parts[1]) else (shorter, room - shorter)
    return [part[:count] for part, count in zip(parts, kept, strict=True)]
