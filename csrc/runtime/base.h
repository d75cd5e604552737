/* What every file needs: compiler spellings and small integer helpers. */
#ifndef PS_BASE_H
#define PS_BASE_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "pysoftmax.h"

#if defined(__x86_64__) || defined(_M_X64)
#define PS_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define PS_ARM 1
#endif

/* A TEMPLATE is called with constants, and each call compiles to a loop of its own. */
#if defined(__GNUC__) || defined(__clang__)
#define TEMPLATE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define UNROLL_TWICE _Pragma("GCC unroll 2")
#define PREFETCH(address) __builtin_prefetch((const void *)(address))
#else
#define TEMPLATE static __forceinline
#define NOINLINE __declspec(noinline)
#define UNROLL
#define UNROLL_TWICE
#define PREFETCH(address) ((void)(address))
#endif

enum { CACHE_LINE = 64, MAX_LANES = 16 };

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }

static inline int64_t clamp(int64_t x, int64_t low, int64_t high) {
    return x < low ? low : x > high ? high : x;
}

/* A row length that has room for whole vectors and is an odd number of cache lines, so that
 * successive rows fall in different cache sets. */
static inline size_t padded_pitch(size_t length) { return round_up(length, MAX_LANES) | MAX_LANES; }

#endif
