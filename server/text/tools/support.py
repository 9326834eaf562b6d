"""What a chat template does with tools. It is learned by rendering, since no checkpoint declares it."""

from collections.abc import Callable

from ...errors import CallError, invalid
from ..conversation import Chat, Message, Tool, ToolCall
from ..tokenizer import Spellings, Tokenizer
from .formats import FORMATS, Format

_TOOL = Tool(
    "probe_tool",
    "Looks a word up.",
    '{"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}, "required": []}',
)
_QUESTION = [Message("user", "Hello")]
_EXCHANGE = [
    *_QUESTION,
    Message("assistant", "", [ToolCall("probe0001", _TOOL.name, '{"word": "probe_argument"}')]),
    Message("tool", "Found.", tool_call_id="probe0001"),
]
_REMEDY = "serve with a --chat-template that does, or leave them out"


class ToolSupport:
    def __init__(self, tokenizer: Tokenizer, render: Callable[[Chat], str]) -> None:
        def probe(messages: list[Message], *tools: Tool) -> str:
            try:
                return render(Chat(messages, tools=tools))
            except CallError:
                return ""

        offer, exchange = probe(_QUESTION, _TOOL), probe(_EXCHANGE, _TOOL)
        self._shows_tools = _TOOL.name in offer
        # By whether there are tools, which makes some checkpoints choose another template.
        self._shows_calls = {True: "probe_argument" in exchange, False: "probe_argument" in probe(_EXCHANGE)}
        self._format = next((format for format in FORMATS if format.sign.search(offer + exchange)), None)

        # Markers that are special tokens have no text, yet calls are found in text.
        self.spellings = Spellings(tokenizer, keep_special=False)
        self.special_markers: dict[str, int] = {}
        for marker in self._format.markers if self._format else ():
            for token in tokenizer.encode(marker, add_special_tokens=False):
                if tokenizer.spell(token, True).strip() == marker.encode() and not self.spellings[token]:
                    self.special_markers[marker] = token
                    self.spellings[token] = marker.encode()

    def require_format(self) -> Format:
        if not self._shows_tools:
            raise ignored_tools()
        if self._format is None:
            raise invalid(
                "chat.tools",
                "needs a template that writes calls in the Hermes/Qwen, Llama 3 or Mistral format, and this "
                f"model's does not: {_REMEDY}",
            )
        return self._format

    def check(self, chat: Chat) -> None:
        if chat.tools:
            self.require_format()
        if not self._shows_calls[bool(chat.tools)]:
            for index, message in enumerate(chat.messages):
                if message.tool_calls:
                    problem = f"would be lost, as the model's template does not show calls: {_REMEDY}"
                    raise invalid(f"chat.messages[{index}].tool_calls", problem)


def ignored_tools() -> CallError:
    return invalid("chat.tools", f"would be ignored, as the model's template does not show them: {_REMEDY}")
