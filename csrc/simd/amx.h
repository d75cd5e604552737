/* AMX's eight matrix registers. amx_twin.h says what each operation means. A register's number must
 * be a literal. */
#ifdef _MSC_VER

#define MATRIX_ZERO(r) _tile_zero(r)
#define MATRIX_LOAD(r, from, stride) _tile_loadd(r, from, (int)(stride))
#define MATRIX_STREAM(r, from, stride) _tile_stream_loadd(r, from, (int)(stride))
#define MATRIX_GAP (__nop(), __nop(), __nop(), __nop(), __nop(), __nop(), __nop(), __nop())
#define MATRIX_STORE(r, to, stride) _tile_stored(r, to, (int)(stride))
#define MATRIX_MULTIPLY(c, a, b) _tile_dpbf16ps(c, a, b)
TEMPLATE void save_configuration(amx_configuration *to) { _tile_storeconfig(to); }
TEMPLATE void load_configuration(const amx_configuration *from) { _tile_loadconfig(from); }

#else

/* gcc's intrinsics don't say what memory they read, so it deletes the stores that feed them. */
#define MATRIX_ZERO(r) __asm__ volatile("tilezero %%tmm" #r : :)
#define MATRIX_LOAD(r, from, stride)                                                               \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #r                                               \
                     :                                                                             \
                     : "r"(from), "r"((size_t)(stride))                                            \
                     : "memory")
#define MATRIX_STREAM(r, from, stride)                                                             \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #r                                             \
                     :                                                                             \
                     : "r"(from), "r"((size_t)(stride))                                            \
                     : "memory")
#define MATRIX_GAP __asm__ volatile("nop; nop; nop; nop; nop; nop; nop; nop")
#define MATRIX_STORE(r, to, stride)                                                                \
    __asm__ volatile("tilestored %%tmm" #r ", (%0,%1,1)"                                           \
                     :                                                                             \
                     : "r"(to), "r"((size_t)(stride))                                              \
                     : "memory")
#define MATRIX_MULTIPLY(c, a, b)                                                                   \
    __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :)
TEMPLATE void save_configuration(amx_configuration *to) {
    __asm__ volatile("sttilecfg %0" : "=m"(*to));
}
TEMPLATE void load_configuration(const amx_configuration *from) {
    __asm__ volatile("ldtilecfg %0" : : "m"(*from));
}

#endif
