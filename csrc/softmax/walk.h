/* Steps through some of the axes of several arrays at once, in C order. */
#ifndef PS_WALK_H
#define PS_WALK_H

#include "runtime/base.h"

/* BESIDE has targets, ids or signs, which go with the results. FACTORS is logsumexp's b. */
typedef enum { X, WHERE, FACTORS, OUT, BESIDE, OPERANDS } operand;
enum { MAX_AXES = 64 };

/* The last axis is kept apart: a run along it is one stride. */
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

static inline void walk_offsets(const walk *w, size_t first, size_t count, operand which,
                                ptrdiff_t *offsets) {
    for (size_t done = 0, place = first % w->run; done < count; place = 0) {
        ptrdiff_t offset = walk_offset(w, first + done, which);
        for (; place < w->run && done < count; place++, offset += w->run_strides[which])
            offsets[done++] = offset;
    }
}

#endif
