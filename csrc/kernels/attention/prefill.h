/* Attention for many queries. Each lane holds one query row, so K and V are only ever broadcast
 * and the softmax has no step across lanes. For each tile, prefill_tile
 *
 *     1. multiplies the keys by the block's queries, which gives the scores
 *     2. applies the score rule, except to the keys that every row sees as they are
 *     3. raises each row's maximum, and turns its scores into weights
 *     4. shrinks the accumulator to the new maximum, and adds the weighted values */
#pragma once

#include "kernels/attention/score.h"
#include "kernels/softmax/rows.h"

enum { PREFILL_BLOCK = PREFILL_VECTORS * LANES };

/* The length of a sum. Terms from `shared` on count for only one half of a block's rows: the first
 * if the other is empty, or the second, which on the diagonal of a causal mask sees more keys. */
typedef struct {
    size_t shared, total;
    bool first_half;
} term_count;

TEMPLATE void add_terms(size_t rows, int first_vector, int end_vector, const float *a, size_t a_row,
                        size_t a_step, const float *b, size_t count, prefetcher *ahead,
                        vec sums[PREFILL_ROWS][PREFILL_VECTORS]) {
    const float *b_end = b + count * PREFILL_BLOCK;
    UNROLL_BY(2)
    for (; b < b_end; a += a_step, b += PREFILL_BLOCK) {
        if (ahead)
            PREFETCH_TO_L2(ahead->address += rows * ahead->step);
        EACH(i, rows) {
            vec factor = vsplat(a[i * a_row]);
            UNROLL
            for (int j = first_vector; j < end_vector; j++)
                sums[i][j] = vfma(factor, vload(b + j * LANES), sums[i][j]);
        }
    }
}

/* out[i] = out[i] * carry + sum over t of a[i * a_row + t * a_step] * b[t], for i < rows, where
 * out[i] and b[t] are PREFILL_BLOCK floats. Without a carry, out is overwritten. */
TEMPLATE void microkernel(size_t rows, const float *a, size_t a_row, size_t a_step, const float *b,
                          term_count depth, const vec *carry, float *out, prefetcher *ahead) {
    vec sums[PREFILL_ROWS][PREFILL_VECTORS];
    EACH(i, rows)
        for (int j = 0; j < PREFILL_VECTORS; j++)
            sums[i][j] = vzero();
    add_terms(rows, 0, PREFILL_VECTORS, a, a_row, a_step, b, depth.shared, ahead, sums);
    a += depth.shared * a_step;
    b += depth.shared * PREFILL_BLOCK;
    size_t rest = depth.total - depth.shared;
    if (rest && depth.first_half)
        add_terms(rows, 0, PREFILL_VECTORS / 2, a, a_row, a_step, b, rest, ahead, sums);
    else if (rest)
        add_terms(rows, PREFILL_VECTORS / 2, PREFILL_VECTORS, a, a_row, a_step, b, rest, ahead,
                  sums);
    EACH(i, rows) {
        EACH(j, PREFILL_VECTORS) {
            float *to = out + i * PREFILL_BLOCK + j * LANES;
            vstore(to, carry ? vfma(vload(to), carry[j], sums[i][j]) : sums[i][j]);
        }
    }
}

/* The same for any number of rows, of which it may do up to TILE_OVERSHOOT - 1 too many. */
TEMPLATE void multiply_rows(size_t rows, const float *a, size_t a_row, size_t a_step,
                            const float *b, term_count depth, const vec *carry, float *out,
                            prefetcher *ahead) {
    size_t i = 0;
    /* Two rows alone could not keep the FMA units busy, so never leave those. */
    for (; i + PREFILL_ROWS <= rows && rows - i != PREFILL_ROWS + 2; i += PREFILL_ROWS)
        microkernel(PREFILL_ROWS, a + i * a_row, a_row, a_step, b, depth, carry,
                    out + i * PREFILL_BLOCK, ahead);
    for (; i < rows; i += TILE_OVERSHOOT)
        microkernel(TILE_OVERSHOOT, a + i * a_row, a_row, a_step, b, depth, carry,
                    out + i * PREFILL_BLOCK, ahead);
}

/* With few rows to share a tile, memory would keep the arithmetic waiting. So it can fetch an
 * element of the next tile for each element of `a` that it reads. */
TEMPLATE void multiply(size_t rows, const float *a, size_t a_row, size_t a_step, const float *b,
                       term_count depth, const vec *carry, float *out, prefetcher *ahead) {
    if (ahead->step)
        multiply_rows(rows, a, a_row, a_step, b, depth, carry, out, ahead);
    else
        multiply_rows(rows, a, a_row, a_step, b, depth, carry, out, NULL);
}

TEMPLATE bool is_half_empty(const query_block *block) { return block->rows <= PREFILL_BLOCK / 2; }

