/* log |sum of b * exp(x)|, and its sign. Terms may cancel, so all is in double. */
#include "softmax/job.h"

/* `high` has the factors of the terms at the maximum, and `low` the other terms. */
static void add_chunk(const softmax_job *job, double *x, const double *b, size_t n, double *weights,
                      exp_sums *sums) {
    for (size_t i = 0; i < n; i++)
        x[i] = b[i] == 0 ? -INFINITY : x[i];
    double max = job->kernels->maximum(x, n), high = 0, low = 0;
    if (max > sums->max)
        *sums = (exp_sums){max, 0, (sums->high + sums->low) * exp(sums->max - max), 0};
    else if (isnan(max))
        sums->low = max;
    job->kernels->exp_sum(EXP_STORE, x, n, sums->max, &job->temperature, weights, x, NULL);
    for (size_t i = 0; i < n; i++) {
        double term = x[i] == -INFINITY ? 0 : weights[i] * b[i];
        high += x[i] == sums->max ? term : 0;
        low += x[i] == sums->max ? 0 : term;
    }
    sums->high += high;
    sums->low += low;
}

static void write_result(const strip *s, size_t row, const exp_sums *sums) {
    double sum = sums->high + sums->low;
    bool small_rest = fabs(sums->low) < fabs(sums->high) / 2;
    double result = sums->max + (small_rest ? log(fabs(sums->high)) + log1p(sums->low / sums->high)
                                            : log(fabs(sum)));
    const matrix *signs = &s->of[BESIDE];
    if (signs->dtype)
        write_real(signs->dtype, matrix_row(signs, row),
                   isnan(result) ? NAN : (double)((sum > 0) - (sum < 0)));
    write_real(s->of[OUT].dtype, matrix_row(&s->of[OUT], row),
               sum < 0 && !signs->dtype ? NAN : result);
}

void run_weighted(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    for (size_t row = 0; row < s->rows; row++)
        w->row_sums[row] = (exp_sums){-INFINITY, 0, 0, 0};
    for (size_t chunk = 0; chunk < job->chunks; chunk++) {
        size_t n = chunk_length(job, chunk);
        load_elements(job, s, chunk * CHUNK, n, w);
        move_elements(job, s, FACTORS, chunk * CHUNK, n, w->factors);
        for (size_t row = 0; row < s->rows; row++)
            add_chunk(job, (double *)w->values + row * job->pitch,
                      (double *)w->factors + row * job->pitch, n, (double *)w->biases,
                      &w->row_sums[row]);
    }
    for (size_t row = 0; row < s->rows; row++)
        write_result(s, row, &w->row_sums[row]);
}
