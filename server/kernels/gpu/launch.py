"""Launches kernels, and compiles them ahead of time.

From sm_90 on, launches are programmatic dependent launches (PDL): a kernel may start while the one before
it still runs. So every program calls `wait`, and before that it writes nothing and reads only what no
kernel writes: weights, and the step's upload.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    hopper: bool  # or later: dependent launch, and matrix instructions that read shared memory


@dataclass(frozen=True)
class Call:
    """A launch with dtypes in place of its tensors: all that decides which variant is compiled."""

    kernel: Any
    arguments: tuple[Any, ...]
    constants: tuple[tuple[str, Any], ...]

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=(1,), **dict(self.constants))


_recorded: ContextVar[list[Call] | None] = ContextVar("recorded", default=None)


@cache
def card() -> Card:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Card(
        properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major >= 9
    )


def run(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    constants["PDL"] = constants["launch_pdl"] = card().hopper
    if (calls := _recorded.get()) is None:
        kernel[grid](*arguments, **constants)
    else:
        stand_ins = tuple(_stand_in(kernel, at, argument) for at, argument in enumerate(arguments))
        calls.append(Call(kernel, stand_ins, tuple(constants.items())))


def _stand_in(kernel: Any, at: int, argument: Any) -> Any:
    """Calls that differ only in a size on which the kernel does not specialize become equal."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype
    return 2 if kernel.params[at].do_not_specialize else argument


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Notes launches without making them."""
    calls: list[Call] = []
    token = _recorded.set(calls)
    try:
        yield calls
    finally:
        _recorded.reset(token)


def compile_all(calls: list[Call]) -> None:
    """The compiler's passes release the GIL, and Triton keeps the results on disk."""
    device = torch.cuda.current_device()
    with ThreadPoolExecutor(
        len(os.sched_getaffinity(0)), initializer=torch.cuda.set_device, initargs=(device,)
    ) as pool:
        list(pool.map(lambda call: call.compile().run, dict.fromkeys(calls)))  # .run builds the launcher


@triton.jit
def let_next_start(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait(PDL: tl.constexpr):
    """Returns once all earlier kernels have finished."""
    if PDL:
        gdc_wait()
