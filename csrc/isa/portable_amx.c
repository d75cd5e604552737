/* The kernel for AMX on the registers' twin. It is slow, and only tests choose it. */
#include "kernels/table.h"

#include "simd/portable.h"

#include "simd/amx_twin.h"

static bool always(void) { return true; }

#define ISA(name) portable_##name
#define AMX_IS_ALLOWED always
#include "kernels/amx/attend.h"
