"""What OpenAI's two kinds of completion share: most of the request, and all that surrounds the choices."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import to_json

from ..errors import invalid
from ..generation.call import Call
from ..generation.model import ServedModel
from ..generation.query import ID_HEADER, Query, Text, Tokens
from ..text.constraints.kinds import JsonSchema
from ..text.conversation import Chat
from .api import Api
from .bodies import Fields, Integer, Many, OneOrMany, TokenId
from .chats import ANY_OBJECT, NamedSchema
from .common_fields import CommonFields
from .reply import Reply
from .structured_outputs import StructuredOutputs


class StreamOptions(Fields):
    include_usage: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> JsonSchema | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return JsonSchema(ANY_OBJECT)
        return (self.json_schema or NamedSchema()).constraint("response_format.json_schema")


class Completion(CommonFields, Api):
    unsupported: ClassVar = {
        **{
            name: neutral
            for name, neutral in CommonFields.unsupported.items()
            if name != "structured_outputs"
        },
        "guided_json": (),
    }
    names: ClassVar = {
        "sampling.": "",
        "output.": "",
        "stopping.": "",
        "stopping.strings": "stop",
        "stopping.token_ids": "stop_token_ids",
        "stopping.min_new_tokens": "min_tokens",
        "max_new_tokens": "max_tokens",
        "constraint.json_schema": "response_format",
        "constraint.regex": "structured_outputs.regex",
        "constraint.choices": "structured_outputs.choice",
        "constraint.lark_grammar": "structured_outputs.grammar",
        "request_id": ID_HEADER,
        "keep_last_prompt_tokens": "truncate_prompt_tokens",
    }
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    model: str = ""
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    min_tokens: Integer = 0
    stop: OneOrMany[str] = Field(default_factory=list)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    logprob_token_ids: Many[TokenId] = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def streams(self) -> bool:
        return self.stream

    def query(self, source: Text | Chat | Tokens) -> Query:
        query = super().query(source)
        query.model = self.model
        newer = self.max_completion_tokens
        query.max_new_tokens = self.max_tokens if newer is None else newer
        query.min_new_tokens = self.min_tokens
        query.stop_strings = self.stop
        query.logprob_token_ids = self.logprob_token_ids
        query.constraint = self.response_format.constraint() if self.response_format else None
        if self.structured_outputs is not None:
            if query.constraint is not None:
                raise invalid("structured_outputs", "cannot be used with response_format: remove one")
            query.constraint = self.structured_outputs.constraint()
            self.places["constraint.json_schema"] = "structured_outputs.json"
        return query

    def beside_choices(self, call: Call) -> dict[str, Any]:
        """More fields for a whole response, or for the first chunk of each choice."""
        return {}

    @abstractmethod
    def choice(self, index: int, call: Call, model: ServedModel) -> AsyncIterator[dict[str, Any]]:
        """Yields a stream's choice in parts, and any other once, whole."""

    async def answer(self, calls: Sequence[Call], model: ServedModel, request_id: str, reply: Reply) -> None:
        envelope = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }
        # Choices are encoded one by one, since a batch's logprobs all at once would hold up the event loop.
        head, first_head = (
            to_json(envelope | more).removesuffix(b"}") + b',"choices":['
            for more in ({}, self.beside_choices(calls[0]))
        )
        tail = b'],"usage":null}' if self.stream_options.include_usage else b"]}"
        wholes = [b""] * len(calls)

        async def relay(index: int, call: Call) -> None:
            start = first_head
            async for part in self.choice(index, call, model):
                if self.stream:
                    await reply.event(start + _encode(part) + tail)
                    start = head
                else:
                    wholes[index] = _encode(part)

        if self.stream:
            await reply.open_stream()
        await _together(relay(index, call) for index, call in enumerate(calls))
        usage = b'],"usage":' + to_json(self._usage(calls)) + b"}"
        if not self.stream:
            return await reply.json(first_head + b",".join(wholes) + usage)
        if self.stream_options.include_usage:
            await reply.event(head + usage)
        await reply.event(b"[DONE]")
        await reply.close_stream()

    def _usage(self, calls: Sequence[Call]) -> dict[str, Any]:
        prompts = [call.usage for call in calls[:: self.n]]  # A prompt counts once, whatever n is.
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(call.usage.generated_tokens for call in calls)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_prompt_tokens for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(c.usage.reasoning_tokens for c in calls)},
        }


def _encode(choice: dict[str, Any]) -> bytes:
    """Its logprobs may be JSON already."""
    if not isinstance(choice.get("logprobs"), bytes):
        return to_json(choice)
    return b'%b,"logprobs":%b}' % (to_json(choice, exclude={"logprobs"})[:-1], choice["logprobs"])


async def _together(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first error ends the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in work:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
