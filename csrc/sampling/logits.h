/* Turns a caller's row of logits into plain floats, with bans and penalties applied. */
#pragma once

#include "sampling/penalties.h"

typedef struct {
    row_view logits, allowed;   /* The second may be absent. */
    const penalties *penalties; /* null if there are none */
} logits_source;

/* Whether the row can be used where it lies, but for its penalties. */
bool logits_are_ready(const logits_source *source);
/* Up to LOGITS_PIECE logits, from a multiple of that on, in `real`'s type, without penalties. */
void read_allowed_piece(const kernel_table *table, const real_kernels *real,
                        const logits_source *source, size_t first, size_t n, void *to);
/* Each needs room for MAX_LANES elements more than the row has. */
void load_logits(const kernel_table *table, const logits_source *source, float *to);
/* Leaves (z - max) * unit, so that what counts survives the narrowing, and z itself in `exact`. */
void load_double_logits(const kernel_table *table, const logits_source *source, double unit,
                        double *exact, float *to);
