// Products with grouped matrices, which stay packed. kernels/grouped.py has the layout.
//
// A unit is 8 words, so one mask of it gives the even or the odd ones of a field's 16 columns. The input is
// rearranged to match. Zeros are left to the end, where they multiply the sums of the input's groups.

#include <string.h>

#include "ending.h"

#if __AVX2__
#include <immintrin.h>
#endif

enum { INT4, INT8, FP4, FP8 };       // as in gemm.py
enum { FLOAT32, FLOAT16, BRAIN16 };  // the scales' dtype, likewise
enum { TILE = 4 };                   // tokens that share the work of decoding

typedef uint32_t unit __attribute__((vector_size(32), aligned(2)));
typedef int32_t signed_unit __attribute__((vector_size(32)));
typedef float eight __attribute__((vector_size(32), aligned(4)));

typedef struct {
    const unit *codes;
    const void *scales;
    const uint16_t *zeros;  // bfloat16
    const float *row_scales;
    const int32_t *order;
    int64_t rows, columns, stored, group_bits, coding, scale_dtype;
} matrix;

INLINE int64_t count_groups(const matrix *m) { return ((m->stored - 1) >> m->group_bits) + 1; }

INLINE int fields_of(int coding) { return coding == INT4 || coding == FP4 ? 4 : 2; }

// Turns the E2M1 code in the low half of each byte into 12 plus twice its value, which is a whole number.
INLINE unit fp4_as_integers(unit codes) {
    static const uint8_t table[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    codes &= 0x0f0f0f0f;
#if __AVX2__
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((void *)table));
    return (unit)_mm256_shuffle_epi8(twice, (__m256i)codes);
#else
    for (int i = 0; i < 32; i++) ((uint8_t *)&codes)[i] = table[((uint8_t *)&codes)[i]];
    return codes;
#endif
}

// E4M3's bits, moved into a float16, stand for 1/256 of its value.
INLINE eight fp8_over_256(unit codes, int field, int odd) {
#if __AVX2__ && __F16C__
    typedef int16_t halves __attribute__((vector_size(32)));
    const halves evens_first = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    __m256i bits = (__m256i)(__builtin_shuffle((halves)codes, evens_first) << 8 * !field >> 1 & ~0x407f);
    return _mm256_cvtph_ps(odd ? _mm256_extracti128_si256(bits, 1) : _mm256_castsi256_si128(bits));
#else
    signed_unit top = (signed_unit)(codes << (24 - 16 * odd - 8 * field));
    return (eight)((unit)(top >> 4) & 0x87f00000) * 0x1p112f;
#endif
}

// Where in a word `decode` finds an integer.
INLINE int low_bit(int coding, int field, int odd) {
    return 16 * odd + (coding == FP4 ? field / 2 * 8 : 16 / fields_of(coding) * field);
}

INLINE int is_topmost(int coding, int field, int odd) {
    return low_bit(coding, field, odd) == (coding == INT4 ? 28 : 24);
}

// What `decode`'s numbers must be multiplied by. It saves a shift by leaving most integers where they are.
INLINE float correction(int coding, int field, int odd) {
    if (coding == FP8) return 256;
    return is_topmost(coding, field, odd) ? 1 : 1.f / (1 << low_bit(coding, field, odd));
}

INLINE eight decode(unit codes, const int coding, const int field, const int odd) {
    int low = low_bit(coding, field, odd);
    if (coding == FP8) return fp8_over_256(codes, field, odd);
    if (coding == FP4) codes = fp4_as_integers(codes >> 4 * (field % 2));
    codes = is_topmost(coding, field, odd) ? codes >> low : codes & (coding == INT4 ? 15 : 255) << low;
    return __builtin_convertvector((signed_unit)codes, eight);
}

// `count` numbers from `at`, and then zeros.
INLINE floats read_table(const void *table, int dtype, int64_t at, const int count) {
    const char *start = (const char *)table + at * (dtype == FLOAT32 ? 4 : 2);
    __builtin_prefetch(start + 64, 0, 2);  // each group is a stream of its own, too many for the processor
    floats wide = {};
    if (dtype == FLOAT32) return memcpy(&wide, start, 4 * count), wide;
    uint16_t __attribute__((vector_size(2 * LANES))) halves = {};
    memcpy(&halves, start, 2 * count);
    words bits = __builtin_convertvector(halves, words);
    if (dtype == BRAIN16) return (floats)(bits << 16);
    floats size = (floats)(((bits & 0x7fff) << 13) + (112 << 23));
    words is_small = (words)(size < 0x1p-14f), small = (words)(size * 2 - 0x1p-14f);
    return (floats)((is_small & small) | (~is_small & (words)size) | bits >> 15 << 31);
}

