/* The integer kernels for AVX2 with VNNI's 256-bit form. */
#include "isa/features.h"
#include "kernels/table.h"

#if PS_X86 && PS_KNOWS_AVX_VNNI
#include <immintrin.h>

BEGIN_TARGET("avx2,avxvnni,fma,f16c,popcnt")

#define PS_BYTE_DOT
#include "simd/avx2.h"

#define ISA(name) avx2_vnni_##name
#include "kernels/integer/attend.h"
END_TARGET
#endif
