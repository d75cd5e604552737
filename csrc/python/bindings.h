/* The functions of pysoftmax._boundary.native. Each checks the arguments of the public function
 * whose name it shares, and calls the core. It finds them by their names in Python. */
#pragma once

#include "python/results.h"

/* clang-format off */
#define BINDINGS(X)                                                                                \
    /* softmax.c */                                                                                \
    X(softmax) X(log_softmax) X(logsumexp) X(entropy) X(token_logprobs) X(top_logprobs)            \
    X(kl_divergence)                                                                               \
    /* attention.c */                                                                              \
    X(attention) X(attention_weights) X(merge_attention)                                           \
    /* cache.c */                                                                                  \
    X(cache_new) X(cache_fork) X(cache_counts) X(cache_append) X(cache_attend) X(attend_batch)     \
    X(cache_rewind) X(cache_read) X(cache_save) X(cache_load) X(cache_bytes)                       \
    /* draws.c */                                                                                  \
    X(cdf) X(categorical) X(verify_draft) X(greedy) X(sample) X(sampling_probs)                    \
    /* sampler.c */                                                                                \
    X(setting_names) X(sampler_new) X(sampler_copy) X(sampler_use) X(sampler_configure)            \
    X(sampler_state) X(sampler_reset) X(sampler_accept) X(sampler_rewind) X(sampler_probs)         \
    X(sampler_sample) X(sampler_verify) X(sampler_tokens) X(sample_batch)                          \
    /* objects.c */                                                                                \
    X(undo)
/* clang-format on */

#define DECLARE_BINDING(word) binding py_##word;
BINDINGS(DECLARE_BINDING)
