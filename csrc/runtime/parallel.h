/* The one way that drivers run loops: on a team of workers, each with scratch memory, in a known
 * floating-point mode. The memory is found before any work begins, so a loop can't fail. */
#pragma once

#include "runtime/arena.h"
#include "runtime/fp_mode.h"
#include "runtime/threads.h"

/* Does items [first, end). Results must not depend on the worker, or on the order of the calls. */
typedef void loop_body(const void *job, size_t first, size_t end, arena scratch);

typedef struct {
    size_t workers, bytes_each, shared_bytes;
    fp_mode_name mode;

    struct allocation *allocation;
    char *memory;
    uint64_t callers_mode;
} team;

/* Takes the first four fields as its orders. Unless it fails, end with team_finish. */
bool team_start(team *t);
/* `nanoseconds` is a rough guess at the whole loop's time on one thread. */
void team_for(const team *t, loop_body *body, const void *job, size_t items, double nanoseconds);
void team_finish(team *t);

static inline arena team_scratch(const team *t, size_t worker) {
    return (arena){t->memory + t->shared_bytes + worker * t->bytes_each, 0};
}

static inline arena team_shared(const team *t) { return (arena){t->memory, 0}; }

/* A team for one loop. */
ps_status parallel_for(loop_body *body, const void *job, size_t items, double nanoseconds,
                       size_t bytes_each, fp_mode_name mode);
