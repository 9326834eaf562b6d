// What follows a product: the bias, the activation and the residual.
#pragma once

#include "numbers.h"

enum { NONE, SILU, GELU, GELU_TANH, RELU, CLAMPED_SWIGLU };  // as in gemm.py
static const float SWIGLU_ALPHA = 1.702f, SWIGLU_LIMIT = 7;  // as in interface.py

// The normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
INLINE float normal_share(float x) {
    float z = fabsf(x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
    float inner = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    float series = 0.254829592f + t * (-0.284496736f + t * inner);
    float tail = 0.5f * t * series * exponential(-z * z);
    return x < 0 ? tail : 1 - tail;
}

#define EACH_LANE _Pragma("omp simd") for (int i = 0; i < LANES; i++)
#define EACH_OF(count) _Pragma("omp simd simdlen(4 * LANES)") for (int i = 0; i < count; i++)

INLINE void activate(float *y, int count, int activation) {
    switch (activation) {
        case SILU: EACH_OF(count) y[i] *= sigmoid(y[i]); break;
        case GELU: EACH_OF(count) y[i] *= normal_share(y[i]); break;
        case GELU_TANH:  // (1 + tanh(u)) / 2 = sigmoid(2u)
            EACH_OF(count) y[i] *= sigmoid(1.595769122f * y[i] * (1 + 0.044715f * y[i] * y[i]));
            break;
        case RELU: EACH_OF(count) y[i] = y[i] < 0 ? 0 : y[i]; break;
        case CLAMPED_SWIGLU:
            EACH_OF(count) y[i] = y[i] > SWIGLU_LIMIT ? SWIGLU_LIMIT : y[i];
            EACH_OF(count) y[i] *= sigmoid(SWIGLU_ALPHA * y[i]);
            break;
    }
}

INLINE void add(float *y, const element *more, int count) {
    if (count == LANES) { EACH_LANE y[i] += widen(more[i]); }
    else for (int i = 0; i < count; i++) y[i] += widen(more[i]);
}

INLINE void store(element *out, const float *y, int count) {
    if (count == LANES) { EACH_LANE out[i] = narrow(y[i]); }
    else for (int i = 0; i < count; i++) out[i] = narrow(y[i]);
}

// Completes one token's `row` of results. sums has `real` of them from `first`, in each half of the matrix.
INLINE void finish(
    floats sums[2], const element *bias, element *row, const int64_t first[2], const int real[2],
    int activation, int gated, int adds
) {
    for (int half = 1; half >= 0; half--) {  // a gate is in the first, and needs the second
        float *y = (float *)&sums[half];
        if (bias) add(y, bias + first[half], real[half]);
        if (half && activation == CLAMPED_SWIGLU) {
            EACH_LANE y[i] = 1 + (fabsf(y[i]) > SWIGLU_LIMIT ? copysignf(SWIGLU_LIMIT, y[i]) : y[i]);
        }
        if (gated && half) continue;
        activate(y, LANES, activation);
        if (gated) sums[0] *= sums[1];
        if (adds) add(y, row + first[half], real[half]);
        store(row + first[half], y, real[half]);
    }
}

// The same for several tokens. Whole vectors with no gate go together, so that an activation's long chains overlap.
INLINE void finish_tokens(
    floats sums[][2], int tokens, const element *bias, element *out, int64_t width, const int64_t first[2],
    const int real[2], int activation, int gated, int adds
) {
    if (gated || real[0] + real[1] < 2 * LANES) {
        for (int t = 0; t < tokens; t++) finish(sums[t], bias, out + t * width, first, real, activation, gated, adds);
        return;
    }
    floats offsets[2] = {};
    for (int half = 0; bias && half < 2; half++) add((float *)&offsets[half], bias + first[half], LANES);
    for (int t = 0; t < tokens; t++) sums[t][0] += offsets[0], sums[t][1] += offsets[1];
    activate((float *)sums, tokens * 2 * LANES, activation);
    for (int t = 0; t < tokens; t++)
        for (int half = 0; half < 2; half++) {
            element *row = out + t * width + first[half];
            if (adds) add((float *)&sums[t][half], row, LANES);
            store(row, (float *)&sums[t][half], LANES);
        }
}
