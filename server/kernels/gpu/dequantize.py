"""Turns a grouped matrix's codes into numbers, in registers. kernels/grouped.py has the layout.

At four bits, an H100 has time for five instructions a weight while it reads them, and its conversions from
integers are too slow. So codes become floating-point numbers by moving their bits.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter runs no assembly


@triton.constexpr_function
def fields(coding):
    """The codes in a halfword."""
    return 4 if coding.endswith("4") else 2


@triton.jit
def tiny_values(words, LOW: tl.constexpr, CODING: tl.constexpr):
    """The codes from bit LOW as float32, times 2 ** tiny_exponent. Subnormal numbers cost a GPU no time."""
    if CODING == "fp4":  # the sign stays on top, and the rest goes to the low end of the exponent
        bits = words << (28 - LOW) >> 6 & -0x7E400000
    elif CODING == "fp8":
        bits = words << (24 - LOW) >> 4 & -0x78100000
    else:
        unsigned = words.to(tl.uint32, bitcast=True)  # a number's bits count like an integer's up to 2 ** 24
        bits = unsigned >> (LOW // 24 * 24) & (((1 << 16 // fields(CODING)) - 1) << LOW % 24)
    return bits.to(tl.float32, bitcast=True)


@triton.constexpr_function
def tiny_exponent(low, coding):
    return {"fp4": -126, "fp8": -120}.get(coding, low % 24 - 149)


@triton.constexpr_function
def shortfall(coding, dtype):
    """How many times too small `tile_values` are. It lets E2M1's bias and its scale be one factor."""
    return 2.0**32 if coding == "fp4" and dtype == tl.bfloat16 else 1.0


