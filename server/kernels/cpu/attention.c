// Attention for spans of one token. It reads keys and values where they lie, which torch cannot.

#include "numbers.h"

enum { KEYS = 4 * LANES };  // scored at a time
enum { CACHE_LINE = 64 / sizeof(element) };
enum { PARTS = 4 / sizeof(element) };  // elements in a word

// One element from each word. A head is thus read in a shuffled order, but the same one everywhere.
INLINE floats part(const element *head, int nth) {
    words loaded = ((const words *)head)[nth / PARTS];
    return (floats)(!BFLOAT16 ? loaded : nth % 2 ? loaded & 0xffff0000 : loaded << 16);
}

// Lane i of the result is the sum of vectors[i]'s lanes. Each round adds neighbours, and halves the vectors.
INLINE floats sum_each(floats vectors[LANES]) {
    words even;
    for (int lane = 0; lane < LANES; lane++) even[lane] = 2 * lane;
#pragma GCC unroll 4
    for (int count = LANES / 2; count; count /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < count; i++) {
            floats a = vectors[2 * i], b = vectors[2 * i + 1];
            vectors[i] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
        }
    return vectors[0];
}

// One query head, as an online softmax. Key i is at keys + slots[i] * stride.
INLINE void attend_head(
    const int size, const element *query, const element *keys, const element *values, element *out,
    const int32_t *slots, int64_t stride, int start, int end, int position,
    float scale, float softcap, float slope, const float *biases, int reach, const float *sink
) {
    const int parts = size / LANES;
    floats q[parts], mixed[parts];
    float scores[KEYS], top = sink ? *sink : -INFINITY, total = sink ? 1 : 0;  // a sink is a key with no value
    for (int p = 0; p < parts; p++) q[p] = part(query, p) * scale, mixed[p] = (floats){};
    for (int first = start; first < end; first += KEYS) {
        int count = end - first < KEYS ? end - first : KEYS;
        for (int i = 0; i < count; i += LANES) {
            floats products[LANES];
            for (int lane = 0; lane < LANES; lane++) {
                int key = first + i + lane;  // past the end, any real one will do: its score is not used
                int64_t at = slots[key < end ? key : start] * stride;
                int64_t ahead = slots[key + 2 * LANES < end ? key + 2 * LANES : start] * stride;
                for (int d = 0; d < size; d += CACHE_LINE)
                    __builtin_prefetch(keys + ahead + d, 0, 2), __builtin_prefetch(values + at + d, 0, 2);
                products[lane] = q[0] * part(keys + at, 0);
                for (int p = 1; p < parts; p++) products[lane] += q[p] * part(keys + at, p);
            }
            *(floats *)(scores + i) = sum_each(products);
        }
        if (softcap)
#pragma omp simd
            for (int i = 0; i < count; i++) scores[i] = softcap * (2 * sigmoid(2 * scores[i] / softcap) - 1);
        if (biases)
            for (int i = 0, apart = first - position; i < count; i++, apart++)
                scores[i] += biases[reach + (apart < -reach ? -reach : apart > reach ? reach : apart)];

        float new_top = top, sum = 0;
#pragma omp simd reduction(max : new_top)
        for (int i = 0; i < count; i++) {
            scores[i] += slope * (first + i - position);
            new_top = scores[i] > new_top ? scores[i] : new_top;
        }
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < count; i++) sum += scores[i] = exponential(scores[i] - new_top);
        float shrink = exponential(top - new_top);
        top = new_top, total = total * shrink + sum;
        for (int p = 0; p < parts; p++) mixed[p] *= shrink;
        for (int i = 0; i < count; i++) {
            const element *value = values + slots[first + i] * stride;
            for (int p = 0; p < parts; p++) mixed[p] += scores[i] * part(value, p);
        }
    }
    for (int p = 0; p < parts; p++)
        for (int lane = 0; lane < LANES; lane++)
            out[(p / PARTS * LANES + lane) * PARTS + p % PARTS] = narrow(mixed[p][lane] / total);
}

// queries and out are [tokens, heads, size], and a head is a whole number of vectors.
// spans is [4, span_count]: rows, counts, first keys and end keys.
void attend(
    const element *queries, const element *cache, element *out, const int32_t *table, const int32_t *spans,
    const int32_t *positions, const float *slopes, const float *distance_bias, const float *sinks,
    int64_t tokens, int64_t span_count, int64_t context, int64_t heads, int64_t kv_heads, int64_t size,
    int64_t pool, int64_t window, int64_t reach, int64_t threads, float scale, float softcap
) {
    int64_t stride = kv_heads * size;
    // The heads of a group share their keys, so they go to one core, unless there are too few groups.
    int64_t group = heads / kv_heads, together = tokens * kv_heads >= 4 * threads ? group : 1;
#pragma omp parallel for schedule(dynamic, together) num_threads(threads)
    for (int64_t job = 0; job < tokens * heads; job++) {
        int64_t t = job / heads, head = job % heads;
        int start = spans[2 * span_count + t], end = spans[3 * span_count + t], position = positions[t];
        if (window && start <= position - window) start = position - window + 1;
        const element *keys = cache + head / group * size;
        const float *biases = distance_bias ? distance_bias + head * (2 * reach + 1) : 0;
#define ATTEND(SIZE) attend_head( \
    SIZE, queries + job * size, keys, keys + pool * stride, out + job * size, table + spans[t] * context, \
    stride, start, end, position, scale, softcap, slopes ? slopes[head] : 0, biases, reach, \
    sinks ? sinks + head : 0)
        // With a constant size, the sums stay in registers.
        if (size == 64) ATTEND(64);
        else if (size == 128) ATTEND(128);
        else ATTEND(size);
    }
}
