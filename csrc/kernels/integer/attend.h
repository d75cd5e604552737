/* Attention on a page of integers, for any number of rows. Integer sums are exact and each row's
 * float steps are its own, so a row has the same bits in any block. integer_attend_tile
 *
 *     1. scores the rounded keys in integers, and the first keys and the outliers in floats
 *     2. applies the score rule, if it hides or changes any score
 *     3. raises each row's maximum, and turns its scores into weights
 *     4. multiplies the weights by the values' scales, and rounds them to integers
 *     5. adds their products with the rounded values to the accumulator, and then the outliers' */
#pragma once

#include "kernels/attention/score.h"
#include "kernels/integer/products.h"
#include "kernels/integer/quantise.h"

/* One number for each row of a block. Steps across lanes take four rows at a time. */
typedef struct {
    float of[INTEGER_BLOCK_ROWS];
} per_row;

TEMPLATE bool ends_four(size_t row, size_t rows) { return row % 4 == 3 || row + 1 == rows; }

/* All groups of rows together fetch as many bytes as one of them reads. */
TEMPLATE uintptr_t prefetch_step(const integer_block *block, const integer_tile *tile) {
    return tile->next.data ? ceil_div(LANES * WORD_BYTES, ceil_div(block->rows, INTEGER_ROWS)) : 0;
}

/* Scores */

TEMPLATE void exact_microkernel(int rows, int vectors, const integer_block *b, page_head head,
                                size_t row, size_t key) {
    vec sums[INTEGER_ROWS][EXACT_KEYS / LANES];
    EACH(i, rows)
        EACH(j, vectors)
            sums[i][j] = vzero();
    const float *queries = b->queries + row * b->query_pitch;
    for (size_t dim = 0; dim < head.format->key_dim; dim++)
        EACH(j, vectors) {
            vec keys = vload(exact_key(head, key + j * LANES) + dim * WORDS_PER_LINE);
            EACH(i, rows)
                sums[i][j] = vfma(vsplat(queries[i * b->query_pitch + dim]), keys, sums[i][j]);
        }
    EACH(i, rows)
        EACH(j, vectors)
            vstore(b->scores + (row + i) * PAGE_TOKENS + key + j * LANES, sums[i][j]);
}

/* A block takes two vectors of keys at a time where it can, and a single row all that it can. */
TEMPLATE void score_first_keys(int keys, const integer_block *b, page_head head) {
    int vectors = keys / LANES < 2 ? 1 : 2;
    size_t row = 0;
    for (; row + INTEGER_ROWS <= b->rows; row += INTEGER_ROWS)
        for (int key = 0; key < keys; key += vectors * LANES)
            exact_microkernel(INTEGER_ROWS, vectors, b, head, row, (size_t)key);
    for (; row < b->rows; row++)
        exact_microkernel(1, keys / LANES, b, head, row, 0);
}

static NOINLINE void score_exact_keys(const integer_block *b, page_head head, size_t end) {
    if (end <= WORDS_PER_LINE)
        score_first_keys(WORDS_PER_LINE, b, head);
    else
        score_first_keys(EXACT_KEYS, b, head);
}

TEMPLATE void dot_each_query(const integer_block *b, page_head head, const float *x,
                             per_row *dots) {
    for (size_t row = 0; row < b->rows; row += 4) {
        vec sums[4] = FOUR_OF(vzero());
        for (size_t dim = 0; dim < head.format->key_dim; dim += LANES)
            EACH(i, 4) /* Past the last row, it repeats that. */
                sums[i] =
                    vfma(vload(b->queries + min_size(row + i, b->rows - 1) * b->query_pitch + dim),
                         vload(x + dim), sums[i]);
        vsum_four(dots->of + row, sums);
    }
}

