#include "attention/plan.h"

#include "attention/paths.h"
#include "runtime/threads.h"

/* The most keys that one query can see. */
static size_t keys_in_window(const attention_job *job, const sequence_plan *plan) {
    int64_t left = plan->left, right = job->options->right;
    bool narrower = left >= 0 && right >= 0 && (uint64_t)left + (uint64_t)right < plan->keys;
    return narrower ? (size_t)(left + right + 1) : plan->keys;
}

/* Compares the two float paths' times for one head, counted in multiplications of one lane.
 *
 * Prefill works on whole blocks of rows, of which a half empty one costs two thirds, and it packs
 * each tile. Decode works on whole vectors along the head, and adds up the lanes of each score and,
 * for each tile, those of each row's softmax. */
static bool prefill_is_faster(const attention_job *job, const sequence_plan *plan) {
    size_t lanes = job->table->attention->lanes, block = job->table->attention->prefill_rows;
    size_t key_dim = job->source->key_dim, value_dim = job->source->value_dim;
    size_t paid = round_up(plan->rows, block), keys = keys_in_window(job, plan);
    paid -= paid - plan->rows >= block / 2 ? block / 3 : 0;
    double dims = (double)(key_dim + value_dim), vector = (double)lanes;
    double whole_dims = (double)(round_up(key_dim, lanes) + round_up(value_dim, lanes));
    double prefill = (double)keys * ((double)paid * (dims + EXP_COST) + PACKING_ROWS * dims) +
                     PREFILL_SETUP * vector;
    double decode_row =
        (double)keys * (DECODE_SLOWDOWN * whole_dims + EXP_COST + LANE_SUM_COST * vector) +
        (double)ceil_div(keys, KEY_TILE) * DECODE_TILE_COST * vector;
    return prefill < (double)plan->rows * decode_row;
}

/* Rounding a query or a key takes as long as many of its products, so it must have enough. */
static bool rounding_pays(const attention_job *job, const sequence_plan *plan) {
    double keys = (double)keys_in_window(job, plan), queries = (double)plan->queries;
    bool is_triangle = job->options->right >= 0 && keys == (double)plan->keys;
    double keys_of_a_row = is_triangle ? keys - fmin(queries, keys) / 2 : keys;
    double rows_of_a_key =
        (double)plan->rows * keys_of_a_row / fmin((double)plan->keys, keys + queries);
    double dim = (double)(job->source->key_dim + job->source->value_dim) / 2;
    double query_cost = (QUERY_ROUNDING + NARROW_QUERY_ROUNDING / dim) /
                        (job->table->integer->has_dot_products ? DOT_PRODUCT_GAIN : 1);
    return query_cost / keys_of_a_row + KEY_ROUNDING * query_cost / rows_of_a_key < 1;
}

static const attention_path *choose_path(const attention_job *job, const sequence_plan *plan) {
    if (job->weights_only)
        return &weights_path;
    if (job->options->precision != PS_FLOAT32 && rounding_pays(job, plan))
        return &integer_array_path;
    return plan->rows > MAX_BLOCK_ROWS || prefill_is_faster(job, plan) ? &prefill_path
                                                                       : &decode_path;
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