/* Long dot products are summed in parts, because rounding errors grow with the length of a sum. */
static NOINLINE void prefill_dots(const query_block *block, const key_tile *tile, size_t first,
                                  size_t end, bool shared) {
    size_t dim = block->key_dim, part = dim <= 128 ? dim : 64, done = 0;
    prefetcher ahead = tile->next_keys;
    ahead.address += (first - tile->first) * dim * ahead.step;
    vec ones[PREFILL_VECTORS];
    for (int j = 0; j < PREFILL_VECTORS; j++)
        ones[j] = vsplat(1);
    do {
        size_t n = min_size(part, dim - done);
        multiply(end - first, (const float *)matrix_row(&tile->keys, first) + done,
                 (size_t)tile->keys.row_stride / sizeof(float), 1,
                 block->queries + done * PREFILL_BLOCK,
                 (term_count){shared ? n : 0, n, is_half_empty(block)}, done ? ones : NULL,
                 block->scores + first * PREFILL_BLOCK, &ahead);
    } while ((done += part) < dim);
}

TEMPLATE void apply_rule_as(bool only_bias, const query_block *block, size_t first, size_t end,
                            const score_rule *rule) {
    const float *bias = rule->bias;
    float *scores = block->scores;
    for (size_t lane = 0; lane < block->rows; lane += LANES) {
        row_rule rows = {vload(rule->first + lane), vload(rule->end + lane),
                         vload(rule->left + lane), vload(rule->right + lane),
                         vload(rule->slope + lane)};
        vec key = vsplat((float)first);
        for (size_t j = first; j < end; j++, key = vadd(key, vsplat(1))) {
            size_t index = j * PREFILL_BLOCK + lane;
            vec score = vload(scores + index);
            vstore(scores + index,
                   only_bias ? hide_outside_range(with_bias(score, bias + index), &rows, key)
                             : apply_rule(score, rule, &rows, key, index));
        }
    }
}

static void prefill_apply_rule(const query_block *block, size_t first, size_t end,
                               const score_rule *rule) {
    if (rule->bias && rule->softcap == 0 && !rule->alibi)
        apply_rule_as(true, block, first, end, rule);
    else
        apply_rule_as(false, block, first, end, rule);
}

/* Turns scores into weights, and gives the factor by which the accumulator must shrink. */
TEMPLATE void weigh_vectors(int vectors, const query_block *block, float *scores, size_t keys,
                            vec carry[PREFILL_VECTORS]) {
    vec max[PREFILL_VECTORS], shift[PREFILL_VECTORS], sum[PREFILL_VECTORS];
    EACH(j, vectors)
        max[j] = vload(block->max + j * LANES);
    for (size_t key = 0; key < keys; key++)
        EACH(j, vectors)
            max[j] = vmax(max[j], vload(scores + key * PREFILL_BLOCK + j * LANES));
    EACH(j, PREFILL_VECTORS)
        carry[j] = vzero();
    EACH(j, vectors) {
        shift[j] = shift_for(max[j]);
        carry[j] = vexp(vsub(vload(block->max + j * LANES), shift[j]));
        vstore(block->max + j * LANES, max[j]);
        sum[j] = vzero();
    }
    UNROLL_BY(2)
    for (size_t key = 0; key < keys; key++) {
        EACH(j, vectors) {
            float *at = scores + key * PREFILL_BLOCK + j * LANES;
            vec weight = vexp(vsub(vload(at), shift[j]));
            vstore(at, weight);
            sum[j] = vadd(sum[j], weight);
        }
    }
    EACH(j, vectors)
        vstore(block->sum + j * LANES, vfma(vload(block->sum + j * LANES), carry[j], sum[j]));
}

static NOINLINE void prefill_weights(const query_block *block, float *scores, size_t keys,
                                     vec carry[PREFILL_VECTORS]) {
    if (is_half_empty(block))
        weigh_vectors(PREFILL_VECTORS / 2, block, scores, keys, carry);
    else
        weigh_vectors(PREFILL_VECTORS, block, scores, keys, carry);
}

/* How many of the tile's keys the first half of the rows may see, in whole microkernels. */
TEMPLATE size_t count_shared_keys(const key_tile *tile, const score_rule *rule) {
    if (rule->common_end == tile->end)
        return tile->end - tile->first;
    size_t end = (size_t)row_max(rule->end, PREFILL_BLOCK / 2);
    return min_size(round_up(end - tile->first, TILE_OVERSHOOT), tile->end - tile->first);
}

static void prefill_tile(const query_block *block, const key_tile *tile, const score_rule *rule) {
    assert(block->rows <= PREFILL_BLOCK && tile->first < tile->end && tile->end <= KEY_TILE);
    assert(!tile->keys.row_offsets && is_c_array(&tile->keys, tile->first, PS_F32));
    assert(!tile->values.row_offsets && is_c_array(&tile->values, tile->first, PS_F32));
    bool half = is_half_empty(block);
    term_count keys = {half ? 0 : count_shared_keys(tile, rule), tile->end - tile->first, half};
    prefill_dots(block, tile, tile->first, tile->first + keys.shared, true);
    if (keys.shared < keys.total)
        prefill_dots(block, tile, tile->first + keys.shared, tile->end, false);
    prefill_apply_rule(block, tile->first, rule->common_first, rule);
    prefill_apply_rule(block, rule->common_end, tile->end, rule);

    float *weights = block->scores + tile->first * PREFILL_BLOCK;
    vec carry[PREFILL_VECTORS];
    prefill_weights(block, weights, keys.total, carry);
    prefetcher ahead = tile->next_values;
    multiply(block->value_dim, (const float *)matrix_row(&tile->values, tile->first), 1,
             (size_t)tile->values.row_stride / sizeof(float), weights, keys, carry,
             block->accumulator, &ahead);
}
