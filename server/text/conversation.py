"""A chat as a caller sends it, not yet validated. The contract in proto/ gives each field's meaning."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

# Where an image stands in a message's content. No caller can spell it.
IMAGE_MARK = f"{secrets.randbits(128):039}"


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
class Image:
    data: bytes
    place: str  # within its message, such as content[2]


def join_parts(parts: Sequence[str | Image]) -> tuple[str, list[Image]]:
    """A message's content and images. Neighbouring texts are a line each."""
    runs = groupby(parts, lambda part: isinstance(part, str))
    pieces = ("\n".join(map(str, run)) if is_text else IMAGE_MARK * len(list(run)) for is_text, run in runs)
    return "".join(pieces), [part for part in parts if isinstance(part, Image)]


@dataclass(slots=True)
class Message:
    role: str
    content: str
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    reasoning: str = ""
    name: str = ""
    images: Sequence[Image] = ()  # one for each IMAGE_MARK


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

    def images(self) -> dict[str, Image]:
        """In order, by their fields."""
        turns = enumerate(self.messages)
        return {f"chat.messages[{at}].{image.place}": image for at, turn in turns for image in turn.images}

    def allows(self, tool: Tool) -> bool:
        return not self.allowed_tools or tool.name in self.allowed_tools
