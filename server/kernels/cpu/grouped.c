// Products with grouped matrices, which stay packed. kernels/grouped.py has the layout.

#include "ending.h"

enum { INT4, INT8, FP4, FP8 };        // as in gemm.py
enum { FLOAT32, FLOAT16, BRAIN16 };   // the scales' dtype, likewise
enum { TILE = LANES == 16 ? 8 : 4 };  // tokens that share the work of decoding

typedef uint16_t halfwords __attribute__((vector_size(2 * LANES), aligned(2)));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4)));

typedef struct {
    const uint16_t *codes;
    const void *scales;
    const uint16_t *zeros;  // bfloat16
    const float *row_scales;
    const int32_t *order;
    int64_t rows, columns, stored, group_bits, coding, scale_dtype;
} matrix;

INLINE int fields_of(int coding) { return coding == INT4 || coding == FP4 ? 4 : 2; }

// A float of `bits` in all, with no infinities. Subnormal numbers are slow on some processors, so none is made.
INLINE floats small_floats(words codes, const int bits, const int mantissa, const int bias) {
    words size = codes & ((1 << (bits - 1)) - 1), is_small = (words)((integers)size < 1 << mantissa);
    floats small = __builtin_convertvector((integers)size, floats) * (1.f / (1 << (bias + mantissa - 1)));
    words usual = (size << (23 - mantissa)) + ((127 - bias) << 23);
    return (floats)((is_small & (words)small) | (~is_small & usual) | codes >> (bits - 1) << 31);
}

// What the codes in the low bits stand for.
INLINE floats decode(words codes, const int coding) {
    if (coding == FP4) return small_floats(codes, 4, 1, 1);
    if (coding == FP8) return small_floats(codes, 8, 3, 7);
    return __builtin_convertvector((integers)(codes & (coding == INT4 ? 15 : 255)), floats);
}

INLINE float from_float16(uint32_t bits) {
    float size = (bits & 0x7c00) ? (word){.bits = ((bits & 0x7fff) << 13) + (112 << 23)}.value : (bits & 0x3ff) * 0x1p-24f;
    return bits >> 15 ? -size : size;
}

INLINE float from_bfloat16(uint32_t bits) { return (word){.bits = bits << 16}.value; }

// For `count` rows from `first`: a value is decode(code) * factors[group][row] + offsets[group][row].
static void read_groups(const matrix *m, int64_t first, int count, floats *factors, floats *offsets) {
    float middle = m->coding == INT4 ? 8 : m->coding == INT8 ? 128 : 0;
    for (int64_t group = 0; group <= (m->stored - 1) >> m->group_bits; group++) {
        int64_t at = group * m->rows + first;
        float *factor = (float *)&factors[group], *offset = (float *)&offsets[group];
        const uint16_t *halves = (const uint16_t *)m->scales + at;
#define EACH_ROW _Pragma("omp simd") for (int i = 0; i < count; i++)
        if (!m->scales) { EACH_ROW factor[i] = 1; }
        else if (m->scale_dtype == FLOAT32) { EACH_ROW factor[i] = ((const float *)m->scales)[at + i]; }
        else if (m->scale_dtype == FLOAT16) { EACH_ROW factor[i] = from_float16(halves[i]); }
        else { EACH_ROW factor[i] = from_bfloat16(halves[i]); }
        if (m->row_scales) { EACH_ROW factor[i] *= m->row_scales[first + i]; }
        if (m->zeros) { EACH_ROW offset[i] = -from_bfloat16(m->zeros[at + i]) * factor[i]; }
        else { EACH_ROW offset[i] = -middle * factor[i]; }
    }
}

// One row's products with x [tokens, stored], into `results`. With no tokens, its values instead.
// `factors` and `offsets` have LANES floats from one group to the next.
INLINE void read_row(
    const int coding, const int tokens, const int one_group_a_unit, const matrix *m, int64_t row,
    const float *factors, const float *offsets, const float *x, float *results
) {
    const int fields = fields_of(coding), chains = tokens > 2 ? 1 : fields;  // sums that do not wait for each other
    const int64_t stored = m->stored, group_bits = m->group_bits;
    const uint16_t *codes = m->codes + row * (stored / fields);
    floats sums[TILE][4] = {};
    for (int64_t unit = 0; unit < stored; unit += 16 * fields, codes += 16) {
        __builtin_prefetch(codes + 1024);
#pragma GCC unroll 4
        for (int lane = 0; lane < 16; lane += LANES) {
#if __AVX512F__  // gcc would convert each half by itself
            words packed = (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)codes));
#else
            words packed = __builtin_convertvector(*(const halfwords *)(codes + lane), words);
#endif
#pragma GCC unroll 4
            for (int field = 0; field < fields; field++) {
                int64_t column = unit + 16 * field + lane;
                int64_t group = (one_group_a_unit ? unit : column) >> group_bits;
                float factor = factors[group * LANES], offset = offsets[group * LANES];
                words own = packed >> (16 / fields * field);
                floats values = decode(own, coding) * factor + offset;
#if __AVX512F__  // All that four bits can stand for fits a register, and one instruction looks it up.
                const words every = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
                if (fields == 4) values = __builtin_shuffle(decode(every, coding) * factor + offset, own);
#endif
                if (!tokens) *(floats *)(results + column) = values;
#pragma GCC unroll 8
                for (int t = 0; t < tokens; t++)
                    sums[t][field % chains] += values * *(const floats *)(x + t * stored + column);
            }
        }
    }
