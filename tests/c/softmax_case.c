#include "cases.h"

typedef struct {
    ps_array x, where;
    size_t first, step, n;
    double temperature, max, log_sum;
} row;

static double logit(const row *r, size_t i) {
    size_t index = r->first + i * r->step;
    return get(&r->x, index) + (r->where.dtype ? get(&r->where, index) : 0);
}

static double log_prob(const row *r, size_t i) {
    return logit(r, i) == -INFINITY ? -INFINITY
                                    : (logit(r, i) - r->max) / r->temperature - r->log_sum;
}

static void sum_row(row *r) {
    double sum = 0;
    r->max = -INFINITY;
    r->log_sum = 0;
    for (size_t i = 0; i < r->n; i++)
        r->max = fmax(r->max, logit(r, i));
    for (size_t i = 0; i < r->n; i++)
        sum += exp(log_prob(r, i));
    r->log_sum = log(sum);
}

static void check_row(const row *r, ps_softmax_op op, const ps_array *out, size_t index) {
    double error = r->x.dtype == PS_F64 ? 1e-12 : 4e-6, entropy = 0;
    double rounding = out->dtype == PS_F16 ? 0x1p-11 : out->dtype == PS_BF16 ? 0x1p-8 : 0;
    double floor = out->dtype == PS_F16 ? 0x1p-25 : 0;
    for (size_t i = 0; i < r->n; i++) {
        double expected = log_prob(r, i);
        entropy -= expected > -INFINITY ? expected * exp(expected) : 0;
        if (op <= PS_SOFTMAX_AND_LSE)
            CHECK(
                is_close(get(out, r->first + i * r->step), exp(expected), error + rounding, floor));
        if (op == PS_LOG_SOFTMAX)
            CHECK(is_close(get(out, r->first + i * r->step), expected, error + rounding,
                           floor + 1e-12));
    }
    if (op == PS_LOGSUMEXP || op == PS_ENTROPY)
        CHECK(is_close(get(out, index),
                       op == PS_ENTROPY ? entropy : r->max / r->temperature + r->log_sum,
                       error + rounding, error));
}

static void check_lse(const row *r, const ps_array *lse, size_t index) {
    CHECK(is_close(get(lse, index), r->max / r->temperature + r->log_sum, 4e-6, 4e-6));
}

static int divergence_case(void) {
    size_t rows = any_size(20), n = any_size(rows > 3 ? 100 : 9000);
    row p = {.x = filled(any_array(any_float(), SHAPE(rows, n)), -6, 6),
             .step = 1,
             .n = n,
             .temperature = 1};
    if (pick(3) == 2)
        p.where = filled(any_array(PS_BOOL, SHAPE(rows, n)), -1, 2);
    row q = p;
    q.x = filled(any_array(any_float(), SHAPE(rows, n)), -6, 6);
    ps_array out = any_array(PS_F64, SHAPE(rows)), none = {0};
    int status = ps_softmax(PS_KL_DIVERGENCE, p.x,
                            &(ps_softmax_options){1, 1, p.where, .second = q.x}, out, none);
    for (size_t i = 0; i < rows && !wild && !status; i++, q.first = p.first += n) {
        double expected = 0;
        sum_row(&p);
        sum_row(&q);
        for (size_t j = 0; j < n; j++)
            if (log_prob(&p, j) > -INFINITY)
                expected += exp(log_prob(&p, j)) * (log_prob(&p, j) - log_prob(&q, j));
        CHECK(is_close(get(&out, i), expected, 1e-11, 1e-12));
    }
    return status;
}

static int chosen_logprobs_case(void) {
    size_t rows = any_size(5), n = any_size(4500),
           k = min_size(any_size(pick(4) == 3 ? 300 : 40), n);
    row r = {.x = filled(any_array(any_float(), SHAPE(rows, n)), -6, 6),
             .step = 1,
             .n = n,
             .temperature = ONE_OF(1, 0.7)};
    if (pick(3) == 2)
        r.where = filled(any_array(PS_BOOL, SHAPE(rows, n)), -1, 2);
    ps_array targets = filled(any_array(PS_I64, SHAPE(rows)), 0, (double)n);
    ps_array chosen = any_array(PS_F32, SHAPE(rows)), top = any_array(PS_F32, SHAPE(rows, k));
    ps_array ids = any_array(PS_I64, SHAPE(rows, k));
    ps_softmax_options options = {.axes = 1, .temperature = r.temperature, .where = r.where};
    int status = ps_token_logprobs(r.x, targets, &options, chosen);
    status = status ? status : ps_top_logprobs(r.x, &options, top, ids);
    for (size_t i = 0; i < rows && !wild && !status; i++, r.first += n) {
        sum_row(&r);
        CHECK(is_close(get(&chosen, i), log_prob(&r, (size_t)get(&targets, i)), 4e-6, 1e-12));
        for (size_t rank = 0; rank < k; rank += 1 + pick(k / 8 + 1)) {
            size_t id = (size_t)get(&ids, i * k + rank), better = 0;
            for (size_t j = 0; j < n; j++)
                better += logit(&r, j) > logit(&r, id) || (logit(&r, j) == logit(&r, id) && j < id);
            CHECK(better == rank &&
                  is_close(get(&top, i * k + rank), log_prob(&r, id), 4e-6, 1e-12));
        }
    }
    return status;
}

