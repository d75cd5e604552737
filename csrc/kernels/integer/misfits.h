/* Takes keys into a page's frame, and out of it again.
 *
 * Rounding errs alike in every channel of the frame, in proportion to the key's length there. That
 * is small beside each channel only while keys are like those that the frame was learnt from. So a
 * key is rounded only if it shows no sign of a change, and these are the signs:
 *
 *     it is much longer in the frame    a channel has woken, and would drown the others
 *     it is much shorter as it came     the loud channels have died, and their error would remain
 *     several channels are near zero,   quieter ones have, which for one channel of one key may
 *     or one has stayed there           be chance */
#ifndef PS_KERNELS_INTEGER_MISFITS_H
#define PS_KERNELS_INTEGER_MISFITS_H

#include "kernels/vector.h"

/* What a channel of this size says for its having faded: the powers of two by which it lies below
 * a usual one, beyond those that chance explains. An exact zero says nothing. */
TEMPLATE int evidence_in(float size, const key_frame *frame) {
    int halvings = (int)(bits_of_float(frame->deviation / size) >> 23 & 0xff) - 127;
    return size > 0 ? (int)clamp(halvings, 0, MOST_HALVINGS) - USUAL_HALVINGS : -USUAL_HALVINGS;
}

/* Page's cumulative sum test, kept for one channel only: the one that has led so far, unless this
 * key's smallest is already further. */
TEMPLATE fading follow_fading(page_head head, fading before, const float *key, vec smallest,
                              vec its_channel) {
    const float *factors = floats_at(head, head.format->channel_factors);
    uint32_t channel = before >> 8;
    int evidence = 0;
    if (channel < head.format->key_dim)
        evidence = (int)(before & 0xff) +
                   evidence_in(fabsf(key[channel] * factors[channel]), frame_of(head));
    float least = -vmax_across(vsub(vzero(), smallest));
    if (evidence_in(least, frame_of(head)) > evidence) {
        evidence = evidence_in(least, frame_of(head));
        channel = (uint32_t)vmax_across(vkeep_where(vequal(smallest, vsplat(least)), its_channel));
    }
    return channel << 8 | (uint32_t)clamp(evidence, 0, 2 * EVIDENCE_OF_FADING);
}

typedef struct {
    float squared_length, channels_near_zero;
} key_measures;

/* Also sets the key's coefficient and fading. */
TEMPLATE key_measures measure_key(page_head head, size_t slot, const float *key) {
    const page_format *f = head.format;
    const float *factors = floats_at(head, f->channel_factors);
    vec along = vzero(), length = vzero(), smallest = vsplat(INFINITY), its_channel = vzero();
    vec channel = vlane_numbers(), near_zero = vzero();
    vec little = vsplat(frame_of(head)->deviation * NEAR_ZERO);
    for (size_t i = 0; i < f->key_dim; i += LANES, channel = vadd(channel, vsplat(LANES))) {
        vec x = vload(key + i), in_frame = vmul(x, vload(factors + i));
        vec direction = vmul(vload(floats_at(head, f->direction) + i), vload(factors + i));
        along = vfma(in_frame, direction, along);
        length = vfma(x, x, length);
        vec size = vselect(vequal(x, vzero()), vsplat(INFINITY), vabs(in_frame));
        near_zero = vadd(near_zero, vkeep_where(vless(size, little), vsplat(1)));
        vmask smaller = vless(size, smallest);
        smallest = vselect(smaller, size, smallest);
        its_channel = vselect(smaller, channel, its_channel);
    }
    float sums[4];
    vsum_four(sums, (vec[4]){along, length, near_zero, vzero()});
    floats_at(head, f->coefficients)[slot] = sums[0];
    fading before = slot > f->exact ? fadings_of(head)[slot - 1] : frame_of(head)->fading_before;
    fadings_of(head)[slot] = follow_fading(head, before, key, smallest, its_channel);
    return (key_measures){sums[1], sums[2]};
}

/* What the direction leaves of a key, in the frame, from channel i on. */
TEMPLATE vec residual_at(page_head head, size_t slot, const float *key, size_t i) {
    const page_format *f = head.format;
    vec residual = vfma(vload(floats_at(head, f->direction) + i),
                        vsplat(-floats_at(head, f->coefficients)[slot]), vload(key + i));
    return vmul(residual, vload(floats_at(head, f->channel_factors) + i));
}

/* Each step takes all the keys, so that their sums across lanes overlap. */
static uint32_t find_misfits(page_head head, size_t slot, size_t count, const float *keys,
                             size_t pitch) {
    assert(slot >= head.format->exact && slot + count <= head.format->room && count <= GROUP);
    key_frame *frame = frame_of(head);
    forget_from(frame, slot);
    key_measures measures[GROUP];
    for (size_t i = 0; i < count; i++)
        measures[i] = measure_key(head, slot + i, keys + i * pitch);
    uint32_t misfits = 0;
    for (size_t i = 0; i < count; i++) {
        vec squares = vzero();
        for (size_t j = 0; j < head.format->key_dim; j += LANES) {
            vec residual = residual_at(head, slot + i, keys + i * pitch, j);
            squares = vfma(residual, residual, squares);
        }
        bool fits = vsum_across(squares) <= frame->longest_residual &&
                    measures[i].squared_length >= frame->shortest_key &&
                    measures[i].channels_near_zero <
                        FEW_NEAR_ZERO + NEAR_ZERO * 4 * (float)head.format->key_dim &&
                    (fadings_of(head)[slot + i] & 0xff) < EVIDENCE_OF_FADING;
        /* Integers hold a key of zeros exactly, and one with a NaN is lost either way. */
        misfits |= (uint32_t)(!fits && measures[i].squared_length > 0) << i;
    }
    return misfits;
}

/* Turns a key into what the integers must hold, which for a misfit is nothing. */
TEMPLATE void enter_frame(page_head head, size_t slot, float *key) {
    bool fits = !is_misfit(head, slot);
    for (size_t i = 0; i < head.format->key_dim; i += LANES)
        vstore(key + i, fits ? residual_at(head, slot, key, i) : vzero());
    if (!fits)
        floats_at(head, head.format->coefficients)[slot] = 0;
}

static void leave_frame(page_head head, size_t slot, float *key) {
    const page_format *f = head.format;
    vec coefficient = vsplat(floats_at(head, f->coefficients)[slot]);
    for (size_t i = 0; i < f->key_dim; i += LANES) {
        vec residual = vdiv(vload(key + i), vload(floats_at(head, f->channel_factors) + i));
        vstore(key + i, vfma(vload(floats_at(head, f->direction) + i), coefficient, residual));
    }
}

#endif
