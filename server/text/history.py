"""Reshapes a history into one that a template shows whole.

Templates refuse or silently drop much that clients send. Each repair is made only for a template that failed
its probe, so a history that the template takes is rendered as transformers renders it. Repairs depend on
nothing that comes later in the history, as far as the template allows, so that turns share their prefix.
"""

import hashlib
import json
import re
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from .answers.arguments import write_calls
from .answers.recognition import THOUGHT_KEYS, AnswerFormat, find_call
from .conversation import Message, Tool, ToolCall
from .probes import ARGUMENTS, CALL_ID, QUESTION, THOUGHT, TOOL, Probe, Turn, exchange

RESULT_TAGS = ("<tool_response>", "</tool_response>")
_LETTERS = {"system": "S", "user": "U", "assistant": "A", "tool": "R"}
# Digits pass unchanged through a template's filters.
_TAG, _SPLICE = (f"{secrets.randbits(64):020}" for _ in range(2))


class Histories:
    """What one template can show, with tools or without."""

    def __init__(self, probe: Probe, tools: Sequence[Tool], format: AnswerFormat, source: str) -> None:
        self._format = format
        ways = {False: ARGUMENTS, True: json.dumps(ARGUMENTS)}
        found = {as_text: find_call(probe(exchange(way, ""), tools)) for as_text, way in ways.items()}
        self._arguments_as_text = not found[False]
        self._call = found[self._arguments_as_text]  # None: calls are written into the message's text
        question, call, result = exchange(ways[self._arguments_as_text], "")
        if not self._call:
            call = {"role": "assistant", "content": "probe_answer"}
        thoughts = (k for k in THOUGHT_KEYS if THOUGHT in probe([question, call | {k: THOUGHT}], tools))
        self.thought_key = next(thoughts, "")

        def tags(shape: str) -> list[str]:
            messages = skeleton(_messages(shape))
            return _find_tags(probe(list(map(self._turn, messages)), tools))

        def takes(*shapes: str) -> bool:
            """A template that cannot even show a question, unless it is given more, is left alone."""
            shapes = tuple(shape for shape in shapes if self._call or not set(shape) & set("CDT"))
            return not tags("U") or all(set(tags(s)) >= set(_tags(_messages(s))) for s in shapes)

        self._plain = takes("UAU")
        self._developer_role = "developer" in source
        self._system = takes("SU", "SUAU", "SUCR")
        self._system_goes_last = tags("SUAU")[-2:-1] == _tags(_messages("S"))
        self._later_systems = takes("SSU", "SUASU", "USU")
        self._alternates = not takes("UU", "UAAU", "UCRU")
        self._user_first = self._alternates or not takes("AU", "CRU")
        self._needs_user = not takes("S", "A")
        self._parallel_calls = takes("UDRR")
        self._text_with_calls = takes("UTRAU") and tags("UTR") == _tags(_messages("UTR"))
        self._stray_results = takes("UR", "UAR")
        self._any_id = not self._call or bool(probe(exchange(ways[self._arguments_as_text], "", "1"), tools))
        self._shows_ids = CALL_ID in probe([question, call], tools)
        # A template that prints any role would print this one too, but its model has never seen it.
        as_tool, as_other = (
            probe([QUESTION, call, result | {"role": r}], tools) for r in ("tool", "probe_role")
        )
        knows_role = result["content"] in as_tool and as_tool != as_other.replace("probe_role", "tool")
        self._results = bool(self._call) or knows_role

    def is_plain(self, messages: Sequence[Message]) -> bool:
        """Whether the probes have already shown that such a history loses nothing."""
        shape = "".join("C" if m.tool_calls else _LETTERS.get(m.role, "?") for m in messages)
        return self._plain and bool(re.fullmatch("S?(UA)*U", shape))

    def render(
        self, messages: Sequence[Message], instructions: str, template: Callable[[list[Turn]], str]
    ) -> str:
        """`instructions` end the first system message, where they are a prefix that calls share."""
        roles = {"function": "tool"} | ({} if self._developer_role else {"developer": "system"})
        messages = [replace(m, role=roles[m.role]) if m.role in roles else m for m in messages]
        messages = self._in_turns(self._with_system(list(self._with_calls(messages)), instructions))
        texts: list[str] = []
        turns = [self._turn(self._set_text_aside(message, texts)) for message in messages]
        return self._splice(template(turns), texts) if texts else template(turns)

    def _turn(self, message: Message) -> Turn:
        turn: Turn = {"role": message.role, "content": message.content}
        # Templates tell the kinds of message apart by which keys they have.
        if message.name:
            turn["name"] = message.name
        if message.reasoning:
            turn[self.thought_key or THOUGHT_KEYS[0]] = message.reasoning
        if message.tool_call_id:
            turn["tool_call_id"] = message.tool_call_id
        for call in message.tool_calls:
            arguments = call.arguments_json if self._arguments_as_text else json.loads(call.arguments_json)
            function = {"name": call.name, "arguments": arguments}
            turn.setdefault("tool_calls", []).append(
                {"id": call.id, "type": "function", "function": function}
            )
        return turn

    # Calls and their results.

    def _with_calls(self, messages: Sequence[Message]) -> Iterator[Message]:
        numbers = count()
        for message, results in _exchanges(messages):
            answered, strays = _pair(message.tool_calls if message else (), results)
            pairs = []
            for index, (call, result) in enumerate(answered):
                call = replace(call, id=self._id(call, next(numbers), index))
                pairs.append((call, result and replace(result, tool_call_id=call.id)))
            if message:
                yield from self._exchange(message, pairs)
            if not self._stray_results or (pairs and not self._results):
                yield from _as_user(strays)
            else:
                yield from (replace(stray, tool_call_id=self._fit(stray.tool_call_id)) for stray in strays)

    def _exchange(self, message: Message, pairs: list[tuple[ToolCall, Message | None]]) -> Iterator[Message]:
        if len(pairs) > 1 and not self._parallel_calls:
            for index, pair in enumerate(pairs):
                yield from self._exchange(Message("assistant", "") if index else message, [pair])
            return
        calls, results = [call for call, _ in pairs], [result for _, result in pairs if result]
        if self._call or not calls:
            yield replace(message, tool_calls=calls)
        else:
            written = write_calls(self._format.calls, [(c.name, json.loads(c.arguments_json)) for c in calls])
            yield replace(message, content=_join(message.content, written, between="\n"), tool_calls=())
        yield from results if self._results else _as_user(results)

    def _id(self, call: ToolCall, number: int, index: int) -> str:
        if form := self._format.calls.history_id:  # A template that makes its own counts within a turn.
            return form.format(name=call.name, id=number if self._shows_ids else index)
        return self._fit(call.id or f"call{number:05}")

    def _fit(self, call_id: str) -> str:
        if self._any_id or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def _set_text_aside(self, message: Message, texts: list[str]) -> Message:
        """Takes text that the template would drop from beside calls, and marks the first call's name."""
        if self._text_with_calls or not (message.tool_calls and message.content):
            return message
        first, *others = message.tool_calls
        texts.append(message.content)
        marked = replace(first, name=f"{_SPLICE}{len(texts) - 1:04}{first.name}")
        return replace(message, content="", tool_calls=[marked, *others])

    def _splice(self, rendered: str, texts: list[str]) -> str:
        """Puts each text where the model wrote it: before the markup of the marked call."""
        assert self._call is not None
        thought, calls, pending = self._format.thought, self._format.calls, dict(enumerate(texts))
        parts = re.split(rf"{_SPLICE}(\d{{4}})", rendered)
        for at in range(1, len(parts), 2):
            text, start = pending.pop(int(parts[at]), ""), parts[at - 1].rfind(self._call.lead)
            if text and thought and thought.aside_opening:
                text = f"{thought.aside_opening}{text}{thought.closing}{thought.next_message}"
            elif text and self._call.lead == "{":
                text += calls.opening  # Only at the start of an answer may a call do without it.
            if start >= 0:
                parts[at - 1] = parts[at - 1][:start] + text + parts[at - 1][start:]
        return "".join(parts[::2])

    # Roles and their order.

    def _with_system(self, messages: list[Message], instructions: str) -> list[Message]:
        leading = next((i for i, message in enumerate(messages) if not _is_system(message)), len(messages))
        opening, rest = messages[:leading], messages[leading:]
        if not (self._later_systems and self._system):
            opening = [replace(opening[0], content=_join(*(m.content for m in opening)))] if opening else []
            rest = [replace(m, role="user") if _is_system(m) else m for m in rest]
        if instructions:
            first = opening[0] if opening else Message("system", "")
            opening[:1] = [replace(first, content=_join(first.content, instructions))]

        users = [index for index, message in enumerate(rest) if message.role == "user"]
        if (self._user_first and users[:1] != [0]) or (not users and (self._needs_user or not self._system)):
            rest, users = [Message("user", ""), *rest], [0, *(index + 1 for index in users)]
        if opening and not self._system:
            at = users[-1 if self._system_goes_last else 0]
            rest[at] = replace(rest[at], content=_join(opening.pop().content, rest[at].content))
        return opening + rest

    def _in_turns(self, messages: list[Message]) -> list[Message]:
        """Such templates want a user's message and an answer by turns, and do not count calls and results."""
        if not self._alternates:
            return messages
        turns, due = list[Message](), "user"
        for message in _merged(messages, lambda a, b: a.role == b.role != "tool" and not a.tool_calls):
            if message.role in ("user", "assistant") and not message.tool_calls:
                if message.role != due:
                    turns.append(Message(due, ""))
                due = "assistant" if message.role == "user" else "user"
            turns.append(message)
        return turns


