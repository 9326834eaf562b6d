"""Launches kernels, and compiles them ahead of time.

From sm_90 on, launches are programmatic dependent launches (PDL): a kernel may start while the one before
it still runs. So until it calls `wait`, a program writes nothing and reads only what no kernel writes:
weights, and the step's upload. At least one program of every launch waits, or the kernel could end before
its predecessor and release its successor too soon.

A kernel may also wait before it lets the next one start. That one can then use at once whatever the kernels
before both of them wrote.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    capability: int  # such as 90 for sm_90

    @property
    def hopper(self) -> bool:
        """Whether it takes Hopper's large tiles. Later cards for desktops lack the shared memory."""
        return self.capability >= 90 and self.shared_memory >= 227 << 10


class Tiled(NamedTuple):
    """An argument that the copy engine (TMA) moves a block at a time, with zeros beyond its edges."""

    tensor: torch.Tensor
    block: tuple[int, ...]


@dataclass(frozen=True)
class Variant:
    """A launch with dtypes in place of its tensors: all that decides which variant is compiled."""

    kernel: Any
    arguments: tuple[Any, ...]
    constants: tuple[tuple[str, Any], ...]

    def compile(self) -> Any:
        return self.kernel.warmup(*map(_for_triton, self.arguments), grid=(1,), **dict(self.constants))


_recorded: ContextVar[list[Variant] | None] = ContextVar("recorded", default=None)


@cache
def card() -> Card:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    shared = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stubs lack it
    return Card(properties.multi_processor_count, shared, 10 * properties.major + properties.minor)


def run(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    constants["PDL"] = constants["launch_pdl"] = (
        card().capability >= 90 and not triton.knobs.runtime.interpret
    )
    if (calls := _recorded.get()) is None:
        kernel[grid](*map(_for_triton, arguments), **constants)
    else:
        stand_ins = tuple(_stand_in(kernel, at, argument) for at, argument in enumerate(arguments))
        calls.append(Variant(kernel, stand_ins, tuple(constants.items())))


def _for_triton(argument: Any) -> Any:
    if isinstance(argument, Tiled):
        return TensorDescriptor.from_tensor(argument.tensor, list(argument.block))
    return argument


def _stand_in(kernel: Any, at: int, argument: Any) -> Any:
    """Calls that differ only in a size on which the kernel does not specialize become equal."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype
    if isinstance(argument, Tiled):
        return _one_block(argument.tensor.dtype, argument.block)
    return 2 if kernel.params[at].do_not_specialize else argument


@cache
def _one_block(dtype: torch.dtype, block: tuple[int, ...]) -> Tiled:
    return Tiled(torch.empty(block, dtype=dtype, device="meta"), block)


@contextmanager
def recording() -> Iterator[list[Variant]]:
    """Notes launches without making them."""
    calls: list[Variant] = []
    token = _recorded.set(calls)
    try:
        yield calls
    finally:
        _recorded.reset(token)


def compile_all(calls: list[Variant]) -> None:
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


@triton.jit
def prefetch(pointers, PDL: tl.constexpr):
    """Starts these addresses' cache lines on their way to L2, which is worth it only before `wait`."""
    if PDL:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
        )
