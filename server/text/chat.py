"""Renders a conversation with the checkpoint's template, in transformers' sandbox, and tokenizes it."""

import inspect
import json
import logging
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .. import lanes, limits
from ..errors import CallError, invalid, quote
from . import history, images, tools
from .answers.formats import HERMES
from .answers.recognition import AnswerFormat
from .conversation import IMAGE_MARK, Chat, Message, Tool, ToolCall
from .json_text import read_object
from .probes import ANSWER, CALL_ID, QUESTION, TOOL, Turn
from .special_tokens import SpecialTokenGuard
from .thinking import ThinkingSwitches
from .tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ROLE = re.compile(r"[\w.-]{1,64}")
_TRUSTED_ROLES = ("system", "developer")
_USUAL_ROLES = (*_TRUSTED_ROLES, "user", "assistant", "tool", "function")
_SCHEMA_HEADING = "Answer in JSON that fits this schema:"
_TURN_BYTES = 64


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, image_names: Sequence[str] = ()) -> None:
        """`image_names` are what the template writes for an image, and then the image's own token."""
        self._wrapped = tokenizer.wrapped
        self._image_names = image_names
        self._wants_parts = False
        if image_names and QUESTION["content"] not in self._probe([QUESTION]):
            self._wants_parts = True
        # Template arguments travel as keywords, beside the ones that choose the template and the messages.
        self._reserved = {"self", "messages", "conversations", *self._wrapped.special_tokens_map}
        self._reserved.update(inspect.signature(self._wrapped.apply_chat_template).parameters)
        self._reserved.remove("documents")

        source = tokenizer.template_source
        self._switches = ThinkingSwitches(source, self._probe)
        self.format = AnswerFormat(tokenizer, self._probe, list(map(self._switches.switched, (True, False))))
        # A template that shows no calls may still ask for them in Hermes' format.
        offer = self._probe([QUESTION], [TOOL])
        asks_for_hermes = HERMES.forms[0].split()[0] in offer and '"arguments"' in offer
        self._shows_tools = TOOL.name in offer and (self.format.own_calls is not None or asks_for_hermes)
        # By whether the template is given tools, which makes some checkpoints choose another.
        self._histories = {
            given: history.Histories(self._probe, [TOOL] * given, self.format, source)
            for given in {False, self._shows_tools}
        }

        thought = self.format.thought
        self._thought_markers = {thought.opening, thought.closing} if thought else set()
        self._guard = SpecialTokenGuard(
            tokenizer, [*self._thought_markers, *history.RESULT_TAGS, *image_names]
        )
        self._shows_result_images = bool(image_names) and self._probe_result_images()
        self._other_markup = self._guard.markup.difference(image_names)
        self._answer_markup = self._guard.markup - self._turn_markup()
        log.info("The chat template has %s", self._findings())

    def _probe(self, turns: Sequence[Turn], offered: Sequence[Tool] = (), /, **arguments: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        with suppress(Exception):
            if all(turn["content"] is not None for turn in turns):
                return self._apply(list(turns), tools.for_template(offered), False, arguments)[0]
            # Some templates show calls only beside a content of None, which apply_chat_template removes.
            source, names = self._wrapped.get_chat_template(), self._wrapped.special_tokens_map
            return render_jinja_template([list(turns)], chat_template=source, **names)[0][0]
        return ""

    def _probe_result_images(self) -> bool:
        call = Message("assistant", "", [ToolCall(CALL_ID, TOOL.name, "{}")])
        messages = [Message("user", "a"), call, Message("tool", IMAGE_MARK, tool_call_id=CALL_ID)]
        offered = [TOOL] * self._shows_tools
        histories = self._histories[self._shows_tools]
        return self._image_names[0] in histories.render(
            images.numbered(messages), "", lambda turns: self._probe(turns, offered)
        )

    def _turn_markup(self) -> set[str]:
        """What opens and closes turns. A model can be led to spell it in an answer that is sent back."""
        turns = [QUESTION, ANSWER, QUESTION]
        # Some templates take no system message.
        if not (rendered := self._probe([QUESTION | {"role": "system"}, *turns]) or self._probe(turns)):
            return self._guard.markup
        found = self._guard.find(rendered + (self._wrapped.eos_token or ""))
        return {name for name in found if "think" not in name.lower()}  # Some open or skip a thought.

    def _findings(self) -> str:
        format, switches = self.format, [*self._switches.switches, self._switches.effort_name]
        thoughts = f"thoughts in the {format.thought.name} format" if format.thought else "no thoughts"
        if any(switches):
            thoughts += f" (set by {', '.join(filter(None, switches))})"
        calls = f"tool calls in the {format.calls.name} format"
        if not (format.own_calls or self._shows_tools):
            return f"{thoughts}, and no tool calls of a known format. The server will ask for {calls}."
        return f"{thoughts}, and {calls}" + (
            "" if self._shows_tools else ". The server will describe the tools."
        )

    def check(self, chat: Chat, max_bytes: int) -> int:
        """The checks that are quick enough for the event loop. Returns a guess at its rendered size."""
        if not chat.messages:
            raise invalid("chat.messages", "is empty; at least one message is needed")
        limits.check_count("chat.messages", chat.messages, limits.CHAT_MESSAGES)
        calls = [call for message in chat.messages for call in message.tool_calls]
        limits.check_tool_calls(len(calls))
        texts = [text for message in chat.messages for text in (message.content, message.reasoning)]
        texts += [chat.shown_schema, *(call.arguments_json for call in calls)]
        size = sum(len(text.encode()) for text in texts)
        limits.check_bytes("chat", size, max_bytes)
        for index, message in enumerate(chat.messages):
            field = f"chat.messages[{index}]"
            if not _ROLE.fullmatch(message.role):
                problem = f"is {quote(message.role)}; it must be one word, such as user or assistant"
                raise invalid(f"{field}.role", problem)
            if message.images and message.role not in ("user", "tool", "function"):
                raise invalid(
                    f"{field}.{message.images[0].place}", "is an image, which only a user or a tool may send"
                )
            if message.name:
                limits.check_bytes(f"{field}.name", len(message.name.encode()), limits.ID_BYTES)
            if message.tool_calls or message.tool_call_id:
                tools.check_calls(field, message)
        if chat.tools or chat.require_tool_call or chat.allowed_tools:
            tools.check_tools(chat)
        if reserved := self._reserved.intersection(chat.template_arguments):
            raise invalid("chat.template_arguments", f"cannot set {min(reserved)}, which the server sets")
        self._switches.arguments(chat)
        size += sum(len(tool.description) + len(tool.parameters_json_schema) for tool in chat.tools)
        return size + _TURN_BYTES * (len(chat.messages) + len(calls))

    def encode(self, chat: Chat, max_bytes: int = sys.maxsize) -> list[int]:
        return self.encode_with_images(chat, max_bytes, [])[0]

    def encode_with_images(
        self, chat: Chat, max_bytes: int, spellings: Sequence[str]
    ) -> tuple[list[int], list[int]]:
        """`spellings` has the text for each of `chat.images()`. Also returns their order in the prompt."""
        with lanes.holding_gil():
            rendered, order = self._render(chat)
        if (size := len(self._guard.reveal(rendered).encode())) > max_bytes:
            raise invalid("chat", f"has {size} bytes once rendered; the limit is {max_bytes}: shorten it")
        if spellings:
            first, *rest = rendered.split(self._image_names[0])
            if not len(rest) == len(order) == len(spellings):
                problem = f"has {len(spellings)} images, and the model's template shows {len(rest)}"
                raise invalid("chat", f"{problem}: move them, or serve with --chat-template")
            rendered = first + "".join(spellings[nth] + text for nth, text in zip(order, rest, strict=True))
        return self._guard.encode(rendered), order

    def _render(self, chat: Chat) -> tuple[str, list[int]]:
        offered, arguments = tools.for_template(chat.tools), self._switches.arguments(chat)
        schema = read_object("constraint.json_schema", chat.shown_schema) if chat.shown_schema else None
        earlier = [
            [tools.earlier_arguments(call) for call in message.tool_calls] for message in chat.messages
        ]
        limits.check_nesting("chat", [*earlier, *offered, arguments, schema])

        last = len(chat.messages) - 1
        messages = [
            self._guarded(chat, message, earlier[index], chat.continue_final_message and index == last)
            for index, message in enumerate(chat.messages)
        ]
        if self._image_names:
            messages = images.numbered(messages)
            messages = messages if self._shows_result_images else images.out_of_results(messages)
        if not chat.allow_special_tokens:
            offered, schema = self._guard.hide([offered, schema])
            if "documents" in arguments:
                arguments["documents"] = self._guard.hide(arguments["documents"])
        # benchmarks/extraction.py compares places for it.
        shown = [] if schema is None else [f"{_SCHEMA_HEADING}\n{json.dumps(schema, ensure_ascii=False)}"]

        if offered and self._shows_tools:
            with suppress(CallError):  # A template may fail on a schema, or show tools only in some chats.
                rendered = self._render_whole(chat, messages, offered, shown, arguments)
                if all(tool.name in rendered[0] for tool in chat.tools):
                    return rendered
        described = [tools.describe(offered, self.format.calls)] if offered else []
        return self._render_whole(chat, messages, [], described + shown, arguments)

    def _render_whole(
        self,
        chat: Chat,
        messages: list[Message],
        offered: list[Any],
        added: list[str],
        arguments: dict[str, Any],
    ) -> tuple[str, list[int]]:
        """`added` are texts for the system message. Also returns the order of the images."""
        histories, order = self._histories[bool(offered)], []

        def render(messages: list[Message], offered: list[Any], instructions: str) -> str:
            def apply(turns: list[Turn]) -> str:
                text, numbers = self._apply(turns, offered, chat.continue_final_message, arguments)
                order.extend(numbers)
                return text

            try:
                return histories.render(messages, instructions, apply)
            except Exception as error:  # A template is a program, and may raise anything.
                reason = quote(self._guard.reveal(str(error)), limit=200)
                odd = (f"chat.messages[{i}]" for i, m in enumerate(messages) if m.role not in _USUAL_ROLES)
                raise invalid(next(odd, "chat"), f"was rejected by the model's template: {reason}") from error

        rendered = render(messages, offered, "\n\n".join(added))
        if not histories.is_plain(messages):
            outline = render(history.skeleton(messages), offered and tools.for_template([TOOL]), "")
            if (lost := history.first_lost(messages, outline)) is not None:
                problem = (
                    f"would be lost, as the model's template does not show this {messages[lost].role} message"
                )
                raise invalid(
                    f"chat.messages[{lost}]", f"{problem}: change or remove it, or serve with --chat-template"
                )
        return rendered, order

    def _apply(
        self, turns: list[Turn], offered: list[Any], continued: bool, arguments: dict[str, Any]
    ) -> tuple[str, list[int]]:
        turns, order = images.in_parts(turns, self._wants_parts)
        rendered: str = self._wrapped.apply_chat_template(
            turns,
            tools=offered or None,
            tokenize=False,
            add_generation_prompt=not continued,
            continue_final_message=continued,
            **arguments,
        )
        return rendered, order

    def _guarded(
        self, chat: Chat, message: Message, arguments: list[dict[str, Any]], continued: bool
    ) -> Message:
        """With its calls' arguments as JSON objects, and no markup that came from outside."""
        role = message.role.lower()
        trusted = chat.allow_special_tokens or role in _TRUSTED_ROLES

        def hide(value: Any, kept: set[str] | tuple[()] = ()) -> Any:
            if self._image_names:  # Nobody may spell an image.
                value = self._guard.hide(value, self._other_markup)
            return value if trusted else self._guard.hide(value, kept)

        calls = [
            ToolCall(hide(call.id), hide(call.name), json.dumps(hide(value), ensure_ascii=False))
            for call, value in zip(message.tool_calls, arguments, strict=True)
        ]
        content, reasoning = message.content, message.reasoning
        if role != "assistant":
            content = hide(content)
        elif continued:
            content = hide(content, self._answer_markup)
        else:
            inline, thought, content = self._split_thought(content)
            # A template would take any other marker for the edge of a thought, and drop the text beside it.
            content = hide(content, self._answer_markup - self._thought_markers)
            if self._histories[False].thought_key:
                reasoning = reasoning or thought
            elif inline:
                content = hide(inline, self._answer_markup) + content
        return Message(message.role, content, calls, *hide([message.tool_call_id, reasoning, message.name]))

    def _split_thought(self, content: str) -> tuple[str, str, str]:
        """The thought that an earlier answer starts with, as it stands there and bare, and the rest."""
        if (format := self.format.thought) and content.lstrip().startswith(format.opening):
            thought, closed, rest = content.partition(format.closing)
            if closed:
                rest = rest.lstrip("\n")
                bare = thought.lstrip().removeprefix(format.opening).strip("\n")
                return content[: len(content) - len(rest)], bare, rest
        return "", "", content
