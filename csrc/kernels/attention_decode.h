/* Attention for few queries. Lanes run along the head dimension, and K and V are read where they
 * lie, once for all rows. Memory is the limit, so each cache line that is read is paired with a
 * prefetch of one that will be read later. Prefetching in bursts would stall the arithmetic. */
#ifndef PS_KERNELS_ATTENTION_DECODE_H
#define PS_KERNELS_ATTENTION_DECODE_H

#include "kernels/attention_score.h"
#include "kernels/move.h"

/* Values are summed this many keys at a time, so that they stay in the L1 cache between passes. */
enum { VALUE_RUN = 16 };

/* Mirrors a pass that reads `width` bytes, from byte `column` on, of each of `count` rows. If the
 * rows are adjacent, it takes its share of them in address order, which the hardware's own
 * prefetcher can follow. */
TEMPLATE prefetcher look_ahead(const char *data, const ptrdiff_t *offsets, size_t count,
                               size_t row_bytes, size_t column, size_t width) {
    uintptr_t start = (uintptr_t)data + (uintptr_t)offsets[0],
              gap = (uintptr_t)(offsets[1] - offsets[0]);
    return gap == row_bytes ? (prefetcher){start + column * count, width}
                            : (prefetcher){start + column, gap};
}

/* How many of the rows that are left to take next. One row alone makes the least of each load. */
TEMPLATE size_t next_rows(size_t left) {
    return left == DECODE_ROWS + 1 && DECODE_ROWS > 2 ? left / 2 : min_size(left, DECODE_ROWS);
}

/* Calls function(rows, ...) with a constant number of rows. */
#define WITH_ROWS(rows, function, ...)                                                             \
    if (rows == 1)                                                                                 \
        function(1, __VA_ARGS__);                                                                  \
    else if (rows == 2)                                                                            \
        function(2, __VA_ARGS__);                                                                  \
    else if (rows == 3 && DECODE_ROWS > 3)                                                         \
        function(min_size(3, DECODE_ROWS), __VA_ARGS__);                                           \
    else                                                                                           \
        function(DECODE_ROWS, __VA_ARGS__)

/* Rows shorter than a vector have been padded to one. */
TEMPLATE size_t readable_dim(size_t dim) { return dim ? max_size(dim, LANES) : 0; }

/* A row's last vector may overlap the one before it. This clears the lanes that they share. */
TEMPLATE vec without_overlap(vec a, size_t overlap) {
    return overlap ? vzero_where(vless(vlane_numbers(), vsplat((float)overlap)), a) : a;
}

TEMPLATE void dot_step(size_t rows, ps_dtype dtype, const char *const keys[4], size_t i,
                       size_t overlap, const float *queries, size_t pitch,
                       vec sums[DECODE_ROWS][4]) {
    UNROLL
    for (int j = 0; j < 4; j++) {
        vec key = vhold(vload_as(dtype, keys[j] + i * (size_t)dtype_size(dtype)));
        UNROLL
        for (size_t row = 0; row < rows; row++)
            sums[row][j] =
                vfma(without_overlap(key, overlap),
                     without_overlap(vload(queries + row * pitch + i), overlap), sums[row][j]);
    }
}

TEMPLATE void dot_four_keys(size_t rows, ps_dtype dtype, const key_tile *tile, size_t key,
                            size_t dim, const float *queries, size_t pitch, float *scores) {
    const matrix *m = &tile->keys;
    const char *keys[4];
    vec sums[DECODE_ROWS][4];
    UNROLL
    for (int j = 0; j < 4; j++) {
        keys[j] = m->data + m->row_offsets[key + j];
        UNROLL
        for (size_t row = 0; row < rows; row++)
            sums[row][j] = vzero();
    }
    size_t size = (size_t)dtype_size(dtype), line = CACHE_LINE / size, i = 0;
    prefetcher ahead = look_ahead(m->data, tile->keys_ahead + key, 4, dim * size, 0, CACHE_LINE);
    size_t advance =
        look_ahead(m->data, tile->keys_ahead + key, 4, dim * size, CACHE_LINE, CACHE_LINE).address -
        ahead.address;
    for (; i + line <= dim; i += line, ahead.address += advance) {
        UNROLL
        for (int j = 0; j < 4; j++)
            PREFETCH_TO_L2(ahead.address + j * ahead.step);
        UNROLL
        for (size_t step = 0; step < line; step += LANES)
            dot_step(rows, dtype, keys, i + step, 0, queries, pitch, sums);
    }
    if (i < dim) {
        UNROLL
        for (int j = 0; j < 4; j++)
            PREFETCH_TO_L2(ahead.address + j * ahead.step);
        for (; i + LANES <= dim; i += LANES)
            dot_step(rows, dtype, keys, i, 0, queries, pitch, sums);
        if (i < dim)
            dot_step(rows, dtype, keys, dim - LANES, i + LANES - dim, queries, pitch, sums);
    }
    UNROLL
    for (size_t row = 0; row < rows; row++)
        vsum_four(scores + row * KEY_TILE, sums[row]);
}

TEMPLATE void decode_dots(ps_dtype dtype, query_block block, key_tile tile) {
    for (size_t key = tile.first / 4 * 4; key < tile.end; key += 4) {
        for (size_t row = 0, rows; row < block.rows; row += rows) {
            rows = next_rows(block.rows - row);
            WITH_ROWS(rows, dot_four_keys, dtype, &tile, key, readable_dim(block.key_dim),
                      block.queries + row * block.query_pitch, block.query_pitch,
                      block.scores + row * KEY_TILE + key);
        }
    }
}

