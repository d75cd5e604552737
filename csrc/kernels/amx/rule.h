/* What comes between a step's products and its weights: the rule, and outliers in float32. */
#pragma once

#include "kernels/amx/weights.h"

TEMPLATE bool is_common(const score_rule *rule, size_t key) {
    return !rule || (key >= rule->common_first && key + LANES <= rule->common_end);
}

/* A diagonal or an end only hides keys, which it can do to the products. */
static void hide_products(const amx_block *b, const amx_step *step, float *products) {
    const score_rule *rule = step->rule;
    for (size_t i = 0, rows = b->rows; i < step->slabs * SLAB; i += LANES) {
        if (is_common(rule, step->first + i))
            continue;
        vec keys = vadd(vsplat((float)(int)(step->first + i)), vlane_numbers());
        float *at = products + i;
        if (!rule->hides) { /* All rows see the same keys. */
            row_rule all = {.first = vsplat(rule->first[0]), .end = vsplat(rule->end[0])};
            vmask seen = vequal(hide_outside_range(vzero(), &all, keys), vzero());
            UNROLL_BY(4)
            for (size_t row = 0; row < rows; row++, at += AMX_TILE_KEYS)
                vstore(at, vselect(seen, vload(at), vminus_inf()));
            continue;
        }
        UNROLL_BY(4)
        for (size_t row = 0; row < rows; row++, at += AMX_TILE_KEYS) {
            row_rule own = {.first = vsplat(rule->first[row]), .end = vsplat(rule->end[row])};
            vstore(at, hide_outside_range(vload(at), &own, keys));
        }
    }
}

/* Leaves the step's scores, before any rule, in the block's buffer. */
static NOINLINE void score_outliers(const amx_block *b, const amx_step *step, step_scores s) {
    for (size_t row = 0; row < b->rows; row++)
        for (size_t key = 0; key < s.keys; key += LANES)
            vstore(b->scores + row * STEP_KEYS + key, scores_at(s, vsplat(b->scale), row, key));
    const float *queries = b->read_floats(b, AS_QUERIES, 0);
    size_t end = min_size(step->rule_end - step->first, s.keys);
    for (size_t slot = max_size(step->rule_first, step->first) - step->first; slot < end; slot++) {
        uint32_t rows = step->outlying_keys >> slot & 1 ? UINT32_MAX : b->outlying_queries;
        const float *key =
            rows ? b->read_floats(b, AS_KEYS, step->origin + step->first + slot) : NULL;
        for (size_t row = 0; rows && row < b->rows; row++) {
            if (!(rows >> row & 1))
                continue;
            vec sum = vzero();
            for (size_t i = 0; i < b->key_dim; i += LANES)
                sum = vfma(vload(queries + row * b->query_pitch + i), vload(key + i), sum);
            b->scores[row * STEP_KEYS + slot] = (float)vsum_across(sum);
        }
    }
}

/* A score that the rule leaves alone keeps its product, and so its weight's bits. */
static void apply_rule_to_step(const amx_block *b, const amx_step *step, step_scores s) {
    const score_rule *rule = step->rule;
    vec scale = vsplat(b->scale), unscale = vsplat(1 / b->scale);
    for (size_t key = 0; key < s.keys; key += LANES) {
        bool needs_rule = !is_common(rule, step->first + key);
        vec keys = vadd(vsplat((float)(int)(step->first + key)), vlane_numbers());
        for (size_t row = 0; row < b->rows; row++) {
            float *at = s.products + row * AMX_TILE_KEYS + key;
            vec product = vload(at), score = scores_at(s, scale, row, key);
            if (needs_rule) {
                row_rule own = rule_of_row(rule, row);
                score =
                    apply_rule(score, rule, &own, keys, row * AMX_TILE_KEYS + step->first + key);
            }
            vstore(b->scores + row * STEP_KEYS + key, score);
            vstore(at, vselect(vequal(score, vmul(product, scale)), product, vmul(score, unscale)));
        }
    }
}

static void clear_sums(const amx_block *b) {
    memset(b->accumulator, 0, SLAB * b->accumulator_pitch * sizeof(float));
    b->softmax->has_sums = true;
}

/* A huge value leaves no headroom, so its weight is kept at most 1. */
static void add_outlying_value(const amx_block *b, step_scores s, size_t slot, const float *value) {
    if (!b->softmax->has_sums)
        clear_sums(b);
    for (size_t row = 0; row < b->rows; row++) {
        float score = s.scores ? s.scores[row * STEP_KEYS + slot]
                               : s.products[row * AMX_TILE_KEYS + slot] * b->scale;
        float *shift = &b->softmax->shifts[row];
        float *accumulator = b->accumulator + row * b->accumulator_pitch;
        if (score == -INFINITY)
            continue;
        if (score > *shift)
            set_shift(b, row, score);
        vec weight = vexp(vsplat(score - *shift));
        for (size_t i = 0; i < b->value_dim; i += LANES)
            vstore(accumulator + i, vfma(weight, vload(value + i), vload(accumulator + i)));
    }
}

TEMPLATE bool is_plain(const amx_block *b, const amx_step *step) {
    return !(step->rule || step->outlying_keys || step->outlying_values || b->outlying_queries);
}

/* Gives the scores if it has made them. With outlying values, the accumulator must be current. */
static NOINLINE const float *finish_scores(const amx_block *b, const amx_step *step,
                                           step_scores s) {
    if (step->rule && step->rule->bias)
        b->load_bias(b, step);
    if (step->outlying_keys || b->outlying_queries) {
        score_outliers(b, step, s);
        s.scores = b->scores;
    }
    if (s.scores || (step->rule && changes_scores(step->rule))) {
        apply_rule_to_step(b, step, s);
        s.scores = b->scores;
    } else if (step->rule) {
        hide_products(b, step, s.products);
    }
    for (uint64_t bits = step->outlying_values; bits; bits &= bits - 1)
        add_outlying_value(
            b, s, lowest_bit(bits),
            b->read_floats(b, AS_VALUES, step->origin + step->first + lowest_bit(bits)));
    return s.scores;
}