static NOINLINE void score_outliers(const integer_block *b, page_head head, size_t end) {
    for (size_t slot = 0, index = 0; (slot = next_outlier(head, KEYS, slot)) < end; slot++) {
        per_row dots;
        dot_each_query(b, head, outlier_at(head, KEYS, index++), &dots);
        for (size_t row = 0; row < b->rows; row++)
            b->scores[row * PAGE_TOKENS + slot] = dots.of[row];
    }
}

static void score_rounded_keys(const integer_block *block, const integer_tile *tile, size_t first) {
    const page_format *f = tile->head.format;
    size_t bytes = f->number_bytes;
    /* The first product adds to the part along the direction, and each later one to that. */
    per_row factors;
    dot_each_query(block, tile->head, floats_at(tile->head, f->direction), &factors);
    product p = {.rows = block->rounded_queries,
                 .columns = tile->head.data + f->keys,
                 .band_bytes = key_band_bytes(f),
                 .base = floats_at(tile->head, f->coefficients),
                 .base_factors = factors.of,
                 .out = block->scores,
                 .out_pitch = PAGE_TOKENS,
                 .ahead = (uintptr_t)tile->head.data + f->values,
                 .ahead_step = prefetch_step(block, tile)};
    for (size_t group = 0; group < scale_groups_in(f->key_dim); group++) {
        p.words = words_in(scale_group_length(f->key_dim, group), bytes);
        p.column_scales = key_scales(tile->head, group);
        multiply_keys(bytes, &p, block->rows, first, tile->end);
        p.rows.numbers += p.words * row_bytes_per_word(bytes);
        p.rows.scales += p.rows.scale_pitch;
        p.rows.offsets += p.rows.scale_pitch;
        p.columns += p.words * CACHE_LINE;
        p.base = p.out;
        p.base_pitch = p.out_pitch;
        EACH(i, INTEGER_BLOCK_ROWS / LANES)
            vstore(factors.of + i * LANES, vsplat(1));
    }
    if (has_outliers(tile->head, KEYS))
        score_outliers(block, tile->head, tile->end);
}

/* Weights */

/* What the steps from scores to rounded weights pass on. */
typedef struct {
    size_t first, end;
    per_row shift, carry;        /* what exp's argument loses; by what the accumulator shrinks */
    per_row sum;                 /* of the weights */
    per_row largest, scaled_sum; /* of the weights times their values' scales */
} weighing;

TEMPLATE void raise_maxima(const integer_block *b, weighing *w) {
    per_row max;
    vec four[4] = FOUR_OF(vzero());
    for (size_t row = 0; row < b->rows; row++) {
        vec largest_score = vsplat(b->max[row]);
        for (size_t key = w->first; key < w->end; key += LANES)
            largest_score = vmax(largest_score, vload(b->scores + row * PAGE_TOKENS + key));
        four[row % 4] = largest_score;
        if (ends_four(row, b->rows))
            vmax_four(max.of + row / 4 * 4, four);
    }
    for (size_t row = 0; row < b->rows; row += LANES) {
        vstore(w->shift.of + row, shift_for(vload(max.of + row)));
        vstore(w->carry.of + row, vexp(vsub(vload(b->max + row), vload(w->shift.of + row))));
        vstore(b->max + row, vload(max.of + row));
    }
}

typedef struct {
    const float *scores, *scales_of_values;
    float *weights, *scaled;
    vec shift, sum, largest, scaled_sum;
} row_weighing;

/* The first group of V finds the weights, and leaves them in `weights` if that is given. Later
 * groups read them there. */
TEMPLATE void weigh_keys(size_t bytes, bool hides, bool is_first_group, int count, row_weighing *r,
                         size_t key) {
    vec weights[INTERLEAVED];
    EACH(j, count)
        weights[j] = is_first_group ? vsub(vload(r->scores + key + j * LANES), r->shift)
                                    : vload(r->weights + key + j * LANES);
    if (is_first_group && bytes == 1)
        vexp_roughly(count, weights);
    else if (is_first_group)
        vexp_each(count, weights);
    EACH(j, count) {
        size_t i = key + (size_t)j * LANES;
        if (is_first_group && r->weights)
            vstore(r->weights + i, weights[j]);
        vec scaled = vmul(weights[j], vload(r->scales_of_values + i));
        /* A value that is not finite has a scale of NaN, which must reach only the rows that see
         * it. */
        if (hides)
            scaled = vzero_where(vequal(vload(r->scores + i), vminus_inf()), scaled);
        vstore(r->scaled + i, scaled);
        r->sum = vadd(r->sum, weights[j]);
        r->largest = vmax(r->largest, scaled);
        r->scaled_sum = vadd(r->scaled_sum, scaled);
    }
}

