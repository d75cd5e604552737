/* Chooses each sequence's path, and cuts its work into tasks. */
#include "attention/job.h"

#include "attention/cuts.h"
#include "attention/panel.h"

static const attention_path *choose_path(const attention_job *job, const sequence_plan *plan) {
    static const attention_path *const paths[] = {&weights_path, &amx_path, &integer_array_path,
                                                  &prefill_path};
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++)
        if (paths[i]->is_best(job, plan))
            return paths[i];
    return &decode_path;
}

/* A rough time: each key of each KV head is read, and then there is arithmetic for each row. */
static double estimate_time(const attention_job *job, const sequence_plan *plan) {
    const kv_source *source = job->source;
    double keys = (double)min_size(plan->keys, keys_in_window(job, plan) + plan->queries);
    double numbers = (keys + 16) * (double)(source->key_dim + source->value_dim + 16);
    return (double)source->kv_heads * numbers * (0.08 + 0.025 * (double)plan->rows);
}

/* Where memory is the limit and heads share its pages, a task takes several heads through each
 * tile, so that it reads in address order. */
static size_t heads_together(const attention_job *job, const sequence_plan *plan) {
    size_t kv_heads = job->source->kv_heads, threads = threads_allowed();
    if (!job->source->interleaved || plan->path != &decode_path)
        return 1;
    size_t most = (size_t)clamp((int64_t)(BYTES_TOGETHER / max_size(job->source->head_bytes, 1)), 1,
                                MAX_HEADS_TOGETHER);
    size_t groups = ceil_div(threads, job->batch.count * plan->splits);
    return ceil_div(kv_heads, max_size(groups, ceil_div(kv_heads, most)));
}

static void cut(const attention_job *job, sequence_plan *plan) {
    plan->rows = plan->queries * job->group;
    if (!plan->rows)
        return;
    plan->path = plan->path ? plan->path : choose_path(job, plan);
    plan->path->cut(job, plan);
    plan->panels = ceil_div(plan->rows, plan->panel_rows);
    plan->panel_tasks =
        plan->panel_tasks ? min_size(plan->panel_tasks, plan->panels) : plan->panels;
    plan->splits = plan->keys > plan->split_keys
                       ? ceil_div(plan->keys, plan->split_keys) - plan->first_split
                       : 1;
    plan->heads_together = heads_together(job, plan);
    plan->tasks =
        ceil_div(job->source->kv_heads, plan->heads_together) * plan->panel_tasks * plan->splits;
    plan->nanoseconds = estimate_time(job, plan);
}

ps_status plan_sequences(const attention_job *job, sequence_plan *plans) {
    const ps_array *q_lengths = &job->options->q_lengths;
    const sequence_plan none = {0}, *before = &none;
    for (size_t i = 0; i < job->batch.count; before = &plans[i++]) {
        sequence_plan *plan = &plans[i];
        *plan = (sequence_plan){.sequence = i,
                                .queries = axis_size(&job->q, -2),
                                .left = job->options->left,
                                .precision = job->options->precision};
        if (q_lengths->dtype) {
            int64_t queries = per_sequence(job, q_lengths, i);
            plan->first_query = before->first_query + before->queries;
            if ((uint64_t)queries > plan->queries - plan->first_query)
                return PS_BAD_COUNT;
            plan->queries = (size_t)queries;
        }
        ps_status status = job->source->measure(job, before, plan);
        if (status != PS_OK)
            return status;
        cut(job, plan);
    }
    return PS_OK;
}