#pragma GCC unroll 8
    for (int t = 0; t < tokens; t++) {
        floats all = sums[t][0] + sums[t][1] + (sums[t][2] + sums[t][3]);
        float total = 0;
#pragma omp simd reduction(+ : total)
        for (int i = 0; i < LANES; i++) total += all[i];
        results[t] = total;
    }
}

// Calls a copy of read_row that was compiled for this coding and number of tokens: 0, 1, 2, 4 or TILE.
static void dispatch(
    int tokens, const matrix *m, int64_t row, const float *factors, const float *offsets, const float *x, float *results
) {
#define WITH(coding, tokens, whole) read_row(coding, tokens, whole, m, row, factors, offsets, x, results)
#define FOR(coding)                                              \
    case coding:                                                 \
        if (tokens == 1 && m->group_bits >= 6) WITH(coding, 1, 1); \
        else if (tokens == 1) WITH(coding, 1, 0);                \
        else if (tokens == 0) WITH(coding, 0, 0);                \
        else if (tokens == 2) WITH(coding, 2, 0);                \
        else if (tokens == 4) WITH(coding, 4, 0);                \
        else WITH(coding, TILE, 0);                              \
        break;
    switch (m->coding) { FOR(INT4) FOR(INT8) FOR(FP4) FOR(FP8) }
}

// As `product` in gemm.c, with x [tokens, columns]. `inputs` is room for [tokens, stored] floats.
void grouped_product(
    const element *x, const matrix *m, const element *bias, element *out, float *inputs,
    int64_t tokens, int64_t activation, int64_t gated, int64_t adds, int64_t threads
) {
    for (int64_t t = 0; t < tokens; t++) {
        const element *from = x + t * m->columns;
        float *to = inputs + t * m->stored;
        if (m->order) for (int64_t k = 0; k < m->stored; k++) to[k] = widen(from[m->order[k]]);
        else {
            for (int64_t k = 0; k < m->columns; k++) to[k] = widen(from[k]);
            for (int64_t k = m->columns; k < m->stored; k++) to[k] = 0;
        }
    }
    int64_t middle = (m->rows + 1) / 2, groups = ((m->stored - 1) >> m->group_bits) + 1;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t strip = 0; strip < middle; strip += LANES) {
        int64_t first[2] = {strip, middle + strip};
        int real[2] = {fmin(LANES, middle - first[0]), fmin(LANES, m->rows - first[1])};
        floats factors[groups], offsets[groups], sums[tokens][2];
        for (int half = 0; half < 2; half++) {
            read_groups(m, first[half], real[half], factors, offsets);
            for (int64_t token = 0, taken; token < tokens; token += taken) {
                int64_t left = tokens - token;
                taken = left >= TILE ? TILE : left >= 4 ? 4 : left >= 2 ? 2 : 1;
                for (int i = 0; i < LANES; i++) {
                    float results[TILE] = {};
                    const float *own = inputs + token * m->stored;
                    if (i < real[half])
                        dispatch(taken, m, first[half] + i, (float *)factors + i, (float *)offsets + i, own, results);
                    for (int t = 0; t < taken; t++) sums[token + t][half][i] = results[t];
                }
            }
        }
        for (int64_t t = 0; t < tokens; t++)
            finish(sums[t], bias, out + t * (gated ? middle : m->rows), first, real, activation, gated, adds);
    }
}

// Writes the values [rows, width] in their stored order.
void widen_grouped(const matrix *m, element *out, int64_t width, int64_t threads) {
    int64_t groups = ((m->stored - 1) >> m->group_bits) + 1;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t first = 0; first < m->rows; first += LANES) {
        int real = fmin(LANES, m->rows - first);
        floats factors[groups], offsets[groups];
        float values[m->stored];
        read_groups(m, first, real, factors, offsets);
        for (int i = 0; i < real; i++) {
            dispatch(0, m, first + i, (float *)factors + i, (float *)offsets + i, 0, values);
            for (int64_t k = 0; k < width; k++) out[(first + i) * width + k] = narrow(values[k]);
        }
    }
}
