"""A request's content blocks and tools, as a chat."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from ... import limits
from ...errors import CallError, ContextLengthError, invalid, quote
from ...generation import texts, validation
from ...generation.call import Call
from ...generation.model import ServedModel
from ...generation.query import Query
from ...text.conversation import Chat, Image, Tool, ToolCall
from .. import chats, statuses
from ..bodies import Fields, Integer, Many
from ..chats import NO_URLS, AgentApi, History, NamedSchema, read_image
from ..reply import Reply
from .events import MessageWriter, signed_thought

# Claude Code starts its system prompt with such a block, which differs on every call and would leave the
# prefix cache nothing to match.
_BILLING = "x-anthropic-billing-header"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_source(source: Any) -> Any:
    """A search result's is only its address."""
    return {"type": "text", "data": source} if isinstance(source, str) else source


class Source(Fields):
    type: str = ""
    data: str = ""
    content: Annotated[Many["Block"], BeforeValidator(_as_blocks)] = Field(default_factory=list)


class Block(Fields):
    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Any = Field(default_factory=dict)
    tool_use_id: str = ""
    is_error: bool = False
    content: Annotated[Many["Block"], BeforeValidator(_as_blocks)] = Field(default_factory=list)
    source: Annotated[Source, BeforeValidator(_as_source)] | None = None
    title: str = ""
    context: str = ""
    tool_name: str = ""

    def as_text(self, place: str) -> str:
        if self.type == "text":
            return self.text
        if self.type == "tool_reference":
            return self.tool_name
        if (
            self.type in ("document", "search_result")
            and self.source
            and self.source.type in ("text", "content")
        ):
            inner = _text(f"{place}.source.content", self.source.content) + _text(
                f"{place}.content", self.content
            )
            return "\n".join(filter(None, (self.title, self.context, self.source.data, inner)))
        raise invalid(place, f"is a block of {quote(self.type)} type, which is not supported here")

    def as_part(self, place: str) -> str | Image:
        if self.type != "image":
            return self.as_text(place)
        if self.source is None or self.source.type != "base64":
            raise invalid(f"{place}.source", f"must be of type base64, as {NO_URLS}")
        return read_image(self.source.data, place.rpartition(".")[2])

    def result(self, place: str) -> list[str | Image]:
        """Templates have no flag for a call that failed."""
        parts = [block.as_part(f"{place}.content[{index}]") for index, block in enumerate(self.content)]
        text = parts[0] if parts and isinstance(parts[0], str) else ""
        if self.is_error and not text.lower().startswith("error"):
            parts[: bool(text)] = [f"Error: {text}"]
        return parts


Blocks = Annotated[Many[Block], BeforeValidator(_as_blocks)]


def _text(place: str, blocks: Sequence[Block]) -> str:
    return "\n".join(block.as_text(f"{place}[{index}]") for index, block in enumerate(blocks))


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    def add_to(self, history: History, place: str) -> None:
        blocks = [(f"{place}.content[{index}]", block) for index, block in enumerate(self.content)]
        if not blocks:
            history.add(place, self.role, "")
        if self.role == "assistant":
            for at, block in blocks:
                if block.type == "tool_use":
                    history.add_call(at, ToolCall(block.id, block.name, to_json(block.input).decode()))
                elif block.type in ("thinking", "redacted_thinking"):  # Only Anthropic can read the second.
                    history.add_thought(place, block.thinking or signed_thought(block.signature))
                else:
                    history.add(place, self.role, block.as_text(at))
            return
        for results, run in groupby(blocks, lambda entry: entry[1].type == "tool_result"):
            if results:
                for at, block in run:
                    history.add(at, "tool", block.result(at), block.tool_use_id)
            else:
                history.add(place, self.role, [block.as_part(at) for at, block in run])


