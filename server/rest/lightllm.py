"""LightLLM's POST /generate and POST /generate_stream."""

from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import zip_longest
from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator, model_validator
from pydantic_core import PydanticCustomError, to_json

from ..errors import CallError, invalid
from ..generation.call import Call
from ..generation.model import ServedModel
from ..generation.query import ID_HEADER, Query
from ..text.constraints.kinds import JsonSchema, Regex
from ..text.detokenizer import Detokenizer
from .api import Api, finish_reason, finite
from .bodies import Integer, OneOrMany, Unsupported
from .common_fields import CommonFields, Prompt, seed_of
from .reply import Reply


def _read_stop(stop: Any) -> str | int:
    match stop:
        case str():
            return stop
        case [int(token)]:
            return token
    raise PydanticCustomError("stop", "must be a string, or a list of one token id")


class Parameters(CommonFields):
    unsupported: ClassVar = {
        **CommonFields.unsupported,
        "exponential_decay_length_penalty": ([1, 1],),
        "input_penalty": (False,),
        "print_eos_token": (False,),
        "response_format": ({"type": "text"},),
        "stop": ([], ""),
    }

    do_sample: bool = False
    max_new_tokens: Annotated[Integer, Field(ge=1)] = 16
    min_new_tokens: Integer = 1
    stop_sequences: OneOrMany[Annotated[str | int, PlainValidator(_read_stop)]] = Field(default_factory=list)
    regular_constraint: str = ""
    guided_json: str | dict[str, Any] = ""
    return_details: bool = False
    input_penalty: bool | None = None

    def queries(self, prompt: str | list[int]) -> Sequence[Query]:
        if self.input_penalty is False and self.repetition_penalty not in (None, 1):
            raise invalid(
                "parameters.input_penalty", "cannot be false, as repetition_penalty counts the prompt"
            )
        query = self.query(self.source(prompt))
        query.max_new_tokens = self.max_new_tokens
        query.min_new_tokens = max(self.min_new_tokens - 1, 0)  # LightLLM counts the EOS.
        query.stop_strings = [stop for stop in self.stop_sequences if stop and isinstance(stop, str)]
        query.stop_ids = [*query.stop_ids, *(stop for stop in self.stop_sequences if isinstance(stop, int))]
        query.logprobs = self.return_details

        if self.regular_constraint and self.guided_json:
            raise invalid("parameters.guided_json", "cannot be used with regular_constraint")
        if self.regular_constraint:
            query.constraint = Regex(self.regular_constraint)
        elif schema := self.guided_json:
            query.constraint = JsonSchema(schema if isinstance(schema, str) else to_json(schema).decode())

        sampling = query.sampling
        if self.seed == -1:  # LightLLM's "none"
            sampling.seed = None
        if self.do_sample:
            sampling.seed = seed_of(query)  # A seed turns sampling on, whatever the checkpoint's default.
        else:
            sampling.temperature, sampling.top_p, sampling.top_k = 0, None, None
        return self.repeat([query])


