"""How a start or a call fails. Each transport maps a call's codes to its own statuses."""

import random
import traceback
from collections.abc import Callable
from enum import Enum, auto

_RETRY_SECONDS = (0.25, 0.75)  # spread out, or callers that were refused together would return together


class StartupError(Exception):
    """The server cannot start. The message gives the cause and the remedy, and is shown with no traceback."""


class BadAdapterError(Exception):
    """Its message continues "The adapter NAME", and has no path, as callers see it."""


class Code(Enum):
    """Named after gRPC's status codes."""

    INVALID_ARGUMENT = auto()
    NOT_FOUND = auto()
    ALREADY_EXISTS = auto()
    FAILED_PRECONDITION = auto()
    ABORTED = auto()
    CANCELLED = auto()
    RESOURCE_EXHAUSTED = auto()
    UNAVAILABLE = auto()
    UNAUTHENTICATED = auto()
    PERMISSION_DENIED = auto()
    INTERNAL = auto()


class FieldPath(str):
    """A field's place in a gRPC request, such as `chat.tools[2].name`. Each API has its own name for it."""


class CallError(Exception):
    """Ends one call. The message is short: the field, if there is one, then the problem and the remedy.

    A problem that mentions other fields is a tuple, in which those are `FieldPath`s. The rest is plain text
    that may quote the caller, and is never rewritten.
    """

    def __init__(
        self, code: Code, problem: str | tuple[str, ...], field: str = "", retry_after: float | None = None
    ) -> None:
        self.code = code
        self.field = field
        self.retry_after = retry_after  # seconds
        self._parts = (problem,) if isinstance(problem, str) else problem
        super().__init__(self.message(name_of=str))

    def message(self, name_of: Callable[[str], str]) -> str:
        problem = "".join(name_of(part) if isinstance(part, FieldPath) else part for part in self._parts)
        return f"{name_of(self.field)} {problem}" if self.field else problem


class ContextLengthError(CallError):
    """The prompt and the answer asked for do not fit. OpenAI's API has a code of its own for this."""

    def __init__(self, field: str, length: int, new: int, limit: int, remedy: tuple[str, ...]) -> None:
        self.tokens, self.limit = length + new, limit
        problem = f"has {length} tokens, which with {new} new makes {self.tokens}. "
        # Gateways look for these words of OpenAI's.
        problem += f"This model's maximum context length is {limit} tokens: "
        super().__init__(Code.INVALID_ARGUMENT, (problem, *remedy), field)


def invalid(field: str, *problem: str) -> CallError:
    return CallError(Code.INVALID_ARGUMENT, problem, field)


def overloaded(problem: str) -> CallError:
    """Only for a refusal that others' calls have caused, so that the same call can pass later."""
    message = f"{problem}: retry later, or try another replica"
    return CallError(Code.RESOURCE_EXHAUSTED, message, retry_after=random.uniform(*_RETRY_SECONDS))


def forget_frames(error: BaseException) -> None:
    """A traceback holds its frames, which hold the request and often the error: a cycle, never freed soon."""
    error.__traceback__ = None
    causes, error.__cause__, error.__context__ = (error.__cause__, error.__context__), None, None
    for cause in filter(None, causes):
        forget_frames(cause)


def server_fault() -> CallError:
    """For an unexpected exception, whose own words are for the log alone."""
    return CallError(Code.INTERNAL, "the server failed to answer; its log has the cause")


def quote(text: str, limit: int = 80) -> str:
    """Outside text, made safe for a status or a log line: short, and with its line breaks escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def summarize(error: BaseException) -> str:
    """An unexpected exception in one line, with the place where it was raised."""
    words = " ".join(str(error).split())[:400]
    places = [f" ({frame.filename}:{frame.lineno})" for frame in traceback.extract_tb(error.__traceback__)]
    return f"{type(error).__name__}: {words}{''.join(places[-1:])}"
