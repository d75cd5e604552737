/* Speculative decoding: accepts or replaces drafted tokens. */
#include "sampling/cdf.h"
#include "sampling/hash.h"
#include "sampling/weights.h"

static double load_step(const weights_job *job, const ps_array *a, size_t index, size_t step,
                        double *to) {
    char *start = batch_item(&job->batch, index, a, 2) + (ptrdiff_t)step * axis_stride(a, -2);
    size_t n = axis_size(a, -1); /* A draft may know fewer tokens. */
    double sum = load_weights(job->f64, &(row_view){start, a->dtype, axis_stride(a, -1), n}, to);
    memset(to + n, 0, (job->n - n) * sizeof *to);
    return sum;
}

/* Turns p into max(p - q, 0), unless rounding would leave nothing of it. */
static void subtract_draft(double *p, double p_sum, double *q, double q_sum, size_t n) {
    bool any_left = false;
    for (size_t i = 0; i < n; i++) {
        double rest = p[i] / p_sum - q[i] / q_sum;
        q[i] = rest > 0 ? rest : 0;
        any_left |= rest > 0;
    }
    if (any_left)
        memcpy(p, q, n * sizeof(double));
}

/* The rule is exact only if its numbers are independent of those that drew the draft, and users
 * seed both alike. So each number is hashed to another that is just as uniform. */
static double independent(double u) { return scrambled(u, 1); }

/* Rows after the first rejection are loaded too, so that a bad one is an error whatever u is. */
static ps_status verify_row(const weights_job *job, size_t index, const weights_workspace *w) {
    row_view tokens = batch_row(&job->batch, index, &job->tokens);
    const double *u = job->u + index * job->ids_per_row;
    int64_t *ids = job->ids + index * job->ids_per_row;
    double *p = w->weights, *q = w->spare;
    bool done = false;
    size_t length = 0;
    while (length < tokens.length && integer_at(&tokens, length) != -1)
        length++;
    for (size_t step = 0; step <= tokens.length; step++)
        ids[step] = -1;
    for (size_t step = 0; step <= length; step++) {
        bool drafted = step < length;
        double p_sum = load_step(job, &job->weights, index, step, p);
        double q_sum =
            drafted && job->draft.dtype ? load_step(job, &job->draft, index, step, q) : 1;
        uint64_t token = drafted ? (uint64_t)integer_at(&tokens, step) : 0;
        if (p_sum == 0 || q_sum == 0 || token >= job->n) {
            ids[step] = p_sum == 0 ? PS_BAD_WEIGHTS : q_sum == 0 ? PS_BAD_DRAFT : PS_BAD_ID;
            return (ps_status)ids[step];
        }
        if (done)
            continue;
        ids[step] = (int64_t)token;
        double chance = drafted && job->draft.dtype ? q[token] / q_sum : 1;
        if (drafted && independent(u[step]) * chance < p[token] / p_sum)
            continue;
        if (drafted && !job->draft.dtype) {
            memset(q, 0, job->n * sizeof(double));
            q[token] = 1;
        }
        if (drafted)
            subtract_draft(p, p_sum, q, q_sum, job->n);
        size_t last = accumulate(p, job->n, p);
        ids[step] = (int64_t)search(p, p[last], 0, last, independent(u[tokens.length]));
        done = true;
    }
    return PS_OK;
}

int ps_verify_draft(ps_array target, ps_array tokens, ps_array draft, ps_array u, ps_array ids) {
    return run_weights_job((weights_job){verify_row, target, tokens, draft, batch_of(&ids, 1),
                                         axis_size(&target, -1), .u = u.data},
                           &ids);
}
