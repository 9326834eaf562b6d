"""Waiting for a server, and describing its state to a person."""

import time

import grpc
from slotline.v1 import inference_pb2 as pb

from ._errors import CommandError
from ._flags import Common

_POLL_SECONDS = 0.1
_TIMEOUT_SECONDS = 10.0


def wait_until_serving(common: Common, seconds: float) -> pb.HealthResponse:
    """Returns the first answer that is SERVING or FAILED, else the last. Asks at least once."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            with common.connect() as client:  # a new channel each time, because an old one backs off
                health = client.health(timeout=common.timeout or _TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            passing = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
            if not passing or time.monotonic() >= deadline:
                raise
        else:
            if (
                health.state in (pb.SERVER_STATE_SERVING, pb.SERVER_STATE_FAILED)
                or time.monotonic() >= deadline
            ):
                return health
        time.sleep(_POLL_SECONDS)


def require_serving(common: Common, seconds: float) -> pb.HealthResponse:
    health = wait_until_serving(common, seconds)
    if health.state != pb.SERVER_STATE_SERVING:
        raise CommandError(f"{common.target} is {_state(health)}")
    return health


def _state(health: pb.HealthResponse) -> str:
    state = pb.ServerState.Name(health.state).removeprefix("SERVER_STATE_")
    return f"{state}: {health.detail}" if health.detail else state


def summary(health: pb.HealthResponse) -> str:
    model, load = health.model, health.load
    rows = {"state": _state(health), "version": health.version, "model": model.name}
    if model.context_length:
        rows["model"] += f" ({model.architecture}, {model.dtype} on {model.device})"
        rows["tasks"] = ", ".join(model.tasks) + (", with images" if model.accepts_images else "")
        rows["adapters"] = ", ".join(model.adapters)
        rows["context"] = f"{model.context_length:,} tokens"
        rows["requests"] = f"{load.running_requests:,} running, {load.waiting_requests:,} waiting"
        rows["KV slots"] = (
            f"{load.free_kv_slots:,} of {load.total_kv_slots:,} free, {load.cached_kv_slots:,} of them cached"
        )
    return "\n".join(f"{name:<10}{value}" for name, value in rows.items() if value)
