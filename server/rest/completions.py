"""POST /v1/completions."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat, takewhile
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from ..generation import texts
from ..generation.call import Call
from ..generation.delta import TokenLogprob
from ..generation.model import ServedModel
from ..generation.query import Query
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer
from .api import finish_reason, finite
from .bodies import Integer, Many
from .common_fields import CHOICES, Prompt
from .openai import Completion


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


class TextCompletion(Completion):
    unsupported: ClassVar = {
        **Completion.unsupported,
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "suffix": ("",),
        "tools": ([],),
    }
    names: ClassVar = {
        **Completion.names,
        "output.top_logprobs": "logprobs",
        "output.prompt_logprobs": "echo with logprobs",
        "tokens": "prompt",
    }
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    prompt: Annotated[Many[Prompt], Field(max_length=CHOICES), BeforeValidator(_as_batch)]
    max_tokens: Integer | None = 16
    logprobs: Integer | None = None
    echo: bool = False

    def queries(self, model: ServedModel) -> Sequence[Query]:
        if self.echo or self.logprobs is not None:
            model.require_tokenizer("echo" if self.echo else "logprobs")
        queries = [self.query(self.source(prompt)) for prompt in self.prompt]
        if self.logprobs is not None:
            for query in queries:
                query.logprobs, query.top_logprobs, query.prompt_logprobs = True, self.logprobs, self.echo
        return self.repeat(queries)

    @cached_property
    def _echoes(self) -> dict[int, asyncio.Task[tuple[str, list[int] | None]]]:
        """For each prompt, since its choices share the work."""
        return {}

    async def _echo(
        self, prompt: str | list[int], ids: list[int], model: ServedModel
    ) -> tuple[str, list[int] | None]:
        """The prompt's text, and its tokens' offsets if they are needed and the tokenizer knows them."""
        if not isinstance(prompt, str) or len(ids) == self.truncate_prompt_tokens:
            return await texts.detokenize(ids, keep_special=True, model=model), None
        return prompt, None if self.logprobs is None else await texts.offsets(prompt, model)

    async def choice(self, index: int, call: Call, model: ServedModel) -> AsyncIterator[dict[str, Any]]:
        ids = call.request.prompt if call.request else []
        echo, offsets = "", None
        if self.echo and ids:
            if (number := index // self.n) not in self._echoes:
                self._echoes[number] = asyncio.create_task(self._echo(self.prompt[number], ids, model))
            echo, offsets = await self._echoes[number]
        table = None
        if self.logprobs is not None:
            table = _LogprobTable(model.require_tokenizer("logprobs"), ids, not self.skip_special_tokens)
            if self.echo and ids:
                table.begin_with_prompt(echo, offsets)

        pieces = [echo]
        listed: dict[str, list[int]] = {"prompt_token_ids": ids, "token_ids": []}
        async for delta in call:
            pieces.append(delta.text)
            listed["token_ids"] += delta.token_ids
            if table is not None:
                table.add(delta.prompt_logprobs, delta.logprobs)
            if self.stream or delta.finish:
                yield {
                    "index": index,
                    "text": "".join(pieces),
                    "logprobs": table and table.take(),
                    "finish_reason": finish_reason(delta.finish),
                    **(listed if self.return_token_ids else {}),
                }
                pieces, listed = [], {"token_ids": []}


class _LogprobTable:
    """A choice's logprobs, in OpenAI's four columns. An offset is where a token starts in its text."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], keep_special: bool) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        self._output = Detokenizer(tokenizer, keep_special, prompt)
        self._output_offset = 0

    def begin_with_prompt(self, echo: str, offsets: list[int] | None) -> None:
        """`offsets` are the tokenizer's own. Its ids cannot tell which spaces and characters it changed."""
        if offsets is None:
            self._echo_offsets = self._decoded_offsets(echo)
        else:  # Tokens that the tokenizer put first, such as BOS, take no room in the text.
            self._echo_offsets = chain(repeat(0, len(self._prompt) - len(offsets)), offsets)
        self._output_offset = len(echo)
        first = self._tokenizer.spellings(keep_special=True)[self._prompt[0]]
        self._rows.append((_label(first), None, None, next(self._echo_offsets)))  # It has no score.

    def add(self, prompt: Sequence[TokenLogprob], output: Sequence[TokenLogprob]) -> None:
        for entry in prompt:
            self._add_row(entry, next(self._echo_offsets))
        for entry in output:
            self._add_row(entry, self._output_offset)
            self._output_offset += len(self._output.add([entry.token_id]))

    def take(self) -> dict[str, list[Any]]:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _decoded_offsets(self, echo: str) -> Iterator[int]:
        plain, full = self._tokenizer.spellings(keep_special=False), self._tokenizer.spellings(True)
        text = echo.encode()
        unseen = len(list(takewhile(lambda t: not (plain[t] or text.startswith(full[t])), self._prompt)))
        yield from repeat(0, unseen)
        detokenizer, offset = Detokenizer(self._tokenizer, keep_special=True), 0
        for token in self._prompt[unseen:]:
            yield offset
            offset = min(offset + len(detokenizer.add([token])), len(echo))

    def _add_row(self, entry: TokenLogprob, offset: int) -> None:
        top: dict[str, float] = {}
        for candidate in (*entry.top, entry):  # Of two tokens that are spelt alike, the likelier stays.
            top.setdefault(_label(candidate.utf8), finite(candidate.logprob))
        self._rows.append((_label(entry.utf8), finite(entry.logprob), top, offset))


def _label(utf8: bytes) -> str:
    """A token that is part of a character is written as OpenAI writes it, so that keys stay distinct."""
    try:
        return utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)
