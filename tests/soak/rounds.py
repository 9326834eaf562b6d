"""Starts a server with a small pool, and watches it through rounds of calls from other processes."""

import multiprocessing
import re
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from slotline.v1 import inference_pb2 as pb

from tests.serving import PATIENCE, serve_process
from tests.soak import callers, model

_RUNNING, _WAITING = 12, 20
_FLAGS = ("--kv-slots", 1024, "--step-tokens", 128, "--max-running", _RUNNING, "--max-waiting", _WAITING)
CALLS_PER_ROUND = 1000
# Callers at once: enough to keep a queue, and ten times what the server can hold.
_STEADY, _FLOOD = 16, 10 * (_RUNNING + _WAITING)


@dataclass
class Findings:
    device: str = ""
    seconds: float = 0
    endings: Counter = field(default_factory=Counter)  # by (kind, ending)
    usage: Counter = field(default_factory=Counter)
    health_seconds: list = field(default_factory=list)
    flood_health_seconds: list = field(default_factory=list)  # those asked during a flood
    host_mib: list = field(default_factory=list)  # the server's resident memory, after each round
    gpu_mib: list = field(default_factory=list)
    faults: list = field(default_factory=list)  # none of which depends on speed


def soak(rounds, seed, clients):
    """A round keeps the server busy, floods it with ten times what it holds, and lets it go idle.

    The seed fixes every request, and how its caller behaves. The order of arrival is the machine's.
    """
    findings = Findings()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(clients, multiprocessing.get_context("spawn")) as pool,
        serve_process(model.save(Path(folder)), "--random-weights", *_FLAGS) as server,
    ):
        findings.device = server.health().model.device
        began = time.monotonic()
        for number in range(rounds):
            for count, at_once in ((CALLS_PER_ROUND - _FLOOD, _STEADY), (_FLOOD, _FLOOD)):
                shares = zip(_split(count, clients), _split(at_once, clients), strict=True)
                jobs = [
                    pool.submit(callers.make_calls, server.target, f"{seed} {number} {count} {i}", *share)
                    for i, share in enumerate(shares)
                ]
                waits = _ask_health(server, until=jobs)
                findings.health_seconds += waits
                findings.flood_health_seconds += waits if at_once == _FLOOD else []
                for job in jobs:
                    endings, usage = job.result()
                    findings.endings += endings
                    findings.usage += usage
            findings.faults = _wrong_endings(findings.endings) + _leaks(server)
            findings.host_mib.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            if findings.device.startswith("cuda"):
                findings.gpu_mib.append(_gpu_mib())
            findings.seconds = time.monotonic() - began
            print(f"Round {number + 1} ended at {findings.seconds:.1f} s", flush=True)
            if findings.faults:
                break
        server.process.terminate()
        if code := server.process.wait(PATIENCE):
            findings.faults.append(f"The server exited with {code}")
        if complaint := re.search(r"^.*(ERROR|Traceback).*(\n.*){0,30}", server.log, re.M):
            findings.faults.append(f"The server logged:\n{complaint[0]}")
    return findings


def _split(total, parts):
    return [len(range(part, total, parts)) for part in range(parts)]


def _ask_health(server, until):
    """Asks every 10 ms whether or not the last has answered, so that a pause counts for all of its length."""
    calls, waits = [], []
    while wait(until, timeout=0.01).not_done:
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


def _leaks(server):
    """The server learns of the last cancels a moment after their callers have left."""
    deadline = time.monotonic() + callers.HANG_SECONDS
    while not server.is_idle():
        if time.monotonic() > deadline:
            return [f"With no call open, the load is:\n{server.health().load}"]
        time.sleep(0.01)
    return []


def _gpu_mib():
    """Of whole devices, since a container does not see its own processes' share."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))
