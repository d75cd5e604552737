/* Finds memory for the planned tasks, runs them, and folds the KV splits. */
#include "attention/job.h"

#include "attention/finish.h"
#include "attention/forks.h"
#include "attention/panel.h"
#include "attention/walk.h"
#include "runtime/parallel.h"

typedef struct {
    const attention_job *job;
    const sequence_plan *plans;
    size_t tasks, partial_bytes;
    char *partials;
    double nanoseconds;
    /* The most that any sequence needs. */
    sequence_plan largest;
    size_t blocks, panels;
    /* The same for each path that has scratch of its own. */
    sequence_plan *of_path;
    size_t paths;
} schedule;

typedef struct {
    panel *panels;
    void *of_path[PATHS];
} worker_scratch;

/* Where a path is among those with scratch, or their number if it is not. */
static size_t place_of_path(const schedule *s, const attention_path *path) {
    size_t place = 0;
    while (place < s->paths && s->of_path[place].path != path)
        place++;
    return place;
}

static online_softmax lay_out_state(const attention_job *job, size_t rows, arena *a) {
    online_softmax state;
    state.max = arena_take(a, rows, sizeof(float));
    state.sum = arena_take(a, rows, sizeof(float));
    state.accumulator = arena_take(a, job->value_pitch, rows * sizeof(float));
    return state;
}

static tile_buffers lay_out_buffers(const schedule *s, arena *a) {
    const attention_job *job = s->job;
    size_t column = max_size(PAGE_TOKENS, KEY_TILE + TILE_OVERSHOOT) * sizeof(float);
    size_t weights = job->weights_only ? padded_pitch(job->source->most_keys) : 0;
    tile_buffers b;
    b.scores = arena_take(a, s->largest.block_rows, column);
    b.bias = arena_take(a, s->largest.block_rows, column);
    b.packed_keys = arena_take(a, job->key_pitch, column);
    b.packed_values = arena_take(a, job->value_pitch, column);
    b.weights = arena_take(a, weights, s->largest.panel_rows * sizeof(float));
    b.key_offsets = arena_take(a, KEY_TILE, sizeof(ptrdiff_t));
    b.value_offsets = arena_take(a, KEY_TILE, sizeof(ptrdiff_t));
    return b;
}

static void lay_out_panel(const schedule *s, panel *p, arena *a) {
    const attention_job *job = s->job;
    const ps_array *mask = &job->options->mask;
    size_t rows = s->largest.panel_rows;
    bool strided_mask = mask->dtype && axis_stride(mask, -1) != dtype_size(mask->dtype);
    p->plan = NULL;
    p->row = arena_take(a, rows, sizeof *p->row);
    p->block_spans = arena_take(a, s->blocks, sizeof *p->block_spans);
    p->column_changes =
        arena_take(a, strided_mask ? s->largest.keys + 1 : 0, sizeof *p->column_changes);
    p->q_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    p->out_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    p->lse_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    p->mask_offsets = arena_take(a, rows, sizeof(ptrdiff_t));
    p->key_offsets = arena_take(a, TILE_OFFSETS, sizeof(ptrdiff_t));
    p->value_offsets = arena_take(a, TILE_OFFSETS, sizeof(ptrdiff_t));
    p->queries = arena_take(a, job->key_pitch, rows * sizeof(float));
    p->tile_accumulator = arena_take(a, job->value_pitch, s->largest.block_rows * sizeof(float));
    p->state = lay_out_state(job, rows, a);
    p->earlier = lay_out_state(job, rows, a);
    p->buffers = lay_out_buffers(s, a);
}

static worker_scratch lay_out(const schedule *s, arena *a) {
    worker_scratch w = {.panels = arena_take(a, s->panels, sizeof(panel))};
    head_tile *heads = arena_take(a, s->panels, sizeof *heads);
    for (size_t i = 0; i < s->paths; i++)
        w.of_path[i] = s->of_path[i].path->lay_out(s->job, &s->of_path[i], a);
    for (size_t i = 0; i < s->panels; i++) {
        panel measured, *p = w.panels ? &w.panels[i] : &measured;
        lay_out_panel(s, p, a);
        p->head = heads ? &heads[i] : NULL;
    }
    return w;
}

