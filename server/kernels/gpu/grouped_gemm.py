"""The GEMM with a grouped matrix, whose tiles are dequantized in registers for the tensor cores."""

import triton
import triton.language as tl

from .dequantize import fields, shortfall, tile_values
from .gemm import finish
from .launch import let_next_start, prefetch, wait


@triton.jit
def tile_rows(block, WIDTH: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr):
    """A tile's rows: if gated, gate rows and then up rows. Those past the end repeat earlier ones."""
    return _rows_at(tl.arange(0, ROWS), block, WIDTH, ROWS, GATED)


@triton.jit
def _rows_at(places, block, WIDTH: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr):
    RUN: tl.constexpr = ROWS // 2 if GATED else ROWS
    rows = block * RUN + places % RUN
    return (rows if WIDTH % RUN == 0 else rows % WIDTH) + places // RUN * WIDTH


@triton.jit
def finish_rows(
    y, rows, row_scales, bias, out_rows, live, block,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    """`finish`, for the products y [M, ROWS] with `tile_rows`."""
    if row_scales is not None:
        y *= tl.load(row_scales + rows)[None, :]
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATED:
        y = tl.reshape(tl.permute(tl.reshape(y, (y.shape[0], 2, y.shape[1] // 2)), (0, 2, 1)), y.shape)
    finish(y, out_rows, live, block, WIDTH, ACTIVATION, GATED, ADD)


@triton.jit
def _load_halfwords(
    codes, rows, step, STORED: tl.constexpr, CODING: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr
):
    LENGTH: tl.constexpr = STORED // fields(CODING)
    at = step * (BLOCK // fields(CODING)) + tl.arange(0, BLOCK // fields(CODING))[None, :]
    pointers = codes + rows[:, None] * LENGTH + at
    return tl.load(pointers) if WHOLE else tl.load(pointers, at < LENGTH, 0)


@triton.jit
def _load_groups(
    table, rows, step, HEIGHT: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr, CODING: tl.constexpr,
    BLOCK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """A block's scales or zeros, as `tile_values` takes them.

    One is loaded for every 16 columns, however large the groups: the compiler reads ahead only where each
    thread has four bytes to fetch.
    """
    if table is None:
        return ()
    else:
        groups = step * BLOCK // GROUP + 16 * tl.arange(0, BLOCK // 16) // GROUP
        if not WHOLE:
            groups = tl.minimum(groups, (STORED - 1) // GROUP)
        loaded = tl.load(table + rows[:, None] + groups[None, :] * HEIGHT)
        if fields(CODING) == 2:
            first, second = tl.split(tl.reshape(loaded, (rows.shape[0], BLOCK // 32, 2)))
            return (first, second) if GROUP == 16 else (first,)
        else:
            even, odd = tl.split(tl.reshape(loaded, (rows.shape[0], BLOCK // 64, 2, 2)))
            first, third = tl.split(even)
            second, fourth = tl.split(odd)
            return (
                (first, second, third, fourth) if GROUP == 16 else (first, third) if GROUP == 32 else (first,)
            )


@triton.jit
def multiply_grouped(
    x_rows, live, order, codes, scales, zeros, rows, first, STEPS: tl.constexpr, HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr, CODING: tl.constexpr, BLOCK: tl.constexpr,
    WGMMA: tl.constexpr,
):  # fmt: skip
    """From pointers to M input rows, their [M, ROWS] product in float32 over STEPS blocks from the `first`.

    The weights are the left operand, which alone the wide matrix instructions take from registers.
    """
    WHOLE: tl.constexpr = STORED % BLOCK == 0 and DEPTH % BLOCK == 0  # no block needs a mask
    PARTS: tl.constexpr = 2 if WGMMA else 1
    y = tl.zeros((rows.shape[0], x_rows.shape[0]), tl.float32)
    # Given bounds that it does not know, the assembler would wait after every matrix instruction.
    for nth in range(STEPS):
        # Triton leaves a step's last products running into the next. With two parts, each has its own
        # registers, and they are free again by its next turn. tests/kernels/races.py checks that.
        for part in tl.static_range(PARTS):
            y = _add_block(
                y, x_rows, live, order, codes, scales, zeros, rows, (first + nth) * PARTS + part,
                HEIGHT, DEPTH, STORED, GROUP, CODING, BLOCK // PARTS, WHOLE,
            )  # fmt: skip
    return y.T * shortfall(CODING, x_rows.dtype.element_ty)


@triton.jit
def _add_block(
    y, x_rows, live, order, codes, scales, zeros, rows, step, HEIGHT: tl.constexpr, DEPTH: tl.constexpr,
    STORED: tl.constexpr, GROUP: tl.constexpr, CODING: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    own_scales = _load_groups(scales, rows, step, HEIGHT, STORED, GROUP, CODING, BLOCK, WHOLE)
    own_zeros = _load_groups(zeros, rows, step, HEIGHT, STORED, GROUP, CODING, BLOCK, WHOLE)
    columns = step * BLOCK + tl.arange(0, BLOCK)[None, :]
    if order is not None:
        at = tl.load(order + columns, columns < STORED, 0)
        x = tl.load(x_rows[:, None] + at, live[:, None] & (columns < STORED), 0.0)
    else:
        x = tl.load(
            x_rows[:, None] + columns, live[:, None] if WHOLE else live[:, None] & (columns < DEPTH), 0.0
        )
    halfwords = _load_halfwords(codes, rows, step, STORED, CODING, BLOCK, WHOLE)
    w = tile_values(halfwords, own_scales, own_zeros, CODING, x.dtype)
    return tl.dot(w, x.T, y, input_precision="tf32x3")


@triton.jit(do_not_specialize=["count"])
def grouped_gemm(
    x, codes, scales, zeros, row_scales, bias, sums, out, count,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr, CODING: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, WGMMA: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    HEIGHT: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    STEPS: tl.constexpr = (STORED + BLOCK - 1) // BLOCK // SPLITS
    FIELDS: tl.constexpr = fields(CODING)
    start, block = tl.program_id(0) * TOKENS, tl.program_id(1)
    split = tl.program_id(2) if SPLITS > 1 else 0
    first = split * STEPS
    rows = tile_rows(block, WIDTH, ROWS, GATED)
    lines = tl.minimum(first * BLOCK // FIELDS + 64 * tl.arange(0, 256 // ROWS), STORED // FIELDS - 1)
    prefetch(codes + rows[:, None] * (STORED // FIELDS) + lines[None, :], PDL)  # 32 KiB a program
    groups = tl.minimum(first * BLOCK // GROUP + tl.arange(0, 32), (STORED - 1) // GROUP)
    if scales is not None:
        some = _rows_at(tl.arange(0, 4) * (ROWS // 4), block, WIDTH, ROWS, GATED)
        prefetch(scales + some[:, None] + groups[None, :] * HEIGHT, PDL)
    wait(PDL)
    # Steps are padded to 128 tokens, so the last of longer tiles may be half empty.
    for halved in tl.static_range(2 if TOKENS > 128 else 1):
        if TOKENS <= 128 or (count - start <= TOKENS // 2) == halved:
            tokens = start + tl.arange(0, TOKENS >> halved)
            live = tokens < count
            y = multiply_grouped(
                x + tokens * DEPTH, live, None, codes, scales, zeros, rows, first, STEPS,
                HEIGHT, DEPTH, STORED, GROUP, CODING, BLOCK, WGMMA,
            )  # fmt: skip
            if SPLITS == 1:
                out_rows = out + tokens * WIDTH
                finish_rows(y, rows, row_scales, bias, out_rows, live, block, WIDTH, ACTIVATION, GATED, ADD)
            else:  # A row that is repeated stores the same sum again.
                tl.store(sums + (split * count + tokens[:, None]) * HEIGHT + rows[None, :], y, live[:, None])


@triton.jit(do_not_specialize=["count"])
def add_splits(
    sums, row_scales, bias, out, count, WIDTH: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    HEIGHT: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    token, block = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1)
    rows = tile_rows(block, WIDTH, ROWS, GATED)
    wait(PDL)
    y = tl.zeros((1, ROWS), tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(sums + (split * count + token[:, None]) * HEIGHT + rows[None, :])
    finish_rows(
        y, rows, row_scales, bias, out + token * WIDTH, token >= 0, block, WIDTH, ACTIVATION, GATED, ADD
    )


@triton.jit
def widen_grouped(
    codes, scales, zeros, row_scales, out, HEIGHT: tl.constexpr, DEPTH: tl.constexpr, STORED: tl.constexpr,
    GROUP: tl.constexpr, CODING: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    step, rows = tl.program_id(0), tile_rows(tl.program_id(1), HEIGHT, ROWS, False)
    DTYPE: tl.constexpr = out.dtype.element_ty if row_scales is None else tl.float32
    values = shortfall(CODING, DTYPE) * tile_values(
        _load_halfwords(codes, rows, step, STORED, CODING, BLOCK, STORED % BLOCK == 0),
        _load_groups(scales, rows, step, HEIGHT, STORED, GROUP, CODING, BLOCK, STORED % BLOCK == 0),
        _load_groups(zeros, rows, step, HEIGHT, STORED, GROUP, CODING, BLOCK, STORED % BLOCK == 0),
        CODING,
        DTYPE,
    )
    if row_scales is not None:
        values *= tl.load(row_scales + rows)[:, None]
    columns = step * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait(PDL)
    tl.store(out + rows[:, None].to(tl.int64) * DEPTH + columns, values, columns < DEPTH)
