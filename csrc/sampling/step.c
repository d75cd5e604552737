/* The steps of samplers. A step changes nothing until it has succeeded for every row. */
#include "runtime/parallel.h"
#include "sampling/gumbel.h"
#include "sampling/rows.h"
#include "sampling/sampler.h"
#include "sampling/stages.h"

typedef struct {
    const kernel_table *table;
    ps_sampler *const *samplers;
    ps_array logits, allowed;
    batch_shape batch;
    const double *u;
    int64_t *ids;
    row_view probs; /* Only find these. */
    bool as_logs;
    size_t longest_history;
} step_job;

typedef struct {
    candidates candidates;
    uint32_t *matches;
} step_workspace;

static void allocate_scratch(const step_job *job, step_workspace *w, arena *a) {
    candidates_allocate(&w->candidates, job->table, &job->logits, a);
    w->matches = arena_take(a, job->longest_history, sizeof(uint32_t));
}

/* It stays among the unused numbers until its step has succeeded. */
static double next_number(ps_sampler *s) {
    if (!s->unused_count)
        s->unused[s->unused_count++] = s->stream.next(s->stream.state);
    return s->unused[s->unused_count - 1];
}

/* The stage with a state that is on, if any is. */
static const steering_stage *steering_of(const double *settings, int *index) {
    for (*index = 0; *index < PS_STEERING_STAGES; ++*index)
        if (settings[PS_STAGES + *index] > 0)
            return steering_stages[*index];
    return NULL;
}

static void write_logs(candidates *c, const distribution *d, bool is_own, row_view logs) {
    const float *logits = is_own ? candidates_logits(c) : NULL;
    double log_total = log(distribution_total(d));
    for (size_t id = 0; id < logs.length; id++)
        write_real(logs.dtype, logs.data + (ptrdiff_t)id * logs.stride, -INFINITY);
    for (size_t i = 0; i < d->count; i++) {
        double log_weight =
            is_own ? tempered(logits[i], c->max, &c->temperature) : log(d->weights[i]);
        write_real(logs.dtype, logs.data + id_at(d, i) * logs.stride, log_weight - log_total);
    }
}

static int64_t choose(const step_job *job, size_t row, step_workspace *w) {
    ps_sampler *s = job->samplers[row];
    size_t vocabulary = w->candidates.vocabulary;
    ps_status status =
        penalties_update(&s->penalties, s->settings, &s->history, vocabulary, w->matches);
    if (status != PS_OK)
        return status;
    logits_source source = {batch_row(&job->batch, row, &job->logits),
                            batch_row(&job->batch, row, &job->allowed),
                            s->penalties.count ? &s->penalties : NULL};
    distribution d;
    if ((status = run_pipeline(&w->candidates, &s->settings->recipe, &source, &d)) != PS_OK)
        return status;

    const double *settings = s->settings->recipe.settings;
    int index;
    const steering_stage *steering = steering_of(settings, &index);
    s->next_states = last_states(&s->history);
    double *state = s->next_states.of + index;
    if (steering) {
        *state = isnan(*state) ? steering->first_state(settings) : *state;
        steering->apply(&w->candidates, &d, *state, settings);
    }
    if (job->probs.dtype) {
        /* Steering and XTC leave weights that are no longer those of the candidates' logits. */
        bool is_own = !steering && settings[PS_XTC_PROBABILITY] == 0;
        if (job->as_logs)
            write_logs(&w->candidates, &d, is_own, job->probs);
        else
            distribution_write(&d, job->probs);
        return PS_OK;
    }
    double u = isnan(job->u[row]) ? next_number(s) : job->u[row];
    size_t place =
        settings[PS_GUMBEL] != 0 ? distribution_race(&d, job->table, u) : distribution_draw(&d, u);
    s->drawn_logprob = log_probability_at(&d, place);
    if (steering)
        *state = steering->after_draw(&w->candidates, &d, place, *state, settings);
    return id_at(&d, place);
}

static void choose_rows(const void *context, size_t first, size_t end, arena scratch) {
    const step_job *job = context;
    step_workspace w;
    allocate_scratch(job, &w, &scratch);
    for (size_t row = first; row < end; row++)
        job->ids[row] = choose(job, row, &w);
}

static ps_status run(step_job *job) {
    size_t rows = job->batch.count;
    for (size_t row = 0; row < rows; row++)
        job->longest_history = max_size(job->longest_history, job->samplers[row]->history.length);
    job->longest_history = round_up(job->longest_history, 4096); /* so that scratch seldom grows */
    step_workspace w;
    arena measured = {0};
    allocate_scratch(job, &w, &measured);
    ps_status status =
        parallel_for(choose_rows, job, rows, sampling_nanoseconds(rows, w.candidates.vocabulary),
                     measured.used, FP_IEEE);
    return status == PS_OK ? first_failure(job->ids, rows, 1) : status;
}

static step_job make_job(ps_sampler *const *samplers, ps_array logits, ps_array allowed) {
    return (step_job){.table = current_kernels(),
                      .samplers = samplers,
                      .logits = logits,
                      .allowed = allowed,
                      .batch = batch_of(&logits, 1)};
}

int ps_sampler_probs(ps_sampler *s, ps_array logits, ps_array allowed, int as_logs,
                     ps_array probs) {
    int64_t row_status;
    step_job job = make_job(&s, logits, allowed);
    job.ids = &row_status;
    job.probs = only_row(&probs);
    job.as_logs = as_logs;
    guard_one(s);
    ps_status status = run(&job);
    unguard_one(s);
    return status;
}

static bool make_room(const step_job *job) {
    for (size_t row = 0; row < job->batch.count; row++) {
        ps_sampler *s = job->samplers[row];
        if (!history_reserve(&s->history, s->history.length + 1) || !reserve_number(s))
            return false;
    }
    return true;
}

static ps_sampler_change accept_draw(ps_sampler *s, int64_t token, bool used_stream) {
    ps_sampler_change change = begin_change(s);
    history_push(&s->history, (int32_t)token, s->next_states);
    if (used_stream) {
        change.used_stream = true;
        change.number = s->unused[--s->unused_count];
        s->numbers_used++;
    }
    return change;
}

int ps_sampler_step(ps_sampler *const *samplers, ps_array logits, ps_array allowed, const double *u,
                    int64_t *ids, double *logprobs, ps_sampler_change *changes) {
    step_job job = make_job(samplers, logits, allowed);
    job.u = u;
    job.ids = ids;
    guard_all(samplers, job.batch.count);
    ps_status status = make_room(&job) ? run(&job) : PS_NO_MEMORY;
    for (size_t row = 0; status == PS_OK && row < job.batch.count; row++) {
        changes[row] = accept_draw(samplers[row], ids[row], isnan(u[row]));
        if (logprobs)
            logprobs[row] = samplers[row]->drawn_logprob;
    }
    unguard_all(samplers, job.batch.count);
    return status;
}