static void check_weighted(const row *r, const ps_array *b, double result, double sign) {
    double sum = 0, size = 0;
    for (size_t i = 0; i < r->n; i++) {
        double term = get(b, r->first + i * r->step) * exp(logit(r, i));
        sum += term;
        size += fabs(term);
    }
    CHECK(is_close(sign * exp(result), sum, 0, 1e-12 * size));
}

/* In each row the terms cancel in pairs, but for the last, which lies far below them. */
static int cancelling_case(void) {
    size_t rows = any_size(20), n = 2 * any_size(rows > 3 ? 40 : 2500) + 1;
    ps_array x = filled(any_array(any_float(), SHAPE(rows, n)), -6, 6),
             b = filled(any_array(any_float(), SHAPE(rows, n)), -1, 2),
             out = any_array(PS_F64, SHAPE(rows)), none = {0};
    for (size_t first = 0; first < rows * n; first += n) {
        for (size_t i = first; i < first + n / 2; i++) {
            set(&x, i + n / 2, get(&x, i));
            set(&b, i + n / 2, -get(&b, i));
        }
        set(&x, first + n - 1, -768);
        set(&b, first + n - 1, 1);
    }
    int status = ps_softmax(PS_LOGSUMEXP, x, &(ps_softmax_options){1, 1, .second = b}, out, none);
    for (size_t i = 0; i < rows && !wild && !status; i++)
        CHECK(get(&out, i) == -768);
    return status;
}

static int segments_case(void) {
    size_t segments = any_size(200), total = 0, inner = any_size(3),
           longest = (size_t)ONE_OF(2, 9, 90);
    ps_array lengths = filled(any_array(PS_I32, SHAPE(segments)), 0, (double)longest), none = {0};
    for (size_t i = 0; i < segments; i++)
        total += (size_t)clamp((int64_t)get(&lengths, i), 0, (int64_t)longest);
    ps_softmax_op op = (ps_softmax_op)pick(PS_ENTROPY);
    row r = {.x = filled(any_array(any_float(), SHAPE(total, inner)), -6, 6),
             .step = inner,
             .temperature = 1};
    if (pick(3) == 2)
        r.where = filled(any_array(PS_BOOL, SHAPE(total, inner)), -1, 2);
    ps_array b = op == PS_LOGSUMEXP && pick(2)
                     ? filled(any_array(any_float(), SHAPE(total, inner)), -1, 2)
                     : none;
    ps_array out = any_array(b.dtype ? PS_F64 : r.x.dtype,
                             SHAPE(op == PS_LOGSUMEXP ? segments : total, inner));
    ps_array beside =
        b.dtype || op == PS_SOFTMAX_AND_LSE ? any_array(PS_F32, SHAPE(segments, inner)) : none;
    int status = ps_softmax(op, r.x, &(ps_softmax_options){0x2, 1, r.where, b, .lengths = lengths},
                            out, beside);
    for (size_t i = 0, start = 0; i < segments * inner && !wild && !status; i++) {
        r.first = start * inner + i % inner;
        r.n = (size_t)get(&lengths, i / inner);
        sum_row(&r);
        if (b.dtype)
            check_weighted(&r, &b, get(&out, i), get(&beside, i));
        else
            check_row(&r, op, &out, i);
        if (op == PS_SOFTMAX_AND_LSE)
            check_lse(&r, &beside, i);
        start += i % inner + 1 == inner ? r.n : 0;
    }
    return status;
}

int softmax_case(void) {
    if (pick(12) == 11)
        return pick(2) ? cancelling_case() : divergence_case();
    if (pick(6) == 5)
        return segments_case();
    if (pick(6) == 5)
        return chosen_logprobs_case();
    /* A row spans the two middle axes. */
    size_t outer = any_size(3), a = any_size(2), b = any_size(4500);
    size_t inner = pick(2) ? any_size(b > 100 ? 3 : 150) : 1;
    ps_softmax_op op = (ps_softmax_op)pick(PS_KL_DIVERGENCE);
    row r = {.step = inner, .n = a * b, .temperature = ONE_OF(1, 0.7, 3)};
    r.x = filled(any_array(any_float(), SHAPE(outer, a, b, inner)), -6, 6);
    if (pick(3) == 2)
        r.where = filled(any_array(PS_BOOL, SHAPE(outer, a, b, inner)), -1, 2);
    ps_array out = op <= PS_LOG_SOFTMAX ? any_array(r.x.dtype, SHAPE(outer, a, b, inner))
                                        : any_array(r.x.dtype, SHAPE(outer, inner));
    ps_softmax_options options = {
        .axes = 0x6, .temperature = setting(r.temperature), .where = r.where};
    if (pick(4) == 3)
        options.temperatures = filled(any_array(PS_F64, SHAPE(outer, inner)), 0.7, 3);
    options.in_double = pick(8) == 7;
    bool has_lse = op == PS_SOFTMAX_AND_LSE || (op == PS_LOG_SOFTMAX && pick(2));
    ps_array lse = has_lse ? any_array(PS_F32, SHAPE(outer, inner)) : (ps_array){0};
    int status = ps_softmax(op, r.x, &options, out, lse);
    for (size_t i = 0; i < outer * inner && !wild && !status; i++) {
        r.first = i / inner * r.n * inner + i % inner;
        r.temperature = options.temperatures.dtype ? get(&options.temperatures, i) : r.temperature;
        sum_row(&r);
        check_row(&r, op, &out, i);
        if (has_lse)
            check_lse(&r, &lse, i);
    }
    return status;
}
