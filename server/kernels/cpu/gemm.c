// A matrix product, with the bias, activation and residual that follow it. gemm.py has the layout.

#include <omp.h>

#include "ending.h"

#if MAY_USE_AMX && BFLOAT16 && __AMX_BF16__ && __AVX512F__
#define AMX 1
#include "amx.h"
#endif

// Tokens multiplied at a time. Each has two sums, and all must stay in registers.
enum { TILE = LANES == 16 ? 8 : BFLOAT16 ? 4 : 6 };

// From so many tiles on, a strip is read mostly from the L2 cache, and no longer from memory.
enum { MANY_TILES = 32 };
enum { LINE = 64, NEAR = 16 };  // bytes in a cache line; steps of a product that hide the L2 cache's latency
enum { FAR = 4096 };  // bytes that hide memory's latency, for a strip that is read only once

const int lanes = LANES;  // for Python to read

INLINE floats multiply_add(floats sum, words weights, word x) {
#if !BFLOAT16
    return sum + (floats)weights * x.value;
#elif __AVX512BF16__
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(x.bits));
#else
    sum += (floats)(weights << 16) * widen(x.bits);
    return sum + (floats)(weights & 0xffff0000) * widen(x.bits >> 16);
#endif
}

// While it works, it fetches `pace` bytes a step, from `ahead` bytes into each strip, which may be in the next one.
// With no pace, it brings its own strips into the L1 cache instead.
INLINE void multiply(
    const int tokens, const word *x, int64_t depth, const words *strips[2], int64_t ahead, int pace,
    floats out[][2]
) {
    floats sums[TILE][2] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k++, ahead += pace) {
        for (int half = 0; half < 2; half++)
            if (pace) __builtin_prefetch((const char *)strips[half] + ahead, 0, 2);
            else __builtin_prefetch(strips[half] + k + NEAR, 0, 3);
        // Token by token, so that one input is in a register at a time, and no sum has to leave its own.
        words first = strips[0][k], second = strips[1][k];
#pragma GCC unroll 8
        for (int t = 0; t < tokens; t++) {
            sums[t][0] = multiply_add(sums[t][0], first, x[t * depth + k]);
            sums[t][1] = multiply_add(sums[t][1], second, x[t * depth + k]);
        }
    }
#pragma GCC unroll 8
    for (int t = 0; t < tokens; t++) out[t][0] = sums[t][0], out[t][1] = sums[t][1];
}

// x is [tokens, depth] words, and out is [tokens, rows], or [tokens, rows / 2] if gated.
void product(
    const word *x, const words *weight, const element *bias, element *out,
    int64_t tokens, int64_t rows, int64_t depth, int64_t activation, int64_t gated, int64_t adds,
    int64_t threads
) {
#if AMX
    if (depth % 16 == 0) {
        amx_product(x, weight, bias, out, tokens, rows, depth, activation, gated, adds, threads);
        return;
    }
#endif
    int64_t middle = (rows + 1) / 2, count = (middle + LANES - 1) / LANES, width = gated ? middle : rows;
    int64_t tiles = (tokens + TILE - 1) / TILE;
    // Cores differ in speed, as when one shares its units with another's work. So a long product is dealt out in turns.
    // A short one is not, as a thread prefetches the strips that follow its own.
    int64_t turns = threads * (tiles > MANY_TILES ? 8 : 1);
    omp_set_schedule(turns > threads ? omp_sched_dynamic : omp_sched_static, (count + turns - 1) / turns);
#pragma omp parallel for schedule(runtime) num_threads(threads)
    for (int64_t strip = 0; strip < count; strip++) {
        int pace = 1 + (uint8_t)((sizeof(words) - 1) / tiles);  // The compiler must see that it is not 0.
        const words *strips[2] = {weight + strip * depth, weight + (count + strip) * depth};
        int64_t first[2] = {strip * LANES, middle + strip * LANES};
        int real[2] = {fmin(LANES, middle - first[0]), fmin(LANES, rows - first[1])};
        for (int64_t token = 0, taken; token < tokens; token += taken) {
            floats sums[TILE][2];
            const word *from = x + token * depth;
            int64_t left = tokens - token, ahead = tiles == 1 ? FAR : depth * (sizeof(words) + token / TILE * pace);
            if (left >= TILE && tiles > MANY_TILES) {
                for (int half = 0; half < 2; half++) {
                    for (int64_t at = 0; at < depth * pace; at += LINE)
                        __builtin_prefetch((const char *)strips[half] + ahead + at, 0, 2);
                    for (int t = 0; t < TILE && !(gated && half); t++)
                        __builtin_prefetch(out + (token + t) * width + first[half], 1, 2);
                }
                multiply(taken = TILE, from, depth, strips, 0, 0, sums);
            } else if (left >= TILE) multiply(taken = TILE, from, depth, strips, ahead, pace, sums);
            else if (left >= 4) multiply(taken = 4, from, depth, strips, ahead, pace, sums);
            else if (left >= 2) multiply(taken = 2, from, depth, strips, ahead, pace, sums);
            else multiply(taken = 1, from, depth, strips, ahead, pace, sums);
            finish_tokens(sums, taken, bias, out + token * width, width, first, real, activation, gated, adds);
        }
    }
}

void norm(const element *, const void *, const void *, element *, int64_t, int64_t, int64_t, int64_t, int64_t, float);

// For a few tokens, whose norm takes less time than a second call from Python would.
void normed_product(
    const element *x, const void *gain, const void *shift, const words *weight, const element *bias, element *out,
    int64_t tokens, int64_t rows, int64_t depth, int64_t wide, int64_t centered, int64_t activation, int64_t gated,
    int64_t adds, int64_t threads, float eps
) {
    word normed[tokens][depth];
    norm(x, gain, shift, (element *)normed, tokens, sizeof normed[0] / sizeof(element), wide, centered, threads, eps);
    product(normed[0], weight, bias, out, tokens, rows, depth, activation, gated, adds, threads);
}
