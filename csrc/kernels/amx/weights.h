/* Turns a block's scores into weights. With one part, this takes longer than the products. */
#pragma once

#include "kernels/amx/pack.h"
#include "kernels/attention/score.h"

/* A row's shift is raised for a score that is this far above it. With that, and no outliers, no sum
 * can overflow. Whether it is raised depends on that row alone, whenever we look. */
#define HEADROOM 20.0f
#define SUM_WITHIN_HEADROOM 1.7e8f /* exp(HEADROOM - 1) */
/* Beyond this, rounding the shift's product would show in the log-sum-exp. */
#define LARGEST_FUSED_SHIFT 0x1p12f
#define LOG2_E 1.44269504f

/* 2^x, within 8e-5, 3e-6 and 8e-8. derive_exp.py derives the coefficients. */
TEMPLATE vec vexp2(int parts, vec x) {
    static const float polynomials[MOST_PARTS][MOST_PARTS + 3] = {
        {0.9999252f, 0.6958335f, 0.22606717f, 0.07802452f},
        {1.0000026f, 0.69300383f, 0.24144275f, 0.052011464f, 0.013534168f},
        {0.99999994f, 0.6931531f, 0.24015361f, 0.055826318f, 0.008989341f, 0.0018775767f}};
    /* Truncating to one part takes this much from a weight on average. */
    float gain = parts == 1 ? 1.00282f : 1;
    vec fraction = vfraction(x), power = vsplat(gain * polynomials[parts - 1][parts + 2]);
    EACH(i, parts + 2)
        power = vfma(power, fraction, vsplat(gain * polynomials[parts - 1][parts + 1 - i]));
    return vscale_by_floor(power, x);
}

static void set_shift(const amx_block *b, size_t row, float shift) {
    amx_softmax *s = b->softmax;
    if (s->shifts[row] > -INFINITY) {
        vec carry = vexp(vsplat(s->shifts[row] - shift));
        float *sums = s->sums[s->current][row],
              *accumulator = b->accumulator + row * b->accumulator_pitch;
        vstore(sums, vmul(vload(sums), carry));
        for (size_t i = 0; i < b->value_dim; i += LANES)
            vstore(accumulator + i, vmul(vload(accumulator + i), carry));
    }
    s->shifts[row] = shift;
}

/* Scores as the other paths round them. */
TEMPLATE vec scores_at(const amx_block *b, const amx_tile *tile, size_t i) {
    return tile->ruled ? vload(tile->ruled + i) : vmul(vload(b->scores + i), vsplat(b->scale));
}

/* Finds the rows' maxima, and raises the shifts that need it. */
static NOINLINE void raise_shifts(const amx_block *b, const amx_tile *tile) {
    amx_softmax *s = b->softmax;
    float maxima[SLAB], headroom = HEADROOM;
    for (size_t row = 0; row < b->rows; row += 4) {
        vec max[4] = FOUR_OF(vminus_inf());
        for (size_t key = tile->first; key < tile->end; key += LANES)
            EACH(j, 4)
                max[j] = vmax(max[j], scores_at(b, tile, (row + j) * AMX_TILE_KEYS + key));
        vmax_four(maxima + row, max);
    }
    s->expects_raise = false;
    for (size_t row = 0; row < b->rows; row++) {
        float rise = maxima[row] - s->shifts[row];
        s->expects_raise |= rise > headroom / 2 && rise < INFINITY;
        if (rise > headroom)
            set_shift(b, row, maxima[row]);
        s->expects_raise |= !(fabsf(s->shifts[row]) <= LARGEST_FUSED_SHIFT);
    }
}

/* The power of two that a score weighs. Folding the shift into an FMA saves a step, but its
 * rounding would show with three parts. */
TEMPLATE vec exponent_of(int parts, const float *score, vec scale, vec offset) {
    return parts == MOST_PARTS ? vmul(vfma(vload(score), scale, offset), vsplat(LOG2_E))
                               : vfma(vload(score), scale, offset);
}

