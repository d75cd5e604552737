/* Applies a page's calibration to keys, and undoes it.
 *
 * Rounding errs alike in every calibrated channel, in proportion to the key's length there. That
 * is small beside each channel only while keys are like those that the calibration was learnt from.
 * So a key is rounded only if it shows no sign of a change, and these are the signs:
 *
 *     it is much longer calibrated      a channel has woken, and would drown the others
 *     it is much shorter as it came     the loud channels have died, and their error would remain
 *     several channels are near zero,   quieter ones have, which for one channel of one key may
 *     or one has stayed there           be chance
 *
 * Peaked keys always have channels near zero, so their calibrations don't look for the last. */
#pragma once

#include "kernels/vector.h"

/* What a channel of this size says for its having faded: the powers of two by which it lies below
 * a usual one, beyond those that chance explains. An exact zero says nothing. */
TEMPLATE int evidence_in(float size, const key_calibration *calibration) {
    int64_t halvings =
        ((int64_t)bits_of_float(calibration->deviation) - bits_of_float(size)) / (1 << 23);
    return (size > 0 ? (int)clamp(halvings, 0, MOST_HALVINGS) : 0) - USUAL_HALVINGS;
}

/* The sizes of a key's channels when calibrated, from i on, with infinity for a zero. */
TEMPLATE vec sizes_at(page_head head, const float *key, size_t i) {
    vec x = vmul(vload(key + i), vload(floats_at(head, head.format->channel_factors) + i));
    return vselect(vequal(x, vzero()), vsplat(INFINITY), vabs(x));
}

static NOINLINE uint32_t channel_of_size(page_head head, const float *key, float size) {
    vec channel = vlane_numbers(), found = vzero();
    for (size_t i = 0; i < head.format->key_dim; i += LANES, channel = vadd(channel, vsplat(LANES)))
        found = vmax(found, vkeep_where(vequal(sizes_at(head, key, i), vsplat(size)), channel));
    return (uint32_t)vmax_across(found);
}

static NOINLINE bool several_are_near_zero(page_head head, const float *key) {
    size_t dim = head.format->key_dim;
    vec little = vsplat(key_calibration_of(head)->deviation * NEAR_ZERO), count = vzero();
    for (size_t i = 0; i < dim; i += LANES)
        count = vadd(count, vkeep_where(vless(sizes_at(head, key, i), little), vsplat(1)));
    return vsum_across(count) >= FEW_NEAR_ZERO + 4 * NEAR_ZERO * (float)dim;
}

/* A cumulative sum test, kept for one channel only: the one that has led so far, unless this key's
 * smallest is already further. Returns whether the evidence is enough. */
TEMPLATE bool follow_fading(page_head head, size_t slot, const float *key, float smallest) {
    const page_format *f = head.format;
    const key_calibration *calibration = key_calibration_of(head);
    fading before = slot > f->exact ? fadings_of(head)[slot - 1] : calibration->fading_before;
    uint32_t channel = before >> 8;
    int evidence = (int)(before & 0xff), fresh = evidence_in(smallest, calibration);
    if (evidence && channel < f->key_dim)
        evidence += evidence_in(fabsf(key[channel] * floats_at(head, f->channel_factors)[channel]),
                                calibration);
    if (fresh > evidence && fresh >= LEAST_FRESH_EVIDENCE) {
        evidence = fresh;
        channel = channel_of_size(head, key, smallest);
    }
    fadings_of(head)[slot] = channel << 8 | (uint32_t)clamp(evidence, 0, 2 * EVIDENCE_OF_FADING);
    return evidence >= EVIDENCE_OF_FADING;
}

/* What the direction leaves of a key, when calibrated, from channel i on. */
TEMPLATE vec residual_at(page_head head, size_t slot, const float *key, size_t i) {
    const page_format *f = head.format;
    vec residual = vfma(vload(floats_at(head, f->direction) + i),
                        vsplat(-floats_at(head, f->coefficients)[slot]), vload(key + i));
    return vmul(residual, vload(floats_at(head, f->channel_factors) + i));
}

