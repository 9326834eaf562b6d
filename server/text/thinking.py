"""Turns a chat's `thinking` and `reasoning_effort` into the variables that its template has for them."""

import re
from typing import Any

from ..errors import FieldPath, invalid, quote
from .conversation import Chat
from .probes import QUESTION, Probe

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_SWITCHES = {"enable_thinking": True, "thinking": True}
_THINKING, _EFFORT = FieldPath("chat.thinking"), FieldPath("chat.reasoning_effort")


class ThinkingSwitches:
    def __init__(self, source: str, probe: Probe) -> None:
        def prompt(name: str, value: object) -> str:
            return probe([QUESTION], **{name: value})

        names = sorted(set(re.findall(r"\b\w*(?:think|reason|effort)\w*", source)))
        # Each switch, with the value that turns thinking on.
        self.switches = {
            name: not name.startswith(("no", "disable", "skip"))
            for name in names
            if not re.search("effort|budget", name)
            if len({prompt(name, True), prompt(name, False), ""}) == 3
        }
        self.effort_name, self.efforts = "", list[str]()
        for name in filter(lambda name: "effort" in name, names):
            # A template that prints whatever it is given has learned OpenAI's first three.
            usual = ("low", "medium", "high") if "probe_effort" in prompt(name, "probe_effort") else ()
            named = [
                effort for effort in EFFORTS if effort in usual or re.search(f"['\"]{effort}['\"]", source)
            ]
            prompts = {effort: text for effort in named if (text := prompt(name, effort))}
            if len(set(prompts.values())) > 1:
                self.effort_name, self.efforts = name, list(prompts)

    def switched(self, thinking: bool) -> dict[str, Any]:
        return {name: on == thinking for name, on in self.switches.items()}

    def arguments(self, chat: Chat) -> dict[str, Any]:
        """The chat's template arguments, with its switches among them."""
        given, effort, thinking = dict(chat.template_arguments), chat.reasoning_effort, chat.thinking
        if effort:
            if effort not in EFFORTS:
                raise invalid(_EFFORT, f"is {quote(effort)}; it must be one of {', '.join(EFFORTS)}")
            if thinking == (effort == "none"):
                raise invalid(_EFFORT, f"is {effort!r}, which contradicts ", _THINKING, ": unset one")
            thinking = effort != "none"
        if thinking is None:
            return given

        own = self.switched(thinking)
        if self.efforts and (effort if thinking else not self.switches):
            own[self.effort_name] = self._nearest(effort or "none")
        clashes = [
            name
            for name, on in (_USUAL_SWITCHES | self.switches).items()
            if name in given and bool(given[name]) != (on == thinking)
        ]
        if (name := self.effort_name) in given and given[name] not in (own.get(name, given[name]), effort):
            clashes.append(name)
        if clashes:
            field = _EFFORT if effort else _THINKING
            raise invalid(
                "chat.template_arguments", f"sets {clashes[0]}, which contradicts ", field, ": unset one"
            )
        return given | own

    def _nearest(self, effort: str) -> str:
        """Of two that are as near, the higher."""
        return min(reversed(self.efforts), key=lambda own: abs(EFFORTS.index(own) - EFFORTS.index(effort)))
