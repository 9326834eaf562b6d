"""The fields that every API's requests have in common, and the queries that they make."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError

from ..errors import invalid
from ..generation.query import Query, SamplingChoices, Text, Tokens
from ..text.conversation import Chat
from .bodies import Fields, Integer, Many, TokenId

CHOICES = 256  # in one request: prompts times n

_IDS = TypeAdapter[list[int]](Many[TokenId])


def _read_prompt(value: Any) -> str | list[int]:
    try:
        return value if isinstance(value, str) else _IDS.validate_python(value)
    except ValidationError:
        raise PydanticCustomError("prompt", "must be a string or a list of token ids") from None


Prompt = Annotated[str | list[int], PlainValidator(_read_prompt)]
Priority = Annotated[int, Field(gt=-(1 << 31), lt=1 << 31)]


class CommonFields(Fields):
    unsupported: ClassVar = {
        "allowed_token_ids": ([],),
        "bad_words": ([],),
        "ebnf": ("",),
        "grammar": ("",),
        "guided_choice": (),
        "guided_grammar": ("",),
        "guided_regex": (),
        "include_stop_str_in_output": (False,),
        "json_schema": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "no_repeat_ngram_size": (0,),
        "num_beams": (1,),
        "regex": ("",),
        "structural_tag": (),
        "structured_outputs": (),
        "typical_p": (1,),
        "use_beam_search": (False,),
    }

    n: Annotated[int, Field(ge=1, le=CHOICES)] = 1
    best_of: Integer | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Integer | None = None
    logit_bias: dict[Integer, float] = Field(default_factory=dict, fail_fast=True)
    stop_token_ids: Many[TokenId] = Field(default_factory=list)
    ignore_eos: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Integer | None = None
    cache_salt: str = ""
    priority: Priority = 0

    def source(self, prompt: str | list[int]) -> Text | Tokens:
        return Text(prompt, self.add_special_tokens) if isinstance(prompt, str) else Tokens(prompt)

    def query(self, source: Text | Chat | Tokens) -> Query:
        greedy = self.top_p == 0  # OpenAI and Anthropic take it, and keep only the likeliest token.
        return Query(
            source,
            sampling=SamplingChoices(
                temperature=0 if greedy else self.temperature,
                top_p=None if greedy else self.top_p,
                top_k=0 if self.top_k == -1 else self.top_k,
                min_p=self.min_p,
                repetition_penalty=self.repetition_penalty,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                seed=None if self.seed is None else self.seed % (1 << 64),
                logit_bias=self.logit_bias,
            ),
            stop_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            keep_special_tokens=not self.skip_special_tokens,
            keep_last_prompt_tokens=self.truncate_prompt_tokens,
            cache_salt=self.cache_salt,
            priority=-self.priority,  # As in vLLM, and unlike on gRPC, a lower number goes first.
        )

    def repeat(self, queries: Sequence[Query]) -> Sequence[Query]:
        """Each query n times, with consecutive seeds. A seed also turns sampling on, as n implies."""
        if self.best_of not in (None, self.n):
            raise invalid("best_of", "is not supported unless it equals n: remove it")
        if len(queries) * self.n > CHOICES:
            raise invalid("n", f"times the prompts makes {len(queries) * self.n}; the limit is {CHOICES}")
        if self.n == 1:
            return queries
        return [
            replace(query, sampling=replace(query.sampling, seed=(seed + index) % (1 << 64)))
            for query in queries
            for seed in [seed_of(query)]
            for index in range(self.n)
        ]


def seed_of(query: Query) -> int:
    return secrets.randbits(53) if query.sampling.seed is None else query.sampling.seed
