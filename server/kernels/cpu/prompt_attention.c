// Attention for spans of many tokens. A lane is a query, so keys and values are read where they lie, one number
// at a time, and the softmax needs no sum across lanes.

#include <string.h>

#include "numbers.h"

enum { QUERIES = 2 * LANES, KEYS = 48, TOGETHER = 6 };  // the sums of TOGETHER keys stay in registers

#define EACH_QUERY _Pragma("omp simd") for (int i = 0; i < QUERIES; i++)

INLINE void score(floats q[][2], const element *keys, const int64_t *at, int64_t size, floats scores[][2]) {
    floats sums[TOGETHER][2] = {};
    for (int64_t d = 0; d < size; d++)
#pragma GCC unroll 8
        for (int k = 0; k < TOGETHER; k++) {
            float key = widen(keys[at[k] + d]);
            sums[k][0] += q[d][0] * key, sums[k][1] += q[d][1] * key;
        }
#pragma GCC unroll 8
    for (int k = 0; k < TOGETHER; k++) scores[k][0] = sums[k][0], scores[k][1] = sums[k][1];
}

// Adds the weighted values to four columns of the result.
INLINE void mix(floats weights[][2], const element *values, const int64_t *at, int count, floats *shrink, floats mixed[][2]) {
    floats sums[4][2];
#pragma GCC unroll 4
    for (int d = 0; d < 4; d++) sums[d][0] = mixed[d][0] * shrink[0], sums[d][1] = mixed[d][1] * shrink[1];
    for (int k = 0; k < count; k++)
#pragma GCC unroll 4
        for (int d = 0; d < 4; d++) {
            float value = widen(values[at[k] + d]);
            sums[d][0] += weights[k][0] * value, sums[d][1] += weights[k][1] * value;
        }
#pragma GCC unroll 4
    for (int d = 0; d < 4; d++) mixed[d][0] = sums[d][0], mixed[d][1] = sums[d][1];
}

// tiles is [tile_count, 5]: the first token, up to QUERIES tokens, their row, its first key and its end key.
void attend_prompts(
    const element *queries, const element *keys, const element *values, element *out, const int32_t *table,
    const int32_t *tiles, const int32_t *positions, const int32_t *bounds, int64_t tile_count, int64_t table_stride,
    int64_t heads, int64_t kv_heads, int64_t size, int64_t causal, int64_t window, int64_t threads, float scale
) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t job = 0; job < tile_count * heads; job++) {
        const int32_t *tile = tiles + job % tile_count * 5, *slots = table + tile[2] * table_stride;
        int64_t head = job / tile_count, kv_head = head / (heads / kv_heads), at[KEYS];
        floats q[size][2], mixed[size][2], scores[KEYS][2], shrink[2];
        float top[QUERIES], total[QUERIES];
        int lowest[QUERIES], highest[QUERIES];  // the keys that each query sees
        memset(mixed, 0, sizeof mixed);
        for (int i = 0; i < QUERIES; i++) {  // Those past the end repeat the last.
            int64_t token = tile[0] + (i < tile[1] ? i : tile[1] - 1);
            for (int64_t d = 0; d < size; d++) ((float *)q[d])[i] = scale * widen(queries[(token * heads + head) * size + d]);
            lowest[i] = window && positions[token] - window >= tile[3] ? positions[token] - window + 1 : tile[3];
            highest[i] = causal ? bounds[token] : tile[4] - 1;
            top[i] = -1e30f, total[i] = 0;
        }
        for (int first = lowest[0], end = highest[QUERIES - 1] + 1; first < end; first += KEYS) {
            int count = end - first < KEYS ? end - first : KEYS;
            for (int k = 0; k < KEYS; k++) at[k] = (slots[first + (k < count ? k : 0)] * kv_heads + kv_head) * size;
            for (int k = 0; k < count; k += TOGETHER) score(q, keys, at + k, size, scores + k);

            float *old = (float *)shrink;
            EACH_QUERY old[i] = top[i];
            for (int k = 0; k < count; k++) {
                float *own = (float *)scores[k];
                if (first + k > highest[0] || first + k < lowest[QUERIES - 1]) {
                    EACH_QUERY own[i] = (first + k > highest[i]) | (first + k < lowest[i]) ? -INFINITY : own[i];
                }
                EACH_QUERY top[i] = own[i] > top[i] ? own[i] : top[i];
            }
            EACH_QUERY total[i] *= old[i] = exponential(old[i] - top[i]);
            for (int k = 0; k < count; k++) {
                float *own = (float *)scores[k];
                EACH_QUERY total[i] += own[i] = exponential(own[i] - top[i]);
            }
            for (int64_t d = 0; d < size; d += 4) mix(scores, values + d, at, count, shrink, mixed + d);
        }
        for (int i = 0; i < tile[1]; i++) {
            element *result = out + ((tile[0] + i) * heads + head) * size;
            float share = 1 / total[i];
            for (int64_t d = 0; d < size; d++) result[d] = narrow(((float *)mixed[d])[i] * share);
        }
    }
}
