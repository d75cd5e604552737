/* The floating-point mode. Work runs in a known one, whatever the caller's is.
 *
 * A mode that is read includes the exception flags, so setting it again also takes back those that
 * we have raised. Kernels raise them freely, in lanes whose results they drop. */
#pragma once

#include "runtime/base.h"

/* Both modes round to nearest and trap nothing. FP_FLUSH also treats subnormals as zero, since
 * arithmetic on them is up to a hundred times slower. */
#if PS_X86
#include <xmmintrin.h>
typedef enum { FP_IEEE = 0x1f80, FP_FLUSH = 0x9fc0 } fp_mode_name;
#define FP_FLAGS ((uint64_t)0x3f)
static inline uint64_t fp_mode_get(void) { return _mm_getcsr(); }
static inline void fp_mode_set(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif PS_ARM && defined(__GNUC__)
typedef enum { FP_IEEE = 0, FP_FLUSH = 1 << 24 } fp_mode_name;
#define FP_FLAGS (UINT64_MAX << 32)
static inline uint64_t fp_mode_get(void) {
    uint64_t control, flags;
    __asm__ volatile("mrs %0, fpcr\n mrs %1, fpsr" : "=r"(control), "=r"(flags) : : "memory");
    return flags << 32 | control;
}
static inline void fp_mode_set(uint64_t mode) {
    if ((mode ^ fp_mode_get()) & ~FP_FLAGS) /* Writing the controls may drain the pipeline. */
        __asm__ volatile("msr fpcr, %0" : : "r"(mode & ~FP_FLAGS) : "memory");
    __asm__ volatile("msr fpsr, %0" : : "r"(mode >> 32) : "memory");
}
#else
#include <fenv.h>
typedef enum { FP_IEEE = FE_TONEAREST, FP_FLUSH = FE_TONEAREST } fp_mode_name;
#define FP_FLAGS (UINT64_MAX << 32)
static inline uint64_t fp_mode_get(void) {
    return (uint64_t)fetestexcept(FE_ALL_EXCEPT) << 32 | (uint32_t)fegetround();
}
static inline void fp_mode_set(uint64_t mode) {
    fesetround((int)(uint32_t)mode);
    feclearexcept(FE_ALL_EXCEPT);
    feraiseexcept((int)(mode >> 32));
}
#endif

/* Returns the mode to hand to fp_mode_restore afterwards. A change costs as much as a short
 * softmax, so these two make none that is not needed. */
static inline uint64_t fp_mode_enter(fp_mode_name mode) {
    uint64_t callers = fp_mode_get();
    if ((callers & ~FP_FLAGS) != mode)
        fp_mode_set(mode | (callers & FP_FLAGS));
    return callers;
}

static inline void fp_mode_restore(uint64_t callers) {
    if (fp_mode_get() != callers)
        fp_mode_set(callers);
}
