#define PS_DOUBLE
#include "isa/neon.c"
