#include "kernels/table.h"

#if PS_ARM
#include <arm_neon.h>

#include "simd/neon.h"

#define ISA(name) neon_##name
#include "kernels/all.h"
#endif
