/* Attention on an integer cache, for any number of rows. Keys lie across the lanes, and queries and
 * weights are broadcast. Integer sums are exact and each row's float steps are its own, so a row
 * has the same bits in any block. */
#ifndef PS_KERNELS_ATTENTION_INTEGER_H
#define PS_KERNELS_ATTENTION_INTEGER_H

#include "kernels/attention_score.h"
#include "kernels/quantise.h"

enum { INTEGER_ROWS = 4 };

/* out[row][column] = out * carry[row] + row_scale * column_scale * (a[row] . b[column]).
 * Null carries overwrite, and null column scales are 1. b is in groups, as a page's K and V are. */
typedef struct {
    const int16_t *a;
    const char *b;
    size_t a_pitch, group_bytes, pairs, out_pitch, row_scale_pitch;
    const float *row_scales, *column_scales, *carry;
    float *out;
    /* While it reads one part of the cache, it fetches the next in address order. */
    uintptr_t ahead, ahead_step;
} product;

TEMPLATE void integer_microkernel(bool fetches, size_t rows, size_t vectors, size_t bytes,
                                  product *p, size_t row, size_t column) {
    const int16_t *a = p->a + row * p->a_pitch;
    const char *b = p->b + column / GROUP * p->group_bytes + column % GROUP * 2 * bytes;
    size_t a_pitch = p->a_pitch, group_bytes = p->group_bytes;
    uintptr_t ahead = p->ahead, ahead_step = p->ahead_step * vectors;
    isum sums[INTEGER_ROWS][INTEGER_VECTORS];
    UNROLL
    for (size_t i = 0; i < rows; i++)
        for (size_t j = 0; j < vectors; j++)
            sums[i][j] = izero();
    const int16_t *end = a + 2 * p->pairs;
    UNROLL_TWICE
    for (; a < end; a += 2, b += 2 * GROUP * bytes, ahead += ahead_step) {
        UNROLL
        for (size_t byte = 0; byte < vectors * LANES * 2 * bytes; byte += CACHE_LINE)
            if (fetches)
                PREFETCH_TO_L2(ahead + byte);
        ipairs columns[INTEGER_VECTORS];
        UNROLL
        for (size_t j = 0; j < vectors; j++) {
            const char *at = b + j * LANES / GROUP * group_bytes + j * LANES % GROUP * 2 * bytes;
            columns[j] = bytes == 1 ? iload_bytes(at) : iload(at);
        }
        UNROLL
        for (size_t i = 0; i < rows; i++) {
            ipairs pair = isplat(a + i * a_pitch);
            UNROLL
            for (size_t j = 0; j < vectors; j++)
                sums[i][j] = idot(sums[i][j], pair, columns[j]);
        }
    }
    p->ahead = ahead;
    const float *column_scales = p->column_scales, *carry = p->carry;
    UNROLL
    for (size_t i = 0; i < rows; i++) {
        vec row_scale = vsplat(p->row_scales[(row + i) * p->row_scale_pitch]);
        float *out = p->out + (row + i) * p->out_pitch + column;
        UNROLL
        for (size_t j = 0; j < vectors; j++) {
            vec scale = column_scales ? vmul(row_scale, vload(column_scales + column + j * LANES))
                                      : row_scale;
            vec term = vmul(ito_real(sums[i][j]), scale);
            vstore(out + j * LANES,
                   carry ? vfma(vload(out + j * LANES), vsplat(carry[row + i]), term) : term);
        }
    }
}

TEMPLATE void multiply_columns(size_t vectors, size_t bytes, product *p, size_t rows,
                               size_t column) {
    size_t row = 0;
    for (; row + INTEGER_ROWS <= rows; row += INTEGER_ROWS) {
        if (p->ahead_step)
            integer_microkernel(true, INTEGER_ROWS, vectors, bytes, p, row, column);
        else
            integer_microkernel(false, INTEGER_ROWS, vectors, bytes, p, row, column);
    }
    if (rows - row == 3)
        integer_microkernel(true, 3, vectors, bytes, p, row, column);
    else if (rows - row == 2)
        integer_microkernel(true, 2, vectors, bytes, p, row, column);
    else if (rows - row == 1)
        integer_microkernel(true, 1, vectors, bytes, p, row, column);
}

TEMPLATE void multiply_as(size_t bytes, product *p, size_t rows, size_t column, size_t end) {
    enum { WIDTH = INTEGER_VECTORS * LANES, ALIGNMENT = WIDTH < (int)GROUP ? WIDTH : (int)GROUP };
    while (column < end) {
        bool wide = column % ALIGNMENT == 0 && column + WIDTH - LANES < end;
        if (wide)
            multiply_columns(INTEGER_VECTORS, bytes, p, rows, column);
        else
            multiply_columns(1, bytes, p, rows, column);
        column += wide ? WIDTH : LANES;
    }
}

