/* KL(softmax(x) || softmax(y)), where y is the job's second array. */
#include "softmax/passes.h"

#include "softmax/strips.h"

/* The same sums, against maxima that are at least their own. */
static divergence_sums rebased(divergence_sums s, double x_max, double y_max,
                               const temperature *t) {
    double x_drop = tempered(s.x_max, x_max, t), y_drop = tempered(s.y_max, y_max, t);
    double gap = s.gap + s.x_sum * (x_drop - y_drop), weight = exp(x_drop);
    if (x_drop == -INFINITY) /* x gives these entries no probability. */
        gap = 0;
    else if (y_drop == -INFINITY || s.gap == INFINITY) /* y gives none to some that x does. */
        gap = INFINITY;
    else
        gap = weight == 0 ? 0 : weight * gap;
    return (divergence_sums){x_max, y_max, s.x_sum * weight, s.y_sum * exp(y_drop), gap};
}

static divergence_sums merged(divergence_sums a, divergence_sums b, const temperature *t) {
    double x_max = fmax(a.x_max, b.x_max), y_max = fmax(a.y_max, b.y_max);
    a = rebased(a, x_max, y_max, t);
    b = rebased(b, x_max, y_max, t);
    return (divergence_sums){x_max, y_max, a.x_sum + b.x_sum, a.y_sum + b.y_sum, a.gap + b.gap};
}

static double divergence_of(divergence_sums s) {
    if (isnan(s.x_sum + s.y_sum))
        return NAN;
    if (s.x_sum == 0 || s.gap == INFINITY)
        return s.gap;
    return fmax(s.gap / s.x_sum + log(s.y_sum / s.x_sum), 0);
}

static matrix one_row(const matrix *m, size_t row) {
    return (matrix){matrix_row(m, row), m->dtype, 0, sizeof(double), NULL};
}

void diverge_chunks(const softmax_job *job, const strip *s, size_t first, size_t end,
                    const softmax_workspace *w) {
    const real_kernels *k = job->kernels;
    double *results = (double *)w->row_results;
    for (size_t chunk = first; chunk < end; chunk++) {
        size_t n = chunk_length(job, chunk);
        matrix x = load_elements(job, s, chunk * CHUNK, n, w);
        matrix y = load_second(job, s, chunk * CHUNK, n, w);
        if (job->in_lanes)
            k->diverge_in_lanes(&x, &y, s->rows, n, &job->temperature, results);
        for (size_t row = 0; !job->in_lanes && row < s->rows; row++) {
            matrix own_x = one_row(&x, row), own_y = one_row(&y, row);
            if (has_short_rows(job)) /* A lane of its own gives it the same bits. */
                k->diverge_in_lanes(&own_x, &own_y, 1, n, &job->temperature, results + row);
            else
                w->chunk_divergences[chunk * s->rows + row] = k->diverge_chunk(
                    (double *)own_x.data, (double *)own_y.data, n, &job->temperature);
        }
    }
}

void write_divergences(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    double *results = (double *)w->row_results;
    if (!job->chunks)
        memset(results, 0, s->rows * sizeof *results);
    for (size_t row = 0; !has_short_rows(job) && row < s->rows; row++) {
        divergence_sums sums = w->chunk_divergences[row];
        for (size_t chunk = 1; chunk < job->chunks; chunk++)
            sums = merged(sums, w->chunk_divergences[chunk * s->rows + row], &job->temperature);
        results[row] = divergence_of(sums);
    }
    job->kernels->write_transposed(&s->of[OUT], s->rows, 1, results, 0);
}
