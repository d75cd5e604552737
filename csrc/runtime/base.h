/* What every file needs: compiler spellings and small integer helpers. */
#pragma once

/* Kernels state their preconditions, which a build with -DPS_CHECKED tests. */
#undef NDEBUG
#ifndef PS_CHECKED
#define NDEBUG
#endif

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(_M_FP_FAST)
#error "pysoftmax needs IEEE arithmetic: build it without fast-math flags."
#endif

#if defined(__x86_64__) || defined(_M_X64)
#define PS_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define PS_ARM 1
#endif

#ifdef __has_feature
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define PS_SANITIZED
#endif
#elif defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define PS_SANITIZED
#endif

/* A TEMPLATE is called with constants, and each call compiles to a loop of its own. With a
 * sanitizer's checks in every copy that would take the compiler many minutes. */
#if defined(PS_NO_TEMPLATES) || defined(PS_SANITIZED)
#define TEMPLATE static inline __attribute__((unused))
#define UNROLL
#define UNROLL_BY(count)
#elif defined(__clang__)
#define TEMPLATE static inline __attribute__((always_inline, unused))
#define UNROLL PRAGMA(clang loop unroll(full))
#define UNROLL_BY(count) PRAGMA(clang loop unroll_count(count))
#elif defined(__GNUC__)
#define TEMPLATE static inline __attribute__((always_inline))
#define UNROLL UNROLL_BY(32)
#define UNROLL_BY(count) PRAGMA(GCC unroll count)
#else
#define TEMPLATE static __forceinline
#define UNROLL
#define UNROLL_BY(count)
#endif
#define PRAGMA(text) _Pragma(#text)

/* A loop of constant length, which is unrolled. */
#define EACH(j, count) UNROLL for (int j = 0; j < (int)(count); j++)

/* The functions between these two may use more instructions. build.py tells MSVC of those. */
#ifdef __clang__
#define BEGIN_TARGET(features)                                                                     \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#elif defined(__GNUC__)
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#else
#define BEGIN_TARGET(features)
#define END_TARGET
#endif

#if defined(__GNUC__) || defined(__clang__)
#define NOINLINE __attribute__((noinline))
#define THREAD_LOCAL _Thread_local
#define PREFETCH(address) __builtin_prefetch((const void *)(address))
#define PREFETCH_TO_L2(address) __builtin_prefetch((const void *)(address), 0, 2)
#else
#define NOINLINE __declspec(noinline)
#define THREAD_LOCAL __declspec(thread)
#include <intrin.h>
#if PS_X86
#define PREFETCH(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
#define PREFETCH_TO_L2(address) _mm_prefetch((const char *)(address), _MM_HINT_T1)
#else
#define PREFETCH(address) __prefetch((const void *)(address))
#define PREFETCH_TO_L2 PREFETCH
#endif
#endif

enum { CACHE_LINE = 64, MEMORY_PAGE = 4096, MAX_LANES = 16, MAX_AXES = 64 };

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }

static inline size_t count_bits(uint64_t bits) {
    bits -= bits >> 1 & 0x5555555555555555;
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
    return (size_t)(((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56);
}
static inline size_t lowest_bit(uint64_t bits) { return count_bits(~bits & (bits - 1)); }

static inline char *align_to_line(void *address) {
    return (char *)address + (0 - (uintptr_t)address) % CACHE_LINE;
}

static inline int64_t clamp(int64_t x, int64_t low, int64_t high) {
    return x < low ? low : x > high ? high : x;
}

/* A row length that has room for whole vectors and is an odd number of cache lines, so that
 * successive rows fall in different cache sets. */
static inline size_t padded_pitch(size_t length) { return round_up(length, MAX_LANES) | MAX_LANES; }
