/* Shared by the functions that give ids for a batch of rows. */
#ifndef PS_ROWS_H
#define PS_ROWS_H

#include "runtime/base.h"

static inline double sampling_nanoseconds(size_t rows, size_t vocabulary) {
    return (double)rows * (200 + 0.25 * (double)vocabulary);
}

/* The status of the first row that failed. Each row has `per_row` of the ids. */
static inline ps_status first_failure(const int64_t *ids, size_t count, size_t per_row) {
    for (size_t i = 0; i < count; i += per_row)
        if (ids[i] < 0)
            return (ps_status)ids[i];
    return PS_OK;
}

#endif
