/* The thresholds that were chosen for speed, each with its reason. */
#ifndef PS_TUNING_H
#define PS_TUNING_H

/* Threads and scratch memory */

/* Waking a sleeping worker takes tens of microseconds, so each thread should have this much to do.
 */
#define POOL_WORKER_NANOSECONDS 60e3
/* A host's OpenMP workers still spin after its last operation, so they pay for less work. */
#define OPENMP_WORKER_NANOSECONDS 10e3
/* Long enough that taking a task costs next to nothing. */
#define TASK_NANOSECONDS 10e3

/* Scratch up to the first size, for each worker, is touched at once and kept for good. Up to the
 * second it is kept while jobs go on needing it: mapping it anew made top-p on 2.5 million logits
 * 2.7 times as slow. */
enum { ORDINARY_SCRATCH = 32 << 20, MOST_KEPT_SCRATCH = 512 << 20 };
/* Enough for all the layers of a model to run between two large draws. */
enum { USES_OF_OVERSIZED_SCRATCH = 1024 };

/* Work on fewer elements is over sooner than another thread could take the GIL. */
enum { LEAST_WITHOUT_GIL = 2048 };

#endif
