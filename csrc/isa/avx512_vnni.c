/* The integer kernels for AVX-512 with VNNI. */
#include "isa/features.h"
#include "kernels/table.h"

#if PS_X86
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,fma,popcnt"))),    \
                             apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512bw,avx512vnni,fma,popcnt")
#endif

#define PS_BYTE_DOT
#include "simd/avx512.h"

#define ISA(name) avx512_vnni_##name
#include "kernels/integer/attend.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
