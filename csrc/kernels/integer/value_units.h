/* A token's values share one scale, so a loud channel would drown the others. Where a whole page of
 * values is at hand, each loud channel gets a unit of its own. */
#pragma once

#include "kernels/integer/key_frame.h"

/* A channel's size is the least of its maxima over runs of tokens. So it counts as loud only if it
 * is loud throughout, and no token's error grows beyond what its neighbours' size explains. */
TEMPLATE vec size_throughout(const float *channel, size_t pitch, const size_t *slots,
                             size_t count) {
    size_t run = min_size(count, VALUE_RUN);
    vec size = vsplat(count ? INFINITY : 0);
    for (size_t first = 0; first < count; first += run) {
        vec max = vzero();
        for (size_t i = min_size(first, count - run), end = i + run; i < end; i++)
            max = vmax(vabs(vload(channel + slots[i] * pitch)), max);
        size = vmin(max, size);
    }
    return vkeep_where(vless(size, vsplat(INFINITY)), size);
}

static void fit_value_units(page_head head, const float *values, size_t pitch, const size_t *slots,
                            size_t count, float *work) {
    size_t dim = head.format->value_dim;
    float *units = floats_at(head, head.format->value_units);
    for (size_t i = 0; i < dim; i += LANES)
        vstore(units + i, size_throughout(values + i, pitch, slots, count));
    vec typical = vsplat(median_of_positives(units, dim, work));
    for (size_t i = 0; i < dim; i += LANES) {
        vec unit = vmin(vsplat(0x1p30f), vdiv(vload(units + i), typical));
        vstore(units + i, vselect(vless(vsplat(LOUD_VALUES), unit), unit, vsplat(1)));
    }
}

static void divide_by_units(page_head head, size_t count, float *values, size_t pitch) {
    const float *units = floats_at(head, head.format->value_units);
    for (size_t i = 0; i < head.format->value_dim; i += LANES) {
        if (!vany(vless(vsplat(1), vload(units + i))))
            continue;
        vec inverse = vdiv(vsplat(1), vload(units + i));
        for (size_t row = 0; row < count; row++)
            vstore(values + row * pitch + i, vmul(vload(values + row * pitch + i), inverse));
    }
}