/* A huge shift is taken from the scores themselves. */
TEMPLATE void find_offsets(int parts, const amx_block *b, const amx_tile *tile,
                           float offsets[SLAB]) {
    const float *shifts = b->softmax->shifts;
    vec factor = vsplat(parts == MOST_PARTS ? -1 : -LOG2_E);
    EACH(j, SLAB / LANES)
        vstore(offsets + j * LANES, vmul(shift_for(vload(shifts + j * LANES)), factor));
    for (size_t row = 0; b->softmax->expects_raise && row < b->rows; row++) {
        if (fabsf(shifts[row]) <= LARGEST_FUSED_SHIFT || shifts[row] == -INFINITY)
            continue;
        float *scores = b->scores + row * AMX_TILE_KEYS;
        for (size_t key = tile->first; key < tile->end; key += LANES)
            vstore(scores + key,
                   vmul(vsub(scores_at(b, tile, row * AMX_TILE_KEYS + key), vsplat(shifts[row])),
                        vsplat(1 / b->scale)));
        offsets[row] = 0;
    }
}

/* Returns whether the weights stayed within the headroom. */
TEMPLATE bool weigh_slabs(int parts, size_t slabs, amx_block b, const float *scores,
                          const float *offsets) {
    const float *sums_before = b.softmax->sums[b.softmax->current][0];
    float *sums_after = b.softmax->sums[!b.softmax->current][0];
    vec scale = vsplat(parts == MOST_PARTS ? b.scale : b.scale * LOG2_E), largest_sum = vzero();
    for (size_t row = 0; row < b.rows; row++, scores += AMX_TILE_KEYS) {
        vec offset = vsplat(offsets[row]), sum = vsplat(-0.0f); /* Adding to -0 is no step. */
        UNROLL_BY(4)
        for (size_t i = 0; i < slabs; i++) {
            for (size_t word = 0; word < REGISTER_ROWS; word += LANES) {
                const float *pair = scores + i * SLAB + word;
                vec low = vexp2(parts, exponent_of(parts, pair, scale, offset));
                vec high = vexp2(parts, exponent_of(parts, pair + REGISTER_ROWS, scale, offset));
                /* With the sum of the weights as they are used, one key alone gives its value. */
                if (parts == 1) {
                    low = vtruncate_to_bf16(low);
                    high = vtruncate_to_bf16(high);
                }
                sum = vadd(sum, vadd(low, high));
                store_parts(parts, false, low, high, b.weights + i * (size_t)parts,
                            row / REGISTER_ROWS, row % REGISTER_ROWS, word);
            }
        }
        largest_sum = vmax(sum, largest_sum);
        vstore(sums_after + row * MAX_LANES, vadd(vload(sums_before + row * MAX_LANES), sum));
    }
    return vsum_across(largest_sum) < SUM_WITHIN_HEADROOM;
}

TEMPLATE bool weigh_as(int parts, const amx_block *b, const amx_tile *tile) {
    float offsets[SLAB];
    find_offsets(parts, b, tile, offsets);
    size_t slabs = (tile->end - tile->first) / SLAB;
    return slabs == AMX_TILE_KEYS / SLAB
               ? weigh_slabs(parts, AMX_TILE_KEYS / SLAB, *b, b->scores, offsets)
               : weigh_slabs(parts, slabs, *b, b->scores + tile->first, offsets);
}

static NOINLINE bool weigh(const amx_block *b, const amx_tile *tile) {
    return WITH_PARTS(b->parts.weights, weigh_as, b, tile);
}

/* Most tiles need no new shift, so unless the last one hinted at it, we try without looking. */
static void find_weights(const amx_block *b, const amx_tile *tile) {
    if (b->softmax->expects_raise || !weigh(b, tile)) {
        raise_shifts(b, tile);
        weigh(b, tile);
    }
    b->softmax->current ^= 1;
}
