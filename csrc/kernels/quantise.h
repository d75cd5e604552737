/* Turns queries, keys and values into the integers of a KV cache. Stored caches depend on the
 * rotation and on the limits here. */
#ifndef PS_KERNELS_QUANTISE_H
#define PS_KERNELS_QUANTISE_H

#include "kernels/vector.h"

/* No int32 sum can overflow. By Cauchy and Schwarz, a run's dot product is at most the product of
 * two 2-norms, to each of which rounding adds under 6. A sum of values is at most the largest of
 * them times the sum of the weights, to which rounding adds under 128. */
#define LARGEST_INT16 32767.0f
#define LARGEST_INT8 127.0f
#define LARGEST_NORM 46300.0f
#define LARGEST_VALUE 8191.0f
#define LARGEST_WEIGHT_SUM 262000.0f
/* The factor that scales anything smaller would overflow. */
#define LEAST_SCALED 0x1p-110f

/* For int8, a rotation spreads a head's few large dimensions over all: signs from a fixed table,
 * then a Hadamard transform on blocks of 128, 64, 32 or 16. Up to 15 dimensions are left as they
 * are. */
static const uint16_t rotation_signs[SCALE_RUN / GROUP] = {0x6a09, 0xe667, 0xbb67, 0xae85,
                                                           0x3c6e, 0xf372, 0xa54f, 0xf53a};

TEMPLATE void flip_signs(float *x, size_t n, float factor) {
    for (size_t i = 0; i < n; i += LANES) {
        vmask kept = vclear_bits((uint32_t)rotation_signs[i / GROUP] >> i % GROUP);
        vstore(x + i, vmul(vload(x + i), vselect(kept, vsplat(factor), vsplat(-factor))));
    }
}

TEMPLATE vec butterfly(vec a, int distance, uint32_t upper_lanes) {
    vec sign = vselect(vclear_bits(upper_lanes), vsplat(1), vsplat(-1));
    return distance < LANES ? vfma(a, sign, vswap_lanes(a, distance)) : a;
}

TEMPLATE void hadamard(float *x, size_t n) {
    for (size_t i = 0; i < n; i += LANES) {
        vec a = butterfly(butterfly(vload(x + i), 1, 0xaaaa), 2, 0xcccc);
        vstore(x + i, butterfly(butterfly(a, 4, 0xf0f0), 8, 0xff00));
    }
    for (size_t distance = LANES; distance < n; distance *= 2) {
        for (size_t pair = 0; pair < n / 2; pair += LANES) {
            float *low = x + pair + (pair & (0 - distance)), *high = low + distance;
            vec a = vload(low), b = vload(high);
            vstore(low, vadd(a, b));
            vstore(high, vsub(a, b));
        }
    }
}

TEMPLATE void rotate_blocks(bool back, float *x, size_t dim) {
    for (size_t n = SCALE_RUN; n >= GROUP; n /= 2) {
        for (; dim >= n; dim -= n, x += n) {
            if (back)
                hadamard(x, n);
            flip_signs(x, n, 1 / sqrtf((float)n));
            if (!back)
                hadamard(x, n);
        }
    }
}

static void rotate(float *x, size_t dim) { rotate_blocks(false, x, dim); }
static void unrotate(float *x, size_t dim) { rotate_blocks(true, x, dim); }

/* Rounds a run so that no number passes `most`, nor with `by_norm` their 2-norm LARGEST_NORM.
 * Returns the scale, which is NaN if a number is not finite. */
TEMPLATE float quantise(const float *x, size_t n, float most, bool by_norm, int16_t *to) {
    vec max = vsplat(LEAST_SCALED), poison = vzero(), squares = vzero();
    for (size_t i = 0; i < n; i += LANES) {
        max = vmax(max, vabs(vload(x + i)));
        poison = vadd(poison, vsub(vload(x + i), vload(x + i)));
    }
    float factor = most / vmax_across(max);
    for (size_t i = 0; by_norm && i < n; i += LANES) {
        vec scaled = vmul(vload(x + i), vsplat(factor));
        squares = vfma(scaled, scaled, squares);
    }
    float norm = by_norm ? sqrtf((float)vsum_across(squares)) : 0;
    factor *= norm > LARGEST_NORM ? LARGEST_NORM / norm : 1;
    for (size_t i = 0; i < n; i += LANES)
        vstore_i16(to + i, vmul(vload(x + i), vsplat(factor)));
    return vsum_across(poison) == 0 ? 1 / factor : NAN;
}

TEMPLATE size_t run_length(size_t dim, size_t run) {
    return min_size(dim - run * SCALE_RUN, SCALE_RUN);
}

static void encode_query(const page_format *f, float *query, double scale, float *to,
                         size_t pitch) {
    assert(round_up(f->key_dim, GROUP) / 2 + runs_in(f->key_dim) <= pitch);
    if (f->number_bytes == 1)
        rotate(query, f->key_dim);
    for (size_t run = 0; run < runs_in(f->key_dim); run++)
        to[pitch - 1 - run] =
            (float)(scale * quantise(query + run * SCALE_RUN, run_length(f->key_dim, run),
                                     LARGEST_INT16, true, (int16_t *)to + run * SCALE_RUN));
}

TEMPLATE void put_number(size_t bytes, char *numbers, size_t index, int16_t number) {
    if (bytes == 1)
        ((int8_t *)numbers)[index] = (int8_t)number;
    else
        ((int16_t *)numbers)[index] = number;
}

TEMPLATE void store_as(size_t bytes, page_format f, const float *key, const float *value,
                       char *head, size_t slot) {
    int16_t rounded[SCALE_RUN];
    for (size_t run = 0; run < runs_in(f.key_dim); run++) {
        size_t n = run_length(f.key_dim, run),
               start = key_start(&f, slot) + key_step(run * SCALE_RUN);
        ((float *)(head + f.key_scales))[run * PAGE_TOKENS + slot] =
            quantise(key + run * SCALE_RUN, n, bytes == 1 ? LARGEST_INT8 : LARGEST_INT16,
                     bytes == 2, rounded);
        for (size_t i = 0; i < n; i += 2) {
            int8_t narrow[2] = {(int8_t)rounded[i], (int8_t)rounded[i + 1]};
            memcpy(head + (start + i * GROUP) * bytes, bytes == 1 ? (void *)narrow : rounded + i,
                   2 * bytes);
        }
    }
    for (size_t run = 0; run < runs_in(f.value_dim); run++) {
        size_t n = round_up(run_length(f.value_dim, run), GROUP);
        ((float *)(head + f.value_scales))[run * PAGE_TOKENS + slot] = quantise(
            value + run * SCALE_RUN, n, bytes == 1 ? LARGEST_INT8 : LARGEST_VALUE, false, rounded);
        for (size_t group = 0; group < n; group += GROUP) {
            size_t start = value_start(slot) + value_step(run * SCALE_RUN + group);
            UNROLL
            for (size_t i = 0; i < GROUP; i++)
                put_number(bytes, head + f.values, start + 2 * i, rounded[group + i]);
        }
    }
}

static void store_token(const page_format *f, float *key, float *value, char *head, size_t slot) {
    assert(slot < PAGE_TOKENS && (uintptr_t)head % CACHE_LINE == 0);
    if (f->number_bytes == 1) {
        rotate(key, f->key_dim);
        rotate(value, f->value_dim);
        store_as(1, *f, key, value, head, slot);
    } else {
        store_as(2, *f, key, value, head, slot);
    }
}

#endif
