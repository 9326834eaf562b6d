"""Small conversations that are rendered at start-up, to learn what a chat template does with each part."""

from collections.abc import Sequence
from typing import Any, Protocol

from .conversation import Tool

Turn = dict[str, Any]  # a message, as templates read it

TOOL = Tool(
    "probe_tool",
    "Looks a word up.",
    '{"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}, "required": []}',
)
ARGUMENTS = {"word": "probe_argument"}
THOUGHT = "probe_thought"
QUESTION = {"role": "user", "content": "probe_question"}
ANSWER = {"role": "assistant", "content": "probe_answer"}
CALL_ID = "probe0001"


class Probe(Protocol):
    def __call__(self, turns: Sequence[Turn], tools: Sequence[Tool] = (), /, **arguments: Any) -> str:
        """The prompt that the template renders. Empty, if it raises."""


def exchange(arguments: Any, content: str | None, call_id: str = CALL_ID) -> list[Turn]:
    """A question, a call and its result."""
    call = {"id": call_id, "type": "function", "function": {"name": TOOL.name, "arguments": arguments}}
    result = {"role": "tool", "content": "probe_result", "tool_call_id": call_id}
    return [QUESTION, {"role": "assistant", "content": content, "tool_calls": [call]}, result]
