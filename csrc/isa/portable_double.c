#define PS_DOUBLE
#include "isa/portable.c"
