/* Calls land between the matmuls of a BLAS whose own threads spin, so this pool must be harmless
 * when no core is free: workers yield or sleep, the caller takes tasks too, and nobody waits for a
 * worker that has not begun a task. */
#include "runtime/pool.h"

#include <stdatomic.h>

#include "runtime/fp_mode.h"
#include "runtime/os.h"

/* About as long as it takes to fall asleep and be woken. */
#define POLLS_BEFORE_SLEEP 100000
#define YIELDS_BEFORE_SLEEP 100

typedef struct {
    task_function *function;
    const void *job;
    size_t tasks, workers, workers_joined;
    uint64_t fp_mode;
    atomic_size_t next_task, helpers;
} posting;

static atomic_bool busy;
static atomic_size_t postings;

/* Guarded by the lock. */
static posting *posted;
static size_t threads;
static int callers_cpu;

static void take_tasks(posting *p, size_t worker) {
    for (size_t task; (task = p->next_task++) < p->tasks;)
        p->function(p->job, task, worker);
}

/* Jobs often come back to back, so a worker looks out for the next while its core is not wanted. */
static void linger(void) {
    size_t seen = postings;
    os_unlock();
    for (int i = 0; i < YIELDS_BEFORE_SLEEP && postings == seen; i++)
        os_yield();
    os_lock();
}

/* When no core is idle, Linux tends to wake a worker on the caller's own, where it adds nothing. */
static void step_aside(void) {
    int cpu = callers_cpu;
    if (!posted || cpu < 0 || cpu != os_current_cpu())
        return;
    os_unlock();
    os_leave_cpu(cpu);
    os_lock();
}

static void work_forever(void) {
    os_lock();
    for (;;) {
        step_aside();
        posting *p = posted;
        if (!p || p->workers_joined == p->workers || p->next_task >= p->tasks) {
            os_wait(WORK_POSTED);
            continue;
        }
        size_t worker = p->workers_joined++;
        p->helpers++;
        os_unlock();
        os_wake_one(WORK_POSTED); /* Passing the call on keeps system calls off the caller. */
        fp_mode_set(p->fp_mode);
        take_tasks(p, worker);
        os_lock();
        if (--p->helpers == 0) /* p may be gone from here on. */
            os_wake_one(WORK_FINISHED);
        linger();
    }
}

static void forget_threads(void) {
    posted = NULL;
    threads = 0;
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
    posting p = {function, job, tasks, workers, 1, fp_mode_get(), 0, 0};
    os_lock();
    while (threads < workers - 1 && os_start_thread(work_forever))
        threads++;
    posted = &p;
    callers_cpu = os_current_cpu();
    os_unlock();
    postings++;
    os_wake_one(WORK_POSTED);

    take_tasks(&p, 0);

    os_lock();
    posted = NULL;
    os_unlock();
    /* The last helper still holds the lock as it finishes, and asking for it would mean sleep. */
    for (int poll = 0; poll < POLLS_BEFORE_SLEEP && p.helpers; poll++) {
    }
    if (p.helpers) {
        os_lock();
        while (p.helpers)
            os_wait(WORK_FINISHED);
        os_unlock();
    }
    busy = false;
}
