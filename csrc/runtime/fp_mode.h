/* The floating-point mode. Work runs in a known one, whatever the caller's is. */
#pragma once

#include "runtime/base.h"

/* Both modes round to nearest and trap nothing. FP_FLUSH also treats subnormals as zero, since
 * arithmetic on them is up to a hundred times slower. */
#if PS_X86
#include <xmmintrin.h>
typedef enum { FP_IEEE = 0x1f80, FP_FLUSH = 0x9fc0 } fp_mode_name;
#define FP_FLAGS 0x3f /* which only record what has happened */
static inline uint64_t fp_mode_get(void) { return _mm_getcsr(); }
static inline void fp_mode_set(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif PS_ARM && defined(__GNUC__)
typedef enum { FP_IEEE = 0, FP_FLUSH = 1 << 24 } fp_mode_name;
static inline uint64_t fp_mode_get(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void fp_mode_set(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#include <fenv.h>
typedef enum { FP_IEEE = FE_TONEAREST, FP_FLUSH = FE_TONEAREST } fp_mode_name;
static inline uint64_t fp_mode_get(void) { return (uint64_t)fegetround(); }
static inline void fp_mode_set(uint64_t mode) { fesetround((int)mode); }
#endif

#ifndef FP_FLAGS
#define FP_FLAGS 0
#endif

static inline bool is_fp_mode(uint64_t current, fp_mode_name mode) {
    return (current & ~(uint64_t)FP_FLAGS) == mode;
}

/* Returns the mode to hand back to fp_mode_set afterwards. */
static inline uint64_t fp_mode_enter(fp_mode_name mode) {
    uint64_t callers = fp_mode_get();
    fp_mode_set(mode);
    return callers;
}
