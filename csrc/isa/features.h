/* What this CPU can do, and its OS allows. */
#pragma once

#include "runtime/base.h"

enum {
    HAS_AVX2 = 1 << 0,   /* with FMA, F16C and POPCNT */
    HAS_AVX512 = 1 << 1, /* F and BW */
    HAS_AVX512_VNNI = 1 << 2,
    HAS_AVX_VNNI = 1 << 3,
    HAS_NEON = 1 << 4,
    HAS_NEON_DOT = 1 << 5,
    HAS_AMX = 1 << 6, /* with bfloat16, and AVX-512's DQ */
};

unsigned cpu_features(void);

/* Older compilers don't know these instructions, and build without their kernels. build.py asks
 * the assembler, which may be older than its compiler. */
#ifdef PS_OLD_ASSEMBLER
#define PS_KNOWS_AVX_VNNI 0
#elif defined(__clang__) && defined(__apple_build_version__)
#define PS_KNOWS_AVX_VNNI (__clang_major__ >= 13)
#elif defined(__clang__)
#define PS_KNOWS_AVX_VNNI (__clang_major__ >= 12)
#elif defined(__GNUC__)
#define PS_KNOWS_AVX_VNNI (__GNUC__ >= 11)
#else
#define PS_KNOWS_AVX_VNNI (_MSC_VER >= 1930)
#endif

#define PS_KNOWS_AMX PS_KNOWS_AVX_VNNI /* They came in the same releases. */

#if defined(__clang__) && __clang_major__ < 16 && !defined(__ARM_FEATURE_DOTPROD)
#define PS_KNOWS_NEON_DOT 0
#else
#define PS_KNOWS_NEON_DOT 1
#endif
