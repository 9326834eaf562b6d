"""Counts how many distinct experts a layer reads in a step while `slotline bench` runs, by the step's size.

    python -m benchmarks.experts benchmarks/shapes/gpt-oss-20b few [more bench flags]

Random weights can send every token to the same few experts, which would flatter a figure. The counting is
captured in the graphs and slows them, so take speeds from another run. A step's padding counts too.
"""

import sys
from typing import Any

import torch
from slotline.server import kernels
from slotline.server.engine.runner import hardware
from slotline.server.kernels.interface import Picks
from torch import Tensor

from .kernel_times import serve_during, slotline

_MOST_EXPERTS, _MOST_TOKENS = 1024, 1 << 16


def count_experts(model: str, bench_arguments: list[str]) -> None:
    device = hardware.choose_device("auto")
    backend: Any = kernels.for_device(device)
    mix_experts, picks_per_token = backend.mix_experts, set()
    totals = torch.zeros(_MOST_TOKENS, 2, dtype=torch.int64, device=device)  # layers run, and their experts

    def counting(x: Tensor, picks: Picks, *rest: Any) -> Any:
        used = totals.new_zeros(_MOST_EXPERTS).index_fill_(0, picks.ids.flatten().long(), 1)
        totals[len(x), 0].add_(1)
        totals[len(x), 1].add_(used.sum())
        picks_per_token.add(picks.ids.shape[1])
        return mix_experts(x, picks, *rest)

    def measure() -> None:
        before = totals.to("cpu", copy=True)
        slotline("bench", *bench_arguments)
        print(f"A token picks {max(picks_per_token)} experts, any shared one included.")
        print("| tokens in the step | layers run | distinct experts in a layer |\n|---|---|---|")
        for size, (layers, experts) in enumerate((totals.cpu() - before).tolist()):
            if layers:
                print(f"| {size} | {layers} | {experts / layers:.1f} |", flush=True)

    backend.mix_experts = counting
    serve_during(model, measure)


if __name__ == "__main__":
    count_experts(sys.argv[1], sys.argv[2:])