class ToolItem(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)
    input_examples: Many[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False

    def tool(self, place: str) -> Tool:
        if self.type != "custom":
            problem = f"is {quote(self.type)}, which only Anthropic serves: declare it with an input_schema"
            raise invalid(f"{place}.type", problem)
        examples = [f"Example: {to_json(example).decode()}" for example in self.input_examples]
        description = "\n".join([self.description, *examples])
        return chats.function_tool(self.name, description, self.input_schema, self.strict)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[Integer, Field(ge=0)] | None = None
    display: str = ""


class OutputConfig(Fields):
    effort: str = ""
    format: NamedSchema | None = None


class CreateMessage(AgentApi):
    unsupported: ClassVar = {
        **AgentApi.unsupported,
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "response_format": (),
        "thread": (),
    }
    names: ClassVar = {
        **AgentApi.names,
        "chat": "messages",
        ".tool_call_id": ".tool_use_id",
        ".arguments_json": ".input",
        ".parameters_json_schema": ".input_schema",
        "chat.continue_final_message": "the last message's role of assistant",
        "chat.reasoning_effort": "output_config.effort",
        "chat.max_reasoning_tokens": "thinking.budget_tokens",
        "constraint.json_schema": "output_config.format",
        "max_new_tokens": "max_tokens",
        "stopping.strings": "stop_sequences",
    }
    ping = b'event: ping\ndata: {"type":"ping"}'

    messages: Annotated[Many[Turn], Field(max_length=limits.CHAT_MESSAGES)]
    system: Blocks = Field(default_factory=list)
    max_tokens: Integer | None = None
    stop_sequences: Many[str] = Field(default_factory=list)
    tools: Many[ToolItem] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: NamedSchema | None = None  # the format's place while it was in beta

    def queries(self, model: ServedModel) -> Sequence[Query]:
        return [self._query()]

    def _query(self) -> Query:
        chat = self._chat()
        if self.thinking is not None:
            chat.thinking = self.thinking.type != "disabled"
        if chat.thinking is not False:  # Anthropic's effort is the whole answer's, so it may come without.
            chat.reasoning_effort = self.output_config.effort
            chat.max_reasoning_tokens = self.thinking.budget_tokens if self.thinking else None

        choice = self.tool_choice
        self.places.update({f"chat.tools[{index}]": f"tools[{index}]" for index in range(len(self.tools))})
        tools = [item.tool(f"tools[{index}]") for index, item in enumerate(self.tools)]
        mode = "required" if choice.type in ("any", "tool") else choice.type
        chats.offer_tools(chat, tools, mode, [choice.name] if choice.type == "tool" else None)
        chat.single_tool_call = choice.disable_parallel_tool_use or choice.type == "tool"

        query = self.chat_query(chat, self.max_tokens)
        query.stop_strings = self.stop_sequences
        if (format := self.output_config.format or self.output_format) and not chat.require_tool_call:
            query.constraint, chat.shown_schema = format.constraint("output_config.format"), format.shown()
        return query

    def _chat(self) -> Chat:
        history = History(self.places)
        system = [block.as_text(f"system[{index}]") for index, block in enumerate(self.system)]
        if text := "\n".join(text for text in system if not text.startswith(_BILLING)):
            history.add("system", "system", text)
        for index, turn in enumerate(self.messages):
            turn.add_to(history, f"messages[{index}]")
        messages = history.messages()
        # A last message of the assistant's is the start of the answer.
        begun = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        if begun and not messages[-1].content and not messages[-1].reasoning:
            return self.chat(messages[:-1])
        chat = self.chat(messages)
        chat.continue_final_message = begun and bool(messages[-1].content)
        return chat

    async def answer(self, calls: Sequence[Call], model: ServedModel, request_id: str, reply: Reply) -> None:
        reply.headers["request-id"] = request_id
        hidden = self.thinking is not None and self.thinking.display == "omitted"
        writer = MessageWriter({"id": f"msg_{request_id}", "model": model.name}, reply, self.stream, hidden)
        await writer.write(calls[0], self.max_tokens)

    @classmethod
    def describe(cls, error: CallError, places: Mapping[str, str]) -> dict[str, Any]:
        message = super().describe(error, places)["error"]["message"]
        if isinstance(error, ContextLengthError):  # At these words, Claude Code compacts its history.
            message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {message}"
        kind = _ERROR_TYPES.get(statuses.status_of(error), "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    @classmethod
    async def interrupt(cls, error: dict[str, Any], reply: Reply) -> None:
        await reply.named_event(error)


class CountTokens(CreateMessage):
    generates = False

    def queries(self, model: ServedModel) -> Sequence[Query]:
        return []

    async def answer(self, calls: Sequence[Call], model: ServedModel, request_id: str, reply: Reply) -> None:
        query = self._query()
        validation.check_query(query, model)
        assert query.chat is not None
        await reply.json(to_json({"input_tokens": len(await texts.tokenize(query.chat, model))}))
