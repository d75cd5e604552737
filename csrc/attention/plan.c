/* Measures each sequence, and gives it the path with the least estimated time. */
#include "attention/job.h"

#include "attention/visibility.h"

/* AMX comes last, so that the OS is asked for it only by work that it would do best. */
static const attention_path *const paths[PATHS] = {&weights_path,       &decode_path,
                                                   &prefill_path,       &integer_cache_path,
                                                   &integer_array_path, &amx_path};

atomic_uint traces;
static atomic_int forced_path = -1;

#define AS_TEXT(name) #name " "
const char *ps_trace_names(void) { return ALL_TRACES(AS_TEXT); }
unsigned ps_take_traces(void) { return atomic_exchange(&traces, 0); }
void ps_force_path(int name) { forced_path = name; }

static double keys_of_query(const attention_job *job, const sequence_plan *plan, size_t query) {
    return (double)length_of(window_keys_of_queries(job, plan, query, query + 1));
}

static workload workload_of(const attention_job *job, const sequence_plan *plan) {
    workload w = {.rows = (double)plan->rows,
                  .keys = (double)length_of(plan->window_keys),
                  .key_dim = job->source->key_dim,
                  .value_dim = job->source->value_dim,
                  /* AMX's twin chooses as the hardware does. */
                  .lanes = job->table->amx ? MAX_LANES : job->table->attention->lanes};
    w.keys_of_a_row = plan->queries == 1 ? w.keys
                                         : (keys_of_query(job, plan, 0) +
                                            2 * keys_of_query(job, plan, plan->queries / 2) +
                                            keys_of_query(job, plan, plan->queries - 1)) /
                                               4;
    return w;
}

static void choose_path(const attention_job *job, sequence_plan *plan) {
    workload w = workload_of(job, plan);
    int forced = forced_path;
    double least = INFINITY;
    for (size_t i = 0; i < PATHS; i++) {
        const attention_path *path = paths[i];
        if (!path->supports(job, plan))
            continue;
        double time = path->nanoseconds(job, plan, &w), rank = (int)path->name == forced ? 0 : time;
        if (rank < least && (!path->is_allowed || path->is_allowed(job))) {
            least = rank;
            plan->path = path;
            plan->nanoseconds = time * (double)job->source->kv_heads;
        }
    }
    trace(plan->path->name);
}

/* Segments are where keys may be split among threads. So with few rows they are as short as repays
 * merging them, however many threads there are. */
static size_t choose_segment_keys(const attention_job *job, const sequence_plan *plan) {
    const attention_path *path = plan->path;
    if (plan->rows > MOST_SPLIT_ROWS || path->least_segment_keys == path->most_segment_keys)
        return path->most_segment_keys;
    double segments = plan->nanoseconds / (double)job->source->kv_heads / SEGMENT_NANOSECONDS;
    size_t keys = length_of(plan->window_keys);
    size_t count = min_size(segments < MOST_SHORT_SEGMENTS ? (size_t)segments : MOST_SHORT_SEGMENTS,
                            keys / path->least_segment_keys);
    return count < 2 ? path->most_segment_keys
                     : min_size(round_up(ceil_div(keys, count), path->tile_keys),
                                path->most_segment_keys);
}

static void plan_sequence(const attention_job *job, sequence_plan *plan) {
    const ps_array *offset = &job->options->q_offset;
    plan->rows = plan->queries * job->group;
    if (!plan->rows)
        return;
    plan->position = offset->dtype ? per_sequence(job, offset, plan->sequence)
                                   : (int64_t)plan->keys - (int64_t)plan->queries;
    plan->window_keys = window_keys_of_queries(job, plan, 0, plan->queries);
    choose_path(job, plan);
    plan->block_rows = plan->path->block_rows(job, plan);
    plan->segment_keys = choose_segment_keys(job, plan);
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
        plan_sequence(job, plan);
    }
    return PS_OK;
}
