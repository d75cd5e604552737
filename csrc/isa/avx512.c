#include "kernels/table.h"

#if PS_X86
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,fma,popcnt")

#include "simd/avx512.h"

#define ISA(name) avx512_##name
#include "kernels/all.h"
END_TARGET
#endif
