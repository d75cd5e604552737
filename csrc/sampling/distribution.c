#include "sampling/distribution.h"

#include "sampling/cdf.h"

void distribution_sum(const distribution *d, const sampling_kernels *kernels) {
    double total = 0;
    for (size_t chunk = 0; chunk < count_chunks(d->count); chunk++)
        d->cumulative[chunk] = total +=
            kernels->sum(d->weights + chunk * WEIGHT_CHUNK, length_of_chunk(d->count, chunk));
}

static size_t last_with_weight(const distribution *d, size_t end) {
    while (end > 1 && d->weights[end - 1] == 0)
        end--;
    return end - 1;
}

size_t distribution_draw(const distribution *d, double u) {
    double target = u * distribution_total(d);
    size_t chunk = search(d->cumulative, 1, 0, count_chunks(d->count), target);
    if (chunk == count_chunks(d->count))
        return last_with_weight(d, d->count);
    double rest = target - (chunk ? d->cumulative[chunk - 1] : 0), sum = 0;
    size_t end = chunk * WEIGHT_CHUNK + length_of_chunk(d->count, chunk);
    for (size_t place = chunk * WEIGHT_CHUNK; place < end; place++)
        if ((sum += d->weights[place]) > rest)
            return place;
    return last_with_weight(d, end); /* The two ways of summing rounded differently. */
}

size_t distribution_cdf(const distribution *d, const real_kernels *f64, double *cdf) {
    double before = 0;
    for (size_t chunk = 0; chunk < count_chunks(d->count); before = d->cumulative[chunk++]) {
        size_t place = chunk * WEIGHT_CHUNK, end = place + length_of_chunk(d->count, chunk);
        double sum = 0, after = d->cumulative[chunk];
        for (size_t last = after > before ? last_with_weight(d, end) : 0; place < last; place++) {
            sum += d->weights[place];
            cdf[place] = before + sum < after ? before + sum : after;
        }
        while (place < end)
            cdf[place++] = after;
    }
    f64->divide(cdf, d->count, before);
    return last_with_weight(d, d->count);
}

void distribution_keep(distribution *d, const kernel_table *table, double probability,
                       int32_t *ids) {
    double weight = probability * distribution_total(d);
    float least = weight < 2 ? fmaxf((float)weight, FLT_TRUE_MIN) : 2,
          best = (float)table->f32->maximum(d->weights, d->count);
    token_arrays from = {d->weights, NULL, (int32_t *)d->ids, 0}, to = {d->weights, NULL, ids, 0};
    size_t kept = table->sampling->keep(d->weights, d->count, fminf(least, best), &from, &to);
    d->count = least > best ? 1 : kept;
    d->ids = ids;
    distribution_sum(d, table->sampling);
}

void distribution_add(const distribution *d, double share, float *probs) {
    float factor = (float)(share / distribution_total(d));
    const float *weights = d->weights;
    if (d->ids) {
        for (size_t i = 0; i < d->count; i++)
            probs[d->ids[i]] += weights[i] * factor;
    } else {
        for (size_t i = 0; i < d->count; i++)
            probs[i] += weights[i] * factor;
    }
}

/* Users hand these to NumPy's multinomial, which wants a sum within 1e-12 of 1. */
static void write_doubles(const distribution *d, double *probs) {
    double total = 0;
    for (size_t chunk = 0; chunk < count_chunks(d->count); chunk++) {
        double sum = 0;
        for (size_t i = 0; i < length_of_chunk(d->count, chunk); i++)
            sum += d->weights[chunk * WEIGHT_CHUNK + i];
        total += sum;
    }
    for (size_t i = 0; i < d->count; i++)
        probs[id_at(d, i)] = d->weights[i] / total;
}

void distribution_write(const distribution *d, row_view probs) {
    memset(probs.data, 0, probs.length * (size_t)dtype_size(probs.dtype));
    if (probs.dtype == PS_F64)
        write_doubles(d, (double *)probs.data);
    else
        distribution_add(d, 1, (float *)probs.data);
}
