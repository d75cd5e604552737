/* The AVX-VNNI kernels on any CPU with AVX2. It replaces isa/avx2_vnni.c and isa/features.c. */
#include <immintrin.h>

#include "isa/features.h"
#include "kernels/table.h"

unsigned cpu_features(void) { return HAS_AVX2 | HAS_AVX_VNNI; }

#pragma GCC target("avx2,fma,f16c,popcnt")

#include "vnni.h"

DOT_PRODUCT(dot_bytes, __m256i, uint8_t, int8_t)
DOT_PRODUCT(dot_pairs, __m256i, int16_t, int16_t)
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 dot_bytes
#define _mm256_dpwssd_avx_epi32 dot_pairs

#define PS_BYTE_DOT
#include "simd/avx2.h"

#define ISA(name) avx2_vnni_##name
#include "kernels/integer/attend.h"
