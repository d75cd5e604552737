/* Passes over logits and weights, from which the sampling stages are built. */
#pragma once

#include "kernels/softmax/rows.h"

static bool has_nan(const float *x, size_t n) {
    bool found = false;
    for (size_t i = 0; i < n; i++)
        found |= x[i] != x[i];
    return found;
}

/* The lane-wise maximum of a bucket. Its elements are added to `poison`, which a NaN spoils. */
TEMPLATE vec bucket_max_by_lane(const float *x, size_t n, vec *poison) {
    vec max = vload_up_to(x, n, vminus_inf()), sum = max;
    UNROLL
    for (size_t i = LANES; i < BUCKET; i += LANES) {
        vec next = i < n ? vload_up_to(x + i, n - i, vminus_inf()) : vminus_inf();
        max = vmax(max, next);
        sum = vadd(sum, next);
    }
    *poison = vadd(*poison, sum);
    return max;
}

static float bucket_maxima(const float *x, size_t n, float *bucket_max) {
    vec overall = vminus_inf(), poison = vzero();
    size_t i = 0;
    /* One transposition reduces LANES buckets. */
    for (; i + LANES * BUCKET <= n; i += LANES * BUCKET) {
        vec maxima[LANES];
        EACH(j, LANES)
            maxima[j] = bucket_max_by_lane(x + i + j * BUCKET, BUCKET, &poison);
        vtranspose(maxima);
        UNROLL
        for (int j = 1; j < LANES; j++)
            maxima[0] = vmax(maxima[0], maxima[j]);
        vstore(bucket_max + i / BUCKET, maxima[0]);
        overall = vmax(overall, maxima[0]);
    }
    for (; i < n; i += BUCKET) {
        vec max = bucket_max_by_lane(x + i, n - i, &poison);
        bucket_max[i / BUCKET] = vmax_across(max);
        overall = vmax(overall, max);
    }
    /* Infinities of both signs spoil the sum too. */
    return isnan(vsum_across(poison)) && has_nan(x, n) ? NAN : vmax_across(overall);
}

static void ban(float *x, size_t n, const uint32_t *bits) {
    for (size_t i = 0; i < n; i += LANES)
        vstore(x + i, vselect(vclear_bits(bits[i / 32] >> i % 32), vminus_inf(), vload(x + i)));
}

static void short_weights(const float *x, size_t rows, size_t n, const double *temperatures,
                          float *weights) {
    for (size_t row = 0; row < rows; row += LANES) {
        vec max = vminus_inf();
        for (size_t i = row; i < n * LANE_PITCH; i += LANE_PITCH)
            max = vmax(max, vload(x + i));
        shifter s = make_lane_shifter(max, temperatures + row);
        for (size_t i = row; i < n * LANE_PITCH; i += LANE_PITCH)
            vstore(weights + i, vexp(shifted(&s, vload(x + i), false)));
    }
}

static void short_row_weights(const float *x, size_t n, const temperature *t, float *weights) {
    vec maxima = vload_up_to(x, n, vminus_inf());
    for (size_t i = LANES; i < n; i += LANES)
        maxima = vmax(maxima, vload_up_to(x + i, n - i, vminus_inf()));
    float max = vmax_across(maxima);
    shifter s = make_shifter(vsplat(max), t);
    for (size_t i = 0; i < n; i += LANES)
        vstore(weights + i,
               vexp(shifted(&s, vload_up_to(x + i, n - i, vminus_inf()), is_simple(t, max))));
}

/* The fields of logit_split, for each lane. The least is negated, so that vmax finds it. */
typedef struct {
    vec count, minus_least, next;
} lane_split;

TEMPLATE void split_vector(lane_split *s, vec x, float floor) {
    vmask below = vless(x, vsplat(floor));
    s->count = vadd(s->count, vzero_where(below, vsplat(1)));
    s->minus_least = vmax(s->minus_least, vselect(below, vminus_inf(), vsub(vzero(), x)));
    s->next = vmax(s->next, vselect(below, x, vminus_inf()));
}

static logit_split split_logits(const float *x, size_t n, float floor) {
    enum { MOST_TERMS = 1 << 24 }; /* A float counts no further. */
    assert(floor > -INFINITY);
    lane_split even = {vzero(), vminus_inf(), vminus_inf()}, odd = even;
    size_t count = 0;
    for (size_t i = 0; i < n; even.count = odd.count = vzero()) {
        size_t end = min_size(i + MOST_TERMS, n);
        for (; i + 2 * LANES <= end; i += 2 * LANES) {
            split_vector(&even, vload(x + i), floor);
            split_vector(&odd, vload(x + i + LANES), floor);
        }
        for (; i < end; i += LANES)
            split_vector(&even, vload_up_to(x + i, end - i, vminus_inf()), floor);
        count += (size_t)vsum_across(vadd(even.count, odd.count));
    }
    return (logit_split){count, -vmax_across(vmax(even.minus_least, odd.minus_least)),
                         vmax_across(vmax(even.next, odd.next))};
}

