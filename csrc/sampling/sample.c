/* Samples each row of a batch, with no history. */
#include "runtime/parallel.h"
#include "sampling/rows.h"
#include "sampling/stages.h"

typedef struct {
    const kernel_table *table;
    ps_array logits;
    const ps_sampling_options *options;
    batch_shape batch;
    size_t draws;
    const double *u;
    int64_t *ids;
    float *probs;
} sample_job;

static void sample_rows(const void *context, size_t first_row, size_t end, arena scratch) {
    const sample_job *job = context;
    candidates c;
    candidates_lay_out(&c, job->table, &job->logits, &scratch);
    recipe r = default_recipe;
    for (; r.order_length < PS_ROW_STAGES; r.order_length++)
        r.order[r.order_length] = (int)r.order_length;

    for (size_t row = first_row; row < end; row++) {
        for (size_t i = 0; i < PS_ROW_STAGES; i++) {
            const ps_array *setting = &job->options->settings[i];
            if (row == first_row || setting->ndim)
                r.settings[i] = number_in(setting->dtype, batch_item(&job->batch, row, setting, 0));
        }
        logits_source source = {batch_row(&job->batch, row, &job->logits),
                                batch_row(&job->batch, row, &job->options->allowed), NULL};
        distribution d;
        size_t first = row * job->draws;
        if ((job->ids[first] = run_pipeline(&c, &r, &source, &d)) != PS_OK)
            continue;
        if (job->probs)
            distribution_write(&d, c.vocabulary, job->probs + row * c.vocabulary);
        for (size_t i = first; job->u && i < first + job->draws; i++)
            job->ids[i] = id_at(&d, distribution_draw(&d, job->u[i]));
    }
}

int ps_sample(ps_array logits, const ps_sampling_options *options, ps_array u, ps_array ids,
              ps_array probs) {
    sample_job job = {.table = current_kernels(),
                      .logits = logits,
                      .options = options,
                      .batch = batch_of(&logits, 1),
                      .u = u.data,
                      .ids = ids.data,
                      .probs = probs.data};
    size_t results = batch_of(&ids, 0).count, rows = job.batch.count;
    if (results == 0)
        return PS_OK;
    job.draws = results / rows;
    candidates c;
    arena measured = {0};
    candidates_lay_out(&c, job.table, &logits, &measured);
    ps_status status = parallel_for(
        sample_rows, &job, rows, sampling_nanoseconds(rows, c.vocabulary), measured.used, FP_IEEE);
    return status == PS_OK ? first_failure(job.ids, results, job.draws) : status;
}