static size_t state_bytes(const attention_job *job, const sequence_plan *plan) {
    arena measured = {0};
    lay_out_state(job, plan->panel_rows, &measured);
    return measured.used;
}

static online_softmax partial_state(const schedule *s, const panel *p, size_t split) {
    const sequence_plan *plan = p->plan;
    size_t index = (p->kv_head * plan->panels + p->first_row / plan->panel_rows) * plan->splits;
    arena a = {s->partials, plan->first_partial + (index + split) * state_bytes(s->job, plan)};
    return lay_out_state(s->job, plan->panel_rows, &a);
}

/* What a task's number stands for. */
typedef struct {
    size_t first_head, first_turn, split;
} task_place;

static task_place place_of(const sequence_plan *plan, size_t task) {
    size_t number = task / plan->splits;
    return (task_place){number / plan->panel_tasks * plan->heads_together,
                        number % plan->panel_tasks, task % plan->splits};
}

/* Opens one panel of each of a task's heads, and counts them. The last panel has the first turn,
 * since under a causal mask it takes longest. */
static size_t open_panels(const schedule *s, const sequence_plan *plan, size_t first_head,
                          size_t turn, panel *panels) {
    size_t count = min_size(plan->heads_together, s->job->source->kv_heads - first_head);
    for (size_t i = 0; i < count; i++)
        panel_open(&panels[i], s->job, plan, first_head + i, plan->panels - 1 - turn);
    return count;
}

static void attend_split(const schedule *s, const sequence_plan *plan, size_t split, panel *panels,
                         size_t count) {
    panels_attend(panels, count, split);
    for (panel *p = panels; p < panels + count; p++) {
        if (s->job->weights_only) {
            write_weights(p);
        } else if (plan->splits == 1) {
            write_output(p);
        } else {
            online_softmax partial = partial_state(s, p, split);
            copy_state(p, &partial, &p->state, 0);
        }
    }
}

static void attend_task(const schedule *s, const sequence_plan *plan, size_t task, panel *panels) {
    if (plan->next_fork) {
        attend_family(s->job, plan, task, panels);
        return;
    }
    task_place at = place_of(plan, task);
    for (size_t turn = at.first_turn; turn < plan->panels; turn += plan->panel_tasks)
        attend_split(s, plan, at.split, panels, open_panels(s, plan, at.first_head, turn, panels));
}

/* A sequence with splits has a task for each panel. */
static void fold_splits(const schedule *s, const sequence_plan *plan, size_t task, panel *panels) {
    task_place at = place_of(plan, task);
    if (plan->splits == 1 || at.split)
        return;
    size_t count = open_panels(s, plan, at.first_head, at.first_turn, panels);
    for (panel *p = panels; p < panels + count; p++) {
        online_softmax partial = partial_state(s, p, 0);
        copy_state(p, &p->state, &partial, 0);
        for (size_t split = 1; split < plan->splits; split++) {
            partial = partial_state(s, p, split);
            fold_state(p, &p->state, &partial);
        }
        write_output(p);
    }
}

typedef void task_step(const schedule *s, const sequence_plan *plan, size_t task, panel *panels);

