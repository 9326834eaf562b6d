"""The JSON Schemas that a query enforces: the part of each that goes into its grammar, and the check of its
finished answer against the whole."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...errors import CallError, Code, quote
from .. import tools
from ..conversation import Chat, ToolCall
from ..json_text import read_object
from . import loosening
from .kinds import Constraint, JsonSchema
from .objects import Schema


class Enforced(NamedTuple):
    field: str
    loose: str  # for the grammar
    exact: str  # empty, if the grammar leaves nothing to validate


def split(
    constraint: Constraint | None, chat: Chat | None, field: str, json_arguments: bool
) -> tuple[Constraint | None, Chat | None, dict[str, Enforced]]:
    """Returns the query with loose schemas, and those by their tool's name. The answer's own has none.

    Only arguments that are written as JSON can have a grammar that says all that their schema does.
    """
    found = {}
    if isinstance(constraint, JsonSchema):
        found[""] = _split(field, read_object(field, constraint.text), exact=True)
        constraint = JsonSchema(found[""].loose)
    if chat is not None and chat.tools:
        offered = list(chat.tools)
        for index, tool in enumerate(offered):
            if chat.allows(tool) and (tool.strict or chat.require_tool_call or constraint is not None):
                place = f"chat.tools[{index}].parameters_json_schema"
                found[tool.name] = _split(place, tools.parameters(index, tool), json_arguments)
                offered[index] = replace(tool, parameters_json_schema=found[tool.name].loose)
        chat = replace(chat, tools=offered)
    return constraint, chat, found


def _split(field: str, schema: Schema, exact: bool) -> Enforced:
    loosening.normalize(schema)
    whole = json.dumps(schema)
    exact &= not loosening.loosen(schema)
    return Enforced(field, json.dumps(schema), "" if exact else whole)


class AnswerCheck:
    """Sees one answer, a delta at a time. `find_fault` takes a schema and JSON, and says what is wrong."""

    def __init__(
        self, schemas: Mapping[str, Enforced], find_fault: Callable[[str, str], Awaitable[str]]
    ) -> None:
        self._schemas = schemas
        self._find_fault = find_fault
        self._pieces: list[str] = []
        self._called = False

    async def add(self, text: str, calls: Sequence[ToolCall], whole: bool) -> None:
        """Raises before a bad call is delivered, or once the answer is `whole`."""
        self._pieces.append(text)
        self._called |= bool(calls)
        for call in calls:
            await self._check(call.name, call.arguments_json, f"the call of {quote(call.name)}")
        if whole and not self._called:
            await self._check("", "".join(self._pieces), "the answer")

    async def _check(self, name: str, text: str, what: str) -> None:
        schema = self._schemas.get(name)
        if schema and schema.exact and (fault := await self._find_fault(schema.exact, text)):
            raise CallError(
                Code.ABORTED, f"was not met: {what} {fault}. Another sample may pass", schema.field
            )
