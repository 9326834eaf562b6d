"""A request's items and tools, as a chat."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from ... import limits
from ...errors import CallError, invalid, quote
from ...generation.call import Call
from ...generation.model import ServedModel
from ...generation.query import Query
from ...text.constraints.kinds import JsonSchema
from ...text.conversation import Chat, Tool, ToolCall
from .. import chats
from ..bodies import Fields, Integer, Many
from ..chats import AgentApi, Content, Grammar, History, NamedSchema
from ..reply import Reply
from .events import Declared, ResponseWriter

# How the types of the tools that OpenAI itself would run begin. Agents offer them without being asked to.
_HOSTED = (
    "clock",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "tool_search",
    "video",
    "web_search",
)
_ECHOED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


class Named(Fields):
    type: str = "function"
    name: str = ""
    namespace: str = ""

    @property
    def shown_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class ToolItem(Named):
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False
    format: Grammar = Grammar()
    tools: Many["ToolItem"] = Field(default_factory=list)  # a namespace's

    def tool(self) -> Tool:
        if self.type == "custom":
            return chats.custom_tool(self.shown_name, self.description, self.format)
        return chats.function_tool(self.shown_name, self.description, self.parameters, self.strict)


class ToolChoice(Named):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Named] = Field(default_factory=list)


class Item(Named):
    type: str = ""
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Content = ()
    summary: Content = ()
    call_id: str = ""
    arguments: str = ""
    input: str = ""
    output: Content = ()
    tools: Many[ToolItem] = Field(default_factory=list)

    def add_to(self, history: History, place: str) -> None:
        match self.type:
            case "message" | "" if self.role:
                history.add(place, "system" if self.role == "developer" else self.role, self.content)
            case "reasoning":
                texts = (
                    "\n".join(p for p in parts if isinstance(p, str))
                    for parts in (self.content, self.summary)
                )
                history.add_thought(place, next(filter(None, texts), ""))
            case "function_call":
                history.add_call(place, ToolCall(self.call_id, self.shown_name, self.arguments or "{}"))
            case "custom_tool_call":
                history.add_call(
                    place, ToolCall(self.call_id, self.shown_name, chats.custom_arguments(self.input))
                )
            case "function_call_output" | "custom_tool_call_output":
                history.add(place, "tool", self.output, self.call_id)
            case "additional_tools":
                pass  # They join the request's own.
            case "message" | "":
                raise invalid(f"{place}.role", "is missing")
            case "item_reference":
                raise invalid(
                    place, "refers to a stored item, and this server stores none: send the item itself"
                )
            case other:
                raise invalid(
                    f"{place}.type", f"is {quote(other)}, which the model cannot be shown: remove the item"
                )


class Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Fields):
    format: Format = Format()


class Reasoning(Fields):
    effort: str = ""


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class CreateResponse(AgentApi):
    unsupported: ClassVar = {
        **AgentApi.unsupported,
        "background": (False,),
        "conversation": (),
        "moderation": (),
        "previous_response_id": ("",),
        "prompt": (),
        "response_format": (),
    }
    names: ClassVar = {
        **AgentApi.names,
        "chat": "input",
        "chat.messages": "input",
        ".tool_call_id": ".call_id",
        ".id": ".call_id",
        ".arguments_json": ".arguments",
        ".parameters_json_schema": ".parameters",
        "chat.thinking": "reasoning.effort",
        "chat.reasoning_effort": "reasoning.effort",
        "constraint.json_schema": "text.format",
        "max_new_tokens": "max_output_tokens",
    }

    input: Annotated[Many[Item], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str = ""
    tools: Many[ToolItem] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(chats.typed)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    max_output_tokens: Integer | None = None
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Many[str] = Field(default_factory=list)
    top_logprobs: Integer = 0

    _declared: dict[str, Declared] = PrivateAttr(default_factory=dict)
    _echo: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_settings(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A response repeats these, as the caller wrote them."""
        body = validate(fields)
        body._echo = {
            name: unset if fields.get(name) is None else fields[name] for name, unset in _ECHOED.items()
        }
        return body

    def queries(self, model: ServedModel) -> Sequence[Query]:
        history = History(self.places)
        if self.instructions:
            history.add("instructions", "system", self.instructions)
        for index, item in enumerate(self.input):
            item.add_to(history, f"input[{index}]")
        chat = self.chat(history.messages())
        chat.reasoning_effort, chat.single_tool_call = self.reasoning.effort, not self.parallel_tool_calls
        self._offer_tools(chat)

        query = self.chat_query(chat, self.max_output_tokens)
        query.logprobs = "message.output_text.logprobs" in self.include
        query.top_logprobs = self.top_logprobs if query.logprobs else 0
        format = self.text.format
        if format.type == "json_schema" and not chat.require_tool_call:
            query.constraint, chat.shown_schema = format.constraint("text.format"), format.shown()
        elif format.type == "json_object" and not chat.require_tool_call:
            query.constraint = JsonSchema(chats.ANY_OBJECT)
        return [query]

    def _offer_tools(self, chat: Chat) -> None:
        lists = [("tools", self.tools), *((f"input[{n}].tools", i.tools) for n, i in enumerate(self.input))]
        tools: list[Tool] = []
        for place, item in (found for where, items in lists for found in _callable(where, items)):
            self.places[f"chat.tools[{len(tools)}]"] = place
            self._declared[item.shown_name] = Declared(item.name, item.namespace, item.type == "custom")
            tools.append(item.tool())

        match (choice := self.tool_choice).type:
            case "none" | "auto" | "required":
                chats.offer_tools(chat, tools, choice.type)
            case "function" | "custom":
                chats.offer_tools(chat, tools, "required", [choice.shown_name])
                chat.single_tool_call = True
            case "allowed_tools":
                named = [tool.shown_name for tool in choice.tools if not tool.type.startswith(_HOSTED)]
                chats.offer_tools(chat, tools, choice.mode, named)
            case other:
                raise invalid(
                    "tool_choice", f"is {quote(other)}; only function and custom tools can be called"
                )

    async def answer(self, calls: Sequence[Call], model: ServedModel, request_id: str, reply: Reply) -> None:
        fields = {"id": f"resp_{request_id}", "model": model.name, **self._echo}
        writer = ResponseWriter(fields, self._declared, reply, self.stream)
        try:
            await writer.write(calls[0])
        except CallError as error:
            await writer.fail(self.describe(error, self.places)["error"])
            raise

    @classmethod
    async def interrupt(cls, error: dict[str, Any], reply: Reply) -> None:
        """The specification has the error's fields in the event itself, but OpenAI's clients raise only if
        they are under `error`."""
        event = error["error"] | error | {"type": "error", "sequence_number": reply.events}
        await reply.named_event(event)


def _callable(where: str, items: Sequence[ToolItem]) -> Iterator[tuple[str, ToolItem]]:
    for index, item in enumerate(items):
        place = f"{where}[{index}]"
        if item.type == "namespace":
            for inner_place, inner in _callable(f"{place}.tools", item.tools):
                description = "\n".join(filter(None, (item.description, inner.description)))
                yield (
                    inner_place,
                    inner.model_copy(update={"namespace": item.name, "description": description}),
                )
        elif item.type in ("function", "custom"):
            yield place, item
        elif not item.type.startswith(_HOSTED):
            problem = f"is {quote(item.type)}, which only OpenAI's models know: declare it as a function"
            raise invalid(f"{place}.type", problem)
