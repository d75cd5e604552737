/* A small thread pool. Tasks must not depend on which thread runs them, or in what order. */
#ifndef PS_POOL_H
#define PS_POOL_H

#include <stddef.h>

/* No two threads have the same worker number at once, so a number can own scratch memory. */
typedef void task_function(const void *job, size_t task, size_t worker);

/* How many threads a job deserves, given a rough guess at its time on one. */
size_t workers_for(size_t tasks, double nanoseconds);

/* Runs tasks [0, tasks) on at most `workers` threads, the caller's among them, in its FP mode. */
void pool_run(task_function *function, const void *job, size_t tasks, size_t workers);

#endif
