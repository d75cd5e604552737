/* How many threads a job gets, and whose they are: our pool's, or those that the caller brings. */
#pragma once

#include "runtime/base.h"
#include "runtime/pool.h"

/* The most that a job of the calling thread may use. */
size_t threads_allowed(void);
/* How many threads a job deserves, given a rough guess at its time on one. */
size_t workers_for(size_t tasks, double nanoseconds);
/* As pool_run, on the calling thread's team. `callers_mode` is the floating-point mode that the
 * thread had before our call. */
void run_tasks(task_function *function, const void *job, size_t tasks, size_t workers,
               uint64_t callers_mode);
