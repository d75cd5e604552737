/* The integer kernels for NEON with sdot and udot. */

/* gcc inlines only between functions for the same architecture, so this precedes every header. */
#if defined(__aarch64__) && !defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#include "isa/features.h"
#include "kernels/table.h"

#if PS_ARM && PS_KNOWS_NEON_DOT
#include <arm_neon.h>

#ifdef __clang__
BEGIN_TARGET("dotprod")
#endif

#define PS_BYTE_DOT
#include "simd/neon.h"

#define ISA(name) neon_dot_##name
#include "kernels/integer/attend.h"
END_TARGET
#endif