TEMPLATE float race_margin(float weight, uint32_t id, uint64_t key, float bound) {
    return weight * bound - (float)(int32_t)(gumbel_uniform(key, id) >> 8) * 0x1p-24f;
}

/* Compilers vectorise this. */
static void race_margins(const token_arrays *from, size_t n, uint64_t key, float bound,
                         float *restrict margins) {
    const float *weights = from->weights;
    const int32_t *ids = from->ids;
    uint32_t id = (uint32_t)from->first_id;
    for (size_t i = 0; ids && i < n; i++)
        margins[i] = race_margin(weights[i], (uint32_t)ids[i], key, bound);
    for (size_t i = 0; !ids && i < n; i++, id++)
        margins[i] = race_margin(weights[i], id, key, bound);
}

static double sum_weights(const float *weights, size_t n) {
    exact_sum even = exact_zero(), odd = exact_zero();
    size_t i = 0;
    for (; i + 2 * LANES <= n; i += 2 * LANES) {
        exact_add(&even, vload(weights + i));
        exact_add(&odd, vload(weights + i + LANES));
    }
    for (; i < n; i += LANES)
        exact_add(&even, vload_up_to(weights + i, n - i, vzero()));
    return exact_total(even) + exact_total(odd);
}

/* Lanes past the end hold a NaN key, which no comparison chooses. */
TEMPLATE vec load_keys(const float *keys, size_t left) {
    return vload_up_to(keys, left, vsplat(NAN));
}

TEMPLATE size_t keep_vector(const float *keys, size_t i, size_t left, vec threshold,
                            const token_arrays *from, const token_arrays *to, size_t kept) {
    vmask chosen = vat_least(load_keys(keys + i, left), threshold);
    vec ids = from->ids ? vload_up_to(from->ids + i, left, vzero())
                        : vcount_from((uint32_t)(from->first_id + i));
    vstore_chosen(to->ids + kept, chosen, ids);
    if (from->weights)
        vstore_chosen(to->weights + kept, chosen, vload_up_to(from->weights + i, left, vzero()));
    return vstore_chosen(to->logits + kept, chosen, vload_up_to(from->logits + i, left, vzero()));
}

static size_t keep(const float *keys, size_t n, float threshold, const token_arrays *source,
                   const token_arrays *destination) {
    assert(destination->logits && destination->ids && (destination->weights || !source->weights));
    token_arrays from = *source, to = *destination; /* so that stores can't alias the pointers */
    size_t kept = 0, i = 0;
    for (; i + LANES <= n; i += LANES)
        kept += keep_vector(keys, i, LANES, vsplat(threshold), &from, &to, kept);
    if (i < n)
        kept += keep_vector(keys, i, n - i, vsplat(threshold), &from, &to, kept);
    return kept;
}

static size_t find_equal(const float *x, size_t n, float value) {
    size_t i = 0;
    while (i + LANES <= n && !vany(vequal(vsplat(value), vload(x + i))))
        i += LANES;
    while (i < n && x[i] != value)
        i++;
    return i;
}

static mass_split split_mass(const float *keys, const float *weights, size_t n, float pivot) {
    enum { MOST_TERMS = 4096 }; /* short enough for the float sums to stay exact */
    mass_split split = {0, 0};
    for (size_t start = 0; start < n; start += MOST_TERMS) {
        exact_sum above = exact_zero(), equal = exact_zero();
        for (size_t i = start; i < min_size(start + MOST_TERMS, n); i += LANES) {
            vec key = load_keys(keys + i, n - i);
            vec weight = weights ? vload_up_to(weights + i, n - i, vzero()) : vsplat(1);
            exact_add(&above, vkeep_where(vless(vsplat(pivot), key), weight));
            vmask ties = vequal(vsplat(pivot), key);
            if (vany(ties))
                exact_add(&equal, vkeep_where(ties, weight));
        }
        split.above += exact_total(above);
        split.equal += exact_total(equal);
    }
    return split;
}

static size_t keep_side(const float *keys, const float *weights, size_t n, float pivot, bool above,
                        float *kept_keys, float *kept_weights) {
    size_t kept = 0;
    for (size_t i = 0; i < n; i += LANES) {
        vec key = load_keys(keys + i, n - i);
        vmask chosen = above ? vless(vsplat(pivot), key) : vless(key, vsplat(pivot));
        if (weights)
            vstore_chosen(kept_weights + kept, chosen, vload_up_to(weights + i, n - i, vzero()));
        kept += vstore_chosen(kept_keys + kept, chosen, key);
    }
    return kept;
}
