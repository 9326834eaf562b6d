"""The first kernel of a step."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import RowState
from .launch import let_next_start, run, wait

_BLOCK = 256


def feed(inputs: Tensor, rows: RowState) -> Tensor:
    count = inputs.shape[1]
    tokens = inputs.new_empty(count)
    grid = (triton.cdiv(count, _BLOCK),)
    run(_feed, grid, inputs, rows.table, rows.last_tokens, tokens, count, rows.table.stride(0), BLOCK=_BLOCK)
    return tokens


@triton.jit(do_not_specialize=["count"])
def _feed(inputs, table, last_tokens, tokens, count, table_stride, BLOCK: tl.constexpr, PDL: tl.constexpr):
    let_next_start(PDL)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    token = tl.load(inputs + at, inside, 0)
    position = tl.load(inputs + count + at, inside, 0)
    slot = tl.load(inputs + 2 * count + at, inside, -1)
    row = tl.load(inputs + 3 * count + at, inside, 0).to(tl.int64)
    wait(PDL)
    tl.store(table + row * table_stride + position, slot, slot >= 0)
    tl.store(tokens + at, tl.where(token < 0, tl.load(last_tokens + row, token < 0, 0), token), inside)
