"""What the three chat APIs share: content, tools and schemas as callers write them, and one `Chat` of it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator, ValidationInfo
from pydantic_core import PydanticCustomError, from_json, to_json

from .. import limits
from ..errors import invalid, quote
from ..generation.delta import TokenLogprob
from ..generation.query import ID_HEADER, Query
from ..text.constraints.kinds import JsonSchema
from ..text.conversation import Chat, Image, Message, Tool, ToolCall, join_parts
from .api import Api, finite
from .bodies import Fields
from .common_fields import CommonFields

ANY_OBJECT = '{"type":"object"}'


NO_URLS = "the server fetches no URL or file"


def _read_content(content: Any, info: ValidationInfo) -> list[str | Image]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise PydanticCustomError("content", "must be a string or a list of parts")
    return [_read_part(part, f"{info.field_name}[{index}]") for index, part in enumerate(content)]


def _read_part(part: Any, place: str) -> str | Image:
    match part:
        case {
            "type": "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text",
            "text": str(text),
        } | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url" | "input_image"}:
            url = part.get("image_url")
            head, _, data = str(url.get("url") if isinstance(url, dict) else url).partition(",")
            if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
                raise PydanticCustomError(
                    "image", f"has an image that is not a data: URL in base64, and {NO_URLS}"
                )
            return read_image(data, place)
    kind = quote(str(part.get("type"))) if isinstance(part, dict) else "no"
    problem = (
        "has a part of {kind} type with no text; only text and images are supported, and no audio or file"
    )
    raise PydanticCustomError("part", problem, {"kind": kind})


def read_image(encoded: str, place: str) -> Image:
    """Bad base64 gives an empty file, which is refused like any other that is broken."""
    try:
        return Image(base64.b64decode(encoded + "=="), place)
    except ValueError:
        return Image(b"", place)


Content = Annotated[Sequence[str | Image], PlainValidator(_read_content)]


def typed(choice: Any) -> Any:
    """`"auto"` is short for `{"type": "auto"}`."""
    return {"type": choice} if isinstance(choice, str) else choice


def function_tool(name: str, description: str, parameters: dict[str, Any], strict: bool) -> Tool:
    return Tool(name, description, to_json(parameters).decode() if parameters else "", strict)


class Grammar(Fields):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


def custom_tool(name: str, description: str, grammar: Grammar) -> Tool:
    """A tool that takes free text. Templates know only functions, so it becomes one with a single string."""
    text = {"type": "string"}
    if grammar.definition and grammar.syntax == "regex":
        text["pattern"] = f"^(?:{grammar.definition})$"
    elif grammar.definition:
        text["description"] = f"Text that follows this Lark grammar:\n{grammar.definition}"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function_tool(name, description, schema | {"additionalProperties": False}, "pattern" in text)


def custom_arguments(text: str) -> str:
    return to_json({"input": text}).decode()


def custom_input(call: ToolCall) -> str:
    """If the model wrote something else than the one string, the caller gets all that it wrote."""
    try:
        arguments = from_json(call.arguments_json, cache_strings="keys")
    except ValueError:
        return call.arguments_json
    match arguments:
        case {"input": str(text), **others} if not others:
            return text
    return call.arguments_json


def offer_tools(chat: Chat, tools: Sequence[Tool], mode: str, allowed: Sequence[str] | None = None) -> None:
    """`mode` is none, auto or required. `allowed` names the tools that may be called, if not all may."""
    if allowed is not None and not allowed and mode == "required":
        raise invalid("tool_choice", "requires a call, and allows no tool that this server can call")
    if mode != "none" and (allowed is None or allowed):
        chat.tools, chat.allowed_tools, chat.require_tool_call = tools, allowed or (), mode == "required"


class NamedSchema(Fields):
    definition: dict[str, Any] = Field(default={}, alias="schema")
    description: str = ""

    def constraint(self, place: str) -> JsonSchema:
        if "definition" not in self.model_fields_set:
            raise invalid(f"{place}.schema", "is missing")
        return JsonSchema(to_json(self.definition).decode())

    def shown(self) -> str:
        """OpenAI's description of the format is for the model too."""
        own = self.definition.get("description")
        both = f"{self.description}\n{own}" if own and own != self.description else self.description
        return to_json(
            self.definition | {"description": both} if self.description else self.definition
        ).decode()


