#include "runtime/parallel.h"

#include <stdatomic.h>

#include "runtime/os.h"
#include "tuning.h"

/* Fresh memory costs a fault for each page, which is more than most jobs' work. So a few
 * allocations are kept for the next teams, one for each thread that may be calling. */
enum { KEPT_ALLOCATIONS = 8 };

typedef struct allocation {
    size_t bytes;
    size_t uses_left; /* before it is freed, unless a job needs it to be this large */
} allocation;

static _Atomic(allocation *) kept[KEPT_ALLOCATIONS];

static allocation *take_kept(void) {
    allocation *found = NULL;
    for (int i = 0; i < KEPT_ALLOCATIONS && !found; i++)
        found = kept[i] ? atomic_exchange(&kept[i], NULL) : NULL;
    return found;
}

static void give_back(allocation *a) {
    for (int i = 0; i < KEPT_ALLOCATIONS && a && a->uses_left; i++)
        a = atomic_exchange(&kept[i], a);
    free(a);
}

void ps_free_scratch(void) {
    for (allocation *a; (a = take_kept());)
        free(a);
}

static allocation *allocate(const team *t) {
    size_t own_bytes = size_product(t->bytes_each, t->workers), bytes = own_bytes + t->shared_bytes;
#ifdef PS_SANITIZED
    bool keep = false; /* A sanitizer sees only the ends of a whole allocation. */
#else
    bool keep = t->bytes_each <= MOST_KEPT_SCRATCH;
#endif
    allocation *a = keep ? take_kept() : NULL;
    if (a && a->bytes >= bytes) {
        bool oversized = a->bytes > max_size(ORDINARY_SCRATCH, 4 * bytes);
        a->uses_left = oversized ? a->uses_left - 1 : USES_OF_OVERSIZED_SCRATCH;
        return a;
    }
    free(a);
    if (bytes >= TOO_LARGE || !(a = malloc(sizeof *a + CACHE_LINE + bytes)))
        return NULL;
    *a = (allocation){bytes, keep ? USES_OF_OVERSIZED_SCRATCH : 0};
    /* Take the faults now: which pages a job touches depends on its data and on who wakes first. */
    size_t first = t->shared_bytes <= MOST_TOUCHED_SHARED ? 0 : t->shared_bytes;
    for (size_t i = first; t->bytes_each <= ORDINARY_SCRATCH && i < bytes; i += MEMORY_PAGE)
        ((volatile char *)(a + 1))[i] = 0;
    return a;
}

bool team_start(team *t) {
    t->allocation = allocate(t);
    if (!t->allocation)
        return false;
    t->memory = align_to_line(t->allocation + 1);
    t->callers_mode = fp_mode_enter(t->mode);
    return true;
}

void team_finish(team *t) {
    fp_mode_restore(t->callers_mode);
    if (t->shared_bytes > ORDINARY_SCRATCH)
        os_discard(t->memory + ORDINARY_SCRATCH, t->shared_bytes - ORDINARY_SCRATCH);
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
    if (t->workers > 1 && items > 1 && nanoseconds > 2 * TASK_NANOSECONDS) {
        loop l = {t, body, job, items,
                  1 + (size_t)(TASK_NANOSECONDS / nanoseconds * (double)items)};
        size_t tasks = ceil_div(items, l.per_task);
        run_tasks(run_task, &l, tasks, min_size(t->workers, tasks), t->callers_mode);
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
