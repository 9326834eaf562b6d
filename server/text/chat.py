"""Renders a conversation with the checkpoint's template, in transformers' sandbox, and tokenizes it."""

import inspect
import json
import re
import sys
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from .. import limits
from ..errors import CallError, invalid, quote
from .conversation import Chat, Message
from .json_text import read_object
from .special_tokens import SpecialTokenGuard
from .tokenizer import Tokenizer
from .tools import inputs
from .tools.support import ToolSupport, ignored_tools

_ROLE = re.compile(r"[\w.-]{1,64}")
_TRUSTED_ROLES = ("system", "developer")
_SCHEMA_HEADING = "Answer in JSON that fits this schema:"
_TURN_BYTES = 64
_TURNS = [Message(role, "Hello") for role in ("system", "user", "assistant", "user")]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._wrapped = tokenizer.wrapped
        self._guard = SpecialTokenGuard(tokenizer)
        # Template arguments travel as keywords, beside the ones that choose the template and the messages.
        self._reserved = {"self", "messages", "conversations", *self._wrapped.special_tokens_map}
        self._reserved.update(inspect.signature(self._wrapped.apply_chat_template).parameters)
        self._reserved.remove("documents")
        self._answer_markup: Container[str] = ()
        self.tools = ToolSupport(tokenizer, self._render)
        self._answer_markup = self._guard.markup - self._turn_markup()

    def _turn_markup(self) -> set[str]:
        """What opens and closes turns. A model can be led to spell it in an answer that is sent back."""
        for turns in (_TURNS, _TURNS[1:]):  # Some templates take no system message.
            with suppress(CallError):
                found = self._guard.find(self._render(Chat(turns)) + (self._wrapped.eos_token or ""))
                # Some put an empty thought in every turn, and look for a real one in the message.
                return {name for name in found if "think" not in name.lower()}
        return self._guard.markup

    def check(self, chat: Chat, max_bytes: int) -> int:
        """The checks that are quick enough for the event loop. Returns a guess at its rendered size."""
        if not chat.messages:
            raise invalid("chat.messages", "is empty; at least one message is needed")
        limits.check_count("chat.messages", chat.messages, limits.CHAT_MESSAGES)
        calls = [call for message in chat.messages for call in message.tool_calls]
        limits.check_tool_calls(len(calls))
        texts = [message.content for message in chat.messages] + [call.arguments_json for call in calls]
        texts.append(chat.shown_schema)
        size = sum(len(text.encode()) for text in texts)
        limits.check_bytes("chat", size, max_bytes)
        for index, message in enumerate(chat.messages):
            if not _ROLE.fullmatch(message.role):
                problem = f"is {quote(message.role)}; it must be one word, such as user or assistant"
                raise invalid(f"chat.messages[{index}].role", problem)
            if message.tool_calls or message.tool_call_id:
                inputs.check_calls(f"chat.messages[{index}]", message)
        if chat.tools or chat.require_tool_call or calls:
            inputs.check_tools(chat)
            self.tools.check(chat)
        if reserved := self._reserved.intersection(chat.template_arguments):
            raise invalid("chat.template_arguments", f"cannot set {min(reserved)}, which the server sets")
        size += sum(len(tool.description) + len(tool.parameters_json_schema) for tool in chat.tools)
        return size + _TURN_BYTES * (len(chat.messages) + len(calls))

    def encode(self, chat: Chat, max_bytes: int = sys.maxsize) -> list[int]:
        rendered = self._render(chat)
        if (size := len(self._guard.reveal(rendered).encode())) > max_bytes:
            raise invalid("chat", f"has {size} bytes once rendered; the limit is {max_bytes}: shorten it")
        if not all(tool.name in rendered for tool in chat.tools):  # It may show them only in some chats.
            raise ignored_tools()
        return self._guard.encode(rendered)

    def _render(self, chat: Chat) -> str:
        messages = [_message(index, message) for index, message in enumerate(chat.messages)]
        tools = [inputs.template_tool(index, tool) for index, tool in enumerate(chat.tools)]
        arguments = dict(chat.template_arguments)
        schema = read_object("constraint.json_schema", chat.shown_schema) if chat.shown_schema else None
        limits.check_nesting("chat", [*messages, *tools, arguments, schema])

        def render(messages: list[dict[str, Any]]) -> str:
            rendered: str = self._wrapped.apply_chat_template(
                messages,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **arguments,
            )
            return rendered

        try:
            if not chat.allow_special_tokens:
                messages = list(map(self._guarded, messages))
                tools, schema = self._guard.hide([tools, schema])
                if "documents" in arguments:
                    arguments["documents"] = self._guard.hide(arguments["documents"])
            return render(messages) if schema is None else _render_with_schema(render, messages, schema)
        except Exception as error:  # A template is a program, and may raise anything.
            reason = quote(self._guard.reveal(str(error)), limit=200)
            raise invalid("chat", f"was rejected by the model's template: {reason}") from error

    def _guarded(self, message: dict[str, Any]) -> dict[str, Any]:
        role = message["role"].lower()
        if role in _TRUSTED_ROLES:
            return message
        kept = self._answer_markup if role == "assistant" else ()
        return {
            key: self._guard.hide(value, kept if key == "content" else ()) for key, value in message.items()
        }


def _message(index: int, message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    # Templates tell the kinds of message apart by which keys they have.
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        fields["tool_calls"] = [
            inputs.template_call(f"chat.messages[{index}].tool_calls[{number}]", call)
            for number, call in enumerate(message.tool_calls)
        ]
    return fields


def _render_with_schema(
    render: Callable[[list[dict[str, Any]]], str], messages: list[dict[str, Any]], schema: dict[str, Any]
) -> str:
    """In the system message, it is a prefix that calls share. benchmarks/extraction.py compares places."""
    shown = f"{_SCHEMA_HEADING}\n{json.dumps(schema, ensure_ascii=False)}"
    first, *rest = messages
    if first["role"] in _TRUSTED_ROLES:
        opening = [first | {"content": f"{first['content']}\n\n{shown}"}]
    else:
        opening = [{"role": "system", "content": shown}, first]
    with suppress(Exception):
        if _SCHEMA_HEADING in (rendered := render(opening + rest)):
            return rendered
    # Some templates refuse a system message, and some drop it.
    user = next((message for message in messages if message["role"] == "user"), first)
    user["content"] = f"{shown}\n\n{user['content']}"
    return render(messages)
