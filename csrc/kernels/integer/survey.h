/* Measures each channel of CALIBRATION_SAMPLES keys or values, for a page to learn its calibrations
 * from. */
#pragma once

#include "kernels/vector.h"

typedef struct {
    /* For each channel: the mean, the mean absolute deviation, and the largest distance from the
     * median. */
    float *mean, *deviation, *peak;
    float *work;
    /* A spike is a number that stands out in its channel, also from its neighbours in time. This is
     * a sample's usual largest, if there are so many that the next may be anywhere, and else 0. */
    float spike;
    /* 1 for samples like normal numbers. For peaked ones, which are mostly small and now and then
     * large, it is about the factor by which their deviations understate their squares. */
    float tails;
} survey;

TEMPLATE vec vclamp(vec x, vec low, vec high) { return vmin(vmax(x, low), high); }
TEMPLATE vec median_of_three(vec a, vec b, vec c) { return vclamp(c, vmin(a, b), vmax(a, b)); }

/* The median of medians of medians. A run of up to nine odd samples can't move it. */
TEMPLATE vec rough_median(const vec x[CALIBRATION_SAMPLES]) {
    vec nine[9], three[3];
    EACH(i, 9)
        nine[i] = median_of_three(x[i], x[i + 9], x[i + 18]);
    EACH(i, 3)
        three[i] = median_of_three(nine[i], nine[i + 3], nine[i + 6]);
    return median_of_three(three[0], three[1], three[2]);
}