static NOINLINE void multiply_integers(size_t bytes, product *p, size_t rows, size_t first,
                                       size_t end) {
    if (bytes == 1)
        multiply_as(1, p, rows, first, end);
    else
        multiply_as(2, p, rows, first, end);
}

/* All groups of rows together fetch as many bytes as one of them reads. */
TEMPLATE uintptr_t prefetch_step(const integer_block *block, const integer_tile *tile) {
    return tile->next ? ceil_div(2 * LANES * block->format->number_bytes,
                                 ceil_div(block->rows, INTEGER_ROWS))
                      : 0;
}

static void integer_scores(const integer_block *block, const integer_tile *tile, size_t first) {
    const page_format *f = block->format;
    float ones[MAX_BLOCK_ROWS];
    for (size_t row = 0; f->key_dim > SCALE_RUN && row < block->rows; row++)
        ones[row] = 1;
    product p = {.a_pitch = 2 * block->query_pitch,
                 .group_bytes = key_start(f, GROUP) * f->number_bytes,
                 .out_pitch = PAGE_TOKENS,
                 .row_scale_pitch = block->query_pitch,
                 .out = block->scores,
                 .ahead = (uintptr_t)tile->head + f->values,
                 .ahead_step = prefetch_step(block, tile)};
    for (size_t run = 0; run < runs_in(f->key_dim); run++, p.carry = ones) {
        p.a = (const int16_t *)block->queries + run * SCALE_RUN;
        p.b = tile->head + key_step(run * SCALE_RUN) * f->number_bytes;
        p.pairs = ceil_div(run_length(f->key_dim, run), 2);
        p.row_scales = block->queries + block->query_pitch - 1 - run;
        p.column_scales = (const float *)(tile->head + f->key_scales) + run * PAGE_TOKENS;
        multiply_integers(f->number_bytes, &p, block->rows, first, tile->end);
    }
}

/* One number for each row of a block. Steps across lanes take four rows at a time. */
typedef struct {
    float of[MAX_BLOCK_ROWS];
} per_row;

/* Turns scores into weights, and gives the factor by which each accumulator must shrink. */
TEMPLATE void integer_weights(integer_block b, size_t first, size_t end, per_row *carry) {
    per_row max = {{0}}, shift, sum = {{0}};
    vec four[4] = {vzero(), vzero(), vzero(), vzero()};
    for (size_t row = 0; row < b.rows; row++) {
        vec largest_score = vsplat(b.max[row]);
        for (size_t key = first; key < end; key += LANES)
            largest_score = vmax(largest_score, vload(b.scores + row * PAGE_TOKENS + key));
        four[row % 4] = largest_score;
        if (row % 4 == 3 || row + 1 == b.rows)
            vmax_four(max.of + row / 4 * 4, four);
    }
    for (size_t row = 0; row < b.rows; row += LANES) {
        vstore(shift.of + row, shift_for(vload(max.of + row)));
        vstore(carry->of + row, vexp(vsub(vload(b.max + row), vload(shift.of + row))));
        vstore(b.max + row, vload(max.of + row));
    }
    for (size_t row = 0; row < b.rows; row++) {
        vec total = vzero(), own_shift = vsplat(shift.of[row]);
        for (size_t i = row * PAGE_TOKENS + first; i < row * PAGE_TOKENS + end; i += LANES) {
            vec weight = vexp(vsub(vload(b.scores + i), own_shift));
            vstore(b.weights + i, weight);
            total = vadd(total, weight);
        }
        four[row % 4] = total;
        if (row % 4 == 3 || row + 1 == b.rows)
            vsum_four(sum.of + row / 4 * 4, four);
    }
    for (size_t row = 0; row < b.rows; row += LANES)
        vstore(b.sum + row, vfma(vload(b.sum + row), vload(carry->of + row), vload(sum.of + row)));
}

/* A value that is not finite has a scale of NaN, which must reach only the rows that see it. */
TEMPLATE vec scaled_weight(bool hides, const integer_block *b, const float *scales, size_t row,
                           size_t key) {
    size_t i = row * PAGE_TOKENS + key;
    vec weight = vmul(vload(b->weights + i), vload(scales + key));
    return hides ? vzero_where(vequal(vload(b->scores + i), vminus_inf()), weight) : weight;
}

/* Beside a sink, many small weights are alike. These offsets keep them from all rounding one way.
 */
#define DITHER(n) (n - 7.5f) / 16, (n + 8 - 7.5f) / 16, (n + 4 - 7.5f) / 16, (n + 12 - 7.5f) / 16
static const float dither[GROUP] = {DITHER(0), DITHER(2), DITHER(1), DITHER(3)};