// For `count` rows from `first`: a value is its corrected number * factors[group][row] + offsets[group][row].
INLINE void read_rows(const matrix *m, int64_t first, const int count, floats *factors, floats *offsets) {
    float middle = m->coding == INT4 ? 8 : m->coding == INT8 ? 128 : m->coding == FP4 ? 12 : 0;
    floats common = (m->coding == FP4 ? 0.5f : 1) + (floats){};
    if (m->row_scales) common *= read_table(m->row_scales, FLOAT32, first, count);
    for (int64_t group = 0, groups = count_groups(m), at = first; group < groups; group++, at += m->rows) {
        floats factor = m->scales ? common * read_table(m->scales, m->scale_dtype, at, count) : common;
        offsets[group] = m->zeros ? -read_table(m->zeros, BRAIN16, at, count) * factor : -middle * factor;
        factors[group] = factor;
    }
}

static void read_groups(const matrix *m, int64_t first, int count, floats *factors, floats *offsets) {
    if (count == LANES) read_rows(m, first, LANES, factors, offsets);
    else read_rows(m, first, count, factors, offsets);
}

// One row's products with the rearranged x [tokens, stored], without offsets. `factors` is [groups, LANES].
// `run` fields in turn share a scale.
INLINE void multiply_row(
    const int coding, const int tokens, const int run, const matrix *m, int64_t row, const float *factors,
    const eight *x, float *results
) {
    const int fields = fields_of(coding);
    const int64_t stride = m->stored / 8, units = m->stored / (16 * fields), shift = m->group_bits - 4;
    const unit *codes = m->codes + row * units;
    const int chains = tokens == 1 && run > 1 ? 2 : 1;  // sums that do not wait for each other
    eight sums[TILE][2] = {};
    for (int64_t u = 0; u < units; u++, x += 2 * fields) {
        __builtin_prefetch(codes + u + 32);
#pragma GCC unroll 4
        for (int first = 0; first < fields; first += run) {
            eight parts[TILE][2];
#pragma GCC unroll 8
            for (int i = 2 * first; i < 2 * (first + run); i++) {
                eight numbers = decode(codes[u], coding, i / 2, i % 2);
#pragma GCC unroll 4
                for (int t = 0; t < tokens; t++) {
                    if (i < 2 * first + chains) parts[t][i % chains] = numbers * x[t * stride + i];
                    else parts[t][i % chains] += numbers * x[t * stride + i];
                }
            }
            float factor = factors[((u * fields + first) >> shift) * LANES];
#pragma GCC unroll 4
            for (int i = 0; i < tokens * chains; i++)
                sums[i / chains][tokens * run == 1 ? first % 2 : i % chains] +=
                    parts[i / chains][i % chains] * factor;
        }
    }
#pragma GCC unroll 4
    for (int t = 0; t < tokens; t++) {
        eight s = sums[t][0] + sums[t][1];
        results[t] = (s[0] + s[4] + (s[2] + s[6])) + (s[1] + s[5] + (s[3] + s[7]));
    }
}

// Calls the copy of multiply_row that was compiled for this matrix, and for 1 or TILE tokens.
static void multiply(
    int tokens, const matrix *m, int64_t row, const float *factors, const eight *x, float *results
) {
#define WITH(coding, run)                                                            \
    (tokens == 1 ? multiply_row(coding, 1, run, m, row, factors, x, results)         \
                 : multiply_row(coding, TILE, run, m, row, factors, x, results))
#define FOR(coding)                                                                  \
    case coding:                                                                     \
        if (m->group_bits == 4) WITH(coding, 1);                                     \
        else if (m->group_bits == 5 || fields_of(coding) == 2) WITH(coding, 2);      \
        else WITH(coding, 4);                                                        \
        break;
    switch (m->coding) { FOR(INT4) FOR(INT8) FOR(FP4) FOR(FP8) }
}

