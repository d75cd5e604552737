/* Learns a page's frame from sample keys, and takes keys into it. page_format.h says what it is. */
#ifndef PS_KERNELS_INTEGER_KEY_FRAME_H
#define PS_KERNELS_INTEGER_KEY_FRAME_H

#include "kernels/vector.h"

/* Learning */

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
        vec reach = vmul(rough_median(distances), vsplat(MEDIAN_DEVIATIONS_KEPT));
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

/* The median over some of the channels that vary, or 0 if none does. */
static float typical_deviation(const float *deviation, size_t dim, float *work) {
    enum { MOST_COMPARED = 32 };
    size_t count = 0;
    for (size_t i = 0; i < dim; i += LANES)
        count +=
            vstore_chosen(work + count, vless(vzero(), vload(deviation + i)), vload(deviation + i));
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
        vec own = vload(deviation + i);
        /* A channel that is mostly its mean may be padding, or one that RoPE has yet to turn. */
        vmask telling = vless(vmul(vabs(vload(mean + i)), vsplat(TELLING_VARIATION)), own);
        vec spread = vselect(telling, own, vmax(own, vmul(usual, vsplat(1 / MOST_GUESSED_FACTOR))));
        vec factor = vdiv(usual, spread);
        /* A small difference is only the noise of sampling. */
        factor =
            vselect(vless(vmax(factor, vdiv(one, factor)), vsplat(SAMPLING_NOISE)), one, factor);
        vstore(factors + i, vclamp(factor, vsplat(0x1p-16f), vsplat(0x1p16f)));
    }
}

/* Whether the old factors would make the rounding error much larger than the new ones do. */
static bool factors_are_stale(const float *old, const float *fresh, size_t dim) {
    vec up = vzero(), down = vzero();
    for (size_t i = 0; i < dim; i += LANES) {
        vec ratio = vdiv(vload(fresh + i), vload(old + i)), square = vmul(ratio, ratio);
        up = vadd(up, square);
        down = vadd(down, vdiv(vsplat(1), square));
    }
    return sqrt(vsum_across(up) * vsum_across(down)) > STALE_FACTORS * (double)round_up(dim, LANES);
}

/* The dot product of two vectors, once each has been multiplied by the factors, if there are any.
 */
TEMPLATE float frame_dot(const float *a, const float *b, const float *factors, size_t dim) {
    vec sum = vzero();
    for (size_t i = 0; i < dim; i += LANES) {
        vec factor = factors ? vload(factors + i) : vsplat(1);
        sum = vfma(vmul(vload(a + i), factor), vmul(vload(b + i), factor), sum);
    }
    return (float)vsum_across(sum);
}

/* Makes a direction of length 1, or of zeros if x has no length that a float can hold. */
static void set_direction(page_head head, int which, const float *x, float squared_length) {
    float *direction = floats_at(head, head.format->directions[which]);
    size_t dim = head.format->key_dim;
    memset(direction, 0, round_up(dim, GROUP) * sizeof(float));
    for (size_t i = 0; squared_length > 0 && squared_length < INFINITY && i < dim; i += LANES)
        vstore(direction + i, vmul(vload(x + i), vsplat(1 / sqrtf(squared_length))));
}

static void fit_frame(page_head head, page_head earlier, uint32_t epoch, float *samples,
                      size_t pitch) {
    size_t dim = head.format->key_dim;
    key_frame *frame = frame_of(head);
    float *factors = floats_at(head, head.format->channel_factors);
    for (size_t i = 0; i < round_up(dim, GROUP); i++)
        factors[i] = earlier.data ? floats_at(earlier, earlier.format->channel_factors)[i] : 1;
    *frame = (key_frame){.exact = frame->exact,
                         .second = NO_SLOT,
                         .plain = NO_SLOT,
                         .epoch = earlier.data ? frame_of(earlier)->epoch : 0};
    if (!samples) {
        set_direction(head, 0, NULL, 0);
        return;
    }

    float *mean = samples, *deviation = samples + pitch, *work = samples + 2 * pitch;
    survey_channels(samples, pitch, dim);
    /* Rounding errs by about a 150th of the deviation with int8, and a 13,000th with int16. */
    float noise = !earlier.data ? 0 : head.format->number_bytes == 1 ? 0.02f : 3e-4f;
    drop_noise(mean, deviation, factors, dim,
               noise * sqrtf(frame_dot(deviation, deviation, factors, dim) / (float)dim));
    float typical = typical_deviation(deviation, dim, work);
    if (typical > 0) {
        /* New factors mean rounding every query again, so they must be worth it. */
        choose_factors(mean, deviation, dim, typical, work);
        if (!earlier.data || factors_are_stale(factors, work, dim)) {
            memcpy(factors, work, dim * sizeof(float));
            frame->epoch = epoch;
        }
    }
    for (size_t i = 0; i < dim; i += LANES) {
        vmask real_channel = vless(vlane_numbers(), vsplat((float)(dim - i)));
        vec square = vmul(vload(factors + i), vload(factors + i));
        frame->mean_square += (float)vsum_across(vkeep_where(real_channel, square)) / (float)dim;
        frame->mean_inverse_square +=
            (float)vsum_across(vkeep_where(real_channel, vdiv(vsplat(1), square))) / (float)dim;
    }
    float mean_squared = frame_dot(mean, mean, factors, dim);
    set_direction(head, 0, mean, mean_squared);
    float variance = frame_dot(deviation, deviation, factors, dim);
    frame->most_left = MISFIT * fmaxf(variance, LEAST_VARIATION * LEAST_VARIATION * mean_squared);
    frame->least_whole = (mean_squared + variance) / MISFIT;
}

