// What all the kernels share. They are compiled once for each dtype, and compute in float32.
#pragma once

#include <math.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

#if __AVX512F__
#include <immintrin.h>
enum { LANES = 16 };
#elif __AVX__
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

typedef union { uint32_t bits; float value; } word;  // one float32, or two bfloat16
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));

#if BFLOAT16
typedef uint16_t element;
INLINE float widen(element x) { return (word){.bits = (uint32_t)x << 16}.value; }
INLINE element narrow(float x) {  // to the nearest, and ties to even
    uint32_t bits = (word){.value = x}.bits;
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float element;
INLINE float widen(element x) { return x; }
INLINE element narrow(float x) { return x; }
#endif

// Unlike expf, it can be vectorized. x = n ln 2 + r, and the series for e^r is within float32's rounding.
INLINE float exponential(float x) {
    float bounded = x < -87 ? -87 : x > 88 ? 88 : x;
    word shifted = {.value = bounded * 1.44269504f + 0x1.8p23f};  // leaves n in the low bits
    float n = shifted.value - 0x1.8p23f;
    float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    float series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail)));
    return x < -87 ? 0 : series * (word){.bits = (shifted.bits + 127) << 23}.value;
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
