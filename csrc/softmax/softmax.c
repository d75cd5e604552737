/* Plans a job of the softmax family, and runs it on a team. */
#include "runtime/parallel.h"
#include "softmax/passes.h"
#include "softmax/stream.h"
#include "softmax/strips.h"
#include "softmax/workspace.h"

static softmax_workspace workspace_of(const softmax_job *job, const team *t, size_t worker) {
    arena scratch = team_scratch(t, worker);
    return allocate_workspace(job, &scratch);
}

static void run_strips(const void *context, size_t first, size_t end, arena scratch) {
    const softmax_job *job = context;
    softmax_workspace w = allocate_workspace(job, &scratch);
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

/* With too few strips to go round, the workers share the chunks of all. Then each strip's sums lie
 * in the team's memory. */
typedef struct {
    const softmax_job *job;
    arena sums;
    size_t bytes_of_strip;
    chunk_pass *run;
} shared_pass;

static softmax_workspace open_strip(const shared_pass *pass, size_t index, arena scratch,
                                    strip *s) {
    softmax_workspace w = allocate_workspace(pass->job, &scratch);
    allocate_sums(pass->job, &w, &(arena){pass->sums.base, index * pass->bytes_of_strip});
    find_strip(pass->job, index, s);
    return w;
}

static void run_chunks(const void *context, size_t first, size_t end, arena scratch) {
    const shared_pass *pass = context;
    for (size_t chunks = pass->job->chunks, count; first < end; first += count) {
        strip s;
        softmax_workspace w = open_strip(pass, first / chunks, scratch, &s);
        count = min_size(end - first, chunks - first % chunks);
        pass->run(pass->job, &s, first % chunks, first % chunks + count, &w);
    }
}

static void merge_strips(const void *context, size_t first, size_t end, arena scratch) {
    const shared_pass *pass = context;
    for (size_t index = first; index < end; index++) {
        strip s;
        softmax_workspace w = open_strip(pass, index, scratch, &s);
        if (pass->job->result == DIVERGENCE) {
            write_divergences(pass->job, &s, &w);
            continue;
        }
        merge_rows(pass->job, &s, &w);
        if (has_row_results(pass->job))
            write_row_results(pass->job, &s, &w);
    }
}

static void share_chunks(const softmax_job *job, const team *t, double strip_time) {
    size_t chunks = job->strips * job->chunks;
    double time = strip_time * (double)job->strips;
    shared_pass pass = {job, team_shared(t), t->shared_bytes / job->strips,
                        job->result == DIVERGENCE ? diverge_chunks : sum_chunks};
    team_for(t, run_chunks, &pass, chunks, time);
    /* Looking for the top tokens may read a whole row again. */
    team_for(t, merge_strips, &pass, job->strips,
             job->result == AT_TOP ? time
                                   : NANOSECONDS_PER_SEGMENT * (double)(chunks * job->strip_rows));
    pass.run = write_chunks;
    if (job->result == EVERY_ELEMENT)
        team_for(t, run_chunks, &pass, chunks, time);
}

static ps_status run_plan(softmax_job *job) {
    double strip_time = NANOSECONDS_PER_ELEMENT *
                        (job->direct_in || job->in_lanes ? 1 : BUFFERED_SLOWDOWN) *
                        (double)(job->strip_runs * job->strip_rows * job->elements.count);
    double time = strip_time * (double)job->strips;
    /* Sharing chunks wakes the workers for both passes, so half of the time must be worth it. */
    bool can_share = job->chunks > 1 && !job->streams && job->result != WEIGHTED;
    size_t sharers = can_share ? workers_for(job->strips * job->chunks, time / 2) : 1;
    bool share = sharers > 1 && job->strips < 2 * sharers && job->strips != sharers;
    arena own = {0}, sums = {0};
    softmax_workspace measured = allocate_workspace(job, &own);
    if (share)
        allocate_sums(job, &measured, &sums);
    team t = {.workers = share ? sharers : workers_for(job->strips, time),
              .bytes_each = own.used,
              .shared_bytes = sums.used * job->strips,
              .mode = mode_of(job)};
    if (!team_start(&t))
        return PS_NO_MEMORY;
    job->temperature = make_temperature(job->temperature.value);
    (share ? share_chunks : deal_out_strips)(job, &t, strip_time);
    team_finish(&t);
    return PS_OK;
}

static size_t bytes_of(const ps_array *a) {
    return size_product(batch_of(a, 0).count, (size_t)dtype_size(a->dtype));
}

static bool output_can_hold_copy(const softmax_job *job) {
    const ps_array *x = &job->arrays[X], *out = &job->arrays[OUT];
    return job->result == EVERY_ELEMENT && out->dtype == x->dtype && out->data != x->data &&
           is_contiguous(out, false);
}

/* A row that spans several axes is summed in C order, however it lies. If that would be in short or
 * strided runs, a copy is quicker. */
static bool wants_copy(const softmax_job *job) {
    const ps_array *x = &job->arrays[X];
    bool slow = job->elements.run < LEAST_UNCOPIED_RUN ||
                job->elements.run_strides[X] != dtype_size(x->dtype);
    return slow && job->elements.count && !is_contiguous(x, false) &&
           (bytes_of(x) <= MOST_COPIED_BYTES || output_can_hold_copy(job));
}

static ps_status run_on_copy(softmax_job *job, uint64_t axes) {
    ps_array *x = &job->arrays[X], *out = &job->arrays[OUT];
    bool in_out = output_can_hold_copy(job);
    team copy = {.workers = 1, .shared_bytes = in_out ? 0 : bytes_of(x), .mode = mode_of(job)};
    if (!team_start(&copy))
        return PS_NO_MEMORY;
    intptr_t strides[MAX_AXES];
    for (intptr_t axis = x->ndim - 1, step = dtype_size(x->dtype); axis >= 0;
         step *= x->shape[axis--])
        strides[axis] = step;
    char *data = in_out ? out->data : team_shared(&copy).base;
    copy_in_c_order(x, data);
    *x = (ps_array){data, x->dtype, x->ndim, x->shape, strides};
    split_axes(job, axes);
    plan_strips(job);
    ps_status status = run_plan(job);
    team_finish(&copy);
    return status;
}

static bool has_tiny_temperature(const ps_array *all) {
    batch_shape runs = batch_of(all, 1);
    bool found = false;
    for (size_t index = 0; index < runs.count; index++) {
        row_view run = batch_row(&runs, index, all);
        for (size_t i = 0; i < run.length; i++)
            found |= real_at(&run, i) < LEAST_FLOAT_TEMPERATURE;
    }
    return found;
}

/* Rows with temperatures of their own may share the lanes, if each of them alone would get the same
 * kernels. Any temperature but 1 then stands for them in the job. */
static bool plan_lanes_of_temperatures(softmax_job *job) {
    if (job->elements.count > LONGEST_IN_LANES || has_second(job) || job->elements.ndim)
        return false;
    const ps_array *all = &job->arrays[TEMPERATURES];
    bool same = job->needs_double || (job->table->f32->fused_fma && !has_tiny_temperature(all));
    set_temperature(job, 2);
    plan_strips(job);
    if (same && job->in_lanes)
        return true;
    set_temperature(job, DBL_MIN);
    return false;
}

static int run(ps_softmax_op op, result_kind result, ps_array x, const ps_softmax_options *options,
               ps_array out, ps_array extra, const walk *targets) {
    if (batch_of(&out, 0).count == 0 && (!extra.dtype || batch_of(&extra, 0).count == 0))
        return PS_OK;
    softmax_job job; /* Large, and not worth zeroing for a tiny array. */
    job.op = op;
    job.result = result;
    job.arrays[X] = x;
    job.arrays[WHERE] = options->where;
    job.arrays[SECOND] = options->second;
    job.arrays[OUT] = out;
    job.arrays[EXTRA] = extra;
    job.arrays[TEMPERATURES] = options->temperatures;
    job.targets = targets;
    job.table = current_kernels();
    job.needs_double = options->in_double || x.dtype == PS_F64 || options->second.dtype;
    bool each_its_own = options->temperatures.dtype;
    set_temperature(&job, each_its_own ? DBL_MIN : options->temperature);
    atomic_bool out_of_memory = false;
    job.out_of_memory = &out_of_memory;

    ps_status status;
    split_axes(&job, options->axes);
    if (job.elements.ndim && !each_its_own && wants_copy(&job)) {
        status = run_on_copy(&job, options->axes);
    } else if (each_its_own && !options->lengths.dtype && plan_lanes_of_temperatures(&job)) {
        status = run_plan(&job);
    } else {
        plan_strips(&job);
        status = options->lengths.dtype || each_its_own
                     ? run_segments(&job, options->axes, &options->lengths)
                     : run_plan(&job);
    }
    return atomic_load(&out_of_memory) ? PS_NO_MEMORY : status;
}

int ps_softmax(int op, ps_array x, const ps_softmax_options *options, ps_array out,
               ps_array extra) {
    result_kind result = is_softmax(op) || op == PS_LOG_SOFTMAX ? EVERY_ELEMENT
                         : op == PS_KL_DIVERGENCE               ? DIVERGENCE
                         : options->second.dtype                ? WEIGHTED
                                                                : PER_ROW;
    return run(op, result, x, options, out, extra, NULL);
}

int ps_token_logprobs(ps_array logits, ps_array targets, const ps_softmax_options *options,
                      ps_array out) {
    walk of_one_row;
    walk_start(&of_one_row);
    for (int axis = 0; axis < out.ndim; axis++)
        if (logits.shape[axis] == 1)
            walk_add_axis(
                &of_one_row, (size_t)out.shape[axis],
                (ptrdiff_t[OPERANDS]){[OUT] = out.strides[axis], [EXTRA] = targets.strides[axis]});
    return run(PS_LOGSUMEXP, AT_TARGET, logits, options, out, targets, &of_one_row);
}

int ps_top_logprobs(ps_array logits, const ps_softmax_options *options, ps_array out,
                    ps_array ids) {
    return run(PS_LOGSUMEXP, AT_TOP, logits, options, out, ids, NULL);
}
