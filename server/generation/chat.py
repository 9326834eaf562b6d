"""Renders a conversation with the checkpoint's template, in transformers' sandbox, and tokenizes it."""

import inspect
import re

from . import limits
from .errors import invalid, quote
from .query import Chat
from .special_tokens import SpecialTokenGuard
from .tokenizer import Tokenizer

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

    def check(self, chat: Chat, max_bytes: int) -> None:
        """The checks that are quick enough for the event loop."""
        if not chat.messages:
            raise invalid("chat.messages", "is empty; at least one message is needed")
        limits.check_count("chat.messages", chat.messages, limits.CHAT_MESSAGES)
        limits.check_bytes("chat", sum(len(message.content.encode()) for message in chat.messages), max_bytes)
        for index, message in enumerate(chat.messages):
            if not _ROLE.fullmatch(message.role):
                problem = f"is {quote(message.role)}; it must be one word, such as user or assistant"
                raise invalid(f"chat.messages[{index}].role", problem)
        if reserved := self._reserved.intersection(chat.template_arguments):
            raise invalid("chat.template_arguments", f"cannot set {min(reserved)}, which the server sets")

    def encode(self, chat: Chat) -> list[int]:
        guarded = () if chat.allow_special_tokens else _UNTRUSTED_ROLES
        messages = [
            {
                "role": m.role,
                "content": self._guard.hide(m.content) if m.role.lower() in guarded else m.content,
            }
            for m in chat.messages
        ]
        try:
            rendered = self._wrapped.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **chat.template_arguments,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            reason = quote(self._guard.reveal(str(error)), limit=200)
            raise invalid("chat", f"was rejected by the model's template: {reason}") from error
        return self._guard.encode(rendered)
