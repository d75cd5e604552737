/* Merges the results of the same queries over different keys. */
#include "attention/job.h"
#include "runtime/parallel.h"

typedef struct {
    const real_kernels *real;
    ps_array outputs, lses, out, lse;
    batch_shape rows;
    size_t dim;
} merge_job;

/* A part that saw no key has a log-sum-exp of -inf, or in flash-attn of +inf. */
static double part_lse(const row_view *lses, size_t part) {
    return real_at(lses, part) == INFINITY ? -INFINITY : real_at(lses, part);
}

static void merge_row(const merge_job *job, size_t row, float *part, float *merged) {
    /* The first axis, of the parts, lies outside the rows. */
    const ps_array *all = &job->outputs;
    matrix outputs = {batch_item(&job->rows, row, all, 1), all->dtype, all->strides[0],
                      axis_stride(all, -1), NULL};
    row_view lses = {batch_item(&job->rows, row, &job->lses, 0), job->lses.dtype,
                     job->lses.strides[0], (size_t)job->lses.shape[0]};
    double max = -INFINITY, sum = 0;
    for (size_t i = 0; i < lses.length; i++)
        max = part_lse(&lses, i) > max ? part_lse(&lses, i) : max;
    for (size_t i = 0; i < lses.length; i++)
        sum += weight_of(part_lse(&lses, i), max);
    write_real(PS_F32, batch_item(&job->rows, row, &job->lse, 0),
               sum == 0 ? -INFINITY : max + log(sum));

    memset(merged, 0, job->dim * sizeof(float));
    for (size_t i = 0; i < lses.length; i++) {
        if (part_lse(&lses, i) == -INFINITY)
            continue; /* Its output may hold anything. */
        float share = (float)(weight_of(part_lse(&lses, i), max) / sum);
        matrix output = submatrix(&outputs, i, 0);
        job->real->read(&output, 1, job->dim, part, 0);
        for (size_t j = 0; j < job->dim; j++)
            merged[j] += share * part[j];
    }
    matrix to = {batch_item(&job->rows, row, &job->out, 1), job->out.dtype, 0,
                 axis_stride(&job->out, -1), NULL};
    job->real->write(&to, 1, job->dim, merged, 0);
}

static void merge_rows(const void *context, size_t first, size_t end, arena scratch) {
    const merge_job *job = context;
    float *buffer = (float *)scratch.base;
    for (size_t row = first; row < end; row++)
        merge_row(job, row, buffer, buffer + padded_pitch(job->dim));
}

int ps_merge_attention(ps_array outputs, ps_array lses, ps_array out, ps_array lse) {
    merge_job job = {current_kernels()->f32, outputs, lses, out, lse, batch_of(&out, 1),
                     axis_size(&out, -1)};
    size_t rows = job.rows.count;
    double time = (double)rows * (double)lses.shape[0] * (30 + 0.3 * (double)job.dim);
    return parallel_for(merge_rows, &job, rows, time,
                        size_product(2 * padded_pitch(job.dim), sizeof(float)), FP_IEEE);
}