/* Folds the values' scales into the weights, and rounds those. Gives each row's scale. */
TEMPLATE void round_weights(bool hides, integer_block b, const float *scales, size_t first,
                            size_t end, per_row *scale) {
    per_row max = {{0}}, sum = {{0}}, factor;
    vec maxima[4] = {vzero(), vzero(), vzero(), vzero()},
        sums[4] = {vzero(), vzero(), vzero(), vzero()};
    for (size_t row = 0; row < b.rows; row++) {
        vec own_max = vsplat(LEAST_SCALED), own_sum = vzero();
        for (size_t key = first; key < end; key += LANES) {
            vec weight = scaled_weight(hides, &b, scales, row, key);
            own_max = vmax(own_max, weight);
            own_sum = vadd(own_sum, weight);
        }
        maxima[row % 4] = own_max;
        sums[row % 4] = own_sum;
        if (row % 4 == 3 || row + 1 == b.rows) {
            vmax_four(max.of + row / 4 * 4, maxima);
            vsum_four(sum.of + row / 4 * 4, sums);
        }
    }
    float largest_sum =
        b.format->number_bytes == 1 ? PAGE_TOKENS * LARGEST_INT16 : LARGEST_WEIGHT_SUM;
    for (size_t row = 0; row < b.rows; row += LANES) {
        vec own = vmax(vmul(vload(max.of + row), vsplat(1 / LARGEST_INT16)),
                       vmul(vload(sum.of + row), vsplat(1 / largest_sum)));
        vstore(scale->of + row, own);
        vstore(factor.of + row, vdiv(vsplat(1), own));
    }
    for (size_t row = 0; row < b.rows; row++) {
        vec own = vsplat(factor.of[row]);
        for (size_t key = first; key < end; key += LANES)
            vstore_i16(
                b.rounded_weights + row * PAGE_TOKENS + key,
                vfma(scaled_weight(hides, &b, scales, row, key), own, vload(dither + key % GROUP)));
    }
}

TEMPLATE void integer_values(bool hides, const integer_block *block, const integer_tile *tile,
                             size_t first, size_t end) {
    const page_format *f = block->format;
    per_row carry, scale;
    integer_weights(*block, first, end, &carry);
    product p = {.a = block->rounded_weights + tile->first / 2 * 2,
                 .b = tile->head + f->values + value_start(tile->first / 2 * 2) * f->number_bytes,
                 .a_pitch = PAGE_TOKENS,
                 .group_bytes = value_step(GROUP) * f->number_bytes,
                 .pairs = ceil_div(end, 2) - tile->first / 2,
                 .out_pitch = block->accumulator_pitch,
                 .row_scale_pitch = 1,
                 .row_scales = scale.of,
                 .carry = carry.of,
                 .out = block->accumulator,
                 .ahead = (uintptr_t)(tile->next ? tile->next : tile->head),
                 .ahead_step = prefetch_step(block, tile)};
    for (size_t run = 0; run < runs_in(f->value_dim); run++) {
        const float *scales = (const float *)(tile->head + f->value_scales) + run * PAGE_TOKENS;
        round_weights(hides, *block, scales, first, end, &scale);
        multiply_integers(f->number_bytes, &p, block->rows, run * SCALE_RUN,
                          run * SCALE_RUN + run_length(f->value_dim, run));
    }
}

static void integer_attend_tile(const integer_block *block, const integer_tile *tile,
                                const score_rule *rule) {
    assert(block->rows <= MAX_BLOCK_ROWS && tile->first < tile->end && tile->end <= PAGE_TOKENS);
    assert(block->accumulator_pitch >= round_up(block->format->value_dim, LANES));
    size_t first = tile->first / LANES * LANES;
    for (size_t i = block->format->key_scales; tile->next && i < block->format->values;
         i += CACHE_LINE)
        PREFETCH_TO_L2(tile->next + i);
    /* The CPU finds the addresses of many memory pages at once, but only if it is asked to. */
    for (size_t i = 0; tile->next && i < block->format->head_bytes; i += MEMORY_PAGE)
        PREFETCH_TO_L2(tile->next + i);
    integer_scores(block, tile, first);
    if (rule->plain_first == 0 && rule->plain_end == PAGE_TOKENS) {
        integer_values(false, block, tile, 0, PAGE_TOKENS);
    } else {
        apply_rule_to_rows(block->scores, PAGE_TOKENS, block->rows, tile->first, tile->end, rule);
        integer_values(true, block, tile, first, tile->end);
    }
}

static const integer_kernels integer = {encode_query, store_token, unrotate, integer_attend_tile};

#endif