static void decode_scores(const query_block *block, const key_tile *tile, const score_rule *rule) {
    assert(block->rows <= MAX_BLOCK_ROWS && tile->first < tile->end && tile->end <= KEY_TILE);
    assert(tile->keys.row_offsets && tile->keys.column_stride == dtype_size(tile->keys.dtype));
    assert(block->query_pitch >= round_up(block->key_dim, LANES));
    if (tile->keys.dtype == PS_F16)
        decode_dots(PS_F16, *block, *tile);
    else if (tile->keys.dtype == PS_BF16)
        decode_dots(PS_BF16, *block, *tile);
    else
        decode_dots(PS_F32, *block, *tile);
    apply_rule_to_rows(block->scores, KEY_TILE, block->rows, tile->first, tile->end, rule);
}

/* Turns one row's scores into weights, and gives the factor by which the accumulator must shrink.
 */
static float decode_weights(const query_block *block, size_t row, size_t first, size_t end) {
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

/* Adds weighted values to `vectors` vectors of the accumulator of `rows` rows. */
TEMPLATE void add_values(size_t rows, size_t vectors, ps_dtype dtype, const char *values,
                         const ptrdiff_t *offsets, size_t keys, prefetcher ahead,
                         const float *weights, float *accumulator, size_t pitch, size_t overlap) {
    vec sums[DECODE_ROWS][4];
    UNROLL
    for (size_t row = 0; row < rows; row++)
        for (size_t j = 0; j < vectors; j++)
            sums[row][j] = vzero();
    for (size_t key = 0; key < keys; key++, ahead.address += ahead.step) {
        UNROLL
        for (size_t byte = 0; byte < vectors * LANES * dtype_size(dtype); byte += CACHE_LINE)
            PREFETCH_TO_L2(ahead.address + byte);
        UNROLL
        for (size_t j = 0; j < vectors; j++) {
            vec value =
                vhold(vload_as(dtype, values + offsets[key] + j * LANES * dtype_size(dtype)));
            UNROLL
            for (size_t row = 0; row < rows; row++)
                sums[row][j] = vfma(vsplat(weights[row * KEY_TILE + key]), value, sums[row][j]);
        }
    }
    UNROLL
    for (size_t row = 0; row < rows; row++) {
        UNROLL
        for (size_t j = 0; j < vectors; j++) {
            float *total = accumulator + row * pitch + j * LANES;
            vstore(total, vadd(vload(total), without_overlap(sums[row][j], overlap)));
        }
    }
}

TEMPLATE void decode_values(ps_dtype dtype, query_block block, key_tile tile) {
    size_t dim = readable_dim(block.value_dim), size = (size_t)dtype_size(dtype);
    for (size_t key = tile.first, keys; key < tile.end; key += keys) {
        keys = min_size(VALUE_RUN - key % VALUE_RUN, tile.end - key);
        for (size_t i = 0, vectors; i < dim; i += vectors * LANES) {
            vectors = dim - i >= 4 * LANES ? 4 : dim - i >= 2 * LANES ? 2 : 1;
            size_t overlap = dim - i < LANES ? i + LANES - dim : 0;
            i -= overlap;
            prefetcher ahead = look_ahead(tile.values.data, tile.values_ahead + key, keys,
                                          dim * size, i * size, vectors * LANES * size);
            for (size_t row = 0, rows; row < block.rows; row += rows) {
                rows = next_rows(block.rows - row);
#define ADD_VALUES(vectors)                                                                        \
    WITH_ROWS(rows, add_values, vectors, dtype, tile.values.data + i * size,                       \
              tile.values.row_offsets + key, keys, ahead, block.scores + row * KEY_TILE + key,     \
              block.tile_accumulator + row * block.accumulator_pitch + i, block.accumulator_pitch, \
              vectors == 1 ? overlap : 0)
                if (vectors == 4) {
                    ADD_VALUES(4);
                } else if (vectors == 2) {
                    ADD_VALUES(2);
                } else {
                    ADD_VALUES(1);
                }
            }
        }
    }
}

/* A tile is summed apart, because repeated keys would round a long sum the same way each time. */
TEMPLATE void fold_tile(float *accumulator, float carry, float *of_tile, size_t dim) {
    for (size_t i = 0; i < dim; i += LANES) {
        vstore(accumulator + i, vfma(vload(accumulator + i), vsplat(carry), vload(of_tile + i)));
        vstore(of_tile + i, vzero());
    }
}

static void decode_tile(const query_block *block, const key_tile *tile, const score_rule *rule) {
    assert(tile->values.row_offsets && tile->values.dtype != PS_F64);
    assert(block->accumulator_pitch >= round_up(block->value_dim, LANES));
    decode_scores(block, tile, rule);
    float carry[MAX_BLOCK_ROWS];
    for (size_t row = 0; row < block->rows; row++)
        carry[row] = decode_weights(block, row, tile->first / LANES * LANES, tile->end);
    if (tile->values.dtype == PS_F16)
        decode_values(PS_F16, *block, *tile);
    else if (tile->values.dtype == PS_BF16)
        decode_values(PS_BF16, *block, *tile);
    else
        decode_values(PS_F32, *block, *tile);
    for (size_t row = 0; row < block->rows; row++)
        fold_tile(block->accumulator + row * block->accumulator_pitch, carry[row],
                  block->tile_accumulator + row * block->accumulator_pitch, block->value_dim);
}

#endif
