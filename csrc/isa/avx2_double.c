#define PS_DOUBLE
#include "isa/avx2.c"
