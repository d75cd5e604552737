/* The table of paths. panel.h says what a path is. */
#ifndef PS_ATTENTION_PATHS_H
#define PS_ATTENTION_PATHS_H

#include "attention/panel.h"

extern const attention_path prefill_path, decode_path, weights_path, amx_path, integer_cache_path,
    integer_array_path;

enum { PATHS = 6 };

#endif
