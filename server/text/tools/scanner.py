"""Takes the tool calls out of an answer that arrives in pieces, with the same result however it is cut."""

import secrets
import string

from ..conversation import Chat, ToolCall
from .formats import Format, Written

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9  # Mistral's templates take no other


class ToolCallScanner:
    """A call's markup and the whitespace before it are dropped. Whatever is not a call stays text."""

    def __init__(self, format: Format, chat: Chat) -> None:
        self.found = 0
        self._format = format
        self._names = {tool.name for tool in chat.tools if chat.allows(tool)}
        self._single = chat.single_tool_call
        self._held = ""  # what may yet be, or lead up to, a call
        self._started = False  # whether anything came before `_held`
        self._after_call = False  # whether that was a call

    def add(self, text: str, final: bool) -> tuple[str, list[ToolCall]]:
        """Returns the text and the calls that are now certain: at the end, all of them."""
        # The filler keeps an opening that needs the start of the answer from matching later.
        sent = at = int(self._started)
        window, texts, calls = "." * sent + self._held + text, [], []
        while opening := self._format.opening.search(window, at):
            written, end = self._read(window, opening.end(), final)
            if written:
                texts.append(window[sent : opening.start()].rstrip())
                calls += [_call(call) for call in written]
                sent = at = end
                self._after_call = True
            elif final:
                at = opening.start() + 1
            else:
                break

        if final:
            clear = "" if self._after_call and window[sent:].isspace() else window[sent:]
        else:
            clear = window[sent : opening.start() if opening else self._partial_marker(window)].rstrip()
        self._held = window[sent + len(clear) :]
        self._started = sent + len(clear) > 0
        self._after_call &= not clear
        if self._single:
            calls = [] if self.found else calls[:1]
        self.found += len(calls)
        return "".join(texts) + clear, calls

    def closed_by(self, stop: str) -> bool:
        """Whether the text ended with a whole call, and this stop string is only the markup after one."""
        return self._after_call and stop.strip() in self._format.markers

    def _read(self, window: str, at: int, final: bool) -> tuple[list[Written], int]:
        try:
            written, end = self._format.read(window, at, final)
        except ValueError:
            return [], at
        return (written, end) if all(call.name in self._names for call in written) else ([], at)

    def _partial_marker(self, window: str) -> int:
        """Where the window ends in the start of an opening marker. Its length, if it does not."""
        marker = self._format.markers[0]
        start = window.rfind(marker[0], -len(marker))
        return start if start >= 0 and marker.startswith(window[start:]) else len(window)


def _call(written: Written) -> ToolCall:
    return ToolCall("".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH)), *written)
