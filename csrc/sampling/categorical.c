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
    enum { FEW = 8 }; /* below which the kernel is not worth its call */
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
                  job->ids + first, job->shares_draws);
    return PS_OK;
}

int ps_cdf(ps_array weights, ps_array out, ps_array ids) {
    return run_weights_job(
        (weights_job){draw_from_row, weights, .batch = batch_of(&weights, 1), .cdf = out.data},
        &ids);
}

int ps_categorical(ps_array weights, ps_array u, ps_replacement how, ps_array ids) {
    weights_job job = {draw_from_row, weights, .batch = batch_of(&weights, 1), .u = u.data};
    if (how == PS_WITH_REPLACEMENT) {
        job.shares_draws =
            should_share_draws(job.batch.count, axis_size(&weights, -1),
                               batch_of(&ids, 0).count / max_size(job.batch.count, 1));
    } else {
        job.run_row = draw_without_replacement;
        job.spare_size = room_without_replacement(axis_size(&weights, -1));
        job.in_any_way = how == PS_IN_ANY_WAY;
    }
    return run_weights_job(job, &ids);
}
