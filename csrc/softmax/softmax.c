/* Plans a job of the softmax family, and runs it on a team. */
#include "runtime/parallel.h"
#include "softmax/job.h"

#define NANOSECONDS_PER_ELEMENT 0.35

static softmax_workspace lay_out(const softmax_job *job, arena *a) {
    size_t size = element_size(job), chunks = size_product(job->strip_rows, job->chunks);
    size_t lines = job->in_lanes  ? job->elements.count
                   : job->streams ? chunks + 1
                                  : job->strip_rows;
    size_t buffer = lines * job->pitch;
    softmax_workspace w;
    w.values = arena_take(a, buffer, size);
    w.biases = arena_take(a, job->arrays[WHERE].dtype ? buffer : 0, size);
    w.chunk_sums = arena_take(a, chunks, sizeof(exp_sums));
    w.chunk_weights = arena_take(a, chunks, sizeof(double));
    w.deferred = arena_take(a, job->streams ? chunks + 1 : 0, sizeof(deferred_write));
    w.row_sums = arena_take(a, job->strip_rows, sizeof(exp_sums));
    w.best = arena_take(a, job->result == AT_TOP ? axis_size(&job->arrays[OUT], -1) : 0,
                        sizeof(ranked_token));
    return w;
}

static softmax_workspace workspace_of(const softmax_job *job, const team *t, size_t worker) {
    arena scratch = team_scratch(t, worker);
    return lay_out(job, &scratch);
}

static void run_strips(const void *context, size_t first, size_t end, arena scratch) {
    const softmax_job *job = context;
    softmax_workspace w = lay_out(job, &scratch);
    for (size_t index = first; index < end; index++) {
        strip s;
        find_strip(job, index, &s);
        run_strip(job, &s, &w);
    }
    if (job->streams)
        job->kernels->fence();
}

static void deal_out_strips(const softmax_job *job, const team *t, double strip_time) {
    for (size_t worker = 0; job->streams && worker < t->workers; worker++) {
        softmax_workspace w = workspace_of(job, t, worker);
        start_stream(job, &w);
    }
    team_for(t, run_strips, job, job->strips, strip_time * (double)job->strips);
    for (size_t worker = 0; job->streams && worker < t->workers; worker++) {
        softmax_workspace w = workspace_of(job, t, worker);
        finish_stream(job, &w);
    }
}

/* One pass over a strip whose chunks the workers share. The sums are in the first's workspace. */
typedef struct {
    const softmax_job *job;
    const strip *strip;
    const softmax_workspace *first;
    void (*run)(const softmax_job *, const strip *, size_t, size_t, const softmax_workspace *);
} shared_pass;

static void run_chunks(const void *context, size_t first, size_t end, arena scratch) {
    const shared_pass *pass = context;
    softmax_workspace own = lay_out(pass->job, &scratch), w = *pass->first;
    w.values = own.values;
    w.biases = own.biases;
    pass->run(pass->job, pass->strip, first, end, &w);
}

static void share_each_strip(const softmax_job *job, const team *t, double strip_time) {
    softmax_workspace w = workspace_of(job, t, 0);
    for (size_t index = 0; index < job->strips; index++) {
        strip s;
        find_strip(job, index, &s);
        team_for(t, run_chunks, &(shared_pass){job, &s, &w, sum_chunks}, job->chunks, strip_time);
        merge_rows(job, &s, &w);
        if (job->result == EVERY_ELEMENT)
            team_for(t, run_chunks, &(shared_pass){job, &s, &w, write_chunks}, job->chunks,
                     strip_time);
        else
            write_row_results(job, &s, &w);
    }
}

static int run(ps_softmax_op op, result_kind result, const ps_array arrays[OPERANDS], uint64_t axes,
               double divisor) {
    if (batch_of(&arrays[OUT], 0).count == 0)
        return PS_OK;
    const kernel_table *table = current_kernels();
    /* Without FMA, dividing by a temperature would cost float one rounding too many. */
    bool in_double = arrays[X].dtype == PS_F64 || divisor < LEAST_FLOAT_TEMPERATURE ||
                     (divisor != 1 && !table->fused_fma);
    softmax_job job; /* Large, and not worth zeroing for a tiny array. */
    job.op = op;
    job.result = result;
    memcpy(job.arrays, arrays, sizeof job.arrays);
    job.kernels = in_double ? table->f64 : table->f32;
    plan_strips(&job, axes);

    double strip_time = NANOSECONDS_PER_ELEMENT * (double)(job.strip_rows * job.elements.count);
    /* Sharing a strip wakes the threads twice, and the second pass is short. */
    size_t sharers = workers_for(job.chunks, strip_time / 2);
    bool share = !job.streams && sharers > 1 && job.strips < 2 * sharers && job.strips != sharers;
    arena measured = {0};
    lay_out(&job, &measured);
    team t = {.workers = share ? sharers : workers_for(job.strips, strip_time * (double)job.strips),
              .bytes_each = measured.used,
              .mode = op == PS_SOFTMAX && !in_double ? FP_FLUSH : FP_IEEE};
    if (!team_start(&t))
        return PS_NO_MEMORY;
    job.temperature = make_temperature(divisor);
    (share ? share_each_strip : deal_out_strips)(&job, &t, strip_time);
    team_finish(&t);
    return PS_OK;
}

int ps_softmax(int op, ps_array x, uint64_t axes, double divisor, ps_array where, ps_array out) {
    result_kind result = op == PS_SOFTMAX || op == PS_LOG_SOFTMAX ? EVERY_ELEMENT : PER_ROW;
    return run(op, result, (ps_array[OPERANDS]){[X] = x, [WHERE] = where, [OUT] = out}, axes,
               divisor);
}

int ps_token_logprobs(ps_array logits, ps_array targets, double divisor, ps_array where,
                      ps_array out) {
    ps_array arrays[OPERANDS] = {[X] = logits, [WHERE] = where, [OUT] = out, [IDS] = targets};
    return run(PS_LOGSUMEXP, AT_TARGET, arrays, 1, divisor);
}

int ps_top_logprobs(ps_array logits, double divisor, ps_array where, ps_array out, ps_array ids) {
    ps_array arrays[OPERANDS] = {[X] = logits, [WHERE] = where, [OUT] = out, [IDS] = ids};
    return run(PS_LOGSUMEXP, AT_TOP, arrays, 1, divisor);
}
