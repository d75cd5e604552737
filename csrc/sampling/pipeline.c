/* Runs the stages on a row, and on each row of a batch that has no history. */
#include "runtime/fp_mode.h"
#include "runtime/pool.h"
#include "sampling/rows.h"
#include "sampling/stages.h"

static bool is_on(const recipe *r, size_t place) {
    return r->settings[r->order[place]] != stages[r->order[place]].off;
}

/* Returns the chance that the stages run as they just did. */
static double run_stages(candidates *c, const recipe *r, bool take_chances) {
    double chance = 1;
    size_t end = r->order_length;
    while (end && !is_on(r, end - 1))
        end--;
    for (size_t i = 0; i < end; i++) {
        const stage *s = &stages[r->order[i]];
        double setting = r->settings[r->order[i]];
        if (!is_on(r, i) || (s->by_chance && !take_chances))
            continue;
        c->at_last_stage = i + 1 == end;
        size_t edits = c->edits;
        s->apply(c, setting, r->settings);
        if (s->by_chance && c->edits != edits)
            chance = setting;
    }
    return chance;
}

void write_probabilities(candidates *c, float *probs) {
    memset(probs, 0, c->vocabulary * sizeof(float));
    add_probabilities(c, 1, probs);
}

static ps_status start(candidates *c, const row_view *logits, const row_view *allowed,
                       adjuster *adjust, void *context) {
    load_row(c, logits, allowed);
    if (adjust)
        adjust(context, c);
    return check_row(c);
}

ps_status run_pipeline(candidates *c, const kernel_table *table, const recipe *r,
                       const row_view *logits, const row_view *allowed, adjuster *adjust,
                       void *context) {
    c->real = table->f32;
    c->kernels = table->sampling;
    ps_status status = start(c, logits, allowed, adjust, context);
    if (status != PS_OK)
        return status;
    double chance = run_stages(c, r, true);
    if (!(chance > 0 && chance < 1))
        return PS_OK;

    memset(c->mixture, 0, c->vocabulary * sizeof(float));
    add_probabilities(c, chance, c->mixture);
    if ((status = start(c, logits, allowed, adjust, context)) != PS_OK)
        return status;
    run_stages(c, r, false);
    add_probabilities(c, 1 - chance, c->mixture);
    c->count = c->vocabulary;
    c->ids = NULL;
    c->weights = c->mixture;
    c->summed = false;
    return PS_OK;
}

typedef struct {
    ps_array logits, settings, allowed;
    const double *u;
    int64_t *ids;
    float *probs;
    const kernel_table *table;
    batch_shape batch;
    size_t vocabulary, draws, per_task;
    scratch memory;
} batch_job;

static void sample_rows(const void *context, size_t task, size_t seat) {
    const batch_job *job = context;
    arena a = scratch_of_seat(&job->memory, seat);
    candidates c;
    lay_out_candidates(&c, job->vocabulary, &a);
    recipe r = {.order = {PS_TEMPERATURE, PS_TOP_K, PS_TOP_P, PS_MIN_P}, .order_length = 4};

    size_t end = min_size((task + 1) * job->per_task, job->batch.count);
    for (size_t row = task * job->per_task; row < end; row++) {
        row_view logits = batch_row(&job->batch, row, &job->logits);
        row_view allowed = batch_row(&job->batch, row, &job->allowed);
        row_view settings = batch_row(&job->batch, row, &job->settings);
        for (size_t i = 0; i < r.order_length; i++)
            r.settings[i] = real_at(&settings, i);
        size_t first = row * job->draws;
        job->ids[first] = run_pipeline(&c, job->table, &r, &logits, &allowed, NULL, NULL);
        if (job->ids[first] != PS_OK)
            continue;
        if (job->probs)
            write_probabilities(&c, job->probs + row * job->vocabulary);
        for (size_t i = first; job->u && i < first + job->draws; i++)
            job->ids[i] = draw(&c, job->u[i]);
    }
}

int ps_sample(ps_array logits, ps_array settings, ps_array allowed, ps_array u, ps_array ids,
              ps_array probs) {
    batch_job job = {logits,
                     settings,
                     allowed,
                     u.data,
                     ids.data,
                     probs.data,
                     current_kernels(),
                     batch_of(&logits, 1),
                     axis_size(&logits, -1),
                     0,
                     0,
                     {0}};
    size_t results = batch_of(&ids, 0).count;
    if (results == 0)
        return PS_OK;
    job.draws = results / job.batch.count;

    candidates c;
    arena measured = {0};
    lay_out_candidates(&c, job.vocabulary, &measured);
    uint64_t callers_mode = fp_mode_enter(FP_IEEE);
    double row_time = sampling_nanoseconds(job.vocabulary);
    job.per_task = pool_items_per_task(row_time);
    size_t tasks = ceil_div(job.batch.count, job.per_task);
    size_t seats = pool_seats(tasks, row_time * (double)job.batch.count);
    bool allocated = scratch_allocate(&job.memory, &measured, seats);
    if (allocated)
        pool_run(sample_rows, &job, tasks, seats);
    fp_mode_set(callers_mode);
    scratch_free(&job.memory);
    return allocated ? first_failure(job.ids, results, job.draws) : PS_NO_MEMORY;
}
