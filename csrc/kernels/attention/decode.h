/* Attention for few queries. Lanes run along the head dimension, and K and V are read where they
 * lie, once for all rows. Memory is the limit, so each cache line that is read is paired with a
 * prefetch of one that will be read later. Prefetching in bursts would stall the arithmetic.
 *
 * A tile takes three calls. decode_weights scores its keys and turns the scores into weights,
 * decode_values sums the weighted values apart, and decode_add_tile adds that to the rows' sums. */
#pragma once

#include "kernels/attention/dots.h"
#include "kernels/attention/score.h"

static void decode_scores(const head_tile *heads, size_t count) {
    const key_tile *tile = &heads->tile;
    assert(heads->block.rows <= MAX_BLOCK_ROWS && tile->first < tile->end && tile->end <= KEY_TILE);
    assert(heads->block.query_pitch >= round_up(heads->block.key_dim, LANES));
    decode_dots(heads, count);
    for (const head_tile *h = heads; h < heads + count; h++)
        apply_rule_to_rows(h->block.scores, KEY_TILE, h->block.rows, tile->first, tile->end,
                           &h->rule);
}

/* Turns a row's scores into weights, and gives the factor by which the accumulator shrinks. */
TEMPLATE float weigh_row(const query_block *block, size_t row, size_t first, size_t end) {
    float *scores = block->scores + row * KEY_TILE, old_max = block->max[row];
    vec max = vsplat(old_max), sum = vzero();
    for (size_t key = first; key < end; key += LANES)
        max = vmax(max, vload(scores + key));
    block->max[row] = vmax_across(max);
    vec shift = shift_for(vsplat(block->max[row]));
    for (size_t key = first; key < end; key += LANES) {
        vec weight = vexp(vsub(vload(scores + key), shift));
        vstore(scores + key, weight);
        sum = vadd(sum, weight);
    }
    float carry = 1;
    if (block->max[row] != old_max)
        carry = vmax_across(vexp(vsub(vsplat(old_max), shift)));
    block->sum[row] = (float)((double)block->sum[row] * carry + vsum_across(sum));
    return carry;
}

static void decode_weights(head_tile *heads, size_t count) {
    decode_scores(heads, count);
    for (head_tile *h = heads; h < heads + count; h++)
        for (size_t row = 0; row < h->block.rows; row++)
            h->carry[row] = weigh_row(&h->block, row, h->tile.first / LANES * LANES, h->tile.end);
}

/* Adds the weighted values of keys [first, end) to `vectors` vectors of `rows` rows of the tile's
 * accumulator, from element i on. */
TEMPLATE void add_values(size_t rows, size_t vectors, ps_dtype dtype, const head_tile *h,
                         size_t first_row, size_t first, size_t end, size_t i, size_t overlap) {
    size_t size = (size_t)dtype_size(dtype), pitch = h->block.accumulator_pitch;
    const float *weights = h->block.scores + first_row * KEY_TILE;
    float *totals = h->block.tile_accumulator + first_row * pitch + i;
    const char *values = h->tile.values.data + i * size;
    const ptrdiff_t *offsets = h->tile.values.row_offsets, *ahead = h->tile.values_ahead;
    vec sums[DECODE_ROWS][4];
    EACH(row, rows)
        for (size_t j = 0; j < vectors; j++)
            sums[row][j] = vzero();
    for (size_t key = first; key < end; key++) {
        UNROLL
        for (size_t byte = 0; byte < vectors * LANES * size; byte += CACHE_LINE)
            PREFETCH_TO_L2((uintptr_t)values + (uintptr_t)ahead[key] + byte);
        EACH(j, vectors) {
            vec value = vhold(vload_as(dtype, values + offsets[key] + j * LANES * size));
            EACH(row, rows)
                sums[row][j] = vfma(vsplat(weights[row * KEY_TILE + key]), value, sums[row][j]);
        }
    }
    EACH(row, rows) {
        EACH(j, vectors) {
            float *total = totals + row * pitch + j * LANES;
            vstore(total, vadd(vload(total), without_overlap(sums[row][j], overlap)));
        }
    }
}

TEMPLATE void add_to_all_rows(size_t vectors, ps_dtype dtype, const head_tile *h, size_t first,
                              size_t end, size_t i, size_t overlap) {
    for (size_t row = 0, rows; row < h->block.rows; row += rows) {
        rows = next_rows(h->block.rows - row);
        WITH_ROWS(rows, add_values, vectors, dtype, h, row, first, end, i, overlap);
    }
}

TEMPLATE void add_all_columns(ps_dtype dtype, const head_tile *h, size_t first, size_t end) {
    size_t dim = readable_dim(h->block.value_dim), i = 0;
    for (; i + 4 * LANES <= dim; i += 4 * LANES)
        add_to_all_rows(4, dtype, h, first, end, i, 0);
    for (; i + 2 * LANES <= dim; i += 2 * LANES)
        add_to_all_rows(2, dtype, h, first, end, i, 0);
    for (; i < dim; i += LANES) {
        size_t overlap = max_size(i + LANES, dim) - dim;
        add_to_all_rows(1, dtype, h, first, end, i - overlap, overlap);
    }
}

static NOINLINE void add_values_of_step(const head_tile *h, size_t first, size_t end) {
    WITH_KV_DTYPE(h->tile.values.dtype, add_all_columns, h, first, end);
}

static void decode_values(const head_tile *heads, size_t count) {
    const key_tile *last = &heads[count - 1].tile;
    assert(last->values.row_offsets && last->values.dtype != PS_F64);
    assert(heads->block.accumulator_pitch >= round_up(heads->block.value_dim, LANES));
    for (size_t key = last->first, end; key < last->end; key = end) {
        end = end_of_step(key, last->end);
        fetch_row_ends(&last->values, last->values_ahead, key, end, heads->block.value_dim);
        for (size_t i = 0; i < count; i++)
            add_values_of_step(&heads[i], key, end);
    }
}

/* A tile is summed apart, because repeated keys would round a long sum the same way each time. */
static void decode_add_tile(const head_tile *h) {
    size_t rows = h->block.rows, dim = h->block.value_dim, pitch = h->block.accumulator_pitch;
    float *total = h->block.accumulator, *of_tile = h->block.tile_accumulator;
    for (size_t row = 0; row < rows; row++, total += pitch, of_tile += pitch) {
        vec carry = vsplat(h->carry[row]);
        for (size_t i = 0; i < dim; i += LANES) {
            vstore(total + i, vfma(vload(total + i), carry, vload(of_tile + i)));
            vstore(of_tile + i, vzero());
        }
    }
}
