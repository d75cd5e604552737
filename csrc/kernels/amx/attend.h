/* Attention on AMX, and its table. Include after a header of vectors and one of matrix registers,
 * with ISA(name) and AMX_IS_ALLOWED defined. */
#include "kernels/amx/products.h"
#include "kernels/amx/weights.h"

static void score(const amx_block *block, const amx_tile *tile) {
    assert(tile->first < tile->end && tile->end <= AMX_TILE_KEYS &&
           (tile->first | tile->end) % SLAB == 0);
    WITH_PARTS(block->parts.weights, score_as, *block, *tile);
}

static void score_outlier(const amx_block *b, uint32_t rows, const float *queries, size_t pitch,
                          size_t slot, const float *key) {
    for (size_t row = 0; row < b->rows; row++, queries += pitch) {
        if (!(rows >> row & 1))
            continue;
        vec sum = vzero();
        for (size_t i = 0; i < b->key_dim; i += LANES)
            sum = vfma(vload(queries + i), vload(key + i), sum);
        b->scores[row * AMX_TILE_KEYS + slot] = (float)vsum_across(sum);
    }
}

/* A score that the rule leaves alone keeps its product, and so its weight's bits. */
static void apply_scaled_rule(const amx_block *b, amx_tile *tile, const score_rule *rule) {
    vec scale = vsplat(b->scale), unscale = vsplat(1 / b->scale);
    for (size_t row = 0; row < b->rows; row++) {
        row_rule own = rule_of_row(rule, row);
        for (size_t key = tile->first; key < tile->end; key += LANES) {
            size_t i = row * AMX_TILE_KEYS + key;
            vec product = vload(b->scores + i), plain = vmul(product, scale);
            vec score = apply_rule(plain, rule, &own, vadd(vsplat((float)key), vlane_numbers()), i);
            vstore(b->ruled + i, score);
            vstore(b->scores + i, vselect(vequal(score, plain), product, vmul(score, unscale)));
        }
    }
    tile->ruled = b->ruled;
}

/* A huge value leaves no headroom, so its weight is kept at most 1. */
static void add_outlier_value(const amx_block *b, const amx_tile *tile, size_t slot,
                              const float *value) {
    for (size_t row = 0; row < b->rows; row++) {
        size_t place = row * AMX_TILE_KEYS + slot;
        float own = tile->ruled ? tile->ruled[place] : b->scores[place] * b->scale;
        float *shift = &b->softmax->shifts[row];
        float *accumulator = b->accumulator + row * b->accumulator_pitch;
        if (own == -INFINITY)
            continue;
        if (own > *shift)
            set_shift(b, row, own);
        vec weight = vexp(vsplat(own - *shift));
        for (size_t i = 0; i < b->value_dim; i += LANES)
            vstore(accumulator + i, vfma(weight, vload(value + i), vload(accumulator + i)));
    }
    b->softmax->expects_raise = true;
}

static void add_values(const amx_block *block, const amx_tile *tile) {
    assert(block->accumulator_pitch >= round_up(block->value_dim, REGISTER_ROWS));
    find_weights(block, tile);
    WITH_PARTS(block->parts.weights, sum_values_as, *block, *tile);
}

static void total(const amx_block *b, float *max, float *sum) {
    const amx_softmax *s = b->softmax;
    for (size_t row = 0; row < b->rows; row += 4) {
        vec four[4];
        EACH(j, 4)
            four[j] = vload(s->sums[s->current][row + j]);
        vsum_four(sum + row, four);
    }
    memcpy(max, s->shifts, b->rows * sizeof *max);
}

const amx_kernels ISA(amx) = {.is_allowed = AMX_IS_ALLOWED,
                              .enter = enter,
                              .leave = leave,
                              .pack = pack,
                              .score = score,
                              .score_outlier = score_outlier,
                              .apply_rule = apply_scaled_rule,
                              .add_outlier = add_outlier_value,
                              .add_values = add_values,
                              .total = total,
                              .peak_flops = amx_peak_flops};
