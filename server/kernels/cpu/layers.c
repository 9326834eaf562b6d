// The kernels that work on each token by itself.

#include <string.h>

#include "numbers.h"

enum { MANY = 1 << 14 };  // values; fewer are not worth waking another core for

// A norm's weight and bias are float32 if `wide`.
INLINE float parameter(const void *values, const int wide, int64_t i) {
    return wide ? ((const float *)values)[i] : widen(((const element *)values)[i]);
}

static void normalize(
    const element *x, const void *weight, const void *bias, element *out, int64_t width, int wide,
    int centered, float eps
) {
    float mean = 0, squares = 0;
    if (centered) {
#pragma omp simd reduction(+ : mean)
        for (int64_t i = 0; i < width; i++) mean += widen(x[i]);
        mean /= width;
    }
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += (widen(x[i]) - mean) * (widen(x[i]) - mean);
    float scale = 1 / sqrtf(squares / width + eps);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        float y = (widen(x[i]) - mean) * scale * parameter(weight, wide, i);
        out[i] = narrow(bias ? y + parameter(bias, wide, i) : y);
    }
}

void norm(
    const element *x, const void *weight, const void *bias, element *out,
    int64_t tokens, int64_t width, int64_t wide, int64_t centered, int64_t threads, float eps
) {
#pragma omp parallel for num_threads(threads) if (tokens * width > MANY)
    for (int64_t t = 0; t < tokens; t++)
        normalize(x + t * width, weight, bias, out + t * width, width, wide, centered, eps);
}

// qkv is [tokens, heads + 2 * kv_heads, size], queries is [tokens, heads, size], and cache is [2, pool, ...].
void rotate_and_store(
    const element *qkv, element *queries, element *cache, const int32_t *positions, const int32_t *slots,
    const float *rotary, const void *query_gain, const void *key_gain, const void *value_gain,
    int64_t tokens, int64_t heads, int64_t kv_heads, int64_t size, int64_t pairs, int64_t pool, int64_t wide,
    int64_t threads, float eps
) {
    int64_t turned = heads + kv_heads, width = (turned + kv_heads) * size;
#pragma omp parallel for num_threads(threads) if (tokens * width > MANY)
    for (int64_t t = 0; t < tokens; t++) {
        const element *from = qkv + t * width;
        element *keys = cache + slots[t] * kv_heads * size, *own = queries + t * heads * size;
        memcpy(own, from, heads * size * sizeof(element));
        if (slots[t] >= 0) {
            memcpy(keys, from + heads * size, kv_heads * size * sizeof(element));
            memcpy(keys + pool * kv_heads * size, from + turned * size, kv_heads * size * sizeof(element));
            for (int64_t head = 0; value_gain && head < kv_heads; head++) {
                element *value = keys + (pool * kv_heads + head) * size;
                normalize(value, value_gain, 0, value, size, wide, 0, eps);
            }
        }
        for (int64_t head = 0; head < (slots[t] >= 0 ? turned : heads); head++) {
            element *x = head < heads ? own + head * size : keys + (head - heads) * size;
            if (key_gain) normalize(x, head < heads ? query_gain : key_gain, 0, x, size, wide, 0, eps);
            if (!rotary) continue;
            const float *cosines = rotary + positions[t] * 2 * pairs, *sines = cosines + pairs;
#pragma omp simd
            for (int64_t i = 0; i < pairs; i++) {
                float a = widen(x[i]), b = widen(x[pairs + i]);
                x[i] = narrow(a * cosines[i] - b * sines[i]);
                x[pairs + i] = narrow(b * cosines[i] + a * sines[i]);
            }
        }
    }
}