/* Multiplies the weights by the values' scales, so that the integers can be summed as they are. */
TEMPLATE void weigh(size_t bytes, bool hides, bool is_first_group, integer_block b,
                    const float *scales_of_values, bool keeps_weights, weighing *w) {
    vec sums[4] = FOUR_OF(vzero()), maxima[4] = FOUR_OF(vzero()), scaled_sums[4] = FOUR_OF(vzero());
    size_t first = hides ? w->first : 0, end = hides ? w->end : PAGE_TOKENS;
    for (size_t row = 0, start = 0; row < b.rows; row++, start += PAGE_TOKENS) {
        row_weighing r = {b.scores + start,
                          scales_of_values,
                          keeps_weights ? b.weights + start : NULL,
                          b.scaled_weights + start,
                          vsplat(w->shift.of[row]),
                          vzero(),
                          vsplat(LEAST_SCALED),
                          vzero()};
        size_t key = first;
        for (; key + (INTERLEAVED - 1) * LANES < end; key += INTERLEAVED * LANES)
            weigh_keys(bytes, hides, is_first_group, INTERLEAVED, &r, key);
        for (; key < end; key += LANES)
            weigh_keys(bytes, hides, is_first_group, 1, &r, key);
        sums[row % 4] = r.sum;
        maxima[row % 4] = r.largest;
        scaled_sums[row % 4] = r.scaled_sum;
        if (ends_four(row, b.rows)) {
            vsum_four(w->sum.of + row / 4 * 4, sums);
            vmax_four(w->largest.of + row / 4 * 4, maxima);
            vsum_four(w->scaled_sum.of + row / 4 * 4, scaled_sums);
        }
    }
}

/* Beside a sink, many small weights are alike. An offset for each key, which is its slot with the
 * bits reversed, keeps them from all rounding one way. */
#define DITHER_2(n) (n - 63.5f) / 128, (n + 64 - 63.5f) / 128
#define DITHER_8(n) DITHER_2(n), DITHER_2(n + 32), DITHER_2(n + 16), DITHER_2(n + 48)
#define DITHER_32(n) DITHER_8(n), DITHER_8(n + 8), DITHER_8(n + 4), DITHER_8(n + 12)
static const float dither[PAGE_TOKENS] = {DITHER_32(0), DITHER_32(2), DITHER_32(1), DITHER_32(3)};

TEMPLATE void store_weights(size_t bytes, char *row, size_t key, vec weights) {
    if (bytes == 2)
        vstore_i16((int16_t *)row + key, weights);
    else
#if BYTE_PRODUCTS
        vstore_bytes(row + key, weights);
#else
        vstore_i16((int16_t *)row + key, vswap_middle_lanes(weights));
#endif
}

