"""What telemetry takes from the server's process for each call, at 200 calls a second.

    python -m benchmarks.telemetry_cost

It counts the CPU time of every thread of the process, so it is an upper bound on the time that the GIL is
held. Each setting runs in a process of its own, and sends to a receiver in this one.
"""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import closing

import psutil
import uvloop
from slotline.server.telemetry import logs
from slotline.server.telemetry.record import Generation, Levels
from slotline.server.telemetry.telemetry import Telemetry

from tests.telemetry.collector import Collector

CALLS, RATE, TRAIN = 2000, 200, 3  # Calls end in trains, as those of one step do.
HEADERS = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}


def call(telemetry: Telemetry) -> None:
    with telemetry.observe("slotline.v1.InferenceService/GenerateStream", HEADERS) as record:
        record.request_id = os.urandom(16).hex()
        times = (record.started, 0.001, 0.002, 0.03, 2.0, [], None)
        record.generations.append(
            Generation(record.request_id, "chat", "eos", "", *times, 200, 0, 200, 256, 0.0)
        )


async def measure() -> None:
    logs.configure("text")
    telemetry = Telemetry("model")
    await telemetry.start(lambda: Levels(0, 0, 0, 1, 1, 0), scheme=None, log_format="text")

    def children() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())

    theirs, ours = children(), time.process_time()
    for _ in range(CALLS // TRAIN):
        for _ in range(0 if "IDLE" in os.environ else TRAIN):
            call(telemetry)
        await asyncio.sleep(TRAIN / RATE)
    ours, theirs = time.process_time() - ours, children() - theirs
    await telemetry.stop()
    print(f"{ours / CALLS * 1e6:4.0f} us a call in the server, {theirs / CALLS * 1e6:4.0f} in the exporter")


def main() -> None:
    with closing(Collector("grpc")) as collector:
        endpoint = collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]

        def run(name: str, **env: str) -> None:
            print(f"{name:24}", end="", flush=True)
            command = [sys.executable, "-m", __spec__.name, "measure"]
            subprocess.run(command, env=os.environ | env, stderr=subprocess.DEVNULL, check=True)

        run("no calls", IDLE="1")
        run("the log line alone")
        run("traces", OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=endpoint)
        run("metrics", OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=endpoint)
        run("both", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
    run("both, a dead collector", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)


if __name__ == "__main__":
    uvloop.run(measure()) if sys.argv[1:] else main()
