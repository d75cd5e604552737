/* A small thread pool. Tasks must not depend on which thread runs them, or in what order. */
#ifndef PS_POOL_H
#define PS_POOL_H

#include <stddef.h>

/* No two threads hold the same seat at once, so a seat can own scratch memory. */
typedef void task_function(const void *job, size_t task, size_t seat);

/* How many threads a job deserves, given a rough guess at its time on one. */
size_t pool_seats(size_t tasks, double nanoseconds);

/* How many items of this cost to put in a task, so that taking one costs next to nothing. */
size_t pool_items_per_task(double nanoseconds_each);

/* Runs tasks [0, tasks) on at most `seats` threads, the caller's among them, in its FP mode. */
void pool_run(task_function *function, const void *job, size_t tasks, size_t seats);

#endif
