/* The integer kernels for NEON with sdot and udot. */
#include "isa/features.h"
#include "kernels/table.h"

#if PS_ARM && PS_KNOWS_NEON_DOT
#include <arm_neon.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define PS_BYTE_DOT
#include "simd/neon.h"

#define ISA(name) neon_dot_##name
#include "kernels/integer/attend.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
