/* Finds a team and its memory for the plans, and runs their tasks round by round. */
#include "attention/job.h"

#include "attention/forks.h"
#include "attention/scratch.h"
#include "attention/tasks.h"
#include "attention/tiling.h"
#include "runtime/parallel.h"

/* One parallel loop over the tasks of some plans. */
typedef struct {
    const attention_job *job;
    const scratch_size *scratch;
    const team *team;
    sequence_plan *plans;
    size_t count;
    task_step *step;
} task_loop;

static void run_steps(const void *context, size_t first, size_t end, arena scratch) {
    const task_loop *l = context;
    const scratch_size *size = l->scratch;
    worker_scratch *w = (worker_scratch *)scratch.base;
    if (!w->panels)
        allocate_worker_scratch(size, l->job, &scratch);
    for (size_t i = 0; i < size->paths; i++)
        if (size->largest[i].path->enter)
            size->largest[i].path->enter(l->job, w->of_path[i]);
    const sequence_plan *plan = l->plans;
    for (size_t left = l->count; left > 1; left -= left / 2)
        plan += plan[left / 2].first_task <= first ? left / 2 : 0;
    for (size_t task = first; task < end; task++) {
        while (task >= plan->first_task + plan->tasks)
            plan++;
        use_path(size, w, plan->path);
        l->step(l->job, plan, place_of_task(plan, task - plan->first_task, l->team->workers),
                w->panels);
    }
    for (size_t i = 0; i < size->paths; i++)
        if (size->largest[i].path->leave)
            size->largest[i].path->leave(l->job, w->of_path[i]);
}

static void run_loop(task_loop l, task_step *step, size_t tasks, double nanoseconds) {
    l.step = step;
    if (nanoseconds > 0)
        team_for(l.team, run_steps, &l, tasks, nanoseconds);
}

static size_t round_bytes(const sequence_plan *plan) {
    return size_product(plan->head_bytes, plan->round_heads);
}

static void empty_heads(const attention_job *job, const sequence_plan *plan) {
    for (size_t head = plan->part.heads.first; head < plan->part.heads.end; head++) {
        head_memory m = memory_of_head(job, plan, head);
        empty_store(&m.pages, 0, plan->shared_pages);
        for (size_t i = 0; i < plan->bounded_tiles; i++)
            atomic_init(&m.tile_bounds[i], 0);
    }
}

static void run_round(task_loop l) {
    size_t tasks = 0;
    double attending = 0, packed_bytes = 0, surveyed_bytes = 0, merged_bytes = 0;
    arena shared = team_shared(l.team);
    for (sequence_plan *plan = l.plans; plan < l.plans + l.count; plan++) {
        plan->first_task = tasks;
        tasks += plan->tasks;
        attending += plan->tasks ? plan->nanoseconds : 0;
        if (!plan->head_bytes)
            continue;
        plan->shared_memory = arena_take(&shared, 1, round_bytes(plan));
        if (plan->shared_pages || plan->bounded_tiles)
            empty_heads(l.job, plan);
        double pages = (double)(plan->round_heads * plan->shared_pages * plan->page_bytes);
        packed_bytes += pages;
        surveyed_bytes += pages > 0 && plan->path->packer->survey ? pages : 0;
        merged_bytes += plan->splits ? (double)round_bytes(plan) - pages : 0;
    }
    if (l.team->workers > 1) {
        run_loop(l, survey_ahead, tasks, NANOSECONDS_PER_SHARED_BYTE * surveyed_bytes);
        run_loop(l, pack_ahead, tasks, NANOSECONDS_PER_SHARED_BYTE * packed_bytes);
    }
    run_loop(l, attend_task, tasks, attending);
    run_loop(l, merge_splits, tasks, NANOSECONDS_PER_SHARED_BYTE * merged_bytes);
}

/* Plans share a round as far as their memory fits. One that needs several has them to itself. */
static void run_rounds(task_loop l, size_t budget) {
    for (const sequence_plan *end = l.plans + l.count; l.plans < end; l.plans += l.count) {
        bool alone = needs_several_rounds(l.job, l.plans);
        size_t bytes = round_bytes(l.plans);
        for (l.count = 1; !alone && l.plans + l.count < end; l.count++)
            if ((bytes += round_bytes(l.plans + l.count)) > budget ||
                needs_several_rounds(l.job, l.plans + l.count))
                break;
        run_round(l);
        while (alone && next_round(l.job, l.plans)) {
            trace(TRACE_SEVERAL_ROUNDS);
            run_round(l);
        }
    }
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

ps_status run_plans(const attention_job *job, sequence_plan *plans) {
    size_t count = job->batch.count;
    double nanoseconds = 0;
    for (size_t i = 0; i < count; i++)
        nanoseconds += plans[i].nanoseconds;
    size_t workers = workers_for(SIZE_MAX, nanoseconds), budget = round_budget(workers);
    for (size_t i = 0; i < count; i++)
        choose_tiling(job, &plans[i], workers, plans[i].nanoseconds / nanoseconds);
    move_long_tasks_first(plans, count);
    if (!find_families(job, plans, workers))
        return PS_NO_MEMORY;

    scratch_size size;
    need_no_scratch(&size);
    size_t tasks = 0, shared_bytes = 0;
    for (const sequence_plan *plan = plans; plan < plans + count; plan++) {
        if (plan->tasks)
            need_scratch_for(&size, job, plan);
        tasks += plan->tasks;
        size_t together =
            min_size(shared_bytes + round_bytes(plan), max_size(budget, shared_bytes));
        shared_bytes = max_size(together, round_bytes(plan));
    }
    arena measured = {0};
    allocate_worker_scratch(&size, job, &measured);
    /* Whole rows of weights can be larger than a worker's share. Then fewer of them work. */
    if (job->weights_only && measured.used > MOST_WORKER_BYTES)
        workers = min_size(workers, 1 + ROUND_BYTES / (measured.used - MOST_WORKER_BYTES));
    team t = {.workers = min_size(workers, max_size(tasks, 1)),
              .bytes_each = measured.used,
              .mode = FP_FLUSH};
    /* The workers' own pages lie with the shared ones, where none takes memory until it is used. */
    t.shared_bytes = min_size(shared_bytes + size_product(t.workers, size.page_bytes), TOO_LARGE);
    if (!team_start(&t))
        return PS_NO_MEMORY;
    for (size_t i = 0; i < t.workers; i++)
        *(worker_scratch *)team_scratch(&t, i).base = (worker_scratch){
            .pages.memory = team_shared(&t).base + shared_bytes + i * size.page_bytes};
    run_rounds((task_loop){job, &size, &t, plans, count, NULL}, budget);
    team_finish(&t);
    return PS_OK;
}
