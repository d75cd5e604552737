/* Attention on AMX, and its table. Include after a header of vectors and one of matrix registers,
 * with ISA(name) and AMX_IS_ALLOWED defined.
 *
 * One block goes through many steps of keys. Its queries, products, weights and sums stay in the L1
 * cache, and the keys stream past. A step has three stages, and three steps are under way at once:
 *
 *     AMX        scores step n + 1      adds the values of step n - 1
 *     vectors    ------------- weigh step n -------------------------
 *
 * Most steps need no new shift, so unless the last one hinted at it, we weigh without looking for
 * the maxima. If the weights turn out too large, the step is weighed again. */
#include "kernels/amx/products.h"
#include "kernels/amx/rule.h"

TEMPLATE float *products_of(amx_block b, size_t step) { return b.products + step % 2 * STEP_KEYS; }
TEMPLATE slab *weights_of(int parts, amx_block b, size_t step) {
    return b.weights + step % 2 * STEP_SLABS * (size_t)parts;
}

TEMPLATE weighing start_weighing(int parts, amx_block b, const float *offsets, size_t step) {
    amx_softmax *s = b.softmax;
    return (weighing){.products = products_of(b, step),
                      .offset = offsets,
                      .end = offsets + b.rows,
                      .sums_before = s->sums[s->current][0],
                      .sums_after = s->sums[!s->current][0],
                      .weights = (uint32_t *)weights_of(parts, b, step),
                      .scale = vsplat(parts == MOST_PARTS ? b.scale : b.scale * LOG2_E),
                      .largest_sum = vzero(),
                      .sum = vzero()};
}

TEMPLATE void attend_as(int parts, int filled, const amx_block *block, const amx_step *steps,
                        size_t count) {
    amx_block b = *block;
    size_t scored = 0, ruled = 0, summed = 0; /* the steps that are past each stage */
    float offsets[SLAB];
    bool looks = b.softmax->expects_raise, has_offsets = false;
    step_scores scores = {0};
    weighing w = {0};
    for (size_t step = 0; step < count;) {
        /* A raise or an outlying value changes the accumulator, so that must be up to date. */
        looks |= steps[step].outlying_values != 0;
        bool can_weigh = scored > step && !(looks && summed < step);
        if (can_weigh) {
            if (ruled == step) {
                scores = (step_scores){products_of(b, step), NULL, steps[step].slabs * SLAB};
                if (!is_plain(&b, &steps[step]))
                    scores.scores = finish_scores(block, &steps[step], scores);
                ruled++;
            }
            if (looks)
                raise_shifts(block, scores);
            if (looks || !has_offsets)
                find_offsets(parts, block, scores, offsets);
            has_offsets = true;
            w = start_weighing(parts, b, offsets, step);
            if (scores.keys < STEP_KEYS)
                weigh_the_rest(parts, 1, &w);
        }
        if (scored < min_size(step + 1 + can_weigh, count)) {
            score_step(parts, filled, &w, b, &steps[scored], products_of(b, scored));
            scored++;
        }
        if (summed < step) {
            sum_step(parts, filled, &w, b, &steps[summed], weights_of(parts, b, summed));
            summed++;
        }
        if (!can_weigh)
            continue;
        weigh_the_rest(parts, STEP_SLABS, &w);
        if (looks || !vany(vat_least(w.largest_sum, vsplat(SUM_WITHIN_HEADROOM)))) {
            b.softmax->current ^= 1;
            looks = b.softmax->expects_raise;
            step++;
        } else {
            looks = true;
        }
    }
    sum_step(parts, 0, &w, b, &steps[summed], weights_of(parts, b, summed));
}

static void start_softmax(amx_softmax *s) {
    EACH(row, SLAB) {
        s->shifts[row] = -INFINITY;
        vstore(s->sums[0][row], vzero());
    }
    s->current = 0;
    s->expects_raise = true;
}

/* The more products a step has, the fewer of their slots its weighing fills. */
static void attend(const amx_block *b, const amx_step *steps, size_t count) {
    assert(count && b->accumulator_pitch >= round_up(b->value_dim, REGISTER_ROWS));
    if (!b->softmax->has_sums)
        start_softmax(b->softmax);
    if (b->parts.weights == 1 && b->key_dim + b->value_dim <= 192)
        attend_as(1, 8, b, steps, count);
    else if (b->parts.weights == 1)
        attend_as(1, 4, b, steps, count);
    else if (b->parts.weights == 2)
        attend_as(2, 4, b, steps, count);
    else
        attend_as(3, 2, b, steps, count);
}

static void total(const amx_block *b, float *max, float *sum) {
    amx_softmax *s = b->softmax;
    if (s->has_sums) {
        for (size_t row = 0; row < b->rows; row += 4) {
            vec four[4];
            EACH(j, 4)
                four[j] = vload(s->sums[s->current][row + (size_t)j]);
            vsum_four(sum + row, four);
        }
        memcpy(max, s->shifts, sizeof s->shifts);
    } else {
        clear_sums(b);
        for (size_t row = 0; row < SLAB; row++) {
            max[row] = -INFINITY;
            sum[row] = 0;
        }
    }
    s->has_sums = false;
}

const amx_kernels ISA(amx) = {.is_allowed = AMX_IS_ALLOWED,
                              .enter = enter,
                              .leave = leave,
                              .pack = pack,
                              .attend = attend,
                              .total = total,
                              .peak_flops = amx_peak_flops};
