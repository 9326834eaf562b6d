"""Shows where a GPU's time goes while `slotline bench` runs, and how busy it is.

    python benchmarks/kernel_times.py benchmarks/shapes/llama-3.1-8b chat [more bench flags]

The model gets random weights. Set other server flags through their SLOTLINE_ variables. With TRACE=FILE,
it also writes a trace for Perfetto.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable

import torch
from slotline.server import cli


def slotline(*arguments: str) -> str:
    return subprocess.check_output([sys.executable, "-m", "slotline.server", *arguments], text=True)


def profile(*bench_arguments: str) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        figures = slotline("bench", *bench_arguments, "--json")
    print(figures, end="")
    if trace := os.environ.get("TRACE"):
        profiler.export_chrome_trace(trace)
    events = profiler.profiler.kineto_results.events()
    spans = sorted((e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type().name == "CUDA")
    wall = json.loads(figures)["wall_s"] * 1e9
    reached = spans[-1][1] - wall  # what came before was the warm-up
    spans = [span for span in spans if span[0] >= reached]
    # A kernel may start early and wait for the one before it, so it is charged only from that one's end.
    spent: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for start, end, name in spans:
        name = "cuBLAS" if name[0] != "_" and ("nvjet" in name or "gemm" in name) else name[:60]
        spent[name] += max(0, end - max(start, reached))
        launches[name] += 1
        reached = max(reached, end)
    print(f"The GPU was busy for {spent.total() / wall:.1%} of {wall / 1e9:.2f} s")
    for name, time in spent.most_common(14):
        print(
            f"{time / wall:7.1%} {launches[name]:8} x {time / launches[name] / 1e3:8.1f} us  {name}",
            flush=True,
        )


def serve_during(model: str, work: Callable[[], None]) -> None:
    """The profiler sees only its own process, so the server runs in this one."""

    def drive() -> None:
        try:
            slotline("health", "--wait", "600")
            work()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    with tempfile.TemporaryDirectory() as folder:
        os.environ["SLOTLINE_LISTEN"] = os.environ["SLOTLINE_TARGET"] = f"unix:{folder}/socket"
        threading.Thread(target=drive, daemon=True).start()
        cli.app(["serve", model, "--random-weights"])


if __name__ == "__main__":
    serve_during(sys.argv[1], lambda: profile(*sys.argv[2:]))
