/* Splits floats into bfloat16 parts, and lays those out as slabs. */
#pragma once

#include "kernels/vector.h"

/* Calls function(parts, ...) with a constant count of parts. */
#define WITH_PARTS(parts, function, ...)                                                           \
    ((parts) == 1   ? function(1, __VA_ARGS__)                                                     \
     : (parts) == 2 ? function(2, __VA_ARGS__)                                                     \
                    : function(3, __VA_ARGS__))

/* Stores a vector of words in each part's slab, from word `word` of a register's row on. */
TEMPLATE void store_parts(int parts, bool rounds, vec low, vec high, slab *to, size_t half,
                          size_t row, size_t word) {
    EACH(part, parts) {
        vec of_low = rounds ? vround_to_bf16(low) : low,
            of_high = rounds ? vround_to_bf16(high) : high;
        vstore(&to[part].half[half][row][word], vpair_bf16(of_low, of_high));
        low = vsub(low, rounds ? of_low : vtruncate_to_bf16(low));
        high = vsub(high, rounds ? of_high : vtruncate_to_bf16(high));
    }
}

static bool is_all_zeros(const float *row, size_t dim) {
    bool zeros = true;
    for (size_t i = 0; i < dim; i += LANES)
        zeros &= !vany(vless(vzero(), vabs(vload(row + i))));
    return zeros;
}

/* An outlier's squares overflow or underflow. */
static uint32_t find_outliers(slab_role role, const float *rows, size_t count, size_t dim,
                              size_t pitch) {
    float squares[SLAB] = {0};
    for (size_t row = 0; row < count; row += 4) {
        vec sums[4] = FOUR_OF(vzero());
        for (size_t i = 0; i < dim; i += LANES) {
            EACH(j, 4) { /* Past the last row, it repeats that. */
                vec x = vload(rows + min_size(row + j, count - 1) * pitch + i);
                sums[j] = vfma(x, x, sums[j]);
            }
        }
        vsum_four(squares + row, sums);
    }
    uint32_t outliers = 0;
    for (size_t row = 0; row < count; row++)
        if (!(squares[row] < INFINITY) ||
            (squares[row] == 0 && role == AS_VALUES && !is_all_zeros(rows + row * pitch, dim)))
            outliers |= 1u << row;
    return outliers;
}

/* 0 times infinity is NaN, so all that fills up a slab is zero on both sides of a product. */
TEMPLATE vec load_or_zero(const float *rows, size_t pitch, uint32_t wanted, size_t row, size_t i,
                          size_t dim) {
    return wanted >> row & 1 && i < dim ? vload(rows + row * pitch + i) : vzero();
}

TEMPLATE void pack_rows(int parts, const float *rows, size_t pitch, uint32_t wanted, size_t dim,
                        slab *to) {
    for (size_t first = 0; first < dim; first += SLAB, to += parts)
        for (size_t row = 0; row < SLAB; row++)
            for (size_t word = 0; word < REGISTER_ROWS; word += LANES)
                store_parts(
                    parts, true, load_or_zero(rows, pitch, wanted, row, first + word, dim),
                    load_or_zero(rows, pitch, wanted, row, first + REGISTER_ROWS + word, dim), to,
                    row / REGISTER_ROWS, row % REGISTER_ROWS, word);
}

TEMPLATE void pack_values(int parts, const float *rows, size_t pitch, uint32_t wanted, size_t dim,
                          slab *to) {
    for (size_t i = 0; i < round_up(dim, REGISTER_ROWS); i += LANES)
        for (size_t key = 0; key < REGISTER_ROWS; key++)
            store_parts(parts, true, load_or_zero(rows, pitch, wanted, key, i, dim),
                        load_or_zero(rows, pitch, wanted, key + REGISTER_ROWS, i, dim),
                        to + i / SLAB * (size_t)parts, i / REGISTER_ROWS % 2, key,
                        i % REGISTER_ROWS);
}

static void transpose_register(uint32_t words[REGISTER_ROWS][REGISTER_ROWS]) {
    enum { SQUARES = REGISTER_ROWS / LANES };
    vec squares[SQUARES][SQUARES][LANES];
    EACH(i, REGISTER_ROWS)
        EACH(j, SQUARES)
            squares[i / LANES][j][i % LANES] = vload(&words[i][j * LANES]);
    EACH(i, SQUARES * SQUARES)
        vtranspose(squares[i / SQUARES][i % SQUARES]);
    EACH(i, REGISTER_ROWS)
        EACH(j, SQUARES)
            vstore(&words[i][j * LANES], squares[j][i / LANES][i % LANES]);
}

static uint32_t pack(slab_role role, int parts, const float *rows, size_t count, size_t dim,
                     size_t pitch, slab *to) {
    assert(count <= SLAB && parts <= MOST_PARTS && pitch >= round_up(dim, LANES));
    uint32_t outliers = find_outliers(role, rows, count, dim, pitch);
    uint32_t wanted = (uint32_t)(((uint64_t)1 << count) - 1) & ~outliers;
    if (role == AS_VALUES)
        WITH_PARTS(parts, pack_values, rows, pitch, wanted, dim, to);
    else
        WITH_PARTS(parts, pack_rows, rows, pitch, wanted, dim, to);
    for (size_t i = 0; role == AS_KEYS && i < 2 * slabs_along(dim, parts); i++)
        transpose_register(to[i / 2].half[i % 2]);
    return outliers;
}
