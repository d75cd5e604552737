/* log |sum of b * exp(x)|, and its sign.
 *
 * Kernels sum each row against its maximum, and say which sums they can't vouch for. Those rare
 * rows are summed again here, with more care. */
#include "softmax/passes.h"

#include "softmax/strips.h"

typedef struct {
    double x, b, log_b; /* The last is log |b|, which merge_equal_exponents finds. */
} term;

typedef struct {
    double log, sign;
} signed_log;

static int by_falling_exponent_and_factor(const void *first, const void *second) {
    const term *p = first, *q = second;
    if (p->x != q->x)
        return p->x < q->x ? 1 : -1;
    return (fabs(p->b) < fabs(q->b)) - (fabs(p->b) > fabs(q->b));
}

/* Returns a + b, and what rounding took from it (Knuth's TwoSum). */
static double two_sum(double a, double b, double *error) {
    double sum = a + b, b_part = sum - a;
    *error = (a - (sum - b_part)) + (b - b_part);
    return sum;
}

/* Makes one term of those that share an exponent, and drops it if their factors cancel. Factors are
 * added largest first and in twice the precision, so that a small one survives the large ones. */
static size_t merge_equal_exponents(term *terms, size_t n) {
    qsort(terms, n, sizeof *terms, by_falling_exponent_and_factor);
    size_t kept = 0;
    for (size_t i = 0; i < n;) {
        double x = terms[i].x, sum = 0, carry = 0, error;
        double unit = fabs(terms[i].b) > 0x1p960 ? 0x1p60 : 1; /* The sum must not overflow. */
        for (; i < n && terms[i].x == x; i++) {
            sum = two_sum(sum, terms[i].b / unit, &error);
            sum = two_sum(sum, carry + error, &carry);
        }
        if (sum != 0)
            terms[kept++] = (term){x, sum, log(fabs(sum)) + log(unit)};
    }
    return kept;
}

/* log |p / q| */
static double log_ratio(const term *p, const term *q) {
    return (p->x - q->x) + (p->log_b - q->log_b);
}

static signed_log sum_finite_terms(term *terms, size_t n) {
    n = merge_equal_exponents(terms, n);
    if (n == 0)
        return (signed_log){-INFINITY, 0};

    /* Measure each term against the largest that is left, so that none that counts underflows. */
    const term *largest = terms;
    for (size_t i = 1; i < n; i++)
        largest = log_ratio(&terms[i], largest) > 0 ? &terms[i] : largest;

    /* A ratio near 1 is split into 1 and the rest, which keeps its digits if the ones cancel. */
    double ones = 0, rest = 0;
    for (size_t i = 0; i < n; i++) {
        double d = log_ratio(&terms[i], largest), sign = copysign(1, terms[i].b);
        ones += d > -0.5 ? sign : 0;
        rest += sign * (d > -0.5 ? expm1(d) : exp(d));
    }
    double sum = ones + rest;
    double log_sum = fabs(ones) == 1 && fabs(rest) < 0.5 ? log1p(rest * ones) : log(fabs(sum));
    return (signed_log){largest->x + (largest->log_b + log_sum), (sum > 0) - (sum < 0)};
}

static double element_of(const softmax_job *job, const strip *s, operand which, size_t row,
                         size_t i) {
    const matrix *m = &s->of[which];
    return read_real(m->dtype, matrix_row(m, row) + walk_offset(&job->elements, i, which));
}

/* A hidden term is 0 * exp(0). */
static term term_of(const softmax_job *job, const strip *s, size_t row, size_t i) {
    term t = {element_of(job, s, X, row, i) / job->temperature.value,
              element_of(job, s, SECOND, row, i), 0};
    bool masked = s->of[WHERE].dtype && element_of(job, s, WHERE, row, i) < 0;
    return masked || t.b == 0 || t.x == -INFINITY ? (term){0, 0, 0} : t;
}

static signed_log sum_with_care(const softmax_job *job, const strip *s, size_t row) {
    /* Infinite terms decide the sum alone. If they cancel, or a term is NaN, so is the sum. */
    size_t n = job->elements.count;
    bool all_finite = true;
    double factors = 0;
    for (size_t i = 0; i < n && !isnan(factors); i++) {
        term t = term_of(job, s, row, i);
        if (!isfinite(t.x) || !isfinite(t.b)) {
            all_finite = false;
            factors += isnan(t.x) ? t.x : t.b;
        }
    }
    if (!all_finite)
        return fabs(factors) > 0 ? (signed_log){INFINITY, copysign(1, factors)}
                                 : (signed_log){NAN, NAN};

    /* Sorting needs a copy of the row. So few rows come here that no workspace has room for it. */
    term *terms = malloc(size_product(n, sizeof *terms));
    if (!terms) {
        atomic_store(job->out_of_memory, true);
        return (signed_log){NAN, NAN};
    }
    for (size_t i = 0; i < n; i++)
        terms[i] = term_of(job, s, row, i);
    signed_log result = sum_finite_terms(terms, n);
    free(terms);
    return result;
}

static matrix divided_by_temperature(const softmax_job *job, const matrix *x, size_t rows, size_t n,
                                     const softmax_workspace *w) {
    const real_kernels *k = job->kernels;
    if (job->direct_in)
        (job->in_lanes ? k->read_transposed : k->read)(x, rows, n, w->values, job->pitch);
    for (size_t line = 0; line < (job->in_lanes ? n : rows); line++)
        k->divide((double *)w->values + line * job->pitch, job->in_lanes ? rows : n,
                  job->temperature.value);
    return buffered_rows(job, w->values);
}

static void sum_rows(const softmax_job *job, const strip *s, const softmax_workspace *w,
                     weighted_sums *sums) {
    for (size_t row = 0; row < round_up(s->rows, MAX_LANES); row++) {
        sums->max[row] = -INFINITY;
        sums->high[row] = sums->low[row] = sums->largest[row] = 0;
    }
    for (size_t chunk = 0; chunk < job->chunks; chunk++) {
        size_t n = chunk_length(job, chunk);
        matrix x = load_elements(job, s, chunk * CHUNK, n, w);
        if (job->temperature.value != 1)
            x = divided_by_temperature(job, &x, s->rows, n, w);
        matrix b = load_second(job, s, chunk * CHUNK, n, w);
        if (job->in_lanes)
            job->kernels->weigh_in_lanes(&x, &b, s->rows, n, sums);
        else
            for (size_t row = 0; row < s->rows; row++)
                job->kernels->weigh_chunk((const double *)matrix_row(&x, row),
                                          (const double *)matrix_row(&b, row), n, sums, row);
    }
}

void run_weighted(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    weighted_sums sums;
    double logs[MAX_STRIP], signs[MAX_STRIP];
    sum_rows(job, s, w, &sums);
    job->kernels->weighted_logs(&sums, s->rows, logs, signs);
    for (size_t row = 0; row < s->rows; row++) {
        if (isnan(logs[row])) {
            signed_log careful = sum_with_care(job, s, row);
            logs[row] = careful.log;
            signs[row] = careful.sign;
        }
    }
    /* A negative sum has no log, unless the caller takes its sign. */
    if (s->of[EXTRA].dtype)
        job->kernels->write_transposed(&s->of[EXTRA], s->rows, 1, signs, 0);
    else
        for (size_t row = 0; row < s->rows; row++)
            logs[row] = signs[row] < 0 ? NAN : logs[row];
    job->kernels->write_transposed(&s->of[OUT], s->rows, 1, logs, 0);
}
