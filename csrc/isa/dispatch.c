/* Chooses the kernels for this CPU, and holds the choice. */
#include <stdatomic.h>

#include "isa/features.h"
#include "kernels/table.h"
#include "runtime/os.h"

#define DECLARE_KERNELS(isa)                                                                       \
    extern const real_kernels isa##_f32, isa##_f64;                                                \
    extern const attention_kernels isa##_attention;                                                \
    extern const sampling_kernels isa##_sampling;                                                  \
    extern const integer_kernels isa##_integer

DECLARE_KERNELS(avx512);
DECLARE_KERNELS(avx2);
DECLARE_KERNELS(neon);
DECLARE_KERNELS(portable);
extern const integer_kernels avx512_vnni_integer, avx2_vnni_integer, neon_dot_integer;
extern const amx_kernels avx512_amx, portable_amx;

/* Best first. Users see only the part of a name before any plus, and get its best row that can run.
 * Tests choose among all. */
static const struct {
    const char *name;
    unsigned needs;
    kernel_table kernels;
} rows[] = {
#if PS_X86
#if PS_KNOWS_AMX
    {"amx", HAS_AVX512 | HAS_AVX512_VNNI | HAS_AMX, KERNEL_TABLE(avx512, avx512_vnni, &avx512_amx)},
#endif
    {"avx512+vnni", HAS_AVX512 | HAS_AVX512_VNNI, KERNEL_TABLE(avx512, avx512_vnni, NULL)},
    {"avx512", HAS_AVX512, KERNEL_TABLE(avx512, avx512, NULL)},
#if PS_KNOWS_AVX_VNNI
    {"avx2+vnni", HAS_AVX2 | HAS_AVX_VNNI, KERNEL_TABLE(avx2, avx2_vnni, NULL)},
#endif
    {"avx2", HAS_AVX2, KERNEL_TABLE(avx2, avx2, NULL)},
#elif PS_ARM
#if PS_KNOWS_NEON_DOT
    {"neon+dot", HAS_NEON | HAS_NEON_DOT, KERNEL_TABLE(neon, neon_dot, NULL)},
#endif
    {"neon", HAS_NEON, KERNEL_TABLE(neon, neon, NULL)},
#endif
    {"portable", 0, KERNEL_TABLE(portable, portable, NULL)},
    {"portable+twin", 0, KERNEL_TABLE(portable, portable, &portable_amx)},
};

enum { ROWS = sizeof rows / sizeof *rows, NO_ROW = -1 };

/* Asked once, so that the rows keep their numbers: macOS may turn AVX-512 on later. */
static unsigned features(void) {
    enum { KNOWN = 1 << 30 };
    static atomic_uint found;
    if (!found)
        atomic_compare_exchange_strong(&found, &(unsigned){0}, cpu_features() | KNOWN);
    return found;
}

/* The index-th row that this CPU can run. */
static int row_of(int index) {
    for (int row = 0; row < ROWS; row++)
        if (!(rows[row].needs & ~features()) && index-- == 0)
            return row;
    return NO_ROW;
}

static atomic_int chosen_index, chosen_row = NO_ROW;

const char *ps_isa_name(int index) {
    return row_of(index) == NO_ROW ? NULL : rows[row_of(index)].name;
}

/* Without AMX, its row is the same as the next. */
int ps_get_isa(void) {
    int index = chosen_index;
    return rows[row_of(index)].needs & HAS_AMX && os_refused_amx() ? index + 1 : index;
}

bool ps_ask_for_amx(void) {
    const amx_kernels *amx = current_kernels()->amx;
    return amx && amx->is_allowed();
}

void ps_set_isa(int index) {
    int row = row_of(index);
    if (row != NO_ROW) {
        chosen_index = index;
        chosen_row = row;
    }
}

const kernel_table *current_kernels(void) {
    if (chosen_row == NO_ROW)
        ps_set_isa(0);
    return &rows[chosen_row].kernels;
}

double ps_peak_flops(int64_t steps) { return current_kernels()->attention->peak_flops(steps); }

double ps_peak_amx_flops(int64_t steps) {
    const amx_kernels *amx = current_kernels()->amx;
    return amx && amx->is_allowed() ? amx->peak_flops(steps) : 0;
}