def _is_system(message: Message) -> bool:
    return message.role in ("system", "developer")


def _join(*texts: str, between: str = "\n\n") -> str:
    return between.join(filter(None, texts))


def _merged(messages: Sequence[Message], joins: Callable[[Message, Message], bool]) -> Iterator[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        if runs and joins(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    for run in runs:
        yield (
            run[0]
            if len(run) == 1
            else replace(
                run[0],
                content=_join(*(message.content for message in run)),
                reasoning=_join(*(message.reasoning for message in run)),
                tool_calls=[call for message in run for call in message.tool_calls],
            )
        )


def _exchanges(messages: Sequence[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Each message that is no result, with the results that follow it. Calls in a row are one turn."""
    exchanges: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in _merged(messages, lambda a, b: bool(a.tool_calls and b.tool_calls)):
        if message.role == "tool":
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _pair(
    calls: Sequence[ToolCall], results: list[Message]
) -> tuple[list[tuple[ToolCall, Message | None]], list[Message]]:
    """Gives each call its result, as most templates show only their order. Also returns those left over."""
    by_id: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, result in enumerate(results):
        by_id[result.tool_call_id].append(index)
    left = dict(enumerate(results))
    pairs = []
    for call in calls:
        waiting = by_id[call.id] or by_id[""]
        pairs.append((call, left.pop(waiting.popleft()) if waiting else None))
    return pairs, list(left.values())


def _as_user(results: list[Message]) -> list[Message]:
    opening, closing = RESULT_TAGS
    text = "\n".join(f"{opening}\n{result.content}\n{closing}" for result in results)
    return [Message("user", text)] if results else []


# A skeleton has a history's shape, and a tag for each text and call. Rendering it shows what would be lost.


def skeleton(messages: Sequence[Message]) -> list[Message]:
    return [
        replace(
            message,
            content=_tag(index, 0) if message.content.strip() else message.content,
            reasoning=message.reasoning and THOUGHT,
            tool_calls=[
                replace(call, arguments_json=json.dumps({"word": _tag(index, number)}))
                for number, call in enumerate(message.tool_calls, 1)
            ],
        )
        for index, message in enumerate(messages)
    ]


def first_lost(messages: Sequence[Message], rendered_skeleton: str) -> int | None:
    shown = set(_find_tags(rendered_skeleton))
    return next((int(tag[-8:-4]) for tag in _tags(messages) if tag not in shown), None)


def _tag(index: int, number: int) -> str:
    return f"{_TAG}{index:04}{number:04}"


def _tags(messages: Sequence[Message]) -> list[str]:
    return [
        _tag(index, number)
        for index, message in enumerate(messages)
        for number in range(0 if message.content.strip() else 1, len(message.tool_calls) + 1)
    ]


def _find_tags(rendered: str) -> list[str]:
    return re.findall(rf"{_TAG}\d{{8}}", rendered)


def _messages(shape: str) -> list[Message]:
    """A letter for each message: those of the roles, and C for a call, D for two, and T for one with text."""
    call = ToolCall(CALL_ID, TOOL.name, "{}")
    kinds = {letter: Message(role, "text") for role, letter in _LETTERS.items()} | {
        "C": Message("assistant", "", [call]),
        "D": Message("assistant", "", [call, call]),
        "T": Message("assistant", "text", [call]),
        "R": Message("tool", "text", tool_call_id=CALL_ID),
    }
    return [kinds[letter] for letter in shape]
