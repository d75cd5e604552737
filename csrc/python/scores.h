/* The arguments that attention on arrays and on caches have in common. */
#pragma once

#include "python/results.h"

enum { NO_LIMIT = -1 };

/* Empty and broadcast arrays can be of any size without using memory. `most` is the limit on both
 * the heads and their size. An absent array passes. */
void check_limits(call *c, const ps_array *a, PyObject *keyword, size_t most);
ps_precision read_precision(call *c, PyObject *keyword, bool of_cache);
/* Reads scale, softcap, causal, alibi_slopes and sinks. */
void read_score_options(call *c, const ps_array *q, shape batch, ps_attention_options *options);
/* `rows` is (..., H, L). Where sequences differ in length, a mask may cover more than `keys`. */
ps_array read_mask(call *c, shape rows, size_t keys, bool may_be_longer);

typedef struct {
    result out, lse;
} attention_results;

attention_results open_results(call *c, const ps_array *q, shape s);
PyObject *close_results(call *c, const attention_results *r);
