"""Starts a server for the length of a `with` block."""

import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import grpc
from slotline.v1.inference_pb2 import SERVER_STATE_SERVING

from ._clients import Client
from ._errors import NO_SERVER

log = logging.getLogger("slotline.launch")

# The folder's permissions guard the socket, so it needs no address or credentials of the caller's.
_OWN_FLAGS = ("listen", "tls_cert", "tls_key", "tls_client_ca", "api_key_file", "caller_header")
_SOCKET_FOLDER_BYTES = 64  # A socket's whole path may have about 100.
_POLL_SECONDS = 0.1
_STOP_SECONDS = 30.0


@contextmanager
def launch(
    model: str | os.PathLike[str], *, timeout: float | None = None, **flags: object
) -> Iterator[Client]:
    """Serves a model in a child process, on a Unix socket that only this user can reach.

    Args:
        model: A hub name or a folder.
        timeout: How many seconds it may take to start, including any download. Then TimeoutError is raised.
        flags: Those of `slotline serve`, as in `kv_slots=4096`. True turns a switch on, a list repeats a
            flag, and None or False leaves it out.

    Raises RuntimeError, with the end of the server's log, if the server cannot start.
    """
    if importlib.util.find_spec("slotline.server") is None:
        raise RuntimeError(NO_SERVER)
    if refused := flags.keys() & _OWN_FLAGS:
        raise TypeError(
            f"launch serves on a private socket, so it takes no {min(refused)}: use slotline serve"
        )
    # Variables that were set for the user's usual server must not open a port for this one.
    dropped = {f"SLOTLINE_{name.upper()}" for name in (*_OWN_FLAGS, "http")}
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    fits = len(tempfile.gettempdirb()) <= _SOCKET_FOLDER_BYTES
    with tempfile.TemporaryDirectory(prefix="slotline-", dir=None if fits else "/tmp") as folder:
        target = f"unix:{folder}/socket"
        arguments = _arguments({"listen": target, "drain_seconds": 0, **flags})
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "slotline.server.launched", "serve", *arguments, "--", model],
            stdin=subprocess.PIPE,  # It closes if this process is killed, and the server then stops.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            errors="replace",
            start_new_session=True,  # A Ctrl-C that the caller catches must not stop the server.
        )
        last_lines: deque[str] = deque(maxlen=30)
        reader = threading.Thread(target=_relay, args=(process.stdout, last_lines), daemon=True)
        with process:
            try:
                reader.start()
                if not _wait_until_serving(process, target, timeout):
                    reader.join(_STOP_SECONDS)
                    raise RuntimeError(f"the server exited with {process.returncode}:\n{''.join(last_lines)}")
                with Client(target) as client:
                    yield client
            finally:
                _stop(process)
                reader.join(_STOP_SECONDS)


def _arguments(flags: dict[str, object]) -> Iterator[str]:
    for name, values in flags.items():
        flag = "--" + name.replace("_", "-")
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                yield flag if value is True else f"{flag}={value}"


def _relay(output: Iterable[str], last_lines: deque[str]) -> None:
    for line in output:
        last_lines.append(line)
        log.info("%s", line.rstrip())


def _wait_until_serving(process: subprocess.Popen[str], target: str, timeout: float | None) -> bool:
    """False, if it exits instead."""
    started = time.monotonic()
    while process.poll() is None:
        with suppress(grpc.RpcError), Client(target) as client:  # a new one, because an old one backs off
            if client.health(timeout=1).state == SERVER_STATE_SERVING:
                return True
        if timeout is not None and time.monotonic() - started > timeout:
            raise TimeoutError(f"the server was not serving after {timeout:g} seconds")
        time.sleep(_POLL_SECONDS)
    return False


def _stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        process.kill()
