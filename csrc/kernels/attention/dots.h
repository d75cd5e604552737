/* The dot products of a few queries with a tile of keys, whether K lies by rows or transposed. */
#pragma once

#include "kernels/move.h"

/* Calls function(dtype, ...) with a constant dtype, one of those that decode reads in place. */
#define WITH_KV_DTYPE(dtype, function, ...)                                                        \
    (dtype == PS_F16    ? function(PS_F16, __VA_ARGS__)                                            \
     : dtype == PS_BF16 ? function(PS_BF16, __VA_ARGS__)                                           \
                        : function(PS_F32, __VA_ARGS__))

/* Calls function(rows, ...) with a constant number of rows. */
#define WITH_ROWS(rows, function, ...)                                                             \
    (rows == 1                      ? function(1, __VA_ARGS__)                                     \
     : rows == 2                    ? function(2, __VA_ARGS__)                                     \
     : rows == 3 && DECODE_ROWS > 3 ? function(min_size(3, DECODE_ROWS), __VA_ARGS__)              \
                                    : function(DECODE_ROWS, __VA_ARGS__))

/* How many of the rows that are left to take next. One row alone makes the least of each load. */
TEMPLATE size_t next_rows(size_t left) {
    return left == DECODE_ROWS + 1 && DECODE_ROWS > 2 ? left / 2 : min_size(left, DECODE_ROWS);
}

/* Keys are taken this many at a time. They stay in the L1 cache between passes, and heads that lie
 * side by side are read in nearly their own order. */
enum { KEY_STEP = 16 };

TEMPLATE size_t end_of_step(size_t key, size_t end) {
    return min_size(key / KEY_STEP * KEY_STEP + KEY_STEP, end);
}

/* NumPy doesn't align to cache lines, so wherever the rows break off, as at the end of a page, one
 * more line must be fetched. A miss there would cost a third of the time of a small page. */
TEMPLATE void fetch_row_ends(const matrix *m, const ptrdiff_t *ahead, size_t first, size_t end,
                             size_t dim) {
    size_t bytes = dim * (size_t)m->column_stride;
    size_t step = (size_t)(ahead[first + 1] - ahead[first]) == bytes ? 8 : 1;
    for (size_t key = first | (step - 1); key < end; key += step)
        PREFETCH_TO_L2((uintptr_t)m->data + (uintptr_t)ahead[key] + bytes - 1);
}

/* Rows shorter than a vector have been padded to one. */
TEMPLATE size_t readable_dim(size_t dim) { return dim ? max_size(dim, LANES) : 0; }

/* A row's last vector may overlap the one before it. This clears the lanes that they share. */
TEMPLATE vec without_overlap(vec a, size_t overlap) {
    return overlap ? vzero_where(vless(vlane_numbers(), vsplat((float)overlap)), a) : a;
}

TEMPLATE void dot_step(size_t rows, ps_dtype dtype, const char *const keys[4], size_t i,
                       size_t overlap, const float *queries, size_t pitch,
                       vec sums[DECODE_ROWS][4]) {
    EACH(j, 4) {
        vec key = vhold(vload_as(dtype, keys[j] + i * (size_t)dtype_size(dtype)));
        EACH(row, rows)
            sums[row][j] =
                vfma(without_overlap(key, overlap),
                     without_overlap(vload(queries + row * pitch + i), overlap), sums[row][j]);
    }
}

TEMPLATE void prefetch_four(const uintptr_t rows[4], size_t byte) {
    EACH(j, 4)
        PREFETCH_TO_L2(rows[j] + byte);
}

TEMPLATE void dot_four_keys(size_t rows, ps_dtype dtype, const char *data, const ptrdiff_t *offsets,
                            const ptrdiff_t *ahead, size_t dim, const float *queries, size_t pitch,
                            float *scores) {
    size_t size = (size_t)dtype_size(dtype), line = CACHE_LINE / size;
    const char *keys[4];
    uintptr_t later[4];
    vec sums[DECODE_ROWS][4];
    EACH(j, 4) {
        keys[j] = data + offsets[j];
        later[j] = (uintptr_t)data + (uintptr_t)ahead[j];
        EACH(row, rows)
            sums[row][j] = vzero();
    }
    size_t i = 0;
    for (; i + line <= dim; i += line) {
        prefetch_four(later, i * size);
        UNROLL_BY(2)
        for (size_t step = 0; step < line; step += LANES)
            dot_step(rows, dtype, keys, i + step, 0, queries, pitch, sums);
    }
    if (i < dim) {
        prefetch_four(later, i * size);
        for (; i + LANES <= dim; i += LANES)
            dot_step(rows, dtype, keys, i, 0, queries, pitch, sums);
        if (i < dim)
            dot_step(rows, dtype, keys, dim - LANES, i + LANES - dim, queries, pitch, sums);
    }
    EACH(row, rows)
        vsum_four(scores + row * KEY_TILE, sums[row]);
}

