#define PS_DOUBLE
#include "isa/avx512.c"
