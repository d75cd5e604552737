/* AVX-512 with the integer kernels compiled for VNNI. The bits are the same. */
#include "kernels/table.h"

#if PS_X86
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,fma,popcnt"))),    \
                             apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512bw,avx512vnni,fma,popcnt")
#endif

#define PS_VNNI
#include "simd/avx512.h"

#include "kernels/attention_integer.h"
#include "kernels/peak.h"

extern const real_kernels avx512_f32, avx512_f64;
extern const attention_kernels avx512_attention;
extern const sampling_kernels avx512_sampling;
const kernel_table avx512_vnni_kernels = {
    FUSED_FMA, &avx512_f32, &avx512_f64, &avx512_attention, &integer, &avx512_sampling, peak_flops};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
