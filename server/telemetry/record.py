"""What is known of a call once it is over. Times are seconds, and moments are time.monotonic()'s."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# The statuses that are the server's doing, by the RPC conventions. The others are the caller's.
SERVER_FAULTS = frozenset({"DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE"})


class Generation(NamedTuple):
    """One request's way through the engine. Its times count from its arrival; None: it never got there."""

    request_id: str
    operation: str  # chat, text_completion, embeddings or rerank
    finish_reason: str  # empty if it ended with a status
    error: str  # the status that the server ended it with, if any; its caller may have left without it
    arrived: float
    submitted: float | None  # tokenized, and handed to the engine
    admitted: float | None
    first_token: float | None
    total: float
    preempted: Sequence[float]
    aborted: float | None
    prompt_tokens: int
    cached_prompt_tokens: int
    generated_tokens: int
    max_new_tokens: int | None
    temperature: float | None
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0

    @property
    def queued(self) -> float:
        """One that never started waited until its end."""
        return self.total if self.admitted is None else self.admitted


@dataclass(slots=True)
class Record:
    name: str  # a gRPC method with its service, or an HTTP method, a space and a route
    started: float
    seconds: float = 0.0
    code: str = "OK"  # as gRPC names it
    bad_field: str = ""
    request_id: str = ""  # the one that it named or was given, even if it was then refused
    caller: str = ""  # its name, if it has one
    peer: str = ""  # the address that it came from
    proxy_id: str = ""  # its x-request-id header
    http_status: int | None = None
    scheme: str = "http"  # of an HTTP call's URL
    trace_id: int = 0  # 0: it is in no trace
    # The caller's span: its id, its flags and its tracestate header.
    parent: tuple[int, int, str] | None = None
    generates: bool = False  # whether it asked for a generation, even one that was refused
    generations: list[Generation] = field(default_factory=list)  # an HTTP call can have several

    def fail(self, code: str, bad_field: str = "") -> None:
        """It takes no message, because a message may quote the caller's text."""
        self.code, self.bad_field = code, bad_field

    @property
    def is_http(self) -> bool:
        return " " in self.name

    def outcome(self, generation: Generation) -> str:
        code = generation.error or ("CANCELLED" if self.code == "OK" else self.code)
        return generation.finish_reason or code.lower()

    def protocol_attributes(self) -> dict[str, str | int]:
        """What the RPC or HTTP conventions put on both the span and the duration's histogram."""
        attributes: dict[str, str | int]
        if self.is_http:
            method, _, route = self.name.partition(" ")
            attributes = {"http.request.method": method, "http.route": route, "url.scheme": self.scheme}
            if self.http_status is not None:
                attributes["http.response.status_code"] = self.http_status
        else:
            attributes = {"rpc.system.name": "grpc", "rpc.method": self.name, "rpc.status_code": self.code}
        if self.code in SERVER_FAULTS:
            attributes["error.type"] = self.code
        return attributes


class Levels(NamedTuple):
    """How full the server is now."""

    running: int
    waiting: int
    queued_tokens: int
    total_slots: int
    free_slots: int
    cached_slots: int
