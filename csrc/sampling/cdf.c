#include "sampling/cdf.h"

#include "runtime/fp_mode.h"
#include "runtime/threads.h"
#include "tuning.h"

size_t guide_size(size_t n, size_t draws) {
    size_t size = draws > n / 16 + 8 && n <= UINT32_MAX;
    while (size && size < min_size(n, draws))
        size *= 2;
    return size;
}

typedef struct {
    const double *cdf, *u;
    const uint32_t *guide;
    size_t last, size, draws;
    int64_t *places;
} draw_job;

enum { DRAWS_OF_A_TASK = 4096 };

static void draw_some(const void *context, size_t task, size_t worker) {
    (void)worker;
    const draw_job j = *(const draw_job *)context;
    const double *cdf = j.cdf, *u = j.u, cells = (double)j.size;
    size_t end = min_size((task + 1) * DRAWS_OF_A_TASK, j.draws);
    for (size_t i = task * DRAWS_OF_A_TASK; i < end; i++) {
        if (!(j.size && u[i] >= 0 && u[i] < 1)) {
            j.places[i] = (int64_t)search(cdf, 1, 0, j.last, u[i]);
            continue;
        }
        /* A cell seldom holds more than three ids. Steps without branches let draws overlap. */
        size_t cell = (size_t)(int64_t)(u[i] * cells), id = j.guide[cell];
        id += cdf[id] <= u[i];
        id += cdf[id] <= u[i];
        j.places[i] = (int64_t)(cdf[id] > u[i] ? id : search(cdf, 1, id, j.guide[cell + 1], u[i]));
    }
}

void draw_many(const double *cdf, size_t last, uint32_t *guide, size_t size, const double *u,
               size_t draws, int64_t *places, bool shares_draws) {
    double cells = (double)size;
    for (size_t cell = 0, id = 0; cell < size; cell++) {
        while (id < last && cdf[id] * cells <= (double)cell)
            id++;
        guide[cell] = (uint32_t)id;
    }
    guide[size] = (uint32_t)last;
    size_t tasks = ceil_div(draws, DRAWS_OF_A_TASK);
    run_tasks(draw_some, &(draw_job){cdf, u, guide, last, size, draws, places}, tasks,
              shares_draws ? workers_for(tasks, NANOSECONDS_PER_DRAW * (double)draws) : 1,
              fp_mode_get());
}

bool should_share_draws(size_t rows, size_t n, size_t draws) {
    return rows < threads_allowed() && draws > max_size(rows * n, DRAWS_OF_A_TASK);
}
