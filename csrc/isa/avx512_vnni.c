/* The integer kernels for AVX-512 with VNNI. */
#include "isa/features.h"
#include "kernels/table.h"

#if PS_X86
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512vnni,fma,popcnt")

#define PS_BYTE_DOT
#include "simd/avx512.h"

#define ISA(name) avx512_vnni_##name
#include "kernels/integer/attend.h"
END_TARGET
#endif
