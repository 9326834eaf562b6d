"""POST /v1/chat/completions."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from .. import limits
from ..errors import invalid
from ..generation.call import Call
from ..generation.model import ServedModel
from ..generation.query import Query
from ..text.conversation import Chat, Message, Tool, ToolCall, join_parts
from . import chats
from .api import finish_reason
from .bodies import Fields, Integer, Many
from .chats import ChatFields, Content, Grammar
from .openai import Completion


class CustomFormat(Fields):
    grammar: Grammar = Grammar()


class Function(Fields):
    """A function or a custom tool, as a tool declares it, a message calls it or tool_choice names it."""

    name: str = ""
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False
    arguments: str = ""
    format: CustomFormat = CustomFormat()
    input: str = ""


class ToolItem(Fields):
    type: Literal["function", "custom"] = "function"
    function: Function = Function()
    custom: Function = Function()
    id: str = ""

    @property
    def name(self) -> str:
        return (self.custom if self.type == "custom" else self.function).name

    def tool(self) -> Tool:
        if self.type == "custom":
            return chats.custom_tool(self.name, self.custom.description, self.custom.format.grammar)
        function = self.function
        return chats.function_tool(self.name, function.description, function.parameters, function.strict)

    def call(self) -> ToolCall:
        if self.type == "custom":
            return ToolCall(self.id, self.name, chats.custom_arguments(self.custom.input))
        return ToolCall(self.id, self.name, self.function.arguments or "{}")


class ChatMessage(Fields):
    unsupported: ClassVar = {"audio": (), "function_call": ()}

    role: str
    name: str = ""
    content: Content = ()
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Many[ToolItem] = Field(default_factory=list, max_length=limits.TOOL_CALLS)
    tool_call_id: str = ""

    def message(self) -> Message:
        content, images = join_parts(self.content)
        return Message(
            role="system" if self.role == "developer" else self.role,
            content="\n".join(filter(None, (content, self.refusal))),
            tool_calls=[item.call() for item in self.tool_calls],
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning or self.reasoning_content,
            name=self.name,
            images=images,
        )


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Many[ToolItem]


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    function: Function = Function()
    custom: Function = Function()
    allowed_tools: AllowedTools | None = None


class ChatCompletion(ChatFields, Completion):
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
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    names: ClassVar = {
        **Completion.names,
        "chat": "messages",
        "chat.": "",
        "chat.template_arguments": "chat_template_kwargs",
        "chat.thinking": "reasoning_effort",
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
    tools: Many[ToolItem] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(chats.typed)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Integer = 0
    reasoning_effort: str = ""
    max_reasoning_tokens: Annotated[Integer, Field(ge=0)] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    add_special_tokens: bool = False  # The template adds them.

    def queries(self, model: ServedModel) -> Sequence[Query]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        if self.logprob_token_ids and not self.logprobs:
            raise invalid("logprob_token_ids", "needs logprobs to be true")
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
        chat = self.chat([message.message() for message in self.messages])
        chat.continue_final_message = self.continue_final_message
        chat.single_tool_call = not self.parallel_tool_calls
        chat.reasoning_effort, chat.max_reasoning_tokens = self.reasoning_effort, self.max_reasoning_tokens
        for index, item in enumerate(self.tools):
            if item.type == "custom":
                self.places[f"chat.tools[{index}]"] = f"tools[{index}].custom"
        tools, choice = [item.tool() for item in self.tools], self.tool_choice
        if choice.type == "allowed_tools":
            if choice.allowed_tools is None:
                raise invalid("tool_choice.allowed_tools", "is missing")
            allowed = [item.name for item in choice.allowed_tools.tools]
            chats.offer_tools(chat, tools, choice.allowed_tools.mode, allowed)
        elif choice.type in ("function", "custom"):
            if not (name := (choice.custom if choice.type == "custom" else choice.function).name):
                raise invalid(f"tool_choice.{choice.type}.name", "is missing")
            chats.offer_tools(chat, tools, "required", [name])
            chat.single_tool_call = True
        else:
            chats.offer_tools(chat, tools, choice.type)
        return chat

    def beside_choices(self, call: Call) -> dict[str, Any]:
        return {"prompt_token_ids": call.request.prompt} if self.return_token_ids and call.request else {}

    async def choice(self, index: int, call: Call, model: ServedModel) -> AsyncIterator[dict[str, Any]]:
        if self.stream:  # By itself, or OpenAI's Python client would count this chunk's logprobs twice.
            opening = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        message: dict[str, Any] = {} if self.stream else {"role": "assistant"}
        pieces: list[str] = []
        thought: list[str] = []
        logprobs: list[bytes] = []  # Encoded as they come: all at once, they would hold up the event loop.
        token_ids: list[int] = []
        tool_calls = 0
        async for delta in call:
            pieces.append(delta.text)
            thought.append(delta.reasoning)
            token_ids += delta.token_ids
            logprobs += (to_json(chats.logprob(entry)) for entry in delta.logprobs)
            for tool_call in delta.tool_calls:
                position = {"index": tool_calls} if self.stream else {}
                message.setdefault("tool_calls", []).append(position | self._tool_call(tool_call))
                tool_calls += 1
            if self.stream or delta.finish:
                message["content"] = "".join(pieces) or (None if tool_calls else "")
                if reasoning := "".join(thought):  # Clients know it under one name or the other.
                    message["reasoning"] = message["reasoning_content"] = reasoning
                yield {
                    "index": index,
                    "delta" if self.stream else "message": message,
                    "logprobs": b'{"content":[%b]}' % b",".join(logprobs) if self.logprobs else None,
                    "finish_reason": finish_reason(delta.finish),
                    **({"token_ids": token_ids} if self.return_token_ids else {}),
                }
                message, pieces, thought, logprobs, token_ids = {}, [], [], [], []

    def _tool_call(self, call: ToolCall) -> dict[str, Any]:
        if any(item.type == "custom" and item.name == call.name for item in self.tools):
            custom = {"name": call.name, "input": chats.custom_input(call)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments_json}
        return {"id": call.id, "type": "function", "function": function}
