"""Real servers for tests, on loopback sockets. Both kinds take the flags of `slotline serve`.

with serve(folder, "--kv-slots", 256) as server:  # in this process: cheap
    server.generate(tokens={"ids": [1, 2]}, max_new_tokens=4, output={"logprobs": True})
with serve_process(folder, env={"SLOTLINE_DTYPE": "float32"}) as server:  # costs seconds of imports
    server.process.terminate()
"""

import asyncio
import functools
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import grpc
import typer
import uvloop
from slotline.server import cli
from slotline.server.app.lifecycle import Server
from slotline.v1 import inference_pb2 as pb
from slotline.v1 import inference_pb2_grpc, tokenizer_pb2_grpc

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENTRY = ("-m", "slotline.server")
PATIENCE = 240  # seconds: only a hang takes this long


def wait_until(condition, what="the condition"):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


class Connection:
    """Stubs for one server. Keyword arguments are GenerateRequest's fields, with dicts for its messages."""

    def __init__(self, target, options=()):
        self.target = target
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0), *options]
        self.channel = grpc.insecure_channel(target, options)
        self.inference = inference_pb2_grpc.InferenceServiceStub(self.channel)
        self.tokenizer = tokenizer_pb2_grpc.TokenizerServiceStub(self.channel)

    def generate(self, timeout=PATIENCE, **fields):
        return self.inference.Generate(pb.GenerateRequest(**fields), timeout=timeout)

    def submit(self, timeout=PATIENCE, **fields):
        """Starts a unary call, and returns its future."""
        return self.inference.Generate.future(pb.GenerateRequest(**fields), timeout=timeout)

    def enqueue(self, timeout=PATIENCE, metadata=(), **fields):
        """Starts a unary call, and returns once it is queued. `next` gives its response.

        It is read as a stream, because grpcio shows a unary call's headers only with its response.
        """
        method = self.channel.unary_stream(
            "/slotline.v1.InferenceService/Generate",
            pb.GenerateRequest.SerializeToString,
            pb.GenerateResponse.FromString,
        )
        call = method(pb.GenerateRequest(**fields), timeout=timeout, metadata=metadata)
        call.initial_metadata()
        return call

    def stream(self, timeout=PATIENCE, **fields):
        return self.inference.GenerateStream(pb.GenerateRequest(**fields), timeout=timeout)

    def abort(self, request_id):
        return self.inference.Abort(pb.AbortRequest(request_id=request_id), timeout=PATIENCE)

    def health(self):
        return self.inference.Health(pb.HealthRequest(), timeout=PATIENCE)

    def is_idle(self):
        load = self.health().load
        return (load.running_requests, load.waiting_requests, load.free_kv_slots) == (
            0,
            0,
            load.total_kv_slots,
        )

    def wait_until_idle(self):
        wait_until(self.is_idle, "every slot to be free")


def joined(messages):
    """A stream's messages as one response."""
    messages, whole = list(messages), pb.GenerateResponse()
    for message in messages:
        whole.MergeFrom(message)
    whole.text = "".join(message.text for message in messages)
    whole.reasoning = "".join(message.reasoning for message in messages)
    return whole


def settings_from(*arguments):
    """The settings that `slotline serve` makes of these arguments."""
    with mock.patch("slotline.server.app.process.run", return_value=0) as run:
        typer.main.get_command(cli.app).main(["serve", *map(str, arguments)], standalone_mode=False)
    return run.call_args.args[0]


@functools.cache
def _loop():
    """One loop for every server in this process, since grpc.aio shares one poller among its loops."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="servers", daemon=True).start()
    return loop


class LocalServer(Connection):
    """`server` is the lifecycle.Server itself, and `finished` is the future of its run."""

    def __init__(self, server, finished):
        super().__init__(server.address)
        self.http = server.http_address
        self.server = server
        self.finished = finished

    def stop(self):
        """Does what a signal does."""
        _loop().call_soon_threadsafe(self.server.stop)


@contextmanager
def serve(model, *flags, wait=True):
    """Serves in this process, until SERVING unless `wait` is false. Raises the server's StartupError."""
    server, ready = Server(settings_from(model, "--listen", "127.0.0.1:0", *flags)), threading.Event()
    finished = asyncio.run_coroutine_threadsafe(server.run(on_ready=ready.set), _loop())
    wait_until(lambda: finished.done() or (ready.is_set() if wait else server.address), "the server to start")
    if finished.done():
        finished.result()
    local = LocalServer(server, finished)
    try:
        yield local
    finally:
        local.channel.close()
        local.stop()
        local.stop()
        finished.result(PATIENCE)


class ServerProcess(Connection):
    """`process` is the Popen, and `log` is everything that it has printed."""

    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        super().__init__(self.wait_for_log(r"Listening on (\S+),")[1])
        http = re.search(r'HTTP on ([^\s"]+)', self.log)
        self.http = http[1] if http else ""

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def kill(self):
        """Returns once its port is closed, which its relay holds for a moment longer."""

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", int(self.target.rpartition(":")[2]))) != 0

        self.process.kill()
        self.process.wait()
        wait_until(is_closed, "its port to close")

    def wait_for_log(self, pattern):
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.log), pattern)
        match = re.search(pattern, self.log)
        assert match, f"the server exited with {self.process.returncode}:\n{self.log}"
        return match


def serve_command(model, *flags, entry=ENTRY):
    """A later --listen among the flags wins."""
    return [sys.executable, *entry, "serve", str(model), "--listen", "127.0.0.1:0", *map(str, flags)]


@contextmanager
def serve_process(model, *flags, env=None, wait=True, entry=ENTRY):
    """Serves in a child process, until SERVING unless `wait` is false.

    `env` adds to the environment. `entry` is what Python runs: ("-c", code) can plant a fault first.
    """
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder, "log")
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                serve_command(model, *flags, entry=entry),
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
            )
        try:
            server = ServerProcess(process, log_file)
            with server.channel:
                if wait:
                    server.wait_for_log("grpcurl")
                yield server
        finally:
            process.kill()
            process.wait()
