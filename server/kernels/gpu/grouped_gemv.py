"""The GEMV with a grouped matrix: one token, in float32, at about three instructions a weight."""

import triton
import triton.language as tl

from .dequantize import fields, tiny_exponent, tiny_values
from .grouped_gemm import finish_rows, tile_rows
from .launch import let_next_start, wait

# The sums are this power of two times too small, which keeps both them and the input well inside float32.
_SUM_EXPONENT = tl.constexpr(-64)


@triton.jit
def _load_words(codes, rows, start, STORED: tl.constexpr, CODING: tl.constexpr, BLOCK: tl.constexpr):
    """[ROWS, threads, 4] int32."""
    LENGTH: tl.constexpr = STORED // fields(CODING) // 2
    at = start // fields(CODING) // 2 + tl.arange(0, BLOCK // fields(CODING) // 2)[None, :]
    pointers = codes.to(tl.pointer_type(tl.int32)) + rows[:, None] * LENGTH + at
    if STORED % BLOCK == 0:
        words = tl.load(pointers, eviction_policy="evict_first")
    else:
        words = tl.load(pointers, at < LENGTH, 0, eviction_policy="evict_first")
    return tl.reshape(words, (rows.shape[0], at.shape[1] // 4, 4))


@triton.jit
def _load_own_groups(
    table, rows, start, HEIGHT: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr, CODING: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A tuple of scales or zeros [ROWS, threads], one for each group in a thread's unit."""
    UNIT: tl.constexpr = 16 * fields(CODING)
    units = tl.arange(0, 2 * BLOCK // UNIT)[None, :] // 2
    found = ()
    if table is not None:
        for column in tl.static_range(0, UNIT, GROUP):
            groups = tl.minimum(start + units * UNIT + column, STORED - 1) // GROUP
            loaded = tl.load(table + groups * HEIGHT + rows[:, None])
            found = found + (loaded,)  # type: ignore[assignment]  # noqa: RUF005
    return found


@triton.jit
def _load_pairs(vector, columns, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    """The even and the odd ones of each thread's 8 columns, as [1, threads, 4] float32."""
    values = (
        tl.load(vector + columns) if DEPTH % BLOCK == 0 else tl.load(vector + columns, columns < DEPTH, 0.0)
    )
    return tl.split(tl.reshape(values.to(tl.float32), (1, columns.shape[1] // 8, 4, 2)))


@triton.jit
def _add_products(sums, words, inputs, LOW: tl.constexpr, CODING: tl.constexpr):
    inputs *= 2.0 ** (_SUM_EXPONENT - tiny_exponent(LOW, CODING))
    return tl.fma(tiny_values(words, LOW, CODING), inputs, sums)


@triton.jit
def multiply_one(
    x, gain, eps, codes, scales, zeros, rows, HEIGHT: tl.constexpr, DEPTH: tl.constexpr, STORED: tl.constexpr,
    GROUP: tl.constexpr, CODING: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One token's product [1, ROWS] in float32, after an RMSNorm if there is a gain. It calls `wait`.

    A thread takes half a unit of every row. Scales and zeros are applied to its sums, and not to each weight.
    """
    FIELDS: tl.constexpr = fields(CODING)
    BITS: tl.constexpr = 16 // FIELDS
    THREADS: tl.constexpr = BLOCK // FIELDS // 8
    TOGETHER: tl.constexpr = min(FIELDS, GROUP // 16)  # fields that share a scale
    places = tl.arange(0, 8 * THREADS)[None, :]
    firsts = places // 16 * (16 * FIELDS) + places % 16  # the first field's columns
    # The weights are read one tile ahead, the first while the previous kernel is still running.
    next_words = _load_words(codes, rows, 0, STORED, CODING, BLOCK)
    next_scales = _load_own_groups(scales, rows, 0, HEIGHT, STORED, GROUP, CODING, BLOCK)
    next_zeros = _load_own_groups(zeros, rows, 0, HEIGHT, STORED, GROUP, CODING, BLOCK)
    wait(PDL)
    y = tl.zeros((rows.shape[0], THREADS), tl.float32)
    squares = tl.zeros((1, THREADS, 4), tl.float32)
    for start in tl.static_range(0, STORED, BLOCK):
        words, own_scales, own_zeros = next_words, next_scales, next_zeros
        if start + BLOCK < STORED:
            next_words = _load_words(codes, rows, start + BLOCK, STORED, CODING, BLOCK)
            next_scales = _load_own_groups(scales, rows, start + BLOCK, HEIGHT, STORED, GROUP, CODING, BLOCK)
            next_zeros = _load_own_groups(zeros, rows, start + BLOCK, HEIGHT, STORED, GROUP, CODING, BLOCK)
        for run_start in tl.static_range(0, FIELDS, TOGETHER):
            products, inputs = tl.zeros(words.shape, tl.float32), tl.zeros((1, THREADS, 4), tl.float32)
            for field in tl.static_range(run_start, run_start + TOGETHER):
                even, odd = _load_pairs(x, start + 16 * field + firsts, DEPTH, BLOCK)
                if gain is not None:
                    squares = tl.fma(even, even, tl.fma(odd, odd, squares))
                    even_gain, odd_gain = _load_pairs(gain, start + 16 * field + firsts, DEPTH, BLOCK)
                    even, odd = even * even_gain, odd * odd_gain
                inputs += even + odd
                products = _add_products(products, words, even, BITS * field, CODING)
                products = _add_products(products, words, odd, BITS * field + 16, CODING)
            part = tl.sum(products, 2)
            total = tl.sum(inputs, 2) * 2.0**_SUM_EXPONENT
            if zeros is not None:
                part -= own_zeros[run_start // TOGETHER].to(tl.float32) * total
            elif CODING == "int4" or CODING == "int8":
                part -= total * 2 ** (BITS - 1)
            if scales is not None:
                part *= own_scales[run_start // TOGETHER].to(tl.float32)
            y += part
    y = tl.sum(y, 1)[None, :] * 2.0**-_SUM_EXPONENT
    if gain is not None:  # RMSNorm's divisor is one number, so it can come after the product
        y *= tl.rsqrt(tl.sum(tl.sum(squares, 2), 1) / DEPTH + eps)[:, None]
    return y


@triton.jit
def grouped_gemv(
    x, codes, scales, zeros, row_scales, bias, gain, out, eps,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr, CODING: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    HEIGHT: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    block, only = tl.program_id(0), tl.arange(0, 1)
    rows = tile_rows(block, WIDTH, ROWS, GATED)
    y = multiply_one(
        x, gain, eps, codes, scales, zeros, rows, HEIGHT, DEPTH, STORED, GROUP, CODING, BLOCK, PDL
    )
    finish_rows(y, rows, row_scales, bias, out + only, only == 0, block, WIDTH, ACTIVATION, GATED, ADD)
