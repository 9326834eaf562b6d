"""Checks a chat's tools and earlier calls, and describes the tools, to a template or in its place."""

import json
import re
from collections.abc import Sequence
from typing import Any

from .. import limits
from ..errors import CallError, FieldPath, invalid, quote
from .answers.arguments import write_calls
from .answers.formats import CallFormat
from .answers.markup import NAME
from .conversation import Chat, Message, Tool, ToolCall
from .json_text import read_object

_NAME = re.compile(NAME)
_DESCRIPTION = """# Tools

You can call these tools. Each has a JSON Schema for its arguments.

<tools>
{tools}
</tools>

To call one, write its name and its arguments in exactly this form, and wait for the result:

{example}"""


def check_tools(chat: Chat) -> None:
    limits.check_count("chat.tools", chat.tools, limits.TOOLS)
    size = sum(len(f"{t.name}{t.description}{t.parameters_json_schema}".encode()) for t in chat.tools)
    limits.check_bytes("chat.tools", size, limits.SCHEMA_BYTES)
    names = set()
    for index, tool in enumerate(chat.tools):
        if not _NAME.fullmatch(tool.name):
            problem = f"is {quote(tool.name)}; it must be 1 to 128 ASCII letters, digits and _.:/-"
            raise invalid(f"chat.tools[{index}].name", problem)
        if tool.name in names:
            raise invalid(f"chat.tools[{index}].name", f"is {quote(tool.name)} again; names must differ")
        names.add(tool.name)
    limits.check_count("chat.allowed_tools", chat.allowed_tools, limits.TOOLS)
    for name in chat.allowed_tools:
        if name not in names:
            raise invalid("chat.allowed_tools", f"names {quote(name)}, which is not a tool")
    if chat.require_tool_call:
        if not names:
            raise invalid("chat.require_tool_call", "needs at least one of ", FieldPath("chat.tools"))
        if chat.continue_final_message:
            raise invalid(
                "chat.require_tool_call", "needs a new turn: unset ", FieldPath("chat.continue_final_message")
            )


def check_calls(field: str, message: Message) -> None:
    limits.check_bytes(f"{field}.tool_call_id", len(message.tool_call_id.encode()), limits.ID_BYTES)
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{field}.tool_calls", "belongs in an assistant message")
    for index, call in enumerate(message.tool_calls):
        limits.check_bytes(f"{field}.tool_calls[{index}].name", len(call.name.encode()), limits.ID_BYTES)
        limits.check_bytes(f"{field}.tool_calls[{index}].id", len(call.id.encode()), limits.ID_BYTES)


def parameters(index: int, tool: Tool) -> dict[str, Any]:
    if not tool.parameters_json_schema:
        return {"type": "object", "properties": {}}
    field = f"chat.tools[{index}].parameters_json_schema"
    schema = read_object(field, tool.parameters_json_schema)
    if schema.get("type", "object") != "object":
        raise invalid(field, 'must have the type "object", with a property for each argument')
    return schema


def for_template(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    functions = (
        {"name": tool.name, "description": tool.description, "parameters": parameters(index, tool)}
        for index, tool in enumerate(tools)
    )
    return [{"type": "function", "function": function} for function in functions]


def describe(tools: list[dict[str, Any]], format: CallFormat) -> str:
    """Takes what `for_template` gives."""
    lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return _DESCRIPTION.format(
        tools=lines, example=write_calls(format, [("tool_name", {"argument": "value"})])
    )


def earlier_arguments(call: ToolCall) -> dict[str, Any]:
    """Clients store calls that were cut off, and one of those must not block every later turn."""
    try:
        return read_object("arguments_json", call.arguments_json or "{}")
    except CallError:
        return {"unparsed_arguments": call.arguments_json}
