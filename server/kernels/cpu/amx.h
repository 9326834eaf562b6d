// gemm.c's product in bfloat16, on the matrix unit. Sixteen steps of a strip are already a tile as AMX wants it.
#pragma once

#include "ending.h"

// Tiles 0 to 3 are sums, 4 and 5 are inputs of `height` tokens each, and 6 and 7 are the two strips' weights.
INLINE void configure_tiles(int height) {
    struct { uint8_t palette, unused[15]; uint16_t row_bytes[16]; uint8_t rows[16]; } config = {1};
    for (int tile = 0; tile < 8; tile++) config.row_bytes[tile] = 64, config.rows[tile] = tile < 6 ? height : 16;
    __asm__ volatile("ldtilecfg %0" : : "m"(config));  // gcc 12's intrinsic lets all but 8 of its bytes be dropped
}

// While it works, it fetches `lines` of each of the strips that are next, starting at `ahead`, for each tile of them.
INLINE void multiply_tiles(
    const word *upper, const word *lower, int64_t depth, const words *strips[2], int64_t ahead, int lines,
    floats sums[2][16][2]
) {
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    for (int64_t k = 0; k < depth; k += 16) {
        for (int line = 0; line < lines; line++, ahead++)
            for (int half = 0; half < 2; half++) __builtin_prefetch(strips[half] + ahead, 0, 2);
        _tile_loadd(4, upper + k, depth * sizeof(word));
        _tile_loadd(6, strips[0] + k, sizeof(words));
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, strips[1] + k, sizeof(words));
        _tile_dpbf16ps(1, 4, 7);
        if (!lower) continue;
        _tile_loadd(5, lower + k, depth * sizeof(word));
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, &sums[0][0][0], sizeof sums[0][0]);
    _tile_stored(1, &sums[0][0][1], sizeof sums[0][0]);
    _tile_stored(2, &sums[1][0][0], sizeof sums[0][0]);
    _tile_stored(3, &sums[1][0][1], sizeof sums[0][0]);
}

// The depth is a multiple of 16.
static void amx_product(
    const word *x, const words *weight, const element *bias, element *out,
    int64_t tokens, int64_t rows, int64_t depth, int activation, int gated, int adds, int threads
) {
    int64_t middle = (rows + 1) / 2, count = (middle + LANES - 1) / LANES, width = gated ? middle : rows;
    int64_t height = fmin(16, tokens), passes = (tokens + 31) / 32, turns = threads * (passes > 1 ? 8 : 1);
    int lines = (16 + passes - 1) / passes;
#pragma omp parallel num_threads(threads)
    {
        configure_tiles(height);
#pragma omp for schedule(dynamic, (count + turns - 1) / turns) nowait
        for (int64_t strip = 0; strip < count; strip++) {
            const words *strips[2] = {weight + strip * depth, weight + (count + strip) * depth};
            int64_t first[2] = {strip * LANES, middle + strip * LANES};
            int real[2] = {fmin(LANES, middle - first[0]), fmin(LANES, rows - first[1])};
            for (int64_t pass = 0, token = 0; pass < passes; pass++) {
                // The last tile reaches back over tokens that are done, so as not to read past the end.
                int64_t starts[2] = {fmin(token, tokens - height), fmin(token + height, tokens - height)};
                const word *lower = token + height < tokens ? x + starts[1] * depth : 0;
                floats sums[2][16][2] __attribute__((aligned(64)));
                multiply_tiles(x + starts[0] * depth, lower, depth, strips, depth + pass * lines * depth / 16, lines, sums);
                for (int tile = 0; tile < 2 && token < tokens; token = starts[tile++] + height) {
                    int done = token - starts[tile];
                    element *to = out + token * width;
                    finish_tokens(sums[tile] + done, height - done, bias, to, width, first, real, activation, gated, adds);
                }
            }
        }
        _tile_release();
    }
}
