/* Learns a page's frame from sample keys. page_format.h says what a frame is. */
#pragma once

#include "kernels/vector.h"

TEMPLATE vec vclamp(vec x, vec low, vec high) { return vmin(vmax(x, low), high); }
TEMPLATE vec median_of_three(vec a, vec b, vec c) { return vclamp(c, vmin(a, b), vmax(a, b)); }

/* The median of medians of medians. A run of up to nine odd samples can't move it. */
TEMPLATE vec rough_median(const vec x[FRAME_SAMPLES]) {
    vec nine[9], three[3];
    EACH(i, 9)
        nine[i] = median_of_three(x[i], x[i + 9], x[i + 18]);
    EACH(i, 3)
        three[i] = median_of_three(nine[i], nine[i + 3], nine[i + 6]);
    return median_of_three(three[0], three[1], three[2]);
}

/* The same run can't move this either, but unlike a median it is seldom 0 in a sparse channel. */
TEMPLATE vec rough_maximum(const vec x[FRAME_SAMPLES]) {
    vec max = vzero();
    EACH(i, 9)
        max = vmax(max, median_of_three(x[i], x[i + 9], x[i + 18]));
    return max;
}

/* Each channel's mean and mean absolute deviation, in the first two rows. Sinks, padding and hidden
 * keys may hold anything, so samples are first pulled to within a few deviations of the median. */
static void survey_channels(float *samples, size_t pitch, size_t dim) {
    const vec huge = vsplat(0x1p100f), share = vsplat(1.0f / FRAME_SAMPLES);
    for (size_t channel = 0; channel < dim; channel += LANES) {
        vec x[FRAME_SAMPLES], distances[FRAME_SAMPLES], shift = vzero(), deviation = vzero();
        for (size_t i = 0; i < FRAME_SAMPLES; i++) {
            vec sample = vload(samples + i * pitch + channel);
            x[i] = vkeep_where(vless(vabs(sample), huge), sample);
        }
        vec median = rough_median(x);
        for (size_t i = 0; i < FRAME_SAMPLES; i++)
            distances[i] = vabs(x[i] = vsub(x[i], median));
        vec reach = vmul(rough_maximum(distances), vsplat(SAMPLE_REACH));
        for (size_t i = 0; i < FRAME_SAMPLES; i++)
            shift = vfma(x[i] = vclamp(x[i], vsub(vzero(), reach), reach), share, shift);
        for (size_t i = 0; i < FRAME_SAMPLES; i++)
            deviation = vfma(vabs(vsub(x[i], shift)), share, deviation);
        vstore(samples + channel, vadd(median, shift));
        vstore(samples + pitch + channel, deviation);
    }
}

/* Zeroes the deviations that are only the noise of rounding, be it of floats or of the earlier page
 * that the samples were read from. */
static void drop_noise(const float *mean, float *deviation, const float *factors, size_t dim,
                       float noise_in_frame) {
    for (size_t i = 0; i < dim; i += LANES) {
        vec noise = vmax(vdiv(vsplat(noise_in_frame), vload(factors + i)),
                         vmul(vabs(vload(mean + i)), vsplat(LEAST_VARIATION)));
        vstore(deviation + i,
               vkeep_where(vless(noise, vload(deviation + i)), vload(deviation + i)));
    }
}

/* The median over some of the channels whose size is above 0, or 0 if none is. */
static float median_of_positives(const float *sizes, size_t dim, float *work) {
    enum { MOST_COMPARED = 32 };
    size_t count = 0;
    for (size_t i = 0; i < dim; i += LANES)
        count += vstore_chosen(work + count, vless(vzero(), vload(sizes + i)), vload(sizes + i));
    size_t compared = min_size(count, MOST_COMPARED);
    for (size_t i = 0; i < compared; i++)
        work[i] = work[i * count / compared];
    float median = 0;
    for (size_t i = 0; i < compared; i++) {
        uint32_t smaller = 0;
        for (size_t other = 0; other < compared; other++)
            smaller += work[other] < work[i];
        median = smaller <= compared / 2 && work[i] > median ? work[i] : median;
    }
    return median;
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

/* Whether the old factors would make the rounding error much larger than the new ones do, or would
 * make one channel look as if it faded. */
static bool factors_are_stale(const float *old, const float *fresh, size_t dim) {
    vec up = vzero(), down = vzero(), most = vzero();
    for (size_t i = 0; i < dim; i += LANES) {
        vec ratio = vdiv(vload(fresh + i), vload(old + i)), square = vmul(ratio, ratio);
        up = vadd(up, square);
        down = vadd(down, vdiv(vsplat(1), square));
        most = vmax(most, ratio);
    }
    return vmax_across(most) > STALE_CHANNEL ||
           sqrt(vsum_across(up) * vsum_across(down)) > STALE_FACTORS * (double)round_up(dim, LANES);
}

/* Of a vector once it has been multiplied by the factors, if there are any. */
TEMPLATE float squared_length(const float *x, const float *factors, size_t dim) {
    vec sum = vzero();
    for (size_t i = 0; i < dim; i += LANES) {
        vec scaled = factors ? vmul(vload(x + i), vload(factors + i)) : vload(x + i);
        sum = vfma(scaled, scaled, sum);
    }
    return (float)vsum_across(sum);
}

static void fit_frame(page_head head, page_head earlier, uint32_t epoch, float *samples,
                      size_t pitch, bool rounded) {
    const page_format *f = head.format;
    size_t dim = f->key_dim;
    key_frame *frame = frame_of(head);
    float *factors = floats_at(head, f->channel_factors),
          *direction = floats_at(head, f->direction);
    for (size_t i = 0; i < round_up(dim, GROUP); i++) {
        factors[i] = earlier.data ? floats_at(earlier, earlier.format->channel_factors)[i] : 1;
        direction[i] = 0;
    }
    *frame = (key_frame){.epoch = earlier.data ? frame_of(earlier)->epoch : 0};
    if (!samples)
        return;

    float *mean = samples, *deviation = samples + pitch, *work = samples + 2 * pitch;
    survey_channels(samples, pitch, dim);
    float noise = !rounded ? 0 : f->number_bytes == 1 ? INT8_NOISE : INT16_NOISE;
    drop_noise(mean, deviation, factors, dim,
               noise * sqrtf(squared_length(deviation, factors, dim) / (float)dim));
    float typical = median_of_positives(deviation, dim, work);
    if (typical > 0) {
        /* New factors mean rounding every query again, so they must be worth it. */
        choose_factors(mean, deviation, dim, typical, work);
        if (!earlier.data || factors_are_stale(factors, work, dim)) {
            memcpy(factors, work, dim * sizeof(float));
            frame->epoch = epoch;
        }
    }
    /* The direction has length 1 in the frame, or is zero if no float holds the mean's length. */
    float offset = squared_length(mean, factors, dim);
    for (size_t i = 0; offset > 0 && offset < INFINITY && i < dim; i += LANES)
        vstore(direction + i, vmul(vload(mean + i), vsplat(1 / sqrtf(offset))));

    float variance = squared_length(deviation, factors, dim);
    float longer = f->number_bytes == 1 ? INT8_MISFIT_LONGER : INT16_MISFIT_LONGER;
    frame->deviation = sqrtf(variance / (float)max_size(dim, 1));
    frame->longest_residual =
        longer * longer * fmaxf(variance, LEAST_VARIATION * LEAST_VARIATION * offset);
    frame->shortest_key = (squared_length(mean, NULL, dim) + squared_length(deviation, NULL, dim)) /
                          (MISFIT_SHORTER * MISFIT_SHORTER);
}