def logprob(entry: TokenLogprob) -> dict[str, Any]:
    def describe(token: TokenLogprob) -> dict[str, Any]:
        return {"token": token.text, "logprob": finite(token.logprob), "bytes": list(token.utf8)}

    return describe(entry) | {"top_logprobs": list(map(describe, entry.top))}


class ChatFields(Fields):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def chat(self, messages: Sequence[Message]) -> Chat:
        arguments = self.chat_template_kwargs
        limits.check_bytes("chat_template_kwargs", len(to_json(arguments)), limits.TEMPLATE_ARGUMENT_BYTES)
        return Chat(messages, arguments)


@dataclass
class _Turn:
    role: str
    tool_call_id: str = ""
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def message(self) -> Message:
        content, reasoning = ("\n".join(filter(None, texts)) for texts in (self.texts, self.thoughts))
        return Message(self.role, content, self.calls, self.tool_call_id, reasoning, images=self.images)


class History:
    """Gathers messages from an API that sends a turn in pieces, and notes in `places` where each began."""

    def __init__(self, places: dict[str, str]) -> None:
        self._turns: list[_Turn] = []
        self._places = places

    def add(self, place: str, role: str, parts: Sequence[str | Image], tool_call_id: str = "") -> None:
        turn, (text, images) = (
            self._turn(place, role, tool_call_id),
            join_parts([parts] if isinstance(parts, str) else parts),
        )
        turn.texts.append(text)
        turn.images += images
        for image in images:
            self._places[f"chat.messages[{len(self._turns) - 1}].{image.place}"] = f"{place}.{image.place}"

    def add_thought(self, place: str, text: str) -> None:
        self._turn(place, "assistant").thoughts.append(text)

    def add_call(self, place: str, call: ToolCall) -> None:
        calls = self._turn(place, "assistant").calls
        self._places[f"chat.messages[{len(self._turns) - 1}].tool_calls[{len(calls)}]"] = place
        calls.append(call)

    def messages(self) -> list[Message]:
        return [turn.message() for turn in self._turns]

    def _turn(self, place: str, role: str, tool_call_id: str = "") -> _Turn:
        """An answer's thought, text and calls are one message, which the calls' results must follow."""
        if not (self._turns and self._turns[-1].role == role == "assistant"):
            self._places[f"chat.messages[{len(self._turns)}]"] = place
            self._turns.append(_Turn(role, tool_call_id))
        return self._turns[-1]


class AgentApi(ChatFields, CommonFields, Api):
    """Responses and Messages, which give one answer, as a list of blocks."""

    unsupported: ClassVar = {**CommonFields.unsupported, "n": (1,), "best_of": (1,), "guided_json": ()}
    names: ClassVar = {
        "sampling.": "",
        "output.": "",
        "stopping.": "",
        "stopping.token_ids": "stop_token_ids",
        "request_id": ID_HEADER,
        "keep_last_prompt_tokens": "truncate_prompt_tokens",
        "chat.": "",
        "chat.template_arguments": "chat_template_kwargs",
        "chat.require_tool_call": "tool_choice",
        "chat.allowed_tools": "tool_choice",
    }

    model: str = ""
    stream: bool = False

    @property
    def streams(self) -> bool:
        return self.stream

    def chat_query(self, chat: Chat, max_new_tokens: int | None) -> Query:
        query = self.query(chat)
        query.model, query.max_new_tokens, query.lower_to_fit = self.model, max_new_tokens, True
        return query
