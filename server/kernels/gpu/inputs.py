"""The first kernel of a step."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import POSITIONS, ROWS, SLOTS, TOKENS, RowState
from .launch import let_next_start, run, wait

_BLOCK = 256
_TOKENS, _POSITIONS, _ROWS, _SLOTS = map(tl.constexpr, (TOKENS, POSITIONS, ROWS, SLOTS))


def feed(inputs: Tensor, rows: RowState) -> Tensor:
    count = inputs.shape[1]
    tokens = inputs.new_empty(count)
    grid = (triton.cdiv(count, _BLOCK),)
    run(
        _feed, grid, inputs, rows.tables, rows.last_tokens, tokens, count, *rows.tables.stride()[:2],
        POOLS=len(rows.tables), BLOCK=_BLOCK,
    )  # fmt: skip
    return tokens


@triton.jit(do_not_specialize=["count"])
def _feed(
    inputs, tables, last_tokens, tokens, count, pool_stride, row_stride,
    POOLS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    token = tl.load(inputs + _TOKENS * count + at, inside, 0)
    position = tl.load(inputs + _POSITIONS * count + at, inside, 0)
    row = tl.load(inputs + _ROWS * count + at, inside, 0).to(tl.int64)
    wait(PDL)
    for pool in tl.static_range(POOLS):
        slot = tl.load(inputs + (_SLOTS + pool) * count + at, inside, -1)
        tl.store(tables + pool * pool_stride + row * row_stride + position, slot, slot >= 0)
    tl.store(tokens + at, tl.where(token < 0, tl.load(last_tokens + row, token < 0, 0), token), inside)