static void for_tasks(task_step *step, const schedule *s, size_t first, size_t end, arena scratch) {
    worker_scratch w = lay_out(s, &scratch);
    for (size_t i = 0; i < s->paths; i++)
        if (s->of_path[i].path->enter)
            s->of_path[i].path->enter(s->job, w.of_path[i]);
    const sequence_plan *plan = s->plans;
    for (size_t left = s->job->batch.count; left > 1; left -= left / 2)
        plan += plan[left / 2].first_task <= first ? left / 2 : 0;
    for (size_t task = first; task < end; task++) {
        while (task >= plan->first_task + plan->tasks)
            plan++;
        for (size_t i = 0; plan->path->lay_out && i < s->panels; i++)
            w.panels[i].own = w.of_path[place_of_path(s, plan->path)];
        step(s, plan, task - plan->first_task, w.panels);
    }
    for (size_t i = 0; i < s->paths; i++)
        if (s->of_path[i].path->leave)
            s->of_path[i].path->leave(s->job, w.of_path[i]);
}

static void attend_tasks(const void *s, size_t first, size_t end, arena scratch) {
    for_tasks(attend_task, s, first, end, scratch);
}

static void fold_tasks(const void *s, size_t first, size_t end, arena scratch) {
    for_tasks(fold_splits, s, first, end, scratch);
}

/* Threads end together if the long tasks come first. */
static void move_long_tasks_first(sequence_plan *plans, size_t count) {
    for (size_t i = 0, moved = 0; i < count; i++) {
        if (plans[i].nanoseconds > LONG_TASK_NANOSECONDS * (double)plans[i].tasks) {
            sequence_plan plan = plans[i];
            plans[i] = plans[moved];
            plans[moved++] = plan;
        }
    }
}

static void widen(sequence_plan *largest, const sequence_plan *plan) {
    largest->panel_rows = max_size(largest->panel_rows, plan->panel_rows);
    largest->block_rows = max_size(largest->block_rows, plan->block_rows);
    largest->own_pages = max_size(largest->own_pages, plan->own_pages);
    largest->keys = max_size(largest->keys, plan->keys);
    if (traits_of(plan->precision)->parts > traits_of(largest->precision)->parts)
        largest->precision = plan->precision;
}

static void add_plan(schedule *s, sequence_plan *plan) {
    plan->first_task = s->tasks;
    plan->first_partial = s->partial_bytes;
    if (!plan->tasks)
        return;
    s->tasks += plan->tasks;
    s->nanoseconds += plan->nanoseconds;
    if (plan->splits > 1) {
        size_t states = s->job->source->kv_heads * plan->panels * plan->splits;
        size_t bytes = size_product(states, state_bytes(s->job, plan));
        s->partial_bytes = min_size(s->partial_bytes + bytes, TOO_LARGE);
    }
    sequence_plan widest = plan->next_fork ? plan_for_stack(plan) : *plan;
    widen(&s->largest, &widest);
    if (plan->path->lay_out) {
        size_t place = place_of_path(s, plan->path);
        if (place == s->paths)
            s->of_path[s->paths++] = widest;
        widen(&s->of_path[place], &widest);
    }
    s->blocks = max_size(s->blocks, widest.panel_rows / widest.block_rows);
    s->panels = max_size(s->panels, plan->next_fork ? FAMILY_PANELS : plan->heads_together);
}

ps_status run_plans(const attention_job *job, sequence_plan *plans) {
    sequence_plan of_path[PATHS];
    schedule s = {.job = job, .plans = plans, .of_path = of_path};
    move_long_tasks_first(plans, job->batch.count);
    if (!find_families(job, plans))
        return PS_NO_MEMORY;
    for (size_t i = 0; i < job->batch.count; i++)
        add_plan(&s, &plans[i]);
    arena measured = {0};
    lay_out(&s, &measured);
    team t = {.workers = workers_for(s.tasks, s.nanoseconds),
              .bytes_each = measured.used,
              .shared_bytes = s.partial_bytes,
              .mode = FP_FLUSH};
    if (!team_start(&t))
        return PS_NO_MEMORY;
    s.partials = team_shared(&t).base;
    team_for(&t, attend_tasks, &s, s.tasks, s.nanoseconds);
    if (s.partial_bytes)
        team_for(&t, fold_tasks, &s, s.tasks, 0.1 * (double)s.partial_bytes);
    team_finish(&t);
    return PS_OK;
}
