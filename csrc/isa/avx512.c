#include "kernels/table.h"

#if PS_X86
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,fma,popcnt"))),               \
                             apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512bw,fma,popcnt")
#endif

#include "simd/avx512.h"

#define ISA(name) avx512_##name
#include "kernels/all.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
