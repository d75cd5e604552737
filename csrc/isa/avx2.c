#include "kernels/table.h"

#if PS_X86
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,popcnt"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma,f16c,popcnt")
#endif

#include "simd/avx2.h"

#define ISA(name) avx2_##name
#include "kernels/all.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
