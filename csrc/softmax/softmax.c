/* Plans a job of the softmax family, and splits it into tasks. */
#include "runtime/arena.h"
#include "runtime/fp_mode.h"
#include "runtime/pool.h"
#include "softmax/job.h"

#define NANOSECONDS_PER_ELEMENT 0.35

static softmax_workspace lay_out(const softmax_job *job, arena *a) {
    size_t size = element_size(job), blocks = size_product(job->strip_rows, job->blocks);
    size_t lines = job->in_lanes  ? job->elements.count
                   : job->streams ? blocks + 1
                                  : job->strip_rows;
    size_t buffer = lines * job->pitch;
    softmax_workspace w;
    w.values = arena_take(a, buffer, size);
    w.biases = arena_take(a, job->arrays[WHERE].dtype ? buffer : 0, size);
    w.block_sums = arena_take(a, blocks, sizeof(exp_sums));
    w.block_weights = arena_take(a, blocks, sizeof(double));
    w.deferred = arena_take(a, job->streams ? blocks + 1 : 0, sizeof(deferred_write));
    w.row_sums = arena_take(a, job->strip_rows, sizeof(exp_sums));
    w.best = arena_take(a, job->result == AT_TOP ? axis_size(&job->arrays[OUT], -1) : 0,
                        sizeof(ranked_token));
    return w;
}

/* Tasks are runs of strips or, where threads share one strip, runs of its blocks. */
typedef struct {
    const softmax_job *job;
    scratch memory;
    size_t per_task;
    const strip *shared;
    void (*pass)(const softmax_job *, const strip *, size_t, size_t, const softmax_workspace *);
} task_list;

static softmax_workspace workspace_of(const task_list *tasks, size_t seat) {
    arena a = scratch_of_seat(&tasks->memory, seat);
    return lay_out(tasks->job, &a);
}

static void strips_task(const void *context, size_t task, size_t seat) {
    const task_list *tasks = context;
    softmax_workspace w = workspace_of(tasks, seat);
    size_t end = min_size((task + 1) * tasks->per_task, tasks->job->strips);
    for (size_t index = task * tasks->per_task; index < end; index++) {
        strip s;
        find_strip(tasks->job, index, &s);
        run_strip(tasks->job, &s, &w);
    }
    if (tasks->job->streams)
        tasks->job->kernels->fence();
}

static void blocks_task(const void *context, size_t task, size_t seat) {
    const task_list *tasks = context;
    softmax_workspace w = workspace_of(tasks, seat), first = workspace_of(tasks, 0);
    w.block_sums = first.block_sums;
    w.block_weights = first.block_weights;
    w.row_sums = first.row_sums;
    size_t end = min_size((task + 1) * tasks->per_task, tasks->job->blocks);
    tasks->pass(tasks->job, tasks->shared, task * tasks->per_task, end, &w);
}

static void share_each_strip(task_list *tasks, size_t seats) {
    const softmax_job *job = tasks->job;
    softmax_workspace w = workspace_of(tasks, 0);
    size_t count = ceil_div(job->blocks, tasks->per_task);
    for (size_t index = 0; index < job->strips; index++) {
        strip s;
        find_strip(job, index, &s);
        tasks->shared = &s;
        tasks->pass = sum_blocks;
        pool_run(blocks_task, tasks, count, seats);
        merge_rows(job, &s, &w);
        tasks->pass = write_blocks;
        if (job->result == EVERY_ELEMENT)
            pool_run(blocks_task, tasks, count, seats);
        else
            write_row_results(job, &s, &w);
    }
    tasks->shared = NULL;
}

static void deal_out_strips(const task_list *tasks, size_t seats) {
    const softmax_job *job = tasks->job;
    for (size_t seat = 0; job->streams && seat < seats; seat++) {
        softmax_workspace w = workspace_of(tasks, seat);
        start_stream(job, &w);
    }
    pool_run(strips_task, tasks, ceil_div(job->strips, tasks->per_task), seats);
    for (size_t seat = 0; job->streams && seat < seats; seat++) {
        softmax_workspace w = workspace_of(tasks, seat);
        finish_stream(job, &w);
    }
}

static int run_tasks(const softmax_job *job) {
    double strip_time =
        NANOSECONDS_PER_ELEMENT * (double)job->strip_rows * (double)job->elements.count;
    size_t seats = pool_seats(job->strips, strip_time * (double)job->strips);
    /* Sharing a strip wakes the threads twice, and the second pass is short. */
    size_t sharers = pool_seats(job->blocks, strip_time / 2);
    bool share =
        !job->streams && sharers > 1 && job->strips < 2 * sharers && job->strips != sharers;

    arena measured = {0};
    lay_out(job, &measured);
    task_list tasks = {.job = job};
    if (!scratch_allocate(&tasks.memory, &measured, share ? sharers : seats))
        return PS_NO_MEMORY;
    if (share) {
        tasks.per_task = pool_items_per_task(strip_time / (double)job->blocks);
        share_each_strip(&tasks, sharers);
    } else {
        tasks.per_task = seats > 1 ? pool_items_per_task(strip_time) : job->strips;
        deal_out_strips(&tasks, seats);
    }
    scratch_free(&tasks.memory);
    return PS_OK;
}

static int run(ps_softmax_op op, result_kind result, const ps_array arrays[OPERANDS], uint64_t axes,
               double divisor) {
    if (batch_of(&arrays[OUT], 0).count == 0)
        return PS_OK;
    const kernel_table *table = current_kernels();
    /* Without FMA, dividing by a temperature would cost float one rounding too many. */
    bool in_double = arrays[X].dtype == PS_F64 || divisor < LEAST_FLOAT_TEMPERATURE ||
                     (divisor != 1 && !table->fused_fma);
    uint64_t callers_mode = fp_mode_enter(op == PS_SOFTMAX && !in_double ? FP_FLUSH : FP_IEEE);
    softmax_job job; /* Large, and not worth zeroing for a tiny array. */
    job.op = op;
    job.result = result;
    memcpy(job.arrays, arrays, sizeof job.arrays);
    job.temperature = make_temperature(divisor);
    job.kernels = in_double ? table->f64 : table->f32;
    plan_strips(&job, axes);
    int status = run_tasks(&job);
    fp_mode_set(callers_mode);
    return status;
}

int ps_softmax(int op, ps_array x, uint64_t axes, double divisor, ps_array where, ps_array out) {
    result_kind result = op == PS_SOFTMAX || op == PS_LOG_SOFTMAX ? EVERY_ELEMENT : PER_ROW;
    return run(op, result, (ps_array[OPERANDS]){[X] = x, [WHERE] = where, [OUT] = out}, axes,
               divisor);
}

int ps_plain_softmax(ps_array x, ps_array out) {
    return ps_softmax(PS_SOFTMAX, x, 1, 1, (ps_array){0}, out);
}

static int run_on_logits(result_kind result, ps_array logits, ps_array out, ps_array ids) {
    return run(PS_LOGSUMEXP, result, (ps_array[OPERANDS]){[X] = logits, [OUT] = out, [IDS] = ids},
               1, 1);
}

int ps_token_logprobs(ps_array logits, ps_array targets, ps_array out) {
    return run_on_logits(AT_TARGET, logits, out, targets);
}

int ps_top_logprobs(ps_array logits, ps_array out, ps_array ids) {
    return run_on_logits(AT_TOP, logits, out, ids);
}
