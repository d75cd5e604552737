/* A small thread pool. Tasks must not depend on which thread runs them, or in what order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* No two threads have the same worker number at once, so a number can own scratch memory. */
typedef void task_function(const void *job, size_t task, size_t worker);

/* Call before the first job: by then, a fork may already be under way. False if memory ran out. */
bool pool_ready(void);

/* Runs tasks [0, tasks) on at most `workers` threads, the caller's among them, in its FP mode. */
void pool_run(task_function *function, const void *job, size_t tasks, size_t workers);