class Generate(Api):
    unsupported: ClassVar[Unsupported] = {"multimodal_params": ({}, {"images": []})}
    names: ClassVar = {
        **{name: f"parameters.{name}" for name in Parameters.model_fields},
        "prompt": "inputs",
        "tokens": "inputs",
        "sampling.": "parameters.",
        "stopping.": "parameters.",
        "stopping.strings": "parameters.stop_sequences",
        "stopping.token_ids": "parameters.stop_sequences",
        "constraint.regex": "parameters.regular_constraint",
        "constraint.json_schema": "parameters.guided_json",
        "request_id": ID_HEADER,
        "keep_last_prompt_tokens": "parameters.truncate_prompt_tokens",
    }

    inputs: Prompt
    parameters: Parameters = Parameters()

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced(cls, fields: Any) -> Any:
        """As unknown fields, a salt or a constraint would be dropped in silence."""
        for name in Parameters.model_fields if isinstance(fields, dict) else ():
            if fields.get(name) is not None:
                problem = "is at the top of the body: move it into parameters"
                raise PydanticCustomError("unsupported", problem, {"field": name})
        return fields

    @property
    def streams(self) -> bool:
        return False

    @classmethod
    def describe(cls, error: CallError, places: Mapping[str, str]) -> dict[str, Any]:
        content = super().describe(error, places)
        return content | {"message": content["error"]["message"]}  # where LightLLM's users look for it

    def queries(self, model: ServedModel) -> Sequence[Query]:
        model.require_tokenizer("inputs")
        return self.parameters.queries(self.inputs)

    async def answer(self, calls: Sequence[Call], model: ServedModel, request_id: str, reply: Reply) -> None:
        texts = []
        each: dict[str, list[Any]] = {"count_output_tokens": [], "finish_reason": []}
        for call in calls:
            if self.parameters.return_details:
                events = [event async for event in self._tokens(call, model)]
                tokens, reason = [token for token, _ in events], events[-1][1]
                each.setdefault("tokens", []).append(tokens)
                texts.append("".join(token["text"] for token in tokens))
            else:
                deltas = [delta async for delta in call]
                reason = finish_reason(deltas[-1].finish)
                texts.append("".join(delta.text for delta in deltas))
            each["count_output_tokens"].append(call.usage.generated_tokens)
            each["finish_reason"].append(reason)
        content = {"generated_text": texts, "prompt_tokens": calls[0].usage.prompt_tokens}
        content |= each if len(calls) > 1 else {name: values[0] for name, values in each.items()}
        await reply.json(to_json(content))

    async def _tokens(
        self, call: Call, model: ServedModel
    ) -> AsyncIterator[tuple[dict[str, Any], str | None]]:
        """Splits deltas into tokens, and gives the last one its finish reason.

        A token takes the text that it spells, as far as that has been released. Text that is held back as
        the possible start of a stop string goes to a later token.
        """
        tokenizer = model.require_tokenizer("inputs")
        context = call.request.prompt if call.request and not model.info.encoder_decoder else ()
        detokenizer = Detokenizer(tokenizer, not self.parameters.skip_special_tokens, context)
        plain = tokenizer.spellings(keep_special=False)
        waiting: deque[tuple[int | None, float | None]] = deque()
        text, owed, count = "", 0, 0  # released and not yet sent; spelt and not yet sent; tokens sent
        async for delta in call:
            text += delta.text
            waiting.extend(zip_longest(delta.token_ids, (finite(e.logprob) for e in delta.logprobs)))
            if delta.finish is None and call.aborting:
                continue  # It has met a stop string, and the finish that belongs to this token is on its way.
            if delta.finish is not None and not waiting:
                waiting.append((None, None))  # It was aborted between two tokens.
            while waiting:
                token, logprob = waiting.popleft()
                if token is not None:
                    owed += len(detokenizer.add([token]))
                    count += 1
                finish = None if waiting else delta.finish
                piece = text if finish else text[:owed]
                text, owed = text[len(piece) :], owed - len(piece)
                details = {
                    "id": token,
                    "text": piece,
                    "logprob": logprob,
                    "special": token is not None and not plain[token],
                    "count_output_tokens": count,
                    "prompt_tokens": call.usage.prompt_tokens,
                }
                yield details, finish_reason(finish)


class GenerateStream(Generate):
    @property
    def streams(self) -> bool:
        return True

    def queries(self, model: ServedModel) -> Sequence[Query]:
        if self.parameters.n > 1:
            raise invalid("parameters.n", "must be 1 in a stream, whose events do not say whose they are")
        return super().queries(model)

    async def answer(self, calls: Sequence[Call], model: ServedModel, request_id: str, reply: Reply) -> None:
        await reply.open_stream()
        async for token, reason in self._tokens(calls[0], model):
            ending = {"finished": reason is not None, "finish_reason": reason}
            content = {"token": token, "generated_text": None, **ending, "details": None}
            await reply.event(to_json(content), prefix=b"data:")
        await reply.close_stream()
