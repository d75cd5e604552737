/* A value's channels share one scale, so a loud one would drown the others. A page therefore gives
 * such channels units of their own, which it learns from samples. A value is rounded only if it
 * shows no sign of a change, and these are the signs:
 *
 *     it is long in units, and lopsided     a channel has woken, and would drown the others
 *     it is short beside what its units     the loud channels have died, and their error would
 *     make of its rounding error            remain */
#pragma once

#include "kernels/attention/score.h"
#include "kernels/integer/survey.h"

/* Channels of about the typical size keep a unit of 1, so that most heads never need others. */
static void choose_units(const float *sizes, size_t dim, float typical, float *units) {
    const vec one = vsplat(1);
    for (size_t i = 0; i < dim; i += LANES) {
        vec ratio = vdiv(vload(sizes + i), vsplat(typical));
        vec unit =
            vclamp(one, vmul(ratio, vsplat(1 / LOUD_VALUES)), vmul(ratio, vsplat(QUIET_VALUES)));
        vmask is_channel = vless(vlane_numbers(), vsplat((float)(dim - i)));
        vstore(units + i,
               vselect(is_channel, vclamp(unit, vsplat(0x1p-30f), vsplat(0x1p30f)), one));
    }
}

static void fit_value_calibration(page_head head, page_head earlier, uint32_t epoch, float *samples,
                                  size_t pitch, bool rounded) {
    size_t dim = head.format->value_dim;
    value_calibration *calibration = value_calibration_of(head);
    *calibration = (value_calibration){0};
    if (!samples)
        return;
    float *units = floats_at(head, head.format->value_units);
    calibration->epoch = earlier.data ? value_calibration_of(earlier)->epoch : 0;
    for (size_t i = 0; i < round_up(dim, WORDS_PER_LINE); i++)
        units[i] = calibration->epoch ? floats_at(earlier, earlier.format->value_units)[i] : 1;

    survey s = survey_channels(samples, pitch, dim);
    pool_deviations(&s, dim, VALUES, units, noise_of(head.format, rounded));
    float *sizes = s.deviation;
    for (size_t i = 0; i < dim; i += LANES)
        vstore(sizes + i, vadd(vload(sizes + i), vabs(vload(s.mean + i))));
    float typical = median_of_positives(sizes, dim, s.work);
    if (typical > 0) {
        choose_units(sizes, dim, typical, s.work);
        double most_error = head.format->rotates_values ? STALE_ROTATED_UNITS : STALE_FACTORS;
        if (factors_are_stale(units, s.work, dim, most_error)) {
            memcpy(units, s.work, dim * sizeof(float));
            calibration->epoch = epoch;
        }
    }

    float squares = 0;
    for (size_t i = 0; i < dim; i++) {
        squares += units[i] * units[i];
        sizes[i] /= units[i];
    }
    float shorter = VALUE_SHORTER * s.tails;
    calibration->shortest = squares / (float)max_size(dim, 1) / (shorter * shorter);
    calibration->longest = VALUE_LONGER * VALUE_LONGER * s.tails * squared_length(sizes, NULL, dim);
}

/* Those that are exactly zero say nothing, and are left out. */
static double channels_below(const float *value, size_t dim, float size) {
    vec count = vzero();
    for (size_t i = 0; i < dim; i += LANES) {
        vec own = vabs(vload(value + i));
        count = count_positives(count, vkeep_where(vless(own, vsplat(size)), own));
    }
    return vsum_across(count);
}

/* Whether more channels are far below the largest than chance explains. */
static NOINLINE bool is_lopsided(const float *value, size_t dim) {
    float peak = largest(value, 1, dim, 0);
    double drowned = channels_below(value, dim, peak / DROWNING_PEAK);
    return drowned > DROWNED_SHARE * channels_below(value, dim, INFINITY) ||
           (drowned >= FEW_NEAR_ZERO &&
            channels_below(value, dim, peak / LOSING_PEAK) >= FEW_NEAR_ZERO);
}

TEMPLATE void divide_by_units(page_head head, const float *value, float *to) {
    for (size_t i = 0; i < head.format->value_dim; i += LANES)
        vstore(to + i,
               vdiv(vload(value + i), vload(floats_at(head, head.format->value_units) + i)));
}

static uint32_t find_outlier_values(page_head head, size_t slot, size_t count, const float *values,
                                    size_t pitch, float *work) {
    value_calibration *calibration = value_calibration_of(head);
    size_t dim = head.format->value_dim;
    forget_from(&calibration->outliers, slot);
    uint32_t outliers = 0;
    for (size_t i = 0; i < count; i++, values += pitch) {
        float length = squared_length(values, NULL, dim), in_units = length;
        if (calibration->epoch) {
            divide_by_units(head, values, work);
            in_units = squared_length(work, NULL, dim);
        }
        bool has_died = length < in_units * calibration->shortest;
        bool has_woken =
            in_units > calibration->longest && is_lopsided(calibration->epoch ? work : values, dim);
        /* One that is not finite gets a scale of NaN. */
        outliers |= (uint32_t)((has_died || has_woken) && length < INFINITY) << i;
    }
    return outliers;
}

/* Turns a value into what the integers must hold, which for an outlier is nothing. */
TEMPLATE void enter_units(page_head head, size_t slot, float *value) {
    if (is_outlier(head, VALUES, slot))
        memset(value, 0, head.format->value_dim * sizeof(float));
    else if (value_calibration_of(head)->epoch)
        divide_by_units(head, value, value);
}
