/* Notes which paths and shortcuts calls have taken. No result shows that, so tests ask here. */
#pragma once

#include <stdatomic.h>

/* clang-format off */
#define ALL_TRACES(X)                                                                              \
    X(WEIGHTS_PATH) X(DECODE_PATH) X(PREFILL_PATH) X(INTEGER_CACHE_PATH) X(INTEGER_ARRAY_PATH)     \
    X(AMX_PATH) X(STACKED_FORKS) X(SKIPPED_TILES) X(SKIPPED_FINITE_MASK) X(MASK_BY_COLUMNS)        \
    X(HEADS_TOGETHER) X(TRANSPOSED_IN_PLACE) X(PREFILL_IN_PLACE) X(PACKED_IN_ONE_PASS)             \
    X(SPLIT_KEYS) X(SMALLER_PANELS) X(SHARED_PACKING) X(SEVERAL_ROUNDS)
/* clang-format on */

#define AS_TRACE(name) TRACE_##name,
typedef enum { ALL_TRACES(AS_TRACE) TRACES } trace_name;
#undef AS_TRACE

extern atomic_uint traces;

/* It writes only the first time, so threads never contend for the line. */
static inline void trace(trace_name name) {
    if (!(atomic_load_explicit(&traces, memory_order_relaxed) >> name & 1))
        traces |= 1u << name;
}
