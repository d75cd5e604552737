/* Drives the softmax family. A long row takes two passes: the first sums each block against the
 * block's own maximum, and once those sums are merged, the second writes the results. */
#include "runtime/arena.h"
#include "runtime/fp_mode.h"
#include "runtime/pool.h"
#include "softmax/job.h"

#define NANOSECONDS_PER_ELEMENT 0.35

/* Where a row's results go: the caller's array, or the buffer. */
static void *destination(const softmax_job *job, const strip *s, size_t row, size_t block,
                         const softmax_workspace *w) {
    return job->direct_out ? output_block(job, s, row, block)
                           : w->values + row * job->pitch * element_size(job);
}

static void sum_block(const softmax_job *job, const strip *s, size_t block,
                      const softmax_workspace *w) {
    const real_kernels *k = job->kernels;
    exp_mode mode = job->op == PS_SOFTMAX   ? EXP_STORE
                    : job->op == PS_ENTROPY ? EXP_MOMENT
                                            : EXP_SUM;
    size_t n = block_length(job, block);
    matrix x = load_elements(job, s, block * BLOCK, n, w);
    exp_sums *sums = w->block_sums + block;
    for (size_t row = 0; row < s->rows; row++)
        sums[row * job->blocks].max = k->max(matrix_row(&x, row), n);
    for (size_t row = 0; row < s->rows; row++, sums += job->blocks) {
        const char *values = matrix_row(&x, row), *ahead = values + s->rows * n * element_size(job);
        if (job->streams)
            *sums = sum_while_streaming(job, values, sums->max, row, block, w);
        else
            *sums =
                k->exp_sum(mode, values, n, sums->max, &job->temperature,
                           mode == EXP_STORE ? destination(job, s, row, block, w) : NULL, ahead);
    }
}

static exp_sums merge_blocks(const softmax_job *job, const exp_sums *blocks) {
    const exp_sums *top = blocks, *end = blocks + job->blocks;
    for (const exp_sums *block = blocks; block < end; block++)
        top = block->max > top->max ? block : top;
    exp_sums row = *top;
    for (const exp_sums *block = blocks; block < end; block++) {
        if (block == top)
            continue;
        double d = tempered(block->max, top->max, &job->temperature), weight = exp(d);
        double sum = block->high + block->low;
        row.low += weight * sum;
        row.moment += weight == 0 ? 0 : weight * (block->moment + d * sum);
    }
    return row;
}

static void merge_rows(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    for (size_t row = 0; row < s->rows; row++)
        w->row_sums[row] = merge_blocks(job, w->block_sums + row * job->blocks);
}

static void write_softmax_block(const softmax_job *job, const strip *s, size_t block,
                                const softmax_workspace *w) {
    if (!job->direct_out && job->blocks > 1)
        sum_block(job, s, block, w); /* Other blocks have used the buffer since. */
    for (size_t row = 0; row < s->rows; row++) {
        const exp_sums *sums = &w->row_sums[row];
        double sum = sums->high + sums->low, max = w->block_sums[row * job->blocks + block].max;
        double weight = max == sums->max ? 1 : exp(tempered(max, sums->max, &job->temperature));
        double factor = sum == 0 ? 0 : weight / sum;
        if (job->streams)
            defer_write(job, s, row, block, factor, w);
        else
            job->kernels->scale(destination(job, s, row, block, w), block_length(job, block),
                                factor);
    }
}

static void write_log_block(const softmax_job *job, const strip *s, size_t block,
                            const softmax_workspace *w) {
    size_t n = block_length(job, block);
    bool still_loaded = job->blocks == 1;
    matrix x = load_elements(job, s, block * BLOCK, still_loaded ? 0 : n, w);
    for (size_t row = 0; row < s->rows; row++)
        job->kernels->log_probs(matrix_row(&x, row), n, w->row_sums[row].max, &job->temperature,
                                log_of_sum(&w->row_sums[row]), destination(job, s, row, block, w));
}

static void write_block(const softmax_job *job, const strip *s, size_t block,
                        const softmax_workspace *w) {
    (job->op == PS_SOFTMAX ? write_softmax_block : write_log_block)(job, s, block, w);
    store_elements(job, s, block * BLOCK, block_length(job, block), w);
}

static void run_short_rows(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    const real_kernels *k = job->kernels;
    size_t n = job->elements.count;
    matrix x = load_elements(job, s, 0, n, w);
    if (job->in_lanes)
        k->short_rows(job->op, w->values, job->pitch, s->rows, n, &job->temperature, w->row_sums);
    else
        for (size_t row = 0; row < s->rows; row++)
            k->short_row(job->op, matrix_row(&x, row), n, &job->temperature,
                         destination(job, s, row, 0, w), &w->row_sums[row]);
    if (job->result == EVERY_ELEMENT)
        store_elements(job, s, 0, n, w);
}

static void run_strip(const softmax_job *job, const strip *s, const softmax_workspace *w) {
    if (has_short_rows(job)) {
        run_short_rows(job, s, w);
    } else if (needs_sums(job, s)) {
        for (size_t block = 0; block < job->blocks; block++)
            sum_block(job, s, block, w);
        merge_rows(job, s, w);
        /* Backwards, to begin with what is still in the cache. */
        for (size_t block = job->blocks; job->result == EVERY_ELEMENT && block-- > 0;)
            write_block(job, s, block, w);
    }
    if (job->result != EVERY_ELEMENT)
        write_row_results(job, s, w);
}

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
    void (*pass)(const softmax_job *, const strip *, size_t, const softmax_workspace *);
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
    w.row_sums = first.row_sums;
    size_t end = min_size((task + 1) * tasks->per_task, tasks->job->blocks);
    for (size_t block = task * tasks->per_task; block < end; block++)
        tasks->pass(tasks->job, tasks->shared, block, &w);
}

static void share_each_strip(task_list *tasks, size_t seats) {
    const softmax_job *job = tasks->job;
    softmax_workspace w = workspace_of(tasks, 0);
    size_t count = ceil_div(job->blocks, tasks->per_task);
    for (size_t index = 0; index < job->strips; index++) {
        strip s;
        find_strip(job, index, &s);
        tasks->shared = &s;
        tasks->pass = sum_block;
        pool_run(blocks_task, tasks, count, seats);
        merge_rows(job, &s, &w);
        tasks->pass = write_block;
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
