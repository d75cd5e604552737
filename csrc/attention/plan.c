/* Chooses each sequence's path, and cuts its work into tasks. */
#include "attention/float_paths.h"
#include "runtime/threads.h"

int64_t per_sequence(const attention_job *job, const ps_array *a, size_t sequence) {
    return clamp(read_integer(a->dtype, batch_item(&job->batch, sequence, a, 0)), -FAR, FAR);
}

/* Prefill is the faster for each row, but pays for packing and for whole blocks, of which a half
 * empty one costs two thirds. Decode pays for whole vectors, and for a sum across their lanes. */
static bool prefill_is_faster(const attention_job *job, size_t rows) {
    size_t lanes = job->table->attention->lanes, block = job->table->attention->prefill_rows;
    size_t key_dim = job->source->key_dim, value_dim = job->source->value_dim;
    size_t paid = round_up(rows, block), packing = 3;
    paid -= paid - rows >= block / 2 ? block / 3 : 0;
    size_t decode = rows * (round_up(key_dim, lanes) + round_up(value_dim, lanes) + lanes);
    return 3 * (paid + packing) * (key_dim + value_dim) < 4 * decode;
}

static const attention_path *choose_path(const attention_job *job, size_t rows) {
    if (job->weights_only)
        return &weights_path;
    return rows > MAX_BLOCK_ROWS || prefill_is_faster(job, rows) ? &prefill_path : &decode_path;
}

void cut_panels(const attention_job *job, sequence_plan *plan, size_t block_rows) {
    /* A panel's queries and accumulator should stay in the L2 cache, and share each tile widely. */
    enum { PANEL_BYTES = 256 << 10, LEAST_ROWS = 64, MOST_ROWS = 256 };
    size_t row_bytes = max_size(job->source->key_dim + job->source->value_dim, 1) * sizeof(float);
    size_t most = (size_t)clamp((int64_t)(PANEL_BYTES / row_bytes), LEAST_ROWS, MOST_ROWS);
    plan->block_rows = block_rows;
    plan->panel_rows = round_up(ceil_div(plan->rows, ceil_div(plan->rows, most)), plan->block_rows);
}

/* With one panel to a head there may be too few tasks, so a long sequence is split. */
size_t split_keys(const sequence_plan *plan) {
    enum { MOST_SPLITS = 32, LEAST_KEYS = 1024, KEYS_PER_ROW = 32 };
    size_t splits =
        min_size(plan->keys / max_size(LEAST_KEYS, KEYS_PER_ROW * plan->rows), MOST_SPLITS);
    if (plan->rows > plan->panel_rows || splits < 2)
        return SIZE_MAX;
    return round_up(ceil_div(plan->keys, splits), KEY_TILE);
}

/* A rough time: each key of each KV head is read, and then there is arithmetic for each row. */
static double estimate_time(const attention_job *job, const sequence_plan *plan) {
    const kv_source *source = job->source;
    double keys = (double)plan->keys, rows = (double)plan->rows;
    int64_t left = plan->left, right = job->options->right;
    double in_window = (double)left + (double)right + (double)plan->queries;
    if (left >= 0 && right >= 0 && in_window < keys)
        keys = in_window;
    double numbers = (keys + 16) * (double)(source->key_dim + source->value_dim + 16);
    return (double)source->kv_heads * numbers * (0.08 + 0.025 * rows);
}

/* Where memory is the limit and heads share its pages, a task takes several heads through each
 * tile, so that it reads in address order. */
static size_t heads_together(const attention_job *job, const sequence_plan *plan) {
    enum { TOKEN_BYTES = 2 * MEMORY_PAGE }; /* a page of K and one of V */
    size_t kv_heads = job->source->kv_heads, threads = threads_allowed();
    if (!job->source->interleaved || plan->path != &decode_path)
        return 1;
    size_t most = (size_t)clamp((int64_t)(TOKEN_BYTES / max_size(job->source->head_bytes, 1)), 1,
                                MAX_HEADS_TOGETHER);
    size_t groups = ceil_div(threads, job->batch.count * plan->splits);
    return ceil_div(kv_heads, max_size(groups, ceil_div(kv_heads, most)));
}

static void cut(const attention_job *job, sequence_plan *plan) {
    plan->rows = plan->queries * job->group;
    if (!plan->rows)
        return;
    plan->path = plan->path ? plan->path : choose_path(job, plan->rows);
    plan->path->cut(job, plan);
    plan->panels = ceil_div(plan->rows, plan->panel_rows);
    plan->splits = plan->keys > plan->split_keys
                       ? ceil_div(plan->keys, plan->split_keys) - plan->first_split
                       : 1;
    plan->heads_together = heads_together(job, plan);
    plan->tasks =
        ceil_div(job->source->kv_heads, plan->heads_together) * plan->panels * plan->splits;
    plan->nanoseconds = estimate_time(job, plan);
}

ps_status plan_sequences(const attention_job *job, sequence_plan *plans) {
    const ps_array *q_lengths = &job->options->q_lengths;
    const sequence_plan none = {0}, *before = &none;
    for (size_t i = 0; i < job->batch.count; before = &plans[i++]) {
        sequence_plan *plan = &plans[i];
        *plan = (sequence_plan){
            .sequence = i, .queries = axis_size(&job->q, -2), .left = job->options->left};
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
