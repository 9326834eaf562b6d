"""A chat as a caller sends it, not yet validated. The contract in proto/ gives each field's meaning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Tool:
    name: str
    description: str = ""
    parameters_json_schema: str = ""  # empty: it takes no arguments
    strict: bool = False  # its arguments fit the schema even when calling it is the model's choice


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments_json: str


@dataclass(slots=True)
class Message:
    role: str
    content: str
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    reasoning: str = ""
    name: str = ""


@dataclass(slots=True)
class Chat:
    messages: Sequence[Message]
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    allow_special_tokens: bool = False
    shown_schema: str = ""  # a JSON Schema that the model is asked to follow

    thinking: bool | None = None
    reasoning_effort: str = ""
    max_reasoning_tokens: int | None = None

    tools: Sequence[Tool] = ()
    require_tool_call: bool = False
    allowed_tools: Sequence[str] = ()  # empty: all
    single_tool_call: bool = False  # an answer's calls after the first are dropped, or never made if required

    def allows(self, tool: Tool) -> bool:
        return not self.allowed_tools or tool.name in self.allowed_tools