TEMPLATE void dot_keys(size_t rows, ps_dtype dtype, const head_tile *h, size_t first_row,
                       size_t first, size_t end) {
    size_t dim = readable_dim(h->block.key_dim), pitch = h->block.query_pitch;
    const float *queries = h->block.queries + first_row * pitch;
    float *scores = h->block.scores + first_row * KEY_TILE;
    const char *data = h->tile.keys.data;
    const ptrdiff_t *offsets = h->tile.keys.row_offsets, *ahead = h->tile.keys_ahead;
    for (size_t key = first; key < end; key += 4)
        dot_four_keys(rows, dtype, data, offsets + key, ahead + key, dim, queries, pitch,
                      scores + key);
}

TEMPLATE void dot_all_rows(ps_dtype dtype, const head_tile *h, size_t first, size_t end) {
    for (size_t row = 0, rows; row < h->block.rows; row += rows) {
        rows = next_rows(h->block.rows - row);
        WITH_ROWS(rows, dot_keys, dtype, h, row, first, end);
    }
}

/* Apart from its caller's loops, so that its pointers stay in registers. */
static NOINLINE void dots_of_step(const head_tile *h, size_t first, size_t end) {
    WITH_KV_DTYPE(h->tile.keys.dtype, dot_all_rows, h, first, end);
}

static void dots_by_rows(const head_tile *heads, size_t count) {
    const key_tile *last = &heads[count - 1].tile;
    assert(last->keys.row_offsets);
    bool one_pass = count == 1 && heads->block.rows <= DECODE_ROWS;
    for (size_t key = last->first / 4 * 4, end; key < last->end; key = end) {
        end = one_pass ? last->end : end_of_step(key, last->end);
        fetch_row_ends(&last->keys, last->keys_ahead, key, end, heads->block.key_dim);
        for (size_t i = 0; i < count; i++)
            dots_of_step(&heads[i], key, end);
    }
}

/* For a transposed K, each lane holds a key. */
enum { ACROSS = TRANSPOSED_VECTORS * LANES };
typedef vec key_sums[DECODE_ROWS][TRANSPOSED_VECTORS];

/* The terms that dot_four_keys gives to one lane, in its order. */
TEMPLATE void sum_lane(size_t rows, ps_dtype dtype, const head_tile *h, size_t first_row,
                       size_t key, size_t lane, key_sums to) {
    size_t dim = h->block.key_dim, pitch = h->block.query_pitch, size = (size_t)dtype_size(dtype);
    const float *queries = h->block.queries + first_row * pitch;
    key_sums sums;
    EACH(row, rows)
        for (int j = 0; j < TRANSPOSED_VECTORS; j++)
            sums[row][j] = vzero();
    for (size_t start = 0; start < dim; start += LANES) {
        size_t i = min_size(start, readable_dim(dim) - LANES) + lane;
        if (i < start || i >= dim)
            break;
        const char *from =
            h->tile.keys.data + (ptrdiff_t)i * h->tile.keys.column_stride + key * size;
        UNROLL
        for (size_t byte = 0; byte < ACROSS * size; byte += CACHE_LINE)
            PREFETCH_TO_L2((uintptr_t)from + KEY_TILE * size + byte + CACHE_LINE - 1);
        EACH(j, TRANSPOSED_VECTORS) {
            vec keys = vhold(vload_as(dtype, from + j * LANES * size));
            EACH(row, rows)
                sums[row][j] = vfma(keys, vsplat(queries[row * pitch + i]), sums[row][j]);
        }
    }
    EACH(row, rows)
        for (int j = 0; j < TRANSPOSED_VECTORS; j++)
            to[row][j] = sums[row][j];
}

/* Adds as vsum_four does, so that a transposed K gives the same bits. */
TEMPLATE vec add_lanes(key_sums of_lane[LANES], size_t row, int j) {
    static const int distances[] = SUM_FOUR_DISTANCES;
    vec sums[LANES];
    EACH(lane, LANES)
        sums[lane] = of_lane[lane][row][j];
    EACH(stage, sizeof distances / sizeof *distances) {
        EACH(lane, LANES)
            if (!(lane & distances[stage]))
                sums[lane] = vadd(sums[lane], sums[lane | distances[stage]]);
    }
    return sums[0];
}

TEMPLATE void dots_transposed(ps_dtype dtype, const head_tile *h) {
    assert(h->tile.keys.row_stride == dtype_size(dtype) && h->tile.end >= ACROSS);
    for (size_t next = h->tile.first; next < h->tile.end; next += ACROSS) {
        size_t key = min_size(next, h->tile.end - ACROSS);
        for (size_t first_row = 0, rows; first_row < h->block.rows; first_row += rows) {
            rows = next_rows(h->block.rows - first_row);
            key_sums of_lane[LANES];
            for (size_t lane = 0; lane < LANES; lane++)
                WITH_ROWS(rows, sum_lane, dtype, h, first_row, key, lane, of_lane[lane]);
            for (size_t row = 0; row < rows; row++)
                for (int j = 0; j < TRANSPOSED_VECTORS; j++)
                    vstore(h->block.scores + (first_row + row) * KEY_TILE + key + j * LANES,
                           add_lanes(of_lane, row, j));
        }
    }
}

static void decode_dots(const head_tile *heads, size_t count) {
    const matrix *keys = &heads->tile.keys;
    if (keys->column_stride == dtype_size(keys->dtype))
        dots_by_rows(heads, count);
    else
        for (size_t i = 0; i < count; i++)
            WITH_KV_DTYPE(keys->dtype, dots_transposed, &heads[i]);
}
