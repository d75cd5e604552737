/* cffi reads this file, so it has no directives.
 *
 * Adds the functions of bindings.h to the module `native`. Each argument is a Python object's
 * address. Returns NULL, or what went wrong. */
const char *pysoftmax_set_up(uintptr_t native, uintptr_t checks, uintptr_t numpy_api);
