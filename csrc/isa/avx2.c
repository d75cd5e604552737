#include "kernels/table.h"

#if PS_X86
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,popcnt")

#include "simd/avx2.h"

#define ISA(name) avx2_##name
#include "kernels/all.h"
END_TARGET
#endif