/* Applying */

TEMPLATE void add_direction(page_head head, int which, float coefficient, float *key) {
    const float *direction = floats_at(head, head.format->directions[which]);
    for (size_t i = 0; i < head.format->key_dim; i += LANES)
        vstore(key + i, vfma(vload(direction + i), vsplat(coefficient), vload(key + i)));
}

/* Takes a key's part along a direction out of it. A direction has length 1 in the frame, and so
 * must be measured if there are no factors. */
TEMPLATE void project(page_head head, int which, size_t slot, float *key, const float *factors) {
    const page_format *f = head.format;
    const float *direction = floats_at(head, f->directions[which]);
    float coefficient = frame_dot(key, direction, factors, f->key_dim);
    if (!factors)
        coefficient /= fmaxf(frame_dot(direction, direction, NULL, f->key_dim), FLT_MIN);
    floats_at(head, f->coefficients[which])[slot] = coefficient;
    add_direction(head, which, -coefficient, key);
}

static void unproject(page_head head, size_t slot, float *key) {
    for (int which = slot >= frame_of(head)->second; which >= 0; which--)
        add_direction(head, which, floats_at(head, head.format->coefficients[which])[slot], key);
}

static NOINLINE void project_again(page_head head, size_t slot, float *key, const float *factors) {
    unproject(head, slot, key);
    for (int which = 0; which <= (slot >= frame_of(head)->second); which++)
        project(head, which, slot, key, factors);
}

/* Rounding errs alike in every channel of the frame. If queries are as large as the factors
 * suggest, holding a key plain makes that matter more; if they are alike in every channel, it may
 * matter far less. This weighs the two, and leaves the key projected in the way that it chose. */
static NOINLINE bool is_better_plain(page_head head, size_t slot, float *key, float left) {
    const key_frame *frame = frame_of(head);
    project_again(head, slot, key, NULL);
    float ratio = frame_dot(key, key, NULL, head.format->key_dim) / left;
    float gain = frame->mean_inverse_square / ratio, loss = frame->mean_square * ratio;
    if (gain > MISFIT * fmaxf(loss, 1))
        return true;
    project_again(head, slot, key, floats_at(head, head.format->channel_factors));
    return false;
}

/* Turns up to GROUP keys into what the integers must hold, and returns a bit for each that is
 * plain. Each step takes all the keys, so that their sums across lanes overlap. */
static uint32_t enter_frame(page_head head, size_t slot, size_t count, float *keys, size_t pitch) {
    const page_format *f = head.format;
    const float *factors = floats_at(head, f->channel_factors);
    key_frame *frame = frame_of(head);
    forget_from(frame, slot);
    float left[GROUP];
    for (size_t i = 0; i < count; i++)
        project(head, 0, slot + i, keys + i * pitch, factors);
    for (size_t i = 0; i < count && frame->second == NO_SLOT; i++) {
        left[i] = frame_dot(keys + i * pitch, keys + i * pitch, factors, f->key_dim);
        float along = floats_at(head, f->coefficients[0])[slot + i];
        bool fits = left[i] <= frame->most_left && left[i] + along * along >= frame->least_whole;
        if (!fits && left[i] > 0 && left[i] < INFINITY) {
            frame->second = (uint32_t)(slot + i);
            set_direction(head, 1, keys + i * pitch, left[i]);
            memset(floats_at(head, f->coefficients[1]), 0, f->room * sizeof(float));
        }
    }
    for (size_t i = max_size(frame->second, slot) - slot; i < count; i++) {
        project(head, 1, slot + i, keys + i * pitch, factors);
        left[i] = frame_dot(keys + i * pitch, keys + i * pitch, factors, f->key_dim);
    }
    uint32_t plain = 0;
    for (size_t i = 0; i < count; i++, keys += pitch) {
        float unevenness = frame->mean_square * frame->mean_inverse_square;
        bool in_doubt =
            unevenness > (left[i] > MISFIT * frame->most_left ? MISFIT : UNEVEN_FACTORS);
        if (in_doubt && left[i] > 0 && left[i] < INFINITY &&
            is_better_plain(head, slot + i, keys, left[i])) {
            plain |= 1u << i;
            frame->plain = (uint32_t)min_size(frame->plain, slot + i);
            continue;
        }
        for (size_t j = 0; j < f->key_dim; j += LANES)
            vstore(keys + j, vmul(vload(keys + j), vload(factors + j)));
    }
    return plain;
}

static void leave_frame(page_head head, size_t slot, float *key) {
    const page_format *f = head.format;
    for (size_t i = 0; !(key_scales(head, 0)[slot] < 0) && i < f->key_dim; i += LANES)
        vstore(key + i, vdiv(vload(key + i), vload(floats_at(head, f->channel_factors) + i)));
    unproject(head, slot, key);
}

#endif
