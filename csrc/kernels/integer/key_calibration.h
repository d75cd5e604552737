/* Learns a page's calibration of keys from samples. page_format.h says what a calibration is. */
#pragma once

#include "kernels/integer/survey.h"

/* Zeroes the deviations that are only the noise of rounding, be it of floats or of the earlier page
 * that the samples were read from. */
static void drop_noise(const float *mean, float *deviation, const float *factors, size_t dim,
                       float calibrated_noise) {
    for (size_t i = 0; i < dim; i += LANES) {
        vec noise = vmax(vdiv(vsplat(calibrated_noise), vload(factors + i)),
                         vmul(vabs(vload(mean + i)), vsplat(LEAST_VARIATION)));
        vstore(deviation + i,
               vkeep_where(vless(noise, vload(deviation + i)), vload(deviation + i)));
    }
}

/* The factors that would bring every channel's deviation to the typical one. */
static void choose_factors(const float *mean, const float *deviation, size_t dim, float typical,
                           float *factors) {
    const vec one = vsplat(1), usual = vsplat(typical);
    for (size_t i = 0; i < dim; i += LANES) {
        /* A channel that is mostly its mean may be one that RoPE has yet to turn. */
        vec guess = vmin(vmul(vabs(vload(mean + i)), vsplat(TELLING_VARIATION)),
                         vmul(usual, vsplat(1 / MOST_GUESSED_FACTOR)));
        vec spread = vmax(vload(deviation + i), guess);
        vec factor = vdiv(usual, spread);
        /* A small difference is only the noise of sampling. */
        factor =
            vselect(vless(vmax(factor, vdiv(one, factor)), vsplat(SAMPLING_NOISE)), one, factor);
        vmask is_channel = vless(vlane_numbers(), vsplat((float)(dim - i)));
        vstore(factors + i,
               vselect(is_channel, vclamp(factor, vsplat(0x1p-30f), vsplat(0x1p30f)), one));
    }
}

static void fit_key_calibration(page_head head, page_head earlier, uint32_t epoch, float *samples,
                                size_t pitch, bool rounded) {
    const page_format *f = head.format;
    size_t dim = f->key_dim;
    key_calibration *calibration = key_calibration_of(head);
    float *factors = floats_at(head, f->channel_factors),
          *direction = floats_at(head, f->direction);
    for (size_t i = 0; i < round_up(dim, WORDS_PER_LINE); i++) {
        factors[i] = earlier.data ? floats_at(earlier, earlier.format->channel_factors)[i] : 1;
        direction[i] = 0;
    }
    *calibration =
        (key_calibration){.epoch = earlier.data ? key_calibration_of(earlier)->epoch : 0};
    if (!samples)
        return;

    survey s = survey_channels(samples, pitch, dim);
    float *mean = s.mean, *deviation = s.deviation, *work = s.work;
    float noise = noise_of(f, rounded);
    drop_noise(mean, deviation, factors, dim,
               noise * sqrtf(squared_length(deviation, factors, dim) / (float)dim));
    pool_deviations(&s, dim, KEYS, factors, noise);
    float typical = median_of_positives(deviation, dim, work);
    if (typical > 0) {
        /* New factors mean rounding every query again, so they must be worth it. */
        choose_factors(mean, deviation, dim, typical, work);
        if (!earlier.data || factors_are_stale(factors, work, dim, STALE_FACTORS)) {
            memcpy(factors, work, dim * sizeof(float));
            calibration->epoch = epoch;
        }
    }
    /* The direction has a calibrated length of 1, or 0 if no float holds the mean's length. */
    float offset = squared_length(mean, factors, dim);
    for (size_t i = 0; offset > 0 && offset < INFINITY && i < dim; i += LANES)
        vstore(direction + i, vmul(vload(mean + i), vsplat(1 / sqrtf(offset))));

    float variance = squared_length(deviation, factors, dim);
    float longer = f->number_bytes == 1 ? INT8_OUTLIER_LONGER : INT16_OUTLIER_LONGER;
    calibration->deviation = s.tails > 1 ? 0 : sqrtf(variance / (float)max_size(dim, 1));
    calibration->longest_residual =
        longer * longer * fmaxf(s.tails * variance, LEAST_VARIATION * LEAST_VARIATION * offset);
    calibration->shortest_key =
        (squared_length(mean, NULL, dim) + squared_length(deviation, NULL, dim)) /
        (OUTLIER_SHORTER * OUTLIER_SHORTER * s.tails * s.tails);
}
