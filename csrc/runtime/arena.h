/* Lays buffers out in scratch memory. A driver does so twice with the same code: on an empty arena,
 * which only adds up the sizes, and then on each worker's share of the allocation. */
#pragma once

#include "runtime/base.h"

typedef struct {
    char *base;
    size_t used;
} arena;

/* Sizes stick at this value instead of wrapping, and no allocation of it is tried. */
#define TOO_LARGE (SIZE_MAX / 4)

static inline size_t size_product(size_t a, size_t b) {
    bool small = (a | b) < (size_t)1 << (4 * sizeof(size_t) - 1);
    return small || b == 0 || a < TOO_LARGE / b ? a * b : TOO_LARGE;
}

static inline void *arena_take(arena *a, size_t count, size_t item_size) {
    void *start = a->base ? a->base + a->used : NULL;
    a->used = min_size(a->used + round_up(size_product(count, item_size), CACHE_LINE), TOO_LARGE);
    return start;
}
