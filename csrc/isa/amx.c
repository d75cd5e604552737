/* The kernel for AMX, whose other steps are AVX-512. */
#include "isa/features.h"
#include "kernels/table.h"
#include "runtime/os.h"

#if PS_X86 && PS_KNOWS_AMX
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512dq,fma,popcnt")

#define PS_AMX
#include "simd/amx.h"
#include "simd/avx512.h"

#define ISA(name) avx512_##name
#define AMX_IS_ALLOWED os_allows_amx
#include "kernels/amx/attend.h"
END_TARGET
#endif
