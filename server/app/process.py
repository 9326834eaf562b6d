"""Runs a server as the whole process: its log, signals, interpreter settings and exit code."""

import asyncio
import gc
import json
import logging
import os
import resource
import shlex
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import uvloop

from .. import limits
from ..errors import StartupError
from ..generation.generator import State
from ..generation.model import ServedModel
from ..telemetry import logs
from .library_defaults import set_library_defaults
from .settings import Settings

if TYPE_CHECKING:
    from .lifecycle import Server

log = logging.getLogger(__name__)

_UNJOINABLE = ("loader", "scheduler", "last metrics")


def run(settings: Settings) -> int:
    """Returns the exit code."""
    logs.configure(settings.log_format)
    logs.show_tracebacks(False)
    set_library_defaults(os.environ)
    _allow_connections()
    gc.set_threshold(10_000)  # Nearly all garbage here is freed by its reference count.
    code = uvloop.run(_serve(settings))
    unjoinable = any(thread.name in _UNJOINABLE for thread in threading.enumerate())
    if code or settings.engine.tensor_parallel > 1 or unjoinable:
        # A thread may be deep in torch, grpc or NCCL, where the interpreter's shutdown would hang or crash.
        logs.drain()
        os._exit(code)
    return code


def _allow_connections() -> None:
    """The usual soft limit, of 1,024 open files, is for programs that call select()."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * limits.CONNECTIONS + limits.OWN_FILES
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a further limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < wanted else wanted, hard))


async def _serve(settings: Settings) -> int:
    from .lifecycle import Server  # and so grpc, now that its defaults are set

    server = Server(settings)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        # It is never the second signal: a terminal that closes sends two, and systemd one after SIGTERM.
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, server.drain)
    try:
        await server.run(on_ready=partial(_on_ready, server, time.monotonic()))
    except StartupError as error:
        log.exception("Cannot start. %s", error)
        return 1
    if server.generator.state is State.FAILED:
        log.error("The engine failed, and the server must be restarted: %s", server.generator.detail)
        return 1
    return 0


def _on_ready(server: "Server", started: float) -> None:
    logs.show_tracebacks(True)
    gc.freeze()  # or a full collection would stop both threads while it walks torch's objects
    # The scheduler thread drops the GIL in every torch call, and by default waits 5 ms to get it back.
    sys.setswitchinterval(0.0005)
    seconds = time.monotonic() - started
    log.info(
        "Serving %s on %s after %.1f s. Try:\n%s",
        server.settings.name,
        server.address,
        seconds,
        _example(server),
    )


def _example_call(model: ServedModel) -> tuple[str, dict[str, object]]:
    """A method that this model serves, and a request for it."""
    question = "Why is the sky blue?"
    if model.info.task != "generate" and model.tokenizer is None:  # Only HTTP takes ids to embed.
        return "InferenceService/Health", {}
    if model.info.task == "embed":
        return "EmbeddingService/Embed", {"texts": [question]}
    if model.info.task == "rerank":
        documents = ["Cats sleep a lot.", "The sky is blue because air scatters blue light."]
        return "EmbeddingService/Rerank", {"query": question, "documents": documents}
    request: dict[str, object]
    if model.chat_template is not None:
        request = {"chat": {"messages": [{"role": "user", "content": question}]}}
    elif model.tokenizer is not None:
        request = {"prompt": "The sky is"}
    else:
        request = {"tokens": {"ids": [1, 2, 3]}}
    request["max_new_tokens"] = min(64, model.info.context_length // 2)
    return "InferenceService/GenerateStream", request


def _example(server: "Server") -> str:
    method, request = _example_call(server.generator.loaded_model())
    tls = server.settings.tls
    flags = ["-plaintext"] if tls is None else ["-cacert", "CA_FILE"]
    if tls is not None and tls.client_ca is not None:
        flags += ["-cert", "CERT_FILE", "-key", "KEY_FILE"]
    if server.settings.api_key_file is not None:
        flags += ["-H", "authorization: Bearer KEY"]
    if server.settings.caller_header is not None:
        flags += ["-H", f"{server.settings.caller_header}: NAME"]
    return shlex.join(["grpcurl", *flags, "-d", json.dumps(request), server.address, f"slotline.v1.{method}"])
