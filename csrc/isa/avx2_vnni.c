/* The integer kernels for AVX2 with VNNI's 256-bit form. */
#include "isa/features.h"
#include "kernels/table.h"

#if PS_X86 && PS_KNOWS_AVX_VNNI
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,avxvnni,fma,f16c,popcnt"))),              \
                             apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,avxvnni,fma,f16c,popcnt")
#endif

#define PS_BYTE_DOT
#include "simd/avx2.h"

#define ISA(name) avx2_vnni_##name
#include "kernels/integer/attend.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
