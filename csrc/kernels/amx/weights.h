/* Turns a step's products into weights. With one part, this takes longer than the products. */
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

/* A step's products, and its scores too if they are more than the scaled products. */
typedef struct {
    float *products;     /* [SLAB][AMX_TILE_KEYS] */
    const float *scores; /* [SLAB][STEP_KEYS], or null */
    size_t keys;
} step_scores;

/* Scores as the other paths round them. */
TEMPLATE vec scores_at(step_scores s, vec scale, size_t row, size_t key) {
    return s.scores ? vload(s.scores + row * STEP_KEYS + key)
                    : vmul(vload(s.products + row * AMX_TILE_KEYS + key), scale);
}

/* Shifts */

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

/* Scaling keeps the order of products, so only their maxima need it. */
TEMPLATE void find_maxima(size_t keys, const float *from, size_t pitch, size_t rows,
                          float maxima[SLAB]) {
    for (size_t row = 0; row < rows; row += 4, from += 4 * pitch) {
        vec max[4] = FOUR_OF(vminus_inf());
        EACH(i, keys / LANES)
            EACH(j, 4) /* A NaN drops out, and spoils its row's sum instead. */
                max[j] = vmax(vload(from + (size_t)j * pitch + (size_t)i * LANES), max[j]);
        vmax_four(maxima + row, max);
    }
}

/* Finds the rows' maxima, and raises the shifts that need it. */
static NOINLINE void raise_shifts(const amx_block *b, step_scores step) {
    amx_softmax *s = b->softmax;
    float maxima[SLAB] = {0};
    const float *from = step.scores ? step.scores : step.products;
    size_t pitch = step.scores ? STEP_KEYS : AMX_TILE_KEYS;
    if (step.keys == STEP_KEYS)
        find_maxima(STEP_KEYS, from, pitch, b->rows, maxima);
    else
        find_maxima(SLAB, from, pitch, b->rows, maxima);
    s->expects_raise = false;
    for (size_t first = 0; first < b->rows; first += LANES) {
        vmask is_row = vless(vlane_numbers(), vsplat((float)(int)(b->rows - first)));
        vec max = vmul(vload(maxima + first), vsplat(step.scores ? 1 : b->scale));
        /* A row's first shift has nothing to scale down. */
        vec shift = vload(s->shifts + first);
        shift = vselect(vequal(shift, vminus_inf()), max, shift);
        vstore(s->shifts + first, shift);
        if (vany(vless(vsplat(HEADROOM / 2), vkeep_where(is_row, vsub(max, shift))))) {
            s->expects_raise = true;
            vstore(maxima + first, max);
            for (size_t row = first; row < min_size(first + LANES, b->rows); row++)
                if (maxima[row] - s->shifts[row] > HEADROOM)
                    set_shift(b, row, maxima[row]);
        }
        vec size = vkeep_where(is_row, vabs(vload(s->shifts + first)));
        s->expects_raise |= vany(vless(vsplat(LARGEST_FUSED_SHIFT), size));
    }
}

/* What exponent_of adds for each row. A huge shift is taken from the scores themselves. */
TEMPLATE void find_offsets(int parts, const amx_block *b, step_scores step, float offsets[SLAB]) {
    const float *shifts = b->softmax->shifts;
    vec factor = vsplat(parts == MOST_PARTS ? -1 : -LOG2_E);
    EACH(j, SLAB / LANES)
        vstore(offsets + j * LANES, vmul(shift_for(vload(shifts + j * LANES)), factor));
    for (size_t row = 0; b->softmax->expects_raise && row < b->rows; row++) {
        if (fabsf(shifts[row]) <= LARGEST_FUSED_SHIFT || shifts[row] == -INFINITY)
            continue;
        for (size_t key = 0; key < step.keys; key += LANES) {
            vec score = vsub(scores_at(step, vsplat(b->scale), row, key), vsplat(shifts[row]));
            vstore(step.products + row * AMX_TILE_KEYS + key, vmul(score, vsplat(1 / b->scale)));
        }
        offsets[row] = 0;
    }
}

/* Weights */

/* The power of two that a score weighs. Putting the shift into an FMA saves a step, but its
 * rounding would show with three parts. */
TEMPLATE vec exponent_of(int parts, const float *product, vec scale, vec offset) {
    return parts == MOST_PARTS ? vmul(vfma(vload(product), scale, offset), vsplat(LOG2_E))
                               : vfma(vload(product), scale, offset);
}

/* The weighing of a step, which goes on row by row between AMX's instructions. */
typedef struct {
    const float *products, *offset, *end, *sums_before;
    float *sums_after;
    uint32_t *weights; /* Both halves of a slab are adjacent, so all its rows are. */
    vec scale, largest_sum, sum;
} weighing;

/* Weighs one slab's keys for the row at hand. */
TEMPLATE void weigh_slab(int parts, weighing *w, int index) {
    vec offset = vsplat(*w->offset);
    if (index == 0)
        w->sum = vsplat(-0.0f); /* Adding to -0 is no step. */
    for (size_t word = 0; word < REGISTER_ROWS; word += LANES) {
        const float *pair = w->products + index * SLAB + word;
        vec low = vexp2(parts, exponent_of(parts, pair, w->scale, offset));
        vec high = vexp2(parts, exponent_of(parts, pair + REGISTER_ROWS, w->scale, offset));
        /* With the sum of the weights as they are used, one key alone gives its value. */
        if (parts == 1) {
            low = vtruncate_to_bf16(low);
            high = vtruncate_to_bf16(high);
        }
        w->sum = vadd(w->sum, vadd(low, high));
        store_parts(parts, false, false, low, high, w->weights + index * parts * SLAB_WORDS + word);
    }
}

TEMPLATE void next_row(weighing *w) {
    w->largest_sum = vmax(w->sum, w->largest_sum);
    vstore(w->sums_after, vadd(vload(w->sums_before), w->sum));
    w->products += AMX_TILE_KEYS;
    w->offset++;
    w->weights += REGISTER_ROWS;
    w->sums_before += MAX_LANES;
    w->sums_after += MAX_LANES;
}

TEMPLATE void weigh_the_rest(int parts, int slabs, weighing *w) {
    while (w->offset < w->end) {
        EACH(index, slabs)
            weigh_slab(parts, w, index);
        next_row(w);
    }
}
