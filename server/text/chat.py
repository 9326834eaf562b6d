"""Renders a conversation with the checkpoint's template, in transformers' sandbox, and tokenizes it."""

import inspect
import re
from typing import Any

from .. import limits
from ..errors import invalid, quote
from .conversation import Chat, Message
from .special_tokens import SpecialTokenGuard
from .tokenizer import Tokenizer
from .tools import inputs
from .tools.support import ToolSupport, ignored_tools

_ROLE = re.compile(r"[\w.-]{1,64}")
_UNTRUSTED_ROLES = ("user", "tool")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._wrapped = tokenizer.wrapped
        self._guard = SpecialTokenGuard(tokenizer)
        # Template arguments travel as keywords, beside the ones that choose the template and the messages.
        self._reserved = {"self", "messages", "conversations", *self._wrapped.special_tokens_map}
        self._reserved.update(inspect.signature(self._wrapped.apply_chat_template).parameters)
        self._reserved.remove("documents")
        self.tools = ToolSupport(tokenizer, self._render)

    def check(self, chat: Chat, max_bytes: int) -> None:
        """The checks that are quick enough for the event loop."""
        if not chat.messages:
            raise invalid("chat.messages", "is empty; at least one message is needed")
        limits.check_count("chat.messages", chat.messages, limits.CHAT_MESSAGES)
        calls = [call for message in chat.messages for call in message.tool_calls]
        limits.check_tool_calls(len(calls))
        texts = [message.content for message in chat.messages] + [call.arguments_json for call in calls]
        limits.check_bytes("chat", sum(len(text.encode()) for text in texts), max_bytes)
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

    def encode(self, chat: Chat) -> list[int]:
        rendered = self._render(chat)
        if not all(tool.name in rendered for tool in chat.tools):  # It may show them only in some chats.
            raise ignored_tools()
        return self._guard.encode(rendered)

    def _render(self, chat: Chat) -> str:
        guarded = () if chat.allow_special_tokens else _UNTRUSTED_ROLES
        messages = [self._message(i, m, m.role.lower() in guarded) for i, m in enumerate(chat.messages)]
        tools = [inputs.template_tool(index, tool) for index, tool in enumerate(chat.tools)]
        try:
            rendered: str = self._wrapped.apply_chat_template(
                messages,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **chat.template_arguments,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            reason = quote(self._guard.reveal(str(error)), limit=200)
            raise invalid("chat", f"was rejected by the model's template: {reason}") from error
        return rendered

    def _message(self, index: int, message: Message, guarded: bool) -> dict[str, Any]:
        hide = self._guard.hide if guarded else str
        fields: dict[str, Any] = {"role": message.role, "content": hide(message.content)}
        # Templates tell the kinds of message apart by which keys they have.
        if message.tool_call_id:
            fields["tool_call_id"] = hide(message.tool_call_id)
        if message.tool_calls:
            fields["tool_calls"] = [
                inputs.template_call(f"chat.messages[{index}].tool_calls[{number}]", call)
                for number, call in enumerate(message.tool_calls)
            ]
        return fields
