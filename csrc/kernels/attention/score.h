/* The one definition of a score, shared by all attention paths. A vector holds many rows and one
 * key on the prefill path, and one row and many keys on the others. */
#pragma once

#include "kernels/exp.h"

/* cap * tanh(score / cap), as base - base * ratio so that a small ratio adds little error. */
TEMPLATE vec soft_capped(vec score, const score_rule *rule) {
    vec x = vabs(vmul(score, vsplat(rule->inverse_softcap))), square = vmul(x, x);
    vmask small = vless(x, vsplat(0.75f));
    /* Near 0, Lambert's continued fraction. Else tanh x = 1 - 2e / (1 + e), e = exp(-2x). */
    vec e = vexp(vmul(x, vsplat(-2)));
    vec top = vselect(small, vmul(square, vfma(square, vsplat(14), vsplat(315))), vadd(e, e));
    vec bottom = vselect(small, vfma(vfma(square, vsplat(15), vsplat(420)), square, vsplat(945)),
                         vadd(e, vsplat(1)));
    vec cap = vselect(vless(score, vzero()), vsplat(-rule->softcap), vsplat(rule->softcap));
    vec base = vselect(small, score, cap);
    return vsub(base, vmul(base, vdiv(top, bottom)));
}

typedef struct {
    vec first, end, left, right, slope;
} row_rule;

/* One row's part of the rule, in every lane. */
TEMPLATE row_rule rule_of_row(const score_rule *rule, size_t row) {
    row_rule own = {vsplat(rule->first[row]), vsplat(rule->end[row]), vzero(), vzero(), vzero()};
    if (rule->alibi) {
        own.left = vsplat(rule->left[row]);
        own.right = vsplat(rule->right[row]);
        own.slope = vsplat(rule->slope[row]);
    }
    return own;
}

TEMPLATE vec with_bias(vec score, const float *bias) {
    return vselect(vequal(vload(bias), vminus_inf()), vminus_inf(), vadd(score, vload(bias)));
}

TEMPLATE vec hide_outside_range(vec score, const row_rule *row, vec key) {
    score = vselect(vless(key, row->first), vminus_inf(), score);
    return vselect(vless(key, row->end), score, vminus_inf());
}

/* `index` is where the vector lies among the scores. */
TEMPLATE vec apply_rule(vec score, const score_rule *rule, const row_rule *row, vec key,
                        size_t index) {
    if (rule->softcap != 0)
        score = soft_capped(score, rule);
    if (rule->alibi)
        score = vsub(score, vmul(row->slope, vmax(vsub(row->left, key), vsub(key, row->right))));
    return hide_outside_range(rule->bias ? with_bias(score, rule->bias + index) : score, row, key);
}

/* For scores that lie row by row. The keys that fill up the first and last vectors get -inf. */
TEMPLATE void apply_rule_to_rows(float *scores, size_t pitch, size_t rows, size_t first, size_t end,
                                 const score_rule *rule) {
    for (size_t key = first / LANES * LANES; key < end; key += LANES) {
        if (key >= rule->common_first && key + LANES <= rule->common_end)
            continue;
        vec keys = vadd(vsplat((float)key), vlane_numbers());
        for (size_t row = 0; row < rows; row++) {
            row_rule own = rule_of_row(rule, row);
            size_t index = row * pitch + key;
            vstore(scores + index, apply_rule(vload(scores + index), rule, &own, keys, index));
        }
    }
}

/* What to subtract from scores before exp: their maximum, or 0 while a row has seen no key. */
TEMPLATE vec shift_for(vec max) { return vzero_where(vequal(max, vminus_inf()), max); }

static inline void scale_rows(float *rows, size_t count, size_t length, size_t pitch,
                              const float *factors) {
    for (size_t row = 0; row < count; row++, rows += pitch)
        for (size_t i = 0; i < length; i += LANES)
            vstore(rows + i, vmul(vload(rows + i), vsplat(factors[row])));
}

static inline float largest(const float *rows, size_t count, size_t length, size_t pitch) {
    vec max = vzero(), poison = vzero(); /* x - x is NaN unless x is finite */
    for (size_t row = 0; row < count; row++) {
        vec row_max = vzero(), row_poison = vzero();
        for (size_t i = 0; i < length; i += LANES) {
            vec x = vload(rows + row * pitch + i);
            row_max = vmax(row_max, vabs(x));
            row_poison = vadd(row_poison, vsub(x, x));
        }
        max = vmax(max, row_max);
        poison = vadd(poison, row_poison);
    }
    return vsum_across(poison) == 0 ? vmax_across(max) : INFINITY;
}
