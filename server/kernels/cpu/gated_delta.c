// The gated delta rule, token by token. A head's state stays in the core's cache, so chunks would gain nothing.

#include <string.h>

#include "numbers.h"

static void to_unit(float *x, int64_t size, float scale) {
    float squares = 1e-6f;  // L2_EPS
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < size; i++) squares += x[i] * x[i];
    scale /= sqrtf(squares);
    for (int64_t i = 0; i < size; i++) x[i] *= scale;
}

// Decays the state, corrects what it recalls for k towards v, and reads y for q.
INLINE void update(
    const int64_t value_size, int64_t key_size, float *restrict state, const float *q, const float *k,
    const float *v, float *restrict y, float beta, float decay
) {
    float correction[value_size];
    for (int64_t j = 0; j < value_size; j++) correction[j] = y[j] = 0;
    for (int64_t i = 0; i < key_size; i++)
        for (int64_t j = 0; j < value_size; j++) correction[j] += k[i] * state[i * value_size + j];
    for (int64_t j = 0; j < value_size; j++) correction[j] = beta * (v[j] - decay * correction[j]);
    for (int64_t i = 0; i < key_size; i++)
        for (int64_t j = 0; j < value_size; j++) {
            float cell = decay * state[i * value_size + j] + k[i] * correction[j];
            state[i * value_size + j] = cell, y[j] += q[i] * cell;
        }
}

// spans is [span_count, 4]: first token, tokens, the state to read and the one to write.
void gated_delta(
    const element *x, float *recurrence, element *history, element *out, const int32_t *spans,
    const element *taps, const float *rates, const float *step_bias, const element *gain,
    int64_t span_count, int64_t key_heads, int64_t heads, int64_t key_size, int64_t value_size,
    int64_t tap_count, int64_t threads, float eps
) {
    int64_t own = 2 * key_size + value_size, cells = key_size * value_size, kept = (tap_count - 1) * own;
    int64_t channels = 2 * key_heads * key_size + heads * value_size, width = channels + heads * (value_size + 2);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t job = 0; job < span_count * heads; job++) {
        const int32_t *span = spans + job / heads * 4, *end = spans + span_count * 4;
        if (span > spans && span[2] == span[-1]) continue;  // It continues a span, whose job does both.
        do {
            int64_t head = job % heads, key_head = head / (heads / key_heads);
            int64_t read = span[2] * heads + head, write = span[3] * heads + head;
            int64_t firsts[] = {key_head * key_size, (key_heads + key_head) * key_size, 2 * key_heads * key_size + head * value_size};
            float *state = recurrence + write * cells, mixed[own], y[value_size];
            element inputs[tap_count * own];  // the oldest first
            if (span[2] < 0) {
                memset(state, 0, cells * sizeof(float)), memset(inputs, 0, kept * sizeof(element));
            } else {
                if (read != write) memcpy(state, recurrence + read * cells, cells * sizeof(float));
                memcpy(inputs, history + read * kept, kept * sizeof(element));
            }
            for (int64_t t = span[0]; t < span[0] + span[1]; t++) {
                const element *row = x + t * width, *z = row + channels + head * value_size;
                memset(mixed, 0, sizeof mixed);
                for (int part = 0; part < 3; part++) {
                    int64_t at = part * key_size, size = part < 2 ? key_size : value_size;
                    memcpy(inputs + kept + at, row + firsts[part], size * sizeof(element));
                    for (int64_t tap = 0; tap < tap_count; tap++)
                        for (int64_t i = 0; i < size; i++)
                            mixed[at + i] += widen(taps[tap * channels + firsts[part] + i]) * widen(inputs[tap * own + at + i]);
                }
                memmove(inputs, inputs + own, kept * sizeof(element));
#pragma omp simd
                for (int64_t i = 0; i < own; i++) mixed[i] *= sigmoid(mixed[i]);
                float *q = mixed, *k = q + key_size, *v = k + key_size;
                to_unit(q, key_size, 1 / sqrtf(key_size)), to_unit(k, key_size, 1);

                float beta = sigmoid(widen(row[width - 2 * heads + head]));
                float step = widen(row[width - heads + head]) + step_bias[head];
                float decay = expf(-rates[head] * (fmaxf(step, 0) + log1pf(expf(-fabsf(step)))));
                // With a constant size, the sums stay in registers.
                if (value_size == 128) update(128, key_size, state, q, k, v, y, beta, decay);
                else update(value_size, key_size, state, q, k, v, y, beta, decay);

                float squares = 0;
#pragma omp simd reduction(+ : squares)
                for (int64_t j = 0; j < value_size; j++) squares += y[j] * y[j];
                float scale = 1 / sqrtf(squares / value_size + eps);
                element *result = out + (t * heads + head) * value_size;
#pragma omp simd
                for (int64_t j = 0; j < value_size; j++)
                    result[j] = narrow(y[j] * scale * widen(gain[j]) * widen(z[j]) * sigmoid(widen(z[j])));
            }
            memcpy(history + write * kept, inputs, kept * sizeof(element));
            span += 4;
        } while (span < end && span[2] == span[-1]);
    }
}
