/* The matrix products, in squares of 32 x 32 sums. The registers' roles:
 *
 *                      6     7      the right operand: keys or values
 *                   +-----+-----+
 *     the left:  4  |  0  |  1  |
 *     queries       +-----+-----+   the sums
 *     or weights 5  |  2  |  3  |
 *                   +-----+-----+
 *
 * A narrow square, for a head's last 16 values, is only the left column. */
#pragma once

#include "kernels/vector.h"

/* The host may use AMX too, and expects its own configuration back. */
static void enter(amx_configuration *hosts) {
    static const amx_configuration ours = {.palette = 1,
                                           .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                           .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    save_configuration(hosts);
    load_configuration(&ours);
}

static void leave(const amx_configuration *hosts) { load_configuration(hosts); }

TEMPLATE void zero_square(void) {
    MATRIX_ZERO(0);
    MATRIX_ZERO(1);
    MATRIX_ZERO(2);
    MATRIX_ZERO(3);
}

#define MOVE_SQUARE(move, wide, sums, pitch)                                                       \
    do {                                                                                           \
        move(0, sums, (pitch) * sizeof(float));                                                    \
        move(2, (sums) + REGISTER_ROWS * (pitch), (pitch) * sizeof(float));                        \
        if (wide) {                                                                                \
            move(1, (sums) + REGISTER_ROWS, (pitch) * sizeof(float));                              \
            move(3, (sums) + REGISTER_ROWS * (pitch) + REGISTER_ROWS, (pitch) * sizeof(float));    \
        }                                                                                          \
    } while (0)

/* Adds one product of slabs to the square. Each load comes just before its first use. */
TEMPLATE void multiply_slabs(bool wide, const slab *left, bool loads_left, const slab *right,
                             bool loads_right) {
    if (loads_left)
        MATRIX_LOAD(4, left->half[0], CACHE_LINE);
    if (loads_right)
        MATRIX_LOAD(6, right->half[0], CACHE_LINE);
    MATRIX_MULTIPLY(0, 4, 6);
    if (wide && loads_right)
        MATRIX_LOAD(7, right->half[1], CACHE_LINE);
    if (wide)
        MATRIX_MULTIPLY(1, 4, 7);
    if (loads_left)
        MATRIX_LOAD(5, left->half[1], CACHE_LINE);
    MATRIX_MULTIPLY(2, 5, 6);
    if (wide)
        MATRIX_MULTIPLY(3, 5, 7);
}

/* Part i is about 2^-8i of its number, so a precision of n parts needs the products with i + j < n.
 * In this order each keeps one operand of the product before. */
TEMPLATE void multiply_parts(int precision, bool wide, const slab *left, int left_parts,
                             const slab *right, int right_parts) {
    static const int order[6][2] = {{2, 0}, {1, 0}, {0, 0}, {0, 2}, {0, 1}, {1, 1}};
    int held_left = -1, held_right = -1;
    EACH(turn, 6) {
        int i = order[turn][0], j = order[turn][1];
        if (i + j >= precision || (i && i >= left_parts) || (j && j >= right_parts))
            continue;
        multiply_slabs(wide, left + i, i != held_left, right + j, j != held_right);
        held_left = i;
        held_right = j;
    }
}

TEMPLATE void score_as(int precision, amx_block b, amx_tile tile) {
    size_t depth = ceil_div(b.key_dim, SLAB);
    const slab *keys = tile.keys + tile.first / SLAB * depth * (size_t)b.parts.keys;
    for (size_t key = tile.first; key < tile.end; key += SLAB) {
        const slab *queries = b.queries;
        zero_square();
        for (size_t i = 0; i < depth; i++, queries += b.parts.queries, keys += b.parts.keys)
            multiply_parts(precision, true, queries, b.parts.queries, keys, b.parts.keys);
        MOVE_SQUARE(MATRIX_STORE, true, b.scores + key, AMX_TILE_KEYS);
    }
}

/* Beside a long sum, products of third parts would be rounded away. So with three parts a tile is
 * summed apart, where the scores were. */
TEMPLATE void sum_square(int precision, bool wide, amx_block b, amx_tile tile, size_t dim) {
    size_t step = slabs_along(b.value_dim, b.parts.values), pitch = b.accumulator_pitch;
    const slab *values =
        tile.values + tile.first / SLAB * step + dim / SLAB * (size_t)b.parts.values;
    const slab *weights = b.weights;
    float *sums = b.accumulator + dim;
    if (precision == MOST_PARTS)
        zero_square();
    else
        MOVE_SQUARE(MATRIX_LOAD, wide, sums, pitch);
    for (size_t key = tile.first; key < tile.end; key += SLAB, weights += precision, values += step)
        multiply_parts(precision, wide, weights, precision, values, b.parts.values);
    if (precision < MOST_PARTS) {
        MOVE_SQUARE(MATRIX_STORE, wide, sums, pitch);
        return;
    }
    MOVE_SQUARE(MATRIX_STORE, wide, b.scores, SLAB);
    for (size_t row = 0; row < b.rows; row++, sums += pitch)
        for (size_t j = 0; j < (wide ? SLAB : REGISTER_ROWS) / LANES; j++)
            vstore(sums + j * LANES,
                   vadd(vload(sums + j * LANES), vload(b.scores + row * SLAB + j * LANES)));
}

TEMPLATE void sum_values_as(int precision, amx_block b, amx_tile tile) {
    size_t dim = 0;
    for (; dim + REGISTER_ROWS < b.value_dim; dim += SLAB)
        sum_square(precision, true, b, tile, dim);
    if (dim < b.value_dim)
        sum_square(precision, false, b, tile, dim);
}

static double amx_peak_flops(int64_t steps) {
    amx_configuration hosts;
    enter(&hosts);
    for (int64_t step = 0; step < steps; step++)
        multiply_slabs(true, NULL, false, NULL, false);
    leave(&hosts);
    return 2.0 * SLAB * SLAB * SLAB * (double)steps;
}
