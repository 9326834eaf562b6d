"""vLLM's `structured_outputs` field. Unlike `response_format`, it never changes the prompt."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from ..errors import invalid
from ..text.constraints.kinds import Choices, Constraint, JsonSchema, LarkGrammar, Regex
from .bodies import Fields
from .chats import ANY_OBJECT


def _as_text(schema: Any) -> Any:
    return to_json(schema).decode() if isinstance(schema, dict) else schema


class StructuredOutputs(Fields):
    unsupported: ClassVar = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: Annotated[str | None, BeforeValidator(_as_text)] = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, fail_fast=True)
    grammar: str | None = None

    def constraint(self) -> Constraint:
        given: list[Constraint] = []
        if self.json_schema is not None:
            given.append(JsonSchema(self.json_schema))
        if self.json_object:
            given.append(JsonSchema(ANY_OBJECT))
        if self.regex is not None:
            given.append(Regex(self.regex))
        if self.choice is not None:
            given.append(Choices(self.choice))
        if (grammar := self.grammar) is not None:
            given.append(LarkGrammar(grammar))
        if len(given) != 1:
            raise invalid(
                "structured_outputs", "must have exactly one of json, json_object, regex, choice and grammar"
            )
        return given[0]
