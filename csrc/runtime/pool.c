/* Calls land between the matmuls of a BLAS whose own threads spin, so this pool must be harmless
 * when no core is free: workers yield or sleep, the caller takes tasks too, and nobody waits for a
 * worker that has not begun a task.
 *
 * No lock is shared. The caller calls two workers, and each that answers calls others until all are
 * called, so their number multiplies with each wake-up. They join and leave through one word. */
#include "runtime/pool.h"

#include <stdatomic.h>

#include "runtime/base.h"
#include "runtime/fp_mode.h"
#include "runtime/os.h"

/* About as long as it takes to fall asleep and be woken. */
#define POLLS_BEFORE_SLEEP 100000
#define YIELDS_BEFORE_SLEEP 100

enum { AWAKE, ASLEEP, CALLED };

/* A worker watches a line of its own. Its place among them is its number, and the caller's is 0. */
static struct worker {
    os_thread thread;
    atomic_int state;
    char rest_of_line[CACHE_LINE];
} all_workers[MOST_THREADS];

/* The job, which does not change while the gate is open or counts any worker. */
static struct {
    task_function *function;
    const void *job;
    size_t tasks, workers;
    uint64_t fp_mode;
} posted;

enum { OPEN = 1 << 30, CALLER_SLEEPS = 1 << 29, HELPERS = CALLER_SLEEPS - 1 };
static atomic_int gate, callers_cpu;
static atomic_size_t next_task, next_to_call, wanted;

static atomic_bool busy;
static size_t threads; /* that have been started; guarded by `busy` */

static void take_tasks(size_t worker) {
    for (size_t task; (task = next_task++) < posted.tasks;)
        posted.function(posted.job, task, worker);
}

/* False once all have been called. A latecomer may call one in vain, which does no harm. */
static bool call_another(void) {
    size_t number = next_to_call++;
    if (number >= wanted)
        return false;
    if (atomic_exchange(&all_workers[number].state, CALLED) == ASLEEP)
        os_wake(number);
    return true;
}

/* Jobs often come back to back, so a worker looks out for the next while its core is not wanted. */
static void wait_for_call(size_t number) {
    atomic_int *state = &all_workers[number].state;
    for (int i = 0; i < YIELDS_BEFORE_SLEEP && *state != CALLED; i++)
        os_yield();
    if (atomic_compare_exchange_strong(state, &(int){AWAKE}, ASLEEP))
        os_sleep(number);
    *state = AWAKE;
}

/* When no core is idle, Linux tends to wake a worker on the caller's own, where it adds nothing. */
static void step_aside(void) {
    int cpu = callers_cpu;
    if (gate & OPEN && cpu >= 0 && cpu == os_current_cpu())
        os_leave_cpu(cpu);
}

static bool join(void) {
    for (int seen = gate; seen & OPEN;)
        if (atomic_compare_exchange_weak(&gate, &seen, seen + 1))
            return true;
    return false;
}

static void work_forever(os_thread *itself) {
    for (size_t number = (size_t)((struct worker *)itself - all_workers);;) {
        wait_for_call(number);
        step_aside();
        while (call_another()) {
        }
        if (!join())
            continue;
        fp_mode_set(posted.fp_mode);
        if (number < posted.workers)
            take_tasks(number);
        if (gate-- == (CALLER_SLEEPS | 1))
            os_wake(0);
    }
}

/* Returns how many workers there are, the caller among them. */
static size_t start_threads(size_t workers) {
    for (workers = min_size(workers, MOST_THREADS); threads + 1 < workers; threads++) {
        struct worker *next = &all_workers[threads + 1];
        if (!threads)
            os_reset_semaphore(0);
        os_reset_semaphore(threads + 1);
        next->thread.body = work_forever;
        next->state = AWAKE;
        if (!os_start_thread(&next->thread))
            return threads + 1;
    }
    return workers;
}

static void forget_threads(void) {
    threads = 0;
    wanted = 0;
    gate = 0;
    busy = false;
}

bool pool_ready(void) {
    static const fork_hooks hooks = {.in_child = forget_threads};
    return os_on_fork(POOL_HOOKS, &hooks);
}

void pool_run(task_function *function, const void *job, size_t tasks, size_t workers) {
    if (workers < 2 || atomic_exchange(&busy, true)) {
        for (size_t task = 0; task < tasks; task++)
            function(job, task, 0);
        return;
    }
    posted.function = function;
    posted.job = job;
    posted.tasks = tasks;
    posted.workers = start_threads(workers);
    posted.fp_mode = fp_mode_get();
    callers_cpu = os_current_cpu();
    next_task = 0;
    gate = OPEN;
    wanted = posted.workers;
    next_to_call = 1;
    if (call_another())
        call_another();

    take_tasks(0);

    wanted = 0;
    gate &= ~OPEN;
    for (int poll = 0; poll < POLLS_BEFORE_SLEEP && gate; poll++) {
    }
    if (atomic_fetch_or(&gate, CALLER_SLEEPS) & HELPERS)
        os_sleep(0);
    busy = false;
}