TEMPLATE void round_weights(size_t bytes, bool hides, integer_block b, const weighing *w,
                            rounded_rows to) {
    size_t first = hides ? w->first : 0, end = hides ? w->end : PAGE_TOKENS;
    float largest = bytes == 1 && BYTE_PRODUCTS ? LARGEST_UINT8 : LARGEST_INT16;
    /* With int8 the sum sets no limit, but it still makes the scale NaN if a value's is. */
    float largest_sum = bytes == 1 ? 2 * PAGE_TOKENS * largest : LARGEST_WEIGHT_SUM;
    per_row factors;
    for (size_t row = 0; row < b.rows; row += LANES) {
        vec scale = vmax(vmul(vload(w->largest.of + row), vsplat(1 / largest)),
                         vmul(vload(w->scaled_sum.of + row), vsplat(1 / largest_sum)));
        vstore(to.scales + row, scale);
        vstore(factors.of + row, vdiv(vsplat(1), scale));
    }
    for (size_t row = 0; row < b.rows; row++) {
        const float *scaled = b.scaled_weights + row * PAGE_TOKENS;
        char *numbers = to.numbers + row * to.row_bytes;
        vec factor = vsplat(factors.of[row]);
        UNROLL_BY(4)
        for (size_t key = first; key < end; key += LANES)
            store_weights(bytes, numbers, key,
                          vfma(vload(scaled + key), factor, vload(dither + key)));
    }
    /* Flipping has added 128 to every value, which the sum must lose again. */
    for (size_t row = 0; bytes == 1 && FLIPS_BYTES && row < b.rows; row++) {
        int32_t sum = 0;
        for (size_t key = first; key < round_up(end, WORD_BYTES); key++)
            sum += (uint8_t)to.numbers[row * to.row_bytes + key];
        to.offsets[row] = -128 * sum;
    }
}

/* Values */

/* They are finite, so a hidden one's weight of 0 adds nothing. */
static NOINLINE void add_outlier_values(const integer_block *b, const integer_tile *tile) {
    page_head head = tile->head;
    size_t slot = tile->first, index = outliers_before(head, VALUES, slot);
    for (; (slot = next_outlier(head, VALUES, slot)) < tile->end; slot++) {
        const float *value = outlier_at(head, VALUES, index++);
        for (size_t row = 0; row < b->rows; row++) {
            vec weight = vsplat(b->weights[row * PAGE_TOKENS + slot]);
            float *sums = b->plain_accumulator + row * b->accumulator_pitch;
            for (size_t i = 0; i < head.format->value_dim; i += LANES)
                vstore(sums + i, vfma(weight, vload(value + i), vload(sums + i)));
        }
    }
}

TEMPLATE void sum_page_values(size_t bytes, bool hides, const integer_block *block,
                              const integer_tile *tile, size_t first) {
    const page_format *f = tile->head.format;
    size_t groups = scale_groups_in(f->value_dim), first_word = first * bytes / WORD_BYTES;
    bool outlying = has_outliers(tile->head, VALUES);
    weighing w; /* Clearing it would cost a decode 2%. Lanes past the last row are never used. */
    w.first = hides ? first : 0;
    w.end = hides ? tile->end : PAGE_TOKENS;
    raise_maxima(block, &w);

    per_row scales;
    int32_t offsets[INTEGER_BLOCK_ROWS];
    rounded_rows weights = {(char *)block->rounded_weights, scales.of, offsets,
                            PAGE_TOKENS * sizeof(int16_t), 0};
    page_head next = tile->next.data ? tile->next : tile->head;
    product p = {.rows = weights,
                 .columns = tile->head.data + f->values + first_word * CACHE_LINE,
                 .band_bytes = value_band_bytes(f),
                 .words = words_in(tile->end, bytes) - first_word,
                 .column_scales = block->value_units,
                 .base = block->accumulator,
                 .base_factors = w.carry.of,
                 .out = block->accumulator,
                 .base_pitch = block->accumulator_pitch,
                 .out_pitch = block->accumulator_pitch,
                 .ahead = (uintptr_t)next.data + next.format->keys,
                 .ahead_step = prefetch_step(block, tile)};
    p.rows.numbers += first_word * row_bytes_per_word(bytes);
    for (size_t group = 0; group < groups; group++) {
        const float *scales_of_values = value_scales(tile->head, group);
        if (group == 0)
            weigh(bytes, hides, true, *block, scales_of_values, groups > 1 || outlying, &w);
        else
            weigh(bytes, hides, false, *block, scales_of_values, true, &w);
        round_weights(bytes, hides, *block, &w, weights);
        multiply_values(bytes, &p, block->rows, group * SCALE_GROUP,
                        group * SCALE_GROUP + scale_group_length(f->value_dim, group));
    }
    if (f->rotates_values && block->plain_accumulator)
        scale_rows(block->plain_accumulator, block->rows, f->value_dim, block->accumulator_pitch,
                   w.carry.of);
    if (outlying)
        add_outlier_values(block, tile);
    for (size_t row = 0; row < block->rows; row += LANES)
        vstore(block->sum + row,
               vfma(vload(block->sum + row), vload(w.carry.of + row), vload(w.sum.of + row)));
}

