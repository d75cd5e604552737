#include "runtime/parallel.h"

#include <stdatomic.h>

/* Fresh memory costs a fault for each page, which is more than most jobs' work. So a few
 * allocations are kept for the next teams, one for each thread that may be calling. */
enum { KEPT_ALLOCATIONS = 8 };
#ifdef PS_SANITIZED
enum { MOST_KEPT_BYTES_EACH = 0 }; /* A sanitizer sees only the ends of a whole allocation. */
#else
enum { MOST_KEPT_BYTES_EACH = 32 << 20 };
#endif

typedef struct allocation {
    size_t bytes;
    bool keep;
} allocation;

static _Atomic(allocation *) kept[KEPT_ALLOCATIONS];

static allocation *take_kept(void) {
    allocation *found = NULL;
    for (int i = 0; i < KEPT_ALLOCATIONS && !found; i++)
        found = kept[i] ? atomic_exchange(&kept[i], NULL) : NULL;
    return found;
}

static void give_back(allocation *a) {
    for (int i = 0; i < KEPT_ALLOCATIONS && a && a->keep; i++)
        a = atomic_exchange(&kept[i], a);
    free(a);
}

void ps_free_scratch(void) {
    for (allocation *a; (a = take_kept());)
        free(a);
}

static allocation *allocate(size_t bytes, bool keep) {
    allocation *a = keep ? take_kept() : NULL;
    if (a && a->bytes >= bytes)
        return a;
    free(a);
    a = bytes < TOO_LARGE ? malloc(sizeof *a + CACHE_LINE + bytes) : NULL;
    /* Take the faults now: which pages a call touches depends on its data and on who wakes first.
     */
    for (size_t i = 0; a && keep && i < bytes; i += MEMORY_PAGE)
        ((volatile char *)(a + 1))[i] = 0;
    if (a)
        *a = (allocation){bytes, keep};
    return a;
}

bool team_start(team *t) {
    size_t bytes = size_product(t->bytes_each, t->workers) + t->shared_bytes;
    t->allocation = allocate(bytes, bytes <= t->workers * MOST_KEPT_BYTES_EACH);
    if (!t->allocation)
        return false;
    t->memory = align_to_line(t->allocation + 1);
    t->callers_mode = fp_mode_enter(t->mode);
    return true;
}

void team_finish(team *t) {
    fp_mode_set(t->callers_mode);
    give_back(t->allocation);
}

typedef struct {
    const team *team;
    loop_body *body;
    const void *job;
    size_t items, per_task;
} loop;

static void run_task(const void *context, size_t task, size_t worker) {
    const loop *l = context;
    l->body(l->job, task * l->per_task, min_size((task + 1) * l->per_task, l->items),
            team_scratch(l->team, worker));
}

void team_for(const team *t, loop_body *body, const void *job, size_t items, double nanoseconds) {
    /* Long enough that taking a task costs next to nothing. */
    const double task_nanoseconds = 10e3;
    if (t->workers > 1 && items > 1 && nanoseconds > 2 * task_nanoseconds) {
        loop l = {t, body, job, items,
                  1 + (size_t)(task_nanoseconds / nanoseconds * (double)items)};
        size_t tasks = ceil_div(items, l.per_task);
        pool_run(run_task, &l, tasks, min_size(t->workers, tasks));
    } else if (items) {
        body(job, 0, items, team_scratch(t, 0));
    }
}

ps_status parallel_for(loop_body *body, const void *job, size_t items, double nanoseconds,
                       size_t bytes_each, fp_mode_name mode) {
    team t = {.workers = workers_for(items, nanoseconds), .bytes_each = bytes_each, .mode = mode};
    if (!team_start(&t))
        return PS_NO_MEMORY;
    team_for(&t, body, job, items, nanoseconds);
    team_finish(&t);
    return PS_OK;
}
