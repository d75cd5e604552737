#include "sampling/cdf.h"

size_t guide_size(size_t n, size_t draws) {
    size_t size = draws > n / 16 + 8 && n <= UINT32_MAX;
    while (size && size < min_size(n, draws))
        size *= 2;
    return size;
}

void draw_many(const double *cdf, size_t last, uint32_t *guide, size_t size, const double *u,
               size_t draws, int64_t *places) {
    double cells = (double)size;
    for (size_t cell = 0, id = 0; cell < size; cell++) {
        while (id < last && cdf[id] * cells <= (double)cell)
            id++;
        guide[cell] = (uint32_t)id;
    }
    guide[size] = (uint32_t)last;
    for (size_t i = 0; i < draws; i++) {
        if (!(size && u[i] >= 0 && u[i] < 1)) {
            places[i] = (int64_t)search(cdf, 1, 0, last, u[i]);
            continue;
        }
        /* A cell seldom holds more than three ids. Steps without branches let draws overlap. */
        size_t cell = (size_t)(int64_t)(u[i] * cells), id = guide[cell];
        id += cdf[id] <= u[i];
        id += cdf[id] <= u[i];
        places[i] = (int64_t)(cdf[id] > u[i] ? id : search(cdf, 1, id, guide[cell + 1], u[i]));
    }
}
