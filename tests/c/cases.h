/* Random calls of the core and the C API, shared by the checker and the fuzzer.
 *
 * A case makes its choices with pick(). A tame case is compared with double-precision loops. A wild
 * one has absurd values and settings, and must only stay in bounds and return. */
#ifndef CASES_H
#define CASES_H

#include <stdio.h>

#include "runtime/layout.h"

/* The program supplies these. pick returns a number in [0, choices). */
size_t pick(size_t choices);
extern bool wild;

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))
#define ONE_OF(...)                                                                                \
    ((double[]){__VA_ARGS__}[pick(sizeof((double[]){__VA_ARGS__}) / sizeof(double))])
#define SHAPE(...)                                                                                 \
    (int)(sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t)), (size_t[]) { __VA_ARGS__ }

/* arrays.c. Arrays touch an unreadable page at one end, and last until free_arrays. */
ps_array plain_array(ps_dtype dtype, int ndim, const size_t *shape);
/* With its axes in any order, with gaps or reversed, and at any alignment. */
ps_array any_array(ps_dtype dtype, int ndim, const size_t *shape);
void free_arrays(void);
/* Elements are numbered in C order. */
double get(const ps_array *a, size_t index);
void set(const ps_array *a, size_t index, double value);
/* Fills with uniform numbers, among which a wild case has NaNs, infinities and extremes. */
ps_array filled(ps_array a, double low, double high);
ps_dtype any_float(void);
/* A size up to `most`, mostly small. Only a wild case may get 0. */
size_t any_size(size_t most);
/* The tame value, or in a wild case often an absurd one. */
double setting(double tame);
bool is_close(double actual, double expected, double relative, double absolute);

/* The most that an element of attention's output may be off. */
static inline double tolerance_of(ps_precision precision, bool in_cache) {
    static const double all[PS_PRECISIONS] = {[PS_FLOAT32] = 3e-6,
                                              [PS_INT16] = 1e-3,
                                              [PS_INT8] = 0.08,
                                              [PS_BFLOAT16] = 0.025,
                                              [PS_FLOAT16] = 3e-3};
    return precision == PS_INT8 && in_cache ? 0.05 : all[precision];
}

/* Each returns the status of its call, and compares only if that is PS_OK. */
int softmax_case(void);
int attention_case(void);
int cache_case(void);
int sampling_case(void);
int sampler_case(void);
int weights_case(void);
int api_case(void);

static inline int any_case(void) {
    static int (*const cases[])(void) = {softmax_case, attention_case, cache_case, sampling_case,
                                         sampler_case, weights_case,   api_case};
    int status = cases[pick(sizeof cases / sizeof *cases)]();
    free_arrays();
    return status;
}

#endif