/* The products fetch the next K and V. This fetches the small parts that lie before those. These
 * are templates because gcc drops a call to a function that only fetches. */
TEMPLATE void fetch_next_page(page_head next) {
    for (size_t i = 0; i < next.format->keys; i += CACHE_LINE)
        PREFETCH_TO_L2(next.data + i);
    /* The CPU finds the addresses of many memory pages at once, but only if it is asked to. */
    for (size_t i = next.format->keys; i < next.format->channel_factors; i += MEMORY_PAGE)
        PREFETCH_TO_L2(next.data + i);
}

TEMPLATE void fetch_bytes(const void *part, size_t bytes) {
    for (size_t i = 0; i < bytes; i += CACHE_LINE)
        PREFETCH_TO_L2((uintptr_t)part + i);
}

/* By now the next page's calibrations have arrived, and say which of these are needed. */
TEMPLATE void fetch_rare_parts(page_head head, page_head next) {
    const page_format *f = next.format;
    if (key_calibration_of(next)->epoch != key_calibration_of(head)->epoch)
        fetch_bytes(next.data + f->channel_factors, f->key_dim * sizeof(float));
    if (value_calibration_of(next)->epoch != value_calibration_of(head)->epoch)
        fetch_bytes(next.data + f->value_units, f->value_dim * sizeof(float));
    for (kv_side side = KEYS; side < SIDES; side++)
        if (has_outliers(next, side))
            fetch_bytes(outlier_at(next, side, 0),
                        outliers_before(next, side, PAGE_TOKENS) * outlier_bytes(f, side));
}

static void integer_attend_tile(const integer_block *block, const integer_tile *tile,
                                const score_rule *rule) {
    assert(block->rows <= INTEGER_BLOCK_ROWS && tile->first < tile->end &&
           tile->end <= PAGE_TOKENS);
    assert(block->accumulator_pitch >= round_up(tile->head.format->value_dim, LANES));
    size_t first = tile->first / LANES * LANES, exact = tile->head.format->exact;
    if (tile->next.data)
        fetch_next_page(tile->next);
    if (first < exact)
        score_exact_keys(block, tile->head, tile->end);
    if (tile->end > exact)
        score_rounded_keys(block, tile, max_size(first, exact));
    if (tile->next.data)
        fetch_rare_parts(tile->head, tile->next);

    bool hides = rule->common_first != 0 || rule->common_end != PAGE_TOKENS;
    if (hides)
        apply_rule_to_rows(block->scores, PAGE_TOKENS, block->rows, tile->first, tile->end, rule);
    if (tile->head.format->number_bytes == 1 && hides)
        sum_page_values(1, true, block, tile, first);
    else if (tile->head.format->number_bytes == 1)
        sum_page_values(1, false, block, tile, 0);
    else if (hides)
        sum_page_values(2, true, block, tile, first);
    else
        sum_page_values(2, false, block, tile, 0);
}

const integer_kernels ISA(integer) = {
    .has_dot_products = BYTE_PRODUCTS,
    .of = {[KEYS] = {fit_key_calibration, find_outlier_keys, store_keys, read_key},
           [VALUES] = {fit_value_calibration, find_outlier_values, store_values, read_value}},
    .round_queries = round_queries,
    .attend_tile = integer_attend_tile,
    .add_rotated_sums = add_rotated_sums};
