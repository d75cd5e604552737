/* The results that follow from a row's sums: log-sum-exp, entropy and chosen log-probabilities. */
#include "softmax/passes.h"

#include "softmax/normaliser.h"

static uint64_t target_of(const softmax_job *job, const strip *s, size_t row, size_t index) {
    const matrix *targets = &s->of[EXTRA];
    return (uint64_t)read_integer(targets->dtype, matrix_row(targets, row) +
                                                      walk_offset(job->targets, index, EXTRA));
}

bool needs_sums(const softmax_job *job, const strip *s) {
    bool needed = job->result != AT_TARGET;
    for (size_t row = 0; row < s->rows && !needed; row++)
        for (size_t i = 0; i < job->targets->count; i++)
            needed |= target_of(job, s, row, i) < job->elements.count;
    return needed;
}

static double element_at(const matrix *m, size_t row, size_t column) {
    return read_real(m->dtype, matrix_row(m, row) + (ptrdiff_t)column * m->column_stride);
}

static void write_at_targets(const softmax_job *job, const strip *s, size_t row,
                             const softmax_workspace *w) {
    normaliser n = {0};
    for (size_t i = 0, found = 0; i < job->targets->count; i++) {
        uint64_t target = target_of(job, s, row, i);
        double result = 0;
        if (target < job->elements.count) {
            n = found++ ? n : normaliser_of(job, row, w);
            bool hidden = s->of[WHERE].dtype && element_at(&s->of[WHERE], row, target) < 0;
            result = log_probability(n, hidden ? -INFINITY : element_at(&s->of[X], row, target));
        }
        write_real(s->of[OUT].dtype,
                   matrix_row(&s->of[OUT], row) + walk_offset(job->targets, i, OUT), result);
    }
}

/* The usual loss, on rows so short that the general loop would take longer than their sums. */
static bool is_plain_loss(const softmax_job *job, const strip *s) {
    return job->targets->count == 1 && !has_long_rows(job) && job->temperature.value == 1 &&
           !s->of[WHERE].dtype && s->of[EXTRA].dtype == PS_I64 &&
           s->of[X].dtype == job->kernels->dtype && s->of[OUT].dtype == job->kernels->dtype;
}

TEMPLATE void write_plain_loss(ps_dtype real, const softmax_job *job, const strip *s,
                               const softmax_workspace *w) {
    const matrix x = s->of[X], targets = s->of[EXTRA], out = s->of[OUT];
    row_view results = {w->row_results, real, dtype_size(real), ROW_RESULTS};
    for (size_t row = 0, rows = s->rows, n = job->elements.count; row < rows; row++) {
        int64_t target = read_integer(PS_I64, matrix_row(&targets, row));
        normaliser own = {real_at(&results, MAXIMA + row), real_at(&results, LOG_SUMS + row), 1};
        write_real(real, matrix_row(&out, row),
                   (uint64_t)target >= n
                       ? 0
                       : log_probability(
                             own, read_real(real, matrix_row(&x, row) + target * x.column_stride)));
    }
}

static double of_long_row(const softmax_job *job, exp_sums sums) {
    double sum = sums.high + sums.low;
    if (job->op == PS_ENTROPY)
        return sum == 0 ? 0 : log_of_sum(&sums) - sums.side_sum / sum;
    sums.low += sums.side_sum; /* Outside an entropy, that field has what the sum has lost. */
    return sums.max / job->temperature.value + log_of_sum(&sums);
}

void write_whole_row_results(const softmax_job *job, const matrix *to, size_t rows,
                             const softmax_workspace *w) {
    ps_dtype real = job->kernels->dtype;
    size_t size = element_size(job);
    if (job->op == PS_ENTROPY || job->temperature.value == 1) {
        job->kernels->write_transposed(to, rows, 1, w->row_results + REDUCED * size, 0);
        return;
    }
    double lses[MAX_STRIP];
    for (size_t row = 0; row < rows; row++)
        lses[row] =
            read_real(real, w->row_results + (MAXIMA + row) * size) / temperature_of(job, row, w) +
            read_real(real, w->row_results + (LOG_SUMS + row) * size);
    job->table->f64->write_transposed(to, rows, 1, lses, 0);
}

void write_row_results(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    const matrix *to = &s->of[has_lse(job) ? EXTRA : OUT];
    if (job->result == AT_TOP)
        write_top(job, s, w);
    else if (job->result == AT_TARGET && is_plain_loss(job, s))
        job->kernels->dtype == PS_F32 ? write_plain_loss(PS_F32, job, s, w)
                                      : write_plain_loss(PS_F64, job, s, w);
    else if (job->result == AT_TARGET)
        for (size_t row = 0; row < s->rows; row++)
            write_at_targets(job, s, row, w);
    else if (!has_long_rows(job))
        write_whole_row_results(job, to, s->rows, w);
    else
        for (size_t row = 0; row < s->rows; row++)
            write_real(to->dtype, matrix_row(to, row), of_long_row(job, w->row_sums[row]));
}
