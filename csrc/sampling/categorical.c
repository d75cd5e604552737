/* CDFs of rows of weights, and draws from them. */
#include "sampling/cdf.h"
#include "sampling/weights.h"

/* The running sums in one pass. False for a row that needs more care, or is bad. */
TEMPLATE bool accumulate_as(ps_dtype dtype, row_view row, double *sums, size_t *last) {
    double total = 0;
    bool negative = false;
    row.dtype = dtype;
    for (size_t i = 0; i < row.length; i++) {
        negative |= real_at(&row, i) < 0;
        sums[i] = total += real_at(&row, i);
    }
    if (negative || !(total > 0x1p-900 && total < 0x1p1000))
        return false;
    for (*last = row.length - 1; real_at(&row, *last) == 0;)
        --*last;
    return true;
}

static ps_status draw_from_row(const weights_job *job, size_t index, const weights_workspace *w) {
    enum { FEW = 8 };
    row_view row = batch_row(&job->batch, index, &job->weights);
    size_t n = job->n, first = index * job->ids_per_row, last;
    double *sums = job->cdf ? job->cdf + index * n : w->weights;
    if (!(row.dtype == PS_F32 ? accumulate_as(PS_F32, row, sums, &last)
                              : row.dtype == PS_F64 && accumulate_as(PS_F64, row, sums, &last))) {
        if (load_weights(job->f64, &row, w->weights) == 0)
            return PS_BAD_WEIGHTS;
        last = accumulate(w->weights, n, sums);
    }
    double total = sums[last];
    job->ids[first] = PS_OK;
    if (job->u && !job->guide_size) {
        for (size_t i = first; i < first + job->ids_per_row; i++)
            job->ids[i] = (int64_t)search(sums, total, 0, last, job->u[i]);
        return PS_OK;
    }
    for (size_t i = 0; n < FEW && i < n; i++)
        sums[i] /= total;
    if (n >= FEW)
        job->f64->divide(sums, n, total);
    if (job->u)
        draw_many(sums, last, w->guide, job->guide_size, job->u + first, job->ids_per_row,
                  job->ids + first);
    return PS_OK;
}

static size_t leaves_for(size_t n) {
    size_t leaves = 1;
    while (leaves < n)
        leaves *= 2;
    return leaves;
}

/* On a tree of sums, where node i has the children 2i and 2i + 1. A drawn weight leaves its sums by
 * their being added anew: subtracting would lose all that is tiny beside it. */
static ps_status draw_without_replacement(const weights_job *job, size_t index,
                                          const weights_workspace *w) {
    row_view row = batch_row(&job->batch, index, &job->weights);
    size_t leaves = leaves_for(job->n), first = index * job->ids_per_row;
    double *tree = w->spare;
    if (load_weights(job->f64, &row, tree + leaves) == 0)
        return PS_BAD_WEIGHTS;
    memset(tree + leaves + job->n, 0, (leaves - job->n) * sizeof *tree);
    for (size_t node = leaves - 1; node > 0; node--)
        tree[node] = tree[2 * node] + tree[2 * node + 1];
    for (size_t i = first; i < first + job->ids_per_row; i++) {
        if (tree[1] == 0)
            return PS_BAD_COUNT;
        /* u = 1 goes on past the rounding of the sums, to the last id that has weight. */
        double rest = job->u[i] < 1 ? job->u[i] * tree[1] : INFINITY;
        size_t node = 1;
        while (node < leaves) {
            double left = tree[2 * node];
            bool right = (tree[2 * node + 1] > 0) & !(rest < left);
            rest -= (double)right * left;
            node = 2 * node + right;
        }
        job->ids[i] = (int64_t)(node - leaves);
        for (tree[node] = 0; node /= 2;)
            tree[node] = tree[2 * node] + tree[2 * node + 1];
    }
    return PS_OK;
}

int ps_cdf(ps_array weights, ps_array out, ps_array ids) {
    return run_weights_job(
        (weights_job){draw_from_row, weights, .batch = batch_of(&weights, 1), .cdf = out.data},
        &ids);
}

int ps_categorical(ps_array weights, ps_array u, int replace, ps_array ids) {
    weights_job job = {
        replace ? draw_from_row : draw_without_replacement, weights, .batch = batch_of(&weights, 1),
        .spare_size = replace ? 0 : 2 * leaves_for(axis_size(&weights, -1)), .u = u.data};
    return run_weights_job(job, &ids);
}
