"""What each route that generates must say: how its body becomes queries, and their calls a response."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from pydantic_core import to_json

from ..errors import CallError
from ..generation.call import Call
from ..generation.delta import Finish, FinishReason
from ..generation.model import ServedModel
from ..generation.query import Query
from . import statuses
from .bodies import Fields
from .reply import Reply

_FINISH_REASONS = {
    FinishReason.EOS: "stop",
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.TOOL_CALLS: "tool_calls",
    FinishReason.ABORTED: "abort",
}


class Body(Fields):
    """An instance is one request's body."""

    names: ClassVar[Mapping[str, str]]  # for the paths in errors, where its own differ from gRPC's
    generates: ClassVar[bool] = True
    ping: ClassVar[bytes] = b": ping"  # for a silent stream

    @cached_property
    def places(self) -> dict[str, str]:
        """Where in this body each message, call and tool came from, if `names` cannot say."""
        return {}

    @classmethod
    def describe(cls, error: CallError, places: Mapping[str, str]) -> dict[str, Any]:
        return statuses.describe(error, cls.names, places)

    @classmethod
    async def interrupt(cls, error: dict[str, Any], reply: Reply) -> None:
        """Sends a described error as a stream's last event."""
        await reply.event(to_json(error))


class Api(Body):
    """The body of a route that generates."""

    @property
    @abstractmethod
    def streams(self) -> bool: ...

    @abstractmethod
    def queries(self, model: ServedModel) -> Sequence[Query]:
        """One for each choice."""

    @abstractmethod
    async def answer(self, calls: Sequence[Call], model: ServedModel, request_id: str, reply: Reply) -> None:
        """Sends the whole response. If it raises, the error is sent in its place or as its last event."""


def finish_reason(finish: Finish | None) -> str | None:
    if finish is None:
        return None
    # EOS is `stop` too, so a client would take half an object for a whole one.
    return "length" if finish.broke_constraint else _FINISH_REASONS[finish.reason]


def finite(logprob: float) -> float:
    """JSON has no infinity. This is what OpenAI sends for a token that is all but impossible."""
    return max(-9999.0, logprob)
