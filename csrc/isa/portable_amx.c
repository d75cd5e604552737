/* The kernel for AMX on the registers' twin. It is slow, and only tests choose it. */
#if defined(__GNUC__) && !defined(PS_NO_TEMPLATES)
#define PS_NO_TEMPLATES /* which would take a minute to compile, and swell the wheel */
#endif
#include "kernels/table.h"

#include "simd/portable.h"

#include "simd/amx_twin.h"

static bool always(void) { return true; }

#define ISA(name) portable_##name
#define AMX_IS_ALLOWED always
#include "kernels/amx/attend.h"
