/* The libFuzzer harness: the input's bytes make a case's choices. See the Makefile. */
#include "cases.h"

bool wild;
static const uint8_t *next, *end;

size_t pick(size_t choices) {
    size_t number = 0;
    for (size_t reach = 1; reach < choices && next < end; reach *= 256)
        number = number * 256 + *next++;
    return number % choices;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    next = data;
    end = data + size;
    ps_set_isa((int)pick(3));
    wild = pick(4) > 0;
    CHECK(any_case() == PS_OK || wild);
    return 0;
}
