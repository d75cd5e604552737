#include "kernels/table.h"

#include "simd/portable.h"

#define ISA(name) portable_##name
#include "kernels/all.h"
