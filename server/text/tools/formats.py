"""The ways in which models write tool calls. Each is recognised, read and enforced from one place."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from ..json_text import SPACED_LARK, refuse_constant

NAME = r"[A-Za-z0-9_.:/-]{1,128}"
_ANY_TEXT = "(?s:.*)"


class Written(NamedTuple):
    name: str
    arguments_json: str  # as the model wrote it, so that no number is rounded


class Format(Protocol):
    markers: tuple[str, ...]  # a tokenizer may have them as special tokens; the first opens a call
    opening: re.Pattern[str]  # where a call may start
    text: str  # a Lark regex for what does not start a call, markers aside
    sign: re.Pattern[str]  # found in a conversation that a template of this format has rendered

    def read(self, text: str, at: int, final: bool) -> tuple[list[Written], int]:
        """Returns the calls whose opening ends at `at`, and where they end.

        Raises ValueError if they are malformed, or if text that is not `final` could still change them.
        """

    def grammar(self, tools: Mapping[str, str], several: bool, marker: Mapping[str, str]) -> str:
        """Lark rules that define `calls`, given the symbols for each tool's arguments and for each marker."""


class Hermes:
    """Also Qwen's: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, once for each call."""

    markers: tuple[str, ...] = ("<tool_call>", "</tool_call>")
    opening = re.compile(r"<tool_call>(?=\s*(?:\{|\Z))")
    text = _ANY_TEXT
    sign = re.compile(r'<tool_call>\s*\{\s*"(?:name|arguments)"')

    def read(self, text: str, at: int, final: bool) -> tuple[list[Written], int]:
        if not final and text.find("</tool_call>", at) < 0:
            raise ValueError("not closed yet")
        call, at = _read_call(text, at)
        # A stop string may have taken the closing tag.
        return [call], _expect(r"</tool_call>|\Z" if final else "</tool_call>", text, at).end()

    def grammar(self, tools: Mapping[str, str], several: bool, marker: Mapping[str, str]) -> str:
        return (
            "calls: block" + (' ("\\n" block)*' if several else "") + "\n"
            f'block: {marker["<tool_call>"]} "\\n" call "\\n" {marker["</tool_call>"]}\n'
            + _call_rule(tools, "arguments")
        )


class Llama3:
    """`{"name": …, "parameters": {…}}`, at the start of the answer or after `<|python_tag|>`."""

    markers: tuple[str, ...] = ("<|python_tag|>",)
    opening = re.compile(r"<\|python_tag\|>|\A(?=\s*\{)")
    text = rf"\s*([^\s{{]{_ANY_TEXT})?"
    sign = re.compile(r'\{"name": "\w+", "parameters": \{\s*"(?!type")')

    def read(self, text: str, at: int, final: bool) -> tuple[list[Written], int]:
        if not final:
            raise ValueError("more calls may follow")
        return _read_calls(text, at, separator=r";?\s*(?=\{)")

    def grammar(self, tools: Mapping[str, str], several: bool, marker: Mapping[str, str]) -> str:
        # Never several: Llama's templates refuse a history that has two calls in one turn.
        return f"calls: {marker['<|python_tag|>']}? call\n" + _call_rule(tools, "parameters")


class MistralList:
    """`[TOOL_CALLS][{"name": …, "arguments": {…}}, …]`."""

    markers: tuple[str, ...] = ("[TOOL_CALLS]",)
    opening = re.compile(r"\[TOOL_CALLS\]")
    text = _ANY_TEXT
    sign = re.compile(r"\[TOOL_CALLS\]\s*\[\s*\{")

    def read(self, text: str, at: int, final: bool) -> tuple[list[Written], int]:
        if not final:
            raise ValueError("the list may be incomplete")
        calls, at = _read_calls(text, _expect(r"\[", text, at).end(), separator=",")
        return calls, _expect(r"\]", text, at).end()

    def grammar(self, tools: Mapping[str, str], several: bool, marker: Mapping[str, str]) -> str:
        more = '(", " call)*' if several else ""
        return f'calls: {marker["[TOOL_CALLS]"]} " "? "[" call {more} "]"\n' + _call_rule(tools, "arguments")


class MistralNamed:
    """Mistral's later `[TOOL_CALLS]name[ARGS]{…}`, once for each call. Some put `[CALL_ID]id` between."""

    markers: tuple[str, ...] = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    opening = re.compile(r"\[TOOL_CALLS\]")
    text = _ANY_TEXT
    _head = rf"({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{{)"
    sign = re.compile(opening.pattern + _head)

    def read(self, text: str, at: int, final: bool) -> tuple[list[Written], int]:
        if not final:
            raise ValueError("the arguments may be incomplete")
        head = _expect(self._head, text, at)
        arguments, at = _read_value(text, head.end())
        return [Written(head[1], arguments)], at

    def grammar(self, tools: Mapping[str, str], several: bool, marker: Mapping[str, str]) -> str:
        calls = " | ".join(f"{json.dumps(name)} between {arguments}" for name, arguments in tools.items())
        return (
            f"calls: ({marker['[TOOL_CALLS]']} call){'+' if several else ''}\n"
            f"between: ({marker['[CALL_ID]']} /[A-Za-z0-9]{{9}}/)? {marker['[ARGS]']}\n"
            f"call: {calls}\n"
        )


FORMATS: tuple[Format, ...] = (Hermes(), MistralList(), MistralNamed(), Llama3())


def _call_rule(tools: Mapping[str, str], key: str) -> str:
    def string(text: str) -> str:
        return json.dumps(json.dumps(text))

    calls = " | ".join(f'{string(name)} "," {string(key)} ":" {value}' for name, value in tools.items())
    # The lexer never backs up. Cut and spaced as JSON is, a call does not shut out a JSON answer.
    return f'call: %lark {{\n{SPACED_LARK}start: "{{" {string("name")} ":" ({calls}) "}}"\n}}\n'


# Values are kept as text, so their numbers need no converting.
_decoder = json.JSONDecoder(parse_int=str, parse_constant=refuse_constant)


def _read_calls(text: str, at: int, separator: str) -> tuple[list[Written], int]:
    calls = []
    while True:
        call, at = _read_call(text, at)
        calls.append(call)
        if not (more := _match(separator, text, at)):
            return calls, at
        at = more.end()


def _read_call(text: str, at: int) -> tuple[Written, int]:
    members: dict[str, str] = {}
    mark = _expect(r"\{", text, at)
    while not mark[0].endswith("}"):
        key, at = _read_value(text, _expect('(?=")', text, mark.end()).end())
        members[key], at = _read_value(text, _expect(r":\s*", text, at).end())
        mark = _expect("[,}]", text, at)
    name = _expect(f'"({NAME})"', members.get('"name"', "").replace("\\/", "/"), 0)[1]
    arguments = members.get('"arguments"') or members.get('"parameters"')
    if arguments is None and members.keys() <= {'"name"', '"id"', '"type"'}:
        arguments = "{}"
    if arguments is None or not arguments.startswith("{"):
        raise ValueError("the arguments are not an object")
    return Written(name, arguments), mark.end()


def _read_value(text: str, at: int) -> tuple[str, int]:
    try:
        _, end = _decoder.raw_decode(text, at)
    except RecursionError as error:
        raise ValueError("nested too deeply") from error
    return text[at:end], end


def _match(pattern: str, text: str, at: int) -> re.Match[str] | None:
    return re.compile(rf"\s*(?:{pattern})").match(text, at)


def _expect(pattern: str, text: str, at: int) -> re.Match[str]:
    if match := _match(pattern, text, at):
        return match
    raise ValueError(f"expected {pattern}")
