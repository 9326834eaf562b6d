"""POST /v1/chat/completions."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError, to_json

from .. import limits
from ..errors import invalid
from ..generation.call import Call
from ..generation.delta import TokenLogprob
from ..generation.model import ServedModel
from ..generation.query import Query
from ..text.conversation import Chat, Message, Tool, ToolCall
from .api import finish_reason, finite
from .bodies import Fields, Integer, Many
from .openai import Completion


def _read_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text") for part in content if isinstance(part, dict) and part.get("type") == "text"]
    if len(texts) < len(content) or not all(isinstance(text, str) for text in texts):
        raise PydanticCustomError("part", "has a part that is not text; only text is supported")
    return "\n".join(map(str, texts))


class Function(Fields):
    """As a tool declares it, a message calls it or tool_choice names it."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False
    arguments: str = ""


class FunctionItem(Fields):
    type: Literal["function"] = "function"
    function: Function
    id: str = ""


class ChatMessage(Fields):
    unsupported: ClassVar = {"audio": (), "function_call": ()}

    role: str
    content: Annotated[str, BeforeValidator(_read_content)] = ""
    tool_calls: Many[FunctionItem] = Field(default_factory=list, max_length=limits.TOOL_CALLS)
    tool_call_id: str = ""

    def message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        calls = [ToolCall(c.id, c.function.name, c.function.arguments or "{}") for c in self.tool_calls]
        return Message(role, self.content, calls, self.tool_call_id)


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function"]
    function: Function | None = None


def _read_tool_choice(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class ChatCompletion(Completion):
    unsupported: ClassVar = {
        **Completion.unsupported,
        "audio": (),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "prompt_logprobs": (),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    names: ClassVar = {
        **Completion.names,
        "chat": "messages",
        "chat.": "",
        "chat.template_arguments": "chat_template_kwargs",
        "chat.require_tool_call": "tool_choice",
        "chat.allowed_tools": "tool_choice",
        "chat.tools[].name": "tools[].function.name",
        "chat.tools[].parameters_json_schema": "tools[].function.parameters",
        "chat.messages[].tool_calls[].name": "messages[].tool_calls[].function.name",
        "chat.messages[].tool_calls[].arguments_json": "messages[].tool_calls[].function.arguments",
    }
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    messages: Annotated[Many[ChatMessage], Field(max_length=limits.CHAT_MESSAGES)]
    tools: Many[FunctionItem] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_read_tool_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Integer = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    add_special_tokens: bool = False  # The template adds them.

    def queries(self, model: ServedModel) -> Sequence[Query]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise invalid(
                "add_generation_prompt", "must be the opposite of continue_final_message: remove it"
            )
        if self.add_special_tokens:
            raise invalid("add_special_tokens", "is not supported in a chat, whose template adds them")
        chat = self._chat()
        query = self.query(chat)
        query.logprobs, query.top_logprobs = self.logprobs, self.top_logprobs
        if chat.require_tool_call:  # The answer is calls alone, with no text for a format to describe.
            query.constraint = None
        elif (format := self.response_format) and format.type == "json_schema" and format.json_schema:
            chat.shown_schema = format.json_schema.shown()
        return self.repeat([query])

    def _chat(self) -> Chat:
        arguments = self.chat_template_kwargs
        limits.check_bytes("chat_template_kwargs", len(to_json(arguments)), limits.TEMPLATE_ARGUMENT_BYTES)
        chat = Chat([message.message() for message in self.messages], arguments, self.continue_final_message)
        choice = self.tool_choice
        if choice.type == "none":
            return chat
        chat.tools = [_tool(item.function) for item in self.tools]
        chat.single_tool_call = not self.parallel_tool_calls
        chat.require_tool_call = choice.type != "auto"
        if choice.type == "function":
            if choice.function is None or not choice.function.name:
                raise invalid("tool_choice.function.name", "is missing")
            chat.allowed_tools, chat.single_tool_call = [choice.function.name], True
        return chat

    async def choice(self, index: int, call: Call, model: ServedModel) -> AsyncIterator[dict[str, Any]]:
        if self.stream:  # By itself, or OpenAI's Python client would count this chunk's logprobs twice.
            opening = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        message: dict[str, Any] = {} if self.stream else {"role": "assistant"}
        pieces: list[str] = []
        logprobs: list[dict[str, Any]] = []
        tool_calls = 0
        async for delta in call:
            pieces.append(delta.text)
            logprobs += [_logprob(e) | {"top_logprobs": list(map(_logprob, e.top))} for e in delta.logprobs]
            for tool_call in delta.tool_calls:
                position = {"index": tool_calls} if self.stream else {}
                message.setdefault("tool_calls", []).append(position | _tool_call(tool_call))
                tool_calls += 1
            if self.stream or delta.finish:
                message["content"] = "".join(pieces) or (None if tool_calls else "")
                yield {
                    "index": index,
                    "delta" if self.stream else "message": message,
                    "logprobs": {"content": logprobs} if self.logprobs else None,
                    "finish_reason": finish_reason(delta.finish),
                }
                message, pieces, logprobs = {}, [], []


def _tool(function: Function) -> Tool:
    schema = to_json(function.parameters).decode() if function.parameters else ""
    return Tool(function.name, function.description, schema, function.strict)


def _tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments_json}
    return {"id": call.id, "type": "function", "function": function}


def _logprob(entry: TokenLogprob) -> dict[str, Any]:
    return {"token": entry.text, "logprob": finite(entry.logprob), "bytes": list(entry.utf8)}
