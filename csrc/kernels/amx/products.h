/* The matrix products, in squares of 32 x 32 sums. The registers' roles:
 *
 *                      6     7      the right operand: keys or values
 *                   +-----+-----+
 *     the left:  4  |  0  |  1  |
 *     queries       +-----+-----+   the sums
 *     or weights 5  |  2  |  3  |
 *                   +-----+-----+
 *
 * A narrow square, for a head's last 16 values, is only the left column. Each of AMX's instructions
 * is followed by a gap, or else by some of the weighing of another step. */
#pragma once

#include "kernels/amx/weights.h"

/* The host may use AMX too, and expects its own configuration back. */
static void enter(amx_configuration *saved_tile_config) {
    static const amx_configuration ours = {.palette = 1,
                                           .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                           .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    save_configuration(saved_tile_config);
    load_configuration(&ours);
}

static void leave(const amx_configuration *saved_tile_config) {
    load_configuration(saved_tile_config);
}

TEMPLATE void zero_square(void) {
    MATRIX_ZERO(0);
    MATRIX_ZERO(1);
    MATRIX_ZERO(2);
    MATRIX_ZERO(3);
}

#define MOVE_REGISTER(move, r, sums, pitch)                                                        \
    move(r, (sums) + (r) / 2 * REGISTER_ROWS * (pitch) + (r) % 2 * REGISTER_ROWS,                  \
         (pitch) * sizeof(float));                                                                 \
    MATRIX_GAP

#define MOVE_SQUARE(move, wide, sums, pitch)                                                       \
    do {                                                                                           \
        MOVE_REGISTER(move, 0, sums, pitch);                                                       \
        MOVE_REGISTER(move, 2, sums, pitch);                                                       \
        if (wide) {                                                                                \
            MOVE_REGISTER(move, 1, sums, pitch);                                                   \
            MOVE_REGISTER(move, 3, sums, pitch);                                                   \
        }                                                                                          \
    } while (0)

/* A product of slabs has eight slots, each for one instruction. After `filled` of them, evenly
 * spaced, one slab of a row is weighed. */
enum { SLOTS = 8 };

TEMPLATE void end_slot(int parts, int filled, weighing *w, int slot, bool was_used) {
    if (filled && (slot + 1) * filled % SLOTS == 0) {
        int index = slot * filled / SLOTS % STEP_SLABS;
        weigh_slab(parts, w, index);
        if (index == STEP_SLABS - 1)
            next_row(w);
    } else if (was_used) {
        MATRIX_GAP;
    }
}

/* Adds one product of slabs to the square. Each load comes just before its first use. A block reads
 * each key and value once, so those are streamed. */
TEMPLATE void multiply_slabs(int parts, int filled, weighing *w, bool wide, const slab *left,
                             bool loads_left, const slab *right, bool loads_right) {
#define SLOT(number, is_used, instruction)                                                         \
    if (is_used)                                                                                   \
        instruction;                                                                               \
    end_slot(parts, filled, w, number, is_used)
    SLOT(0, loads_left, MATRIX_LOAD(4, left->half[0], CACHE_LINE));
    SLOT(1, loads_right, MATRIX_STREAM(6, right->half[0], CACHE_LINE));
    SLOT(2, true, MATRIX_MULTIPLY(0, 4, 6));
    SLOT(3, wide && loads_right, MATRIX_STREAM(7, right->half[1], CACHE_LINE));
    SLOT(4, wide, MATRIX_MULTIPLY(1, 4, 7));
    SLOT(5, loads_left, MATRIX_LOAD(5, left->half[1], CACHE_LINE));
    SLOT(6, true, MATRIX_MULTIPLY(2, 5, 6));
    SLOT(7, wide, MATRIX_MULTIPLY(3, 5, 7));
#undef SLOT
}

/* Part i is about 2^-8i of its number, so a precision of n parts needs the products with i + j < n.
 * In this order each keeps one operand of the product before. */
TEMPLATE void multiply_parts(int parts, int filled, weighing *w, bool wide, const slab *left,
                             int left_parts, const slab *right, int right_parts) {
    static const int order[6][2] = {{2, 0}, {1, 0}, {0, 0}, {0, 2}, {0, 1}, {1, 1}};
    int held_left = -1, held_right = -1;
    EACH(turn, 6) {
        int i = order[turn][0], j = order[turn][1];
        if (i + j >= parts || (i && i >= left_parts) || (j && j >= right_parts))
            continue;
        if (filled && w->end - w->offset >= filled / STEP_SLABS)
            multiply_slabs(parts, filled, w, wide, left + i, i != held_left, right + j,
                           j != held_right);
        else
            multiply_slabs(parts, 0, w, wide, left + i, i != held_left, right + j, j != held_right);
        held_left = i;
        held_right = j;
    }
}

TEMPLATE void score_step(int parts, int filled, weighing *w, amx_block b, const amx_step *step,
                         float *products) {
    size_t depth = ceil_div(b.key_dim, SLAB);
    const slab *keys = step->keys;
    for (const float *end = products + step->slabs * SLAB; products < end; products += SLAB) {
        const slab *queries = b.queries;
        zero_square();
        for (size_t i = 0; i < depth; i++, queries += b.parts.queries, keys += b.parts.keys)
            multiply_parts(parts, filled, w, true, queries, b.parts.queries, keys, b.parts.keys);
        MOVE_SQUARE(MATRIX_STORE, true, products, AMX_TILE_KEYS);
    }
}

TEMPLATE void add_square(amx_block b, bool wide, float *sums) {
    for (size_t row = 0; row < b.rows; row++, sums += b.accumulator_pitch)
        for (size_t i = 0; i < (wide ? SLAB : REGISTER_ROWS); i += LANES)
            vstore(sums + i, vadd(vload(sums + i), vload(b.square + row * SLAB + i)));
}

/* Beside a long sum, products of third parts would be rounded away. So with three parts a step is
 * summed apart. A segment's first step overwrites the accumulator. */
TEMPLATE void sum_step(int parts, int filled, weighing *w, amx_block b, const amx_step *step,
                       const slab *weights) {
    size_t along = slabs_along(b.value_dim, b.parts.values), pitch = b.accumulator_pitch;
    size_t slabs = step->slabs;
    bool adds = b.softmax->has_sums;
    const slab *values = step->values;
    for (size_t dim = 0; dim < b.value_dim; dim += SLAB, values += b.parts.values) {
        bool wide = dim + REGISTER_ROWS < b.value_dim;
        float *sums = b.accumulator + dim;
        if (adds && parts < MOST_PARTS)
            MOVE_SQUARE(MATRIX_LOAD, wide, sums, pitch);
        else
            zero_square();
        UNROLL_BY(1)
        for (size_t i = 0; i < slabs; i++) {
            const slab *left = weights + i * (size_t)parts, *right = values + i * along;
            if (wide)
                multiply_parts(parts, filled, w, true, left, parts, right, b.parts.values);
            else
                multiply_parts(parts, 0, w, false, left, parts, right, b.parts.values);
        }
        if (adds && parts == MOST_PARTS) {
            MOVE_SQUARE(MATRIX_STORE, wide, b.square, SLAB);
            add_square(b, wide, sums);
        } else {
            MOVE_SQUARE(MATRIX_STORE, wide, sums, pitch);
        }
    }
    b.softmax->has_sums = true;
}

static double amx_peak_flops(int64_t steps) {
    amx_configuration saved_tile_config;
    enter(&saved_tile_config);
    for (int64_t step = 0; step < steps; step++)
        multiply_slabs(1, 0, NULL, true, NULL, false, NULL, false);
    leave(&saved_tile_config);
    return 2.0 * SLAB * SLAB * SLAB * (double)steps;
}
