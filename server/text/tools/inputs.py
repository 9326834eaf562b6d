"""Checks a chat's tools and earlier calls, and gives them the shapes that templates expect."""

import re
from typing import Any

from ... import limits
from ...errors import FieldPath, invalid, quote
from ..conversation import Chat, Message, Tool, ToolCall
from ..json_text import read_object
from .formats import NAME

_NAME = re.compile(NAME)


def check_tools(chat: Chat) -> None:
    limits.check_count("chat.tools", chat.tools, limits.TOOLS)
    size = sum(len(f"{t.name}{t.description}{t.parameters_json_schema}".encode()) for t in chat.tools)
    limits.check_bytes("chat.tools", size, limits.SCHEMA_BYTES)
    names = set()
    for index, tool in enumerate(chat.tools):
        _check_name(f"chat.tools[{index}].name", tool.name)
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
        _check_name(f"{field}.tool_calls[{index}].name", call.name)
        limits.check_bytes(f"{field}.tool_calls[{index}].id", len(call.id.encode()), limits.ID_BYTES)


def _check_name(field: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise invalid(field, f"is {quote(name)}; it must be 1 to 128 ASCII letters, digits and _.:/-")


def parameters(index: int, tool: Tool) -> dict[str, Any]:
    if not tool.parameters_json_schema:
        return {"type": "object", "properties": {}}
    field = f"chat.tools[{index}].parameters_json_schema"
    schema = read_object(field, tool.parameters_json_schema)
    if schema.get("type", "object") != "object":
        raise invalid(field, 'must have the type "object", with a property for each argument')
    return schema


def template_tool(index: int, tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": parameters(index, tool)}
    return {"type": "function", "function": function}


def template_call(field: str, call: ToolCall) -> dict[str, Any]:
    arguments = read_object(f"{field}.arguments_json", call.arguments_json or "{}")
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
