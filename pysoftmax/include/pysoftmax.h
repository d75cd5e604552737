/* pysoftmax: stable softmax, attention and token sampling on CPUs, for C and C++.
 *
 * In Python, pysoftmax.capi.get_include() gives this file's folder, and get_library() the file to
 * link to. pysoftmax.capi.lib has the same functions, through cffi.
 *
 * Arrays are contiguous and in C order. A result has the very bits that the Python function of the
 * same name gives. The functions need no GIL, and any number of threads may call them at once.
 * They leave the floating-point mode and flags as they were, and run on a stack of 64 kB.
 * Large jobs use the threads that pysoftmax.set_num_threads allows, or one if there is no Python.
 *
 * A negative result is one of the statuses below. An array may have up to 2^40 elements, and only
 * an empty one may be null. An output may not overlap an input, unless a function says so. */
#ifndef PYSOFTMAX_H
#define PYSOFTMAX_H

#include <stddef.h>
#include <stdint.h>

#ifndef PS_API
#define PS_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum {
    PS_OK = 0,
    PS_NO_MEMORY = -1,
    PS_NAN_LOGITS = -2,
    PS_NO_CANDIDATE = -3, /* Every logit is -inf. */
    PS_BAD_WEIGHTS = -4,
    PS_BAD_SHAPE = -5,
    PS_BAD_POINTER = -6, /* An array is null, or an output overlaps an input. */
    PS_BAD_SETTING = -7  /* A number such as `u` or `scale` is NaN, or out of its range. */
};

/* A sentence that explains a status, and lasts for ever. */
PS_API const char *ps_status_text(int status);

/* Softmax and its log, over each of `rows` rows of `n` numbers. `out` may be `x` itself.
 *
 * An entry of -inf gets probability 0, a row of them gets zeros, and entries of +inf share all the
 * probability. A NaN makes its own row NaN, which is no error. */
PS_API int ps_softmax_f32(const float *x, float *out, size_t rows, size_t n);
PS_API int ps_softmax_f64(const double *x, double *out, size_t rows, size_t n);
PS_API int ps_log_softmax_f32(const float *x, float *out, size_t rows, size_t n);
PS_API int ps_log_softmax_f64(const double *x, double *out, size_t rows, size_t n);

/* log(sum(exp(x))) without overflow. `out` gets one number for each row. */
PS_API int ps_logsumexp_f32(const float *x, float *out, size_t rows, size_t n);
PS_API int ps_logsumexp_f64(const double *x, double *out, size_t rows, size_t n);

/* Draws an index in proportion to its weight: the first whose cumulative share is above `u`, which
 * is a uniform number from 0 to 1. Weights are finite, not negative, and not all zero. */
PS_API int64_t ps_categorical_f32(const float *weights, size_t n, double u);
PS_API int64_t ps_categorical_f64(const double *weights, size_t n, double u);

/* Draws a token from fewer than 2^31 logits. The settings apply in this order:
 *
 *   temperature   divides the logits; 0 keeps only the best token              off at 1
 *   top_k         keeps this many best tokens                                  off at 0 or -1
 *   top_p         keeps the fewest best tokens with this much probability      off at 1
 *   min_p         keeps those at least this times as likely as the best        off at 0 */
PS_API int64_t ps_sample_f32(const float *logits, size_t n, double temperature, int64_t top_k,
                             double top_p, double min_p, double u);
PS_API int64_t ps_sample_f64(const double *logits, size_t n, double temperature, int64_t top_k,
                             double top_p, double min_p, double u);

/* softmax(scale * q k^T) v. The usual scale is 1 / sqrt(dim).
 *
 * q and out are (heads, queries, dim), and k and v are (kv_heads, keys, dim), where `heads` is a
 * multiple of `kv_heads`. With `causal`, the queries are the newest tokens: the last one sees every
 * key, and each earlier one a key fewer. A query that sees no key gives zeros. There may be up to
 * 2^22 heads of a size up to 2^22, and 2^31 queries and keys. */
PS_API int ps_attention_f32(const float *q, const float *k, const float *v, float *out,
                            size_t heads, size_t kv_heads, size_t queries, size_t keys, size_t dim,
                            double scale, int causal);

#ifdef __cplusplus
}
#endif

#endif
