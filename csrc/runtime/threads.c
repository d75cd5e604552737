#include "runtime/threads.h"

#include <stdatomic.h>

#include "runtime/fp_mode.h"
#include "tuning.h"

/* GOMP_parallel, which LLVM's and Intel's runtimes offer too. It returns once `threads` threads,
 * the caller's among them, have each run the body. */
typedef void openmp_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);

static atomic_int thread_limit = 1;
static THREAD_LOCAL struct {
    size_t count;
    openmp_parallel *parallel;
} borrowed;

int ps_get_num_threads(void) { return thread_limit; }
void ps_set_num_threads(int count) { thread_limit = pool_ready() && count > 1 ? count : 1; }

void ps_borrow_threads(int count, uintptr_t openmp) {
    borrowed.count = count > 0 ? (size_t)count : 0;
    borrowed.parallel = count > 0 ? (openmp_parallel *)openmp : NULL;
}

size_t threads_allowed(void) { return borrowed.count ? borrowed.count : (size_t)thread_limit; }

size_t workers_for(size_t tasks, double nanoseconds) {
    if (tasks < 2)
        return 1;
    double share = borrowed.parallel ? OPENMP_WORKER_NANOSECONDS : POOL_WORKER_NANOSECONDS;
    size_t workers = min_size(tasks, threads_allowed());
    if (nanoseconds < (double)workers * share)
        workers = (size_t)(nanoseconds / share);
    return max_size(workers, 1);
}

typedef struct {
    task_function *function;
    const void *job;
    size_t tasks, workers;
    uint64_t fp_mode;
    atomic_size_t next_task, next_worker;
} openmp_job;

static void work_for_openmp(void *data) {
    openmp_job *j = data;
    size_t worker = j->next_worker++;
    uint64_t saved_mode = fp_mode_get();
    fp_mode_set(j->fp_mode);
    for (size_t task; worker < j->workers && (task = j->next_task++) < j->tasks;)
        j->function(j->job, task, worker);
    fp_mode_set(saved_mode);
}

void run_tasks(task_function *function, const void *job, size_t tasks, size_t workers,
               uint64_t callers_mode) {
    if (workers < 2 || !borrowed.parallel) {
        pool_run(function, job, tasks, workers);
        return;
    }
    /* It takes the whole team, since OpenMP ends the threads that a smaller one leaves out. */
    openmp_job j = {function, job, tasks, workers, fp_mode_get(), 0, 0};
    fp_mode_set(callers_mode); /* A thread that OpenMP starts now inherits it for good. */
    borrowed.parallel(work_for_openmp, &j, (unsigned)borrowed.count, 0);
    fp_mode_set(j.fp_mode);
}