// Writes a token in the order, and with the corrections, that `decode` needs, and the sum of each group.
static void rearrange(const matrix *m, const element *x, eight *into, float *totals) {
    for (int64_t start = 0; start < m->stored; start += 16) {
        float values[16] = {}, total = 0;
        if (m->order) for (int i = 0; i < 16; i++) values[i] = widen(x[m->order[start + i]]);
        else if (start + 16 <= m->columns) for (int i = 0; i < 16; i++) values[i] = widen(x[start + i]);
        else for (int i = 0; start + i < m->columns; i++) values[i] = widen(x[start + i]);
        for (int odd = 0; odd < 2; odd++) {
            signed_unit places = odd + (signed_unit){0, 2, 4, 6, 8, 10, 12, 14};
            eight own = __builtin_shuffle(*(eight *)values, *(eight *)(values + 8), places);
            *into++ = own * correction(m->coding, start / 16 % fields_of(m->coding), odd);
        }
#pragma omp simd reduction(+ : total)
        for (int i = 0; i < 16; i++) total += values[i];
        int64_t group = start >> m->group_bits;
        totals[group] = group << m->group_bits == start ? total : totals[group] + total;
    }
}

// As `product` in gemm.c, with x [tokens, columns]. `inputs` is room for [tokens, stored] floats.
void grouped_product(
    const element *x, const matrix *m, const element *bias, element *out, eight *inputs,
    int64_t tokens, int64_t activation, int64_t gated, int64_t adds, int64_t threads
) {
    int64_t middle = (m->rows + 1) / 2, stride = m->stored / 8, groups = count_groups(m);
    float totals[tokens][groups];
    for (int64_t t = 0; t < tokens; t++) rearrange(m, x + t * m->columns, inputs + t * stride, totals[t]);
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t strip = 0; strip < middle; strip += LANES) {
        int64_t first[2] = {strip, middle + strip};
        int real[2] = {fmin(LANES, middle - first[0]), fmin(LANES, m->rows - first[1])};
        floats factors[groups], offsets[groups], sums[tokens][2];
        for (int half = 0; half < 2; half++) {
            read_groups(m, first[half], real[half], factors, offsets);
            for (int64_t t = 0; t < tokens; t++) {
                floats sum = {};
                for (int64_t group = 0; group < groups; group++) sum += offsets[group] * totals[t][group];
                sums[t][half] = sum;
            }
            for (int64_t token = 0, taken; token < tokens; token += taken) {
                taken = tokens - token >= TILE ? TILE : 1;
                for (int i = 0; i < real[half]; i++) {
                    float results[TILE];
                    const eight *own = inputs + token * stride;
                    multiply(taken, m, first[half] + i, (float *)factors + i, own, results);
                    for (int t = 0; t < taken; t++) sums[token + t][half][i] += results[t];
                }
            }
        }
        for (int64_t t = 0; t < tokens; t++)
            finish(sums[t], bias, out + t * (gated ? middle : m->rows), first, real, activation, gated, adds);
    }
}

INLINE void widen_row(
    const int coding, const matrix *m, int64_t row, const float *factors, const float *offsets, eight *values
) {
    const int fields = fields_of(coding);
    const int64_t units = m->stored / (16 * fields);
    for (int64_t u = 0; u < units; u++)
#pragma GCC unroll 4
        for (int field = 0; field < fields; field++) {
            int64_t at = ((u * fields + field) >> (m->group_bits - 4)) * LANES;
            unit codes = m->codes[row * units + u];
            eight even = decode(codes, coding, field, 0) * correction(coding, field, 0);
            eight odd = decode(codes, coding, field, 1) * correction(coding, field, 1);
            even = even * factors[at] + offsets[at], odd = odd * factors[at] + offsets[at];
            *values++ = __builtin_shuffle(even, odd, (signed_unit){0, 8, 1, 9, 2, 10, 3, 11});
            *values++ = __builtin_shuffle(even, odd, (signed_unit){4, 12, 5, 13, 6, 14, 7, 15});
        }
}

// Writes the values [rows, width] in their stored order.
void widen_grouped(const matrix *m, element *out, int64_t width, int64_t threads) {
    int64_t groups = count_groups(m);
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t first = 0; first < m->rows; first += LANES) {
        int real = fmin(LANES, m->rows - first);
        floats factors[groups], offsets[groups];
        eight values[m->stored / 8];
        read_groups(m, first, real, factors, offsets);
        for (int i = 0; i < real; i++) {
#define WIDEN(coding) \
    case coding: widen_row(coding, m, first + i, (float *)factors + i, (float *)offsets + i, values); break;
            switch (m->coding) { WIDEN(INT4) WIDEN(INT8) WIDEN(FP4) WIDEN(FP8) }
            for (int64_t k = 0; k < width; k++) out[(first + i) * width + k] = narrow(((float *)values)[k]);
        }
    }
}
