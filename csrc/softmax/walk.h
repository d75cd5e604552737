/* Steps through some of the axes of several arrays at once, in C order. */
#pragma once

#include "runtime/base.h"

/* SECOND is logsumexp's b, or the other logits of a divergence. EXTRA goes with the results:
 * targets, ids, signs or log-sum-exps. TEMPERATURES is laid out like a result for each row. */
typedef enum { X, WHERE, SECOND, OUT, EXTRA, TEMPERATURES, OPERANDS } operand;

/* A run is the items along the last axis, which are evenly spaced. `shape` has the others. */
typedef struct {
    size_t count, run;
    ptrdiff_t run_strides[OPERANDS];
    int ndim;
    size_t shape[MAX_AXES];
    ptrdiff_t strides[MAX_AXES][OPERANDS];
} walk;

static inline void walk_start(walk *w) {
    w->count = w->run = 1;
    w->ndim = 0;
    memset(w->run_strides, 0, sizeof w->run_strides);
}

/* Joins the axis to the one before it where every operand allows, which makes runs long. */
static inline void walk_add_axis(walk *w, size_t size, const ptrdiff_t strides[OPERANDS]) {
    if (size == 1)
        return;
    bool joins = true;
    for (int i = 0; i < OPERANDS; i++)
        joins &= (size_t)w->run_strides[i] == (size_t)strides[i] * size;
    if (!joins && w->run != 1) {
        w->shape[w->ndim] = w->run;
        memcpy(w->strides[w->ndim++], w->run_strides, sizeof w->run_strides);
        w->run = 1;
    }
    w->run *= size;
    w->count *= size;
    memcpy(w->run_strides, strides, sizeof w->run_strides);
}

static inline ptrdiff_t walk_offset(const walk *w, size_t index, operand which) {
    if (w->ndim == 0)
        return (ptrdiff_t)index * w->run_strides[which];
    ptrdiff_t offset = (ptrdiff_t)(index % w->run) * w->run_strides[which];
    index /= w->run;
    for (int axis = w->ndim - 1; axis >= 0; axis--) {
        offset += (ptrdiff_t)(index % w->shape[axis]) * w->strides[axis][which];
        index /= w->shape[axis];
    }
    return offset;
}

/* The axis before the last: how many runs follow each other evenly, and how far apart. */
static inline size_t walk_runs(const walk *w) { return w->ndim ? w->shape[w->ndim - 1] : 1; }

static inline ptrdiff_t walk_run_step(const walk *w, operand which) {
    return w->ndim ? w->strides[w->ndim - 1][which] : 0;
}

/* Runs may be short, so it divides only when the axis before the last wraps around. */
static inline void walk_offsets(const walk *w, size_t first, size_t count, operand which,
                                ptrdiff_t *offsets) {
    size_t run = w->run, runs = walk_runs(w);
    ptrdiff_t step = w->run_strides[which], run_step = walk_run_step(w, which);
    size_t done = 0, place = first % run;
    for (size_t turn = first / run % runs; done < count; turn = 0) {
        ptrdiff_t start = walk_offset(w, first + done - place, which);
        for (; turn < runs && done < count; turn++, start += run_step, place = 0)
            for (size_t end = min_size(done + run - place, count); done < end; done++, place++)
                offsets[done] = start + (ptrdiff_t)place * step;
    }
}
