/* What each precision allows, and what a cache of that type holds. */
#pragma once

#include "runtime/base.h"

typedef struct {
    const char *name;
    int parts;            /* the bfloat16 parts to a number that keep its bound */
    size_t integer_bytes; /* of the integers that keep it, or 0 if none do */
    ps_dtype element;     /* of a cache's pages, or PS_ABSENT if they hold those integers */
    bool only_for_caches;
} precision_traits;

static inline const precision_traits *traits_of(ps_precision precision) {
    /* clang-format off */
    static const precision_traits all[PS_PRECISIONS] = {
        [PS_FLOAT32]  = {"float32",  3, 0, PS_F32,    false},
        [PS_INT16]    = {"int16",    2, 2, PS_ABSENT, false},
        [PS_INT8]     = {"int8",     2, 1, PS_ABSENT, false},
        [PS_BFLOAT16] = {"bfloat16", 1, 2, PS_BF16,   false},
        [PS_FLOAT16]  = {"float16",  2, 2, PS_F16,    true}};
    /* clang-format on */
    return &all[precision];
}
