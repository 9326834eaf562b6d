"""Starts a server with a small pool, and watches it through rounds of calls from other processes."""

import multiprocessing
import queue
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from slotline.v1 import inference_pb2 as pb

from tests.serving import PATIENCE
from tests.soak import callers, model, requests
from tests.soak.quiet import QuietStream
from tests.watched import AUTHORIZED, serve_watched

_RUNNING, _WAITING = 24, 24
_FLAGS = ("--kv-slots", 2048, "--step-tokens", 256, "--max-running", _RUNNING, "--max-waiting", _WAITING)
# Short enough that slow senders and readers meet them within a round.
_LIMITS = {"ARRIVAL_SECONDS": 3, "UNREAD_SECONDS": 2}
CALLS_PER_ROUND = 2000
# Callers at once: enough to keep a queue, and ten times what the server can hold.
_STEADY, _FLOOD = 32, 10 * (_RUNNING + _WAITING)


@dataclass
class Findings:
    device: str = ""
    seconds: float = 0
    endings: Counter = field(default_factory=Counter)  # by (kind, ending)
    usage: Counter = field(default_factory=Counter)
    health_seconds: list = field(default_factory=list)
    flood_health_seconds: list = field(default_factory=list)  # those asked during a flood
    quiet: Counter = field(default_factory=Counter)  # the quiet stream's endings
    # The server's memory after each round.
    live_mib: list = field(default_factory=list)
    resident_mib: list = field(default_factory=list)
    gpu_mib: list = field(default_factory=list)
    faults: list = field(default_factory=list)  # none of which depends on speed


def soak(rounds, seed, clients, family=None, leak=0, calls=CALLS_PER_ROUND):
    """A round keeps the server busy, floods it with ten times what it holds, and lets it go idle.

    The seed fixes every request, and how its caller behaves. The order of arrival is the machine's.
    """
    findings = Findings()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(clients, multiprocessing.get_context("spawn")) as pool,
        serve_watched(
            model.save(Path(folder), family),
            *(*_FLAGS, "--dtype", "float32"),
            limits=_LIMITS,
            leak=leak,
            env={"OMP_NUM_THREADS": "1"},  # A step is too small to share.
        ) as server,
    ):
        findings.device = server.health().model.device
        quiet = QuietStream(server)
        findings.quiet = quiet.endings
        began = time.monotonic()
        for number in range(rounds):
            for count, at_once in ((calls - _FLOOD, _STEADY), (_FLOOD, _FLOOD)):
                shares = zip(_split(count, clients), _split(at_once, clients), strict=True)
                jobs = [
                    pool.submit(
                        callers.make_calls, server.target, server.http, f"{seed} {number} {count} {i}", *share
                    )
                    for i, share in enumerate(shares)
                ]
                with quiet:
                    waits = _ask_health(server, until=jobs)
                findings.health_seconds += waits
                findings.flood_health_seconds += waits if at_once == _FLOOD else []
                for job in jobs:
                    endings, usage = job.result()
                    findings.endings += endings
                    findings.usage += usage
            findings.faults = _wrong_endings(findings.endings) + _disturbed(quiet.endings)
            findings.faults += _unbounded(server, random.Random(f"{seed} {number}")) + _leaks(server)
            memory = server.memory()
            findings.live_mib.append(memory.live_mib)
            findings.resident_mib.append(memory.resident_mib)
            if findings.device.startswith("cuda"):
                findings.gpu_mib.append(_gpu_mib())
            findings.seconds = time.monotonic() - began
            print(
                f"Round {number + 1} ended at {findings.seconds:.1f} s, with {memory.live_mib:.1f} MiB live",
                flush=True,
            )
            if findings.faults:
                break
        server.process.terminate()
        if code := server.process.wait(PATIENCE):
            findings.faults.append(f"The server exited with {code}")
        if complaint := re.search(r"(ERROR|Traceback).*(\n.*){0,30}", server.log):
            findings.faults.append(f"The server logged:\n{complaint[0]}")
    return findings


def _split(total, parts):
    return [len(range(part, total, parts)) for part in range(parts)]


def _ask_health(server, until):
    """Asks every 20 ms whether or not the last has answered, so that a pause counts for all of its length."""
    calls, waits = [], []
    while wait(until, timeout=0.02).not_done:
        asked = time.monotonic()
        calls.append(server.inference.Health.future(pb.HealthRequest(), timeout=PATIENCE))
        calls[-1].add_done_callback(lambda _, asked=asked: waits.append(time.monotonic() - asked))
    for call in calls:
        assert call.result().state == pb.SERVER_STATE_SERVING, server.log[-3000:]
    while len(waits) < len(calls):  # A callback runs just after its result is set.
        time.sleep(0.001)
    return waits


def _wrong_endings(endings):
    return [
        f"{count} {kind} calls: {ending}"
        for (kind, ending), count in endings.items()
        if ending not in callers.KINDS[kind][1]
    ]


def _disturbed(endings):
    """A full queue may refuse it, as it does anyone."""
    wrong = endings.keys() - {"same", "RESOURCE_EXHAUSTED"}
    faults = [f"{endings[ending]} quiet streams: {ending}" for ending in wrong]
    return faults if endings["same"] or faults else ["No quiet stream was served"]


def _unbounded(server, chance):
    """A flood's short calls may drain as fast as a starved client sends them. These long ones cannot."""
    generate = server.inference.Generate.future
    calls = [generate(requests.long(chance), PATIENCE, AUTHORIZED) for _ in range(_FLOOD)]
    ended = queue.SimpleQueue()
    for call in calls:
        call.add_done_callback(ended.put)
    refused = any(ended.get().code() is grpc.StatusCode.RESOURCE_EXHAUSTED for _ in calls)
    for call in calls:
        call.cancel()
    return [] if refused else [f"None of {_FLOOD} long calls at once was refused"]


def _leaks(server):
    """The server learns of the last cancels a moment after their callers have left."""
    deadline = time.monotonic() + callers.HANG_SECONDS
    while not server.is_idle() or server.memory().counted_bytes:
        if time.monotonic() > deadline:
            return [
                f"With no call open, there is {server.memory()}, and the load is:\n{server.health().load}"
            ]
        time.sleep(0.01)
    return []


def _gpu_mib():
    """Of whole devices, since a container does not see its own processes' share."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))