/* Up to four keys share each step across lanes. Sets their coefficients. */
TEMPLATE void measure_keys(page_head head, size_t slot, size_t count, const float *keys,
                           size_t pitch, float lengths[4], float smallest[4], float residuals[4]) {
    const page_format *f = head.format;
    vec along[4] = FOUR_OF(vzero()), squares[4] = FOUR_OF(vzero()), negated[4] = FOUR_OF(vzero());
    for (size_t row = 0; row < count; row++) {
        const float *key = keys + row * pitch;
        vec dot = vzero(), length = vzero(), least = vsplat(INFINITY);
        for (size_t i = 0; i < f->key_dim; i += LANES) {
            vec x = vload(key + i), factor = vload(floats_at(head, f->channel_factors) + i);
            dot =
                vfma(vmul(x, factor), vmul(vload(floats_at(head, f->direction) + i), factor), dot);
            length = vfma(x, x, length);
            least = vmin(least, sizes_at(head, key, i));
        }
        along[row] = dot;
        squares[row] = length;
        negated[row] = vsub(vzero(), least);
    }
    float coefficients[4];
    vsum_four(coefficients, along);
    vsum_four(lengths, squares);
    vmax_four(smallest, negated);
    for (size_t row = 0; row < count; row++) {
        floats_at(head, f->coefficients)[slot + row] = coefficients[row];
        smallest[row] = -smallest[row];
        vec sum = vzero();
        for (size_t i = 0; i < f->key_dim; i += LANES) {
            vec residual = residual_at(head, slot + row, keys + row * pitch, i);
            sum = vfma(residual, residual, sum);
        }
        squares[row] = sum;
    }
    vsum_four(residuals, squares);
}

static uint32_t find_outlier_keys(page_head head, size_t slot, size_t count, const float *keys,
                                  size_t pitch, float *work) {
    (void)work;
    assert(slot >= head.format->exact && slot + count <= head.format->room &&
           count <= WORDS_PER_LINE);
    key_calibration *calibration = key_calibration_of(head);
    forget_from(&calibration->outliers, slot);
    float lengths[WORDS_PER_LINE], smallest[WORDS_PER_LINE],
        residuals[WORDS_PER_LINE]; /* Lengths are squared. */
    for (size_t i = 0; i < count; i += 4)
        measure_keys(head, slot + i, min_size(count - i, 4), keys + i * pitch, pitch, lengths + i,
                     smallest + i, residuals + i);
    uint32_t outliers = 0;
    for (size_t i = 0; i < count; i++, keys += pitch) {
        bool fits = !follow_fading(head, slot + i, keys, smallest[i]) &&
                    residuals[i] <= calibration->longest_residual &&
                    lengths[i] >= calibration->shortest_key &&
                    !(smallest[i] < calibration->deviation * NEAR_ZERO &&
                      several_are_near_zero(head, keys));
        /* Integers hold a key of zeros exactly, and one with a NaN is lost either way. */
        outliers |= (uint32_t)(!fits && lengths[i] > 0) << i;
    }
    return outliers;
}

/* Turns a key into what the integers must hold, which for an outlier is nothing. */
TEMPLATE void calibrate(page_head head, size_t slot, float *key) {
    bool fits = !is_outlier(head, KEYS, slot);
    for (size_t i = 0; i < head.format->key_dim; i += LANES)
        vstore(key + i, fits ? residual_at(head, slot, key, i) : vzero());
    if (!fits)
        floats_at(head, head.format->coefficients)[slot] = 0;
}

static void undo_calibration(page_head head, size_t slot, float *key) {
    const page_format *f = head.format;
    vec coefficient = vsplat(floats_at(head, f->coefficients)[slot]);
    for (size_t i = 0; i < f->key_dim; i += LANES) {
        vec residual = vdiv(vload(key + i), vload(floats_at(head, f->channel_factors) + i));
        vstore(key + i, vfma(vload(floats_at(head, f->direction) + i), coefficient, residual));
    }
}