@triton.jit
def tile_values(halfwords, scales, zeros, CODING: tl.constexpr, DTYPE: tl.constexpr):
    """From halfwords [R, 16 * U], the values [R, columns] in DTYPE, divided by their `shortfall`.

    scales and zeros are tuples of [R, U] tensors: none, or one for each group in a unit.
    """
    R: tl.constexpr = halfwords.shape[0]
    units = tl.reshape(halfwords, (R, halfwords.shape[1] // 16, 16))
    values = tl.join(
        _field(units, scales, zeros, 0, CODING, DTYPE), _field(units, scales, zeros, 1, CODING, DTYPE)
    )
    if fields(CODING) == 2:
        values = tl.permute(values, (0, 1, 3, 2))
    else:
        more = tl.join(
            _field(units, scales, zeros, 2, CODING, DTYPE), _field(units, scales, zeros, 3, CODING, DTYPE)
        )
        values = tl.permute(tl.join(values, more), (0, 1, 4, 3, 2))
    return tl.reshape(values, (R, halfwords.shape[1] * fields(CODING)))


@triton.jit
def _field(units, scales, zeros, FIELD: tl.constexpr, CODING: tl.constexpr, DTYPE: tl.constexpr):
    if shortfall(CODING, DTYPE) != 1:
        return _fp4_field(units, scales[FIELD * len(scales) // 4], FIELD)
    else:
        return _any_field(units, scales, zeros, FIELD, CODING, DTYPE)


@triton.jit
def _fp4_field(units, scale, FIELD: tl.constexpr):
    """In bfloat16, which holds the scales of both MXFP4 and NVFP4 exactly."""
    tiny = tl.inline_asm_elementwise(_fp4_assembly(FIELD), "=r,r", [units], tl.int16, is_pure=True, pack=2)
    nothing = tl.zeros(units.shape, tl.bfloat16)
    bias = tl.full(units.shape, 2.0**126 / shortfall("fp4", tl.bfloat16), tl.bfloat16)
    factor = _fma(scale.to(tl.bfloat16)[:, :, None], bias, nothing)
    return _fma(tiny.to(tl.bfloat16, bitcast=True), factor, nothing)


@triton.constexpr_function
def _fp4_assembly(field):
    """One multiplication makes two copies of a code: for the sign, and for the exponent and mantissa."""
    low = 4 * (field % 2)
    code = f"shr.b32 t, $1, {8 * (field // 2)}; and.b32 t, t, {0xF000F << low};"
    return f"{{ .reg .b32 t; {code} mul.lo.u32 t, t, {0x1040 >> low}; and.b32 $0, t, 0x81C081C0; }}"


@triton.jit
def _any_field(units, scales, zeros, FIELD: tl.constexpr, CODING: tl.constexpr, DTYPE: tl.constexpr):
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16  # both hold every code exactly
    BASE: tl.constexpr = -128 if CODING == "int8" else 128 if tl.bfloat16 == HALF else 1024
    values = _half_values(units, FIELD, CODING, HALF)
    one, rest = tl.full(units.shape, 1, HALF), tl.zeros(units.shape, HALF)
    if len(zeros) > 0:
        zero = zeros[FIELD * len(zeros) // fields(CODING)]
        values = _fma(values, one, (-BASE - zero.to(tl.float32)).to(HALF)[:, :, None])
    elif CODING == "int4":
        values = _fma(values, one, tl.full(units.shape, -BASE - 8, HALF))
    if len(scales) > 0:
        scale = scales[FIELD * len(scales) // fields(CODING)]
        exact = scale.to(tl.float32)
        if tl.float32 == DTYPE:
            values = values.to(DTYPE) * exact[:, :, None]
        else:
            rounded = scale if scale.dtype == HALF else exact.to(HALF)
            if scale.dtype != HALF:  # or a value would be rounded twice
                rest = _fma(values, (exact - rounded.to(tl.float32)).to(HALF)[:, :, None], rest)
            values = _fma(values, rounded[:, :, None], rest)
    return values.to(DTYPE)


@triton.jit
def _half_values(halfwords, FIELD: tl.constexpr, CODING: tl.constexpr, HALF: tl.constexpr):
    """One field's numbers. Integers come with `_any_field`'s BASE added."""
    MANTISSA: tl.constexpr = 7 if tl.bfloat16 == HALF else 10
    WHOLE: tl.constexpr = 0x4300 if tl.bfloat16 == HALF else 0x6400  # the number whose last bit is worth 1
    BITS: tl.constexpr = 16 // fields(CODING)
    LOW: tl.constexpr = BITS * FIELD
    if CODING == "int4":
        values = _bits(halfwords, -LOW, 0xF, _filled(halfwords, WHOLE)).to(HALF, bitcast=True)
    elif CODING == "int8":  # bfloat16 has room for seven bits, so the eighth chooses what is subtracted
        low = _bits(halfwords, -LOW, 0x7F, _filled(halfwords, WHOLE)).to(HALF, bitcast=True)
        high = _bits(halfwords, -LOW, 0x80, _filled(halfwords, WHOLE + 0x80)).to(HALF, bitcast=True)
        values = _fma(high, tl.full(low.shape, -1, HALF), low)
    else:
        PLACE: tl.constexpr = MANTISSA - (1 if CODING == "fp4" else 3)
        sign = _bits(halfwords, 16 - BITS - LOW, 0x8000, _filled(halfwords, 0))
        tiny = _bits(halfwords, PLACE - LOW, ((1 << (BITS - 1)) - 1) << PLACE, sign).to(HALF, bitcast=True)
        BIAS: tl.constexpr = (127 if tl.bfloat16 == HALF else 15) - (1 if CODING == "fp4" else 7)
        values = _fma(tiny, tl.full(tiny.shape, 2.0**BIAS, HALF), tl.zeros(tiny.shape, HALF))
    return values


@triton.jit
def _filled(like, VALUE: tl.constexpr):
    return tl.full(like.shape, VALUE, tl.int16)


@triton.jit
def _bits(halfwords, LEFT: tl.constexpr, MASK: tl.constexpr, flipped):
    """(halfwords << LEFT & MASK) ^ flipped, two at a time. The compiler would do them one by one."""
    if _INTERPRETED:
        result = ((halfwords.to(tl.int32) << 16 >> (16 - LEFT)) & MASK).to(tl.int16) ^ flipped
    else:
        result = tl.inline_asm_elementwise(
            _bits_assembly(LEFT, MASK), "=r,r,r", [halfwords, flipped], tl.int16, is_pure=True, pack=2
        )
    return result


@triton.constexpr_function
def _bits_assembly(left, mask):
    shift = f"{'shl' if left > 0 else 'shr'}.b32 t, $1, {abs(left)};"
    return f"{{ .reg .b32 t; {shift} lop3.b32 $0, t, {mask * 0x10001}, $2, 0x6a; }}"


@triton.jit
def _fma(a, b, c):
    """a * b + c in 16 bits, two at a time."""
    if _INTERPRETED:
        result = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(a.dtype)
    else:
        ASSEMBLY: tl.constexpr = (
            "fma.rn.bf16x2 $0, $1, $2, $3;" if a.dtype == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
        )
        result = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2)
    return result
