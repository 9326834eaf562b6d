"""Makes a GPU ready to serve, so that no request waits for a compiler or is the first to need memory."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ..options import EngineInfo
from ..request import Outcome, Request, Sampling
from ..scheduler.scheduler import Scheduler
from .graphs import Graphs
from .runner import Runner
from .worker import Worker

_BYTES_PER_GRAPH = 4 << 20  # the driver's own copy of a graph of some hundred kernels


def compile_kernels(worker: Worker, rehearse: Callable[[], None], copies: int) -> int:
    """For the graphs and `rehearse`. Returns the graphs' bytes, with so many copies of the temporaries."""
    from ...kernels.gpu import launch

    with _capture_stream():
        # cuBLAS makes its handles and workspace on first use, which a capture does not allow.
        square = worker.hidden.new_zeros(64, 64)
        torch.addmm(square[0], square @ square, square)
        torch.cuda.empty_cache()
        before, pool = torch.cuda.memory_reserved(), torch.cuda.graph_pool_handle()
        with launch.recording() as calls:
            for graphs in _graphs(worker):
                # From 1,024 tokens on, kernels change only at powers of two.
                *sizes, largest = graphs.sizes
                graphs.capture([*(s for s in sizes if s < 1024 or s.bit_count() == 1), largest], pool)
            temporaries = torch.cuda.memory_reserved() - before
            rehearse()
    for graphs in _graphs(worker):
        graphs.forget()
    launch.compile_all(calls)
    return copies * temporaries + _BYTES_PER_GRAPH * sum(len(graphs.sizes) for graphs in _graphs(worker))


def encoder_bytes(encode: Callable[[], torch.Tensor], step_tokens: int) -> int:
    """What encoding the largest picture takes, and a whole step's features: as made, joined and kept."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, features = torch.cuda.memory_reserved(), encode()
    return torch.cuda.max_memory_reserved() - before + 3 * step_tokens * features[:, 0].nbytes


def capture_graphs(worker: Worker) -> None:
    pool = torch.cuda.graph_pool_handle()
    with _capture_stream():
        for graphs in _graphs(worker):
            graphs.capture(graphs.sizes if graphs.replays else [], pool)
    torch.cuda.synchronize()
    # The first pinned buffer of each size takes milliseconds, during which the device can run dry.
    buffers = [
        torch.empty(1 << bits, dtype=torch.uint8, pin_memory=True) for bits in range(2, 22) for _ in range(6)
    ]
    del buffers


def _graphs(worker: Worker) -> list[Graphs]:
    return [program for program in worker.programs if isinstance(program, Graphs)]


def _capture_stream() -> torch.cuda.StreamContext:
    """The default stream cannot be captured."""
    torch.cuda.synchronize()
    return torch.cuda.stream(_side_stream())


@cache
def _side_stream() -> torch.cuda.Stream:
    """Always the same one, because cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()


def run_worst_case(runner: Runner[Any], scheduler: Scheduler, info: EngineInfo) -> bool:
    """Fills every row and a whole step, with penalties, truncation and logprobs. False if a request fails."""
    sampling = Sampling(temperature=1, top_p=0.9, top_k=50, repetition_penalty=1.1, logit_bias={0: 1})
    generates = info.task == "generate"
    longest = max(1, min(info.max_prompt_tokens, info.step_tokens - info.max_running + 1))
    for row, length in enumerate([longest] + [1] * (info.max_running - 1)):
        scheduler.submit(
            Request(
                [0] * length,
                1,
                sampling,
                logprobs=generates,
                prompt_logprobs=generates and not info.encoder_decoder,
                top_logprobs=20,
                logprob_token_ids=(0,),
                cache_salt=str(row),
            )
        )
    while step := scheduler.plan():
        launch = runner.forward(step)
        runner.sample(launch)
        torch.cuda.synchronize()
        scheduler.commit(runner.read(launch))
    return all(ending.outcome is Outcome.LENGTH for ending in scheduler.take_report().endings.values())