/* The same run can't move this either, but unlike a median it is seldom 0 in a sparse channel. */
TEMPLATE vec rough_maximum(const vec x[CALIBRATION_SAMPLES]) {
    vec max = vzero();
    EACH(i, 9)
        max = vmax(max, median_of_three(x[i], x[i + 9], x[i + 18]));
    return max;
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

/* The mean square over the squared mean, which is 1.5 for normal numbers. A change in the course of
 * the samples would raise it too, but only in one of their thirds. */
TEMPLATE vec tail_ratio(const vec distances[CALIBRATION_SAMPLES], vec reach) {
    const vec one = vsplat(1), inverse = vdiv(one, vmax(reach, vsplat(0x1p-100f)));
    vec ratios[3];
    for (size_t third = 0; third < 3; third++) {
        vec sum = vsplat(0x1p-40f), squares = vzero();
        for (size_t i = 9 * third; i < 9 * third + 9; i++) {
            vec share = vmin(vmul(distances[i], inverse), one);
            sum = vadd(sum, share);
            squares = vfma(share, share, squares);
        }
        ratios[third] = vdiv(vmul(squares, vsplat(9)), vmul(sum, sum));
    }
    return median_of_three(ratios[0], ratios[1], ratios[2]);
}

/* Returns each channel's largest, and raises each sample's. */
static vec find_spikes(const vec distances[CALIBRATION_SAMPLES], vec least, float *of_samples) {
    vec largest = vzero();
    for (size_t i = 1; i + 1 < CALIBRATION_SAMPLES; i++) {
        vec spikes = vzero_where(vless(least, vmax(distances[i - 1], distances[i + 1])),
                                 vkeep_where(vless(least, distances[i]), distances[i]));
        if (vany(vless(vsplat(of_samples[i]), spikes)))
            of_samples[i] = vmax_across(spikes);
        largest = vmax(largest, spikes);
    }
    return largest;
}

TEMPLATE vec count_positives(vec counts, vec x) {
    return vadd(counts, vkeep_where(vless(vzero(), x), vsplat(1)));
}

/* Its results take the samples' first rows. Sinks, padding and hidden tokens may hold anything, so
 * samples are first pulled to within a few deviations of the median. */
static survey survey_channels(float *samples, size_t pitch, size_t dim) {
    const vec huge = vsplat(0x1p100f), share = vsplat(1.0f / CALIBRATION_SAMPLES);
    survey s = {samples, samples + pitch, samples + 2 * pitch, samples + 3 * pitch, 0, 1};
    vec ratios = vzero(), varying = vzero(), spiky_channels = vzero();
    float spikes[2 * MAX_LANES] = {0}, work[3 * MAX_LANES];
    for (size_t channel = 0; channel < dim; channel += LANES) {
        vec x[CALIBRATION_SAMPLES], distances[CALIBRATION_SAMPLES];
        vec shift = vzero(), deviation = vzero(), peak = vzero();
        for (size_t i = 0; i < CALIBRATION_SAMPLES; i++) {
            vec sample = vload(samples + i * pitch + channel);
            x[i] = vkeep_where(vless(vabs(sample), huge), sample);
        }
        vec median = rough_median(x);
        for (size_t i = 0; i < CALIBRATION_SAMPLES; i++)
            peak = vmax(peak, distances[i] = vabs(x[i] = vsub(x[i], median)));
        vec reach = vmul(rough_maximum(distances), vsplat(SAMPLE_REACH));
        for (size_t i = 0; i < CALIBRATION_SAMPLES; i++)
            shift = vfma(x[i] = vclamp(x[i], vsub(vzero(), reach), reach), share, shift);
        for (size_t i = 0; i < CALIBRATION_SAMPLES; i++)
            deviation = vfma(vabs(vsub(x[i], shift)), share, deviation);
        vec least = vmul(deviation, vsplat(LEAST_SPIKE));
        if (vany(vless(least, peak)))
            spiky_channels = count_positives(spiky_channels, find_spikes(distances, least, spikes));
        ratios = vadd(ratios, vkeep_where(vless(vzero(), reach), tail_ratio(distances, reach)));
        varying = count_positives(varying, reach);
        vstore(s.mean + channel, vadd(median, shift));
        vstore(s.deviation + channel, deviation);
        vstore(s.peak + channel, peak);
    }
    float ratio = (float)(vsum_across(ratios) / fmax(vsum_across(varying), 1));
    size_t spiky_samples = 0;
    for (size_t i = 0; i < CALIBRATION_SAMPLES; i++)
        spiky_samples += spikes[i] > 0;
    if (spiky_samples >= SPIKES_OF_PEAKED &&
        vsum_across(spiky_channels) >= (double)min_size(SPIKES_OF_PEAKED, dim / 2 + 1))
        s.spike = median_of_positives(spikes, CALIBRATION_SAMPLES, work);
    if (s.spike > 0 || ratio > TAIL_RATIO_OF_PEAKED)
        s.tails = fmaxf(ratio * ratio / (1.5f * 1.5f), s.spike > 0 ? 4 : 1);
    return s;
}

/* The share of a typical deviation below which samples hold only a page's rounding error. */
static float noise_of(const page_format *f, bool rounded) {
    return !rounded ? 0 : f->number_bytes == 1 ? INT8_NOISE : INT16_NOISE;
}

/* So few peaked samples say little about one channel: its next number may be the first large one.
 * So all channels count as alike, but for those that are loud or quiet beyond doubt. An empty one
 * only looks quiet: it holds the noise of a page with these factors, or units for values. */
static void pool_deviations(const survey *s, size_t dim, kv_side side, const float *factors,
                            float noise) {
    if (s->tails == 1)
        return;
    float typical = median_of_positives(s->deviation, dim, s->work);
    float pooled = fmaxf(typical, s->spike / sqrtf((float)dim));
    float loud = fmaxf(s->spike, s->tails * typical);
    for (size_t i = 0; i < dim; i++) {
        float least = s->tails * noise * pooled * (side == KEYS ? 1 / factors[i] : factors[i]);
        bool is_quiet = s->peak[i] > least && s->peak[i] < typical / 2;
        s->deviation[i] = s->deviation[i] > loud ? s->deviation[i] : is_quiet ? s->peak[i] : pooled;
    }
}

/* Whether the old factors would make the rounding error much larger than the new ones do, or would
 * make one channel look as if it faded. */
static bool factors_are_stale(const float *old, const float *fresh, size_t dim, double most_error) {
    vec up = vzero(), down = vzero(), most = vzero();
    for (size_t i = 0; i < dim; i += LANES) {
        vec ratio = vdiv(vload(fresh + i), vload(old + i)), square = vmul(ratio, ratio);
        up = vadd(up, square);
        down = vadd(down, vdiv(vsplat(1), square));
        most = vmax(most, ratio);
    }
    return vmax_across(most) > STALE_CHANNEL ||
           sqrt(vsum_across(up) * vsum_across(down)) > most_error * (double)round_up(dim, LANES);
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
