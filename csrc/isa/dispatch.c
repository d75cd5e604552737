/* Finds the instruction sets that this CPU and OS support, and holds the chosen one. */
#include <stdatomic.h>

#include "kernels/table.h"

#if PS_X86
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif

enum { EBX = 1, ECX = 2 };

static bool cpuid_has(unsigned leaf, int reg, uint32_t bits) {
    unsigned regs[4] = {0};
#ifdef _MSC_VER
    __cpuid((int *)regs, 0);
    if (regs[0] < leaf)
        return false;
    __cpuidex((int *)regs, (int)leaf, 0);
#else
    __get_cpuid_count(leaf, 0, &regs[0], &regs[1], &regs[2], &regs[3]);
#endif
    return (regs[reg] & bits) == bits;
}

/* Whether the OS saves these register files when it switches threads. */
static bool os_saves(uint32_t files) {
#ifdef _MSC_VER
    uint32_t saved = (uint32_t)_xgetbv(0);
#else
    uint32_t saved;
    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
#endif
    return (saved & files) == files;
}

static bool has_avx2(void) {
    enum { FMA = 1 << 12, POPCNT = 1 << 23, OSXSAVE = 1 << 27, AVX = 1 << 28, F16C = 1 << 29 };
    enum { AVX2 = 1 << 5, XMM_YMM = 0x06 };
    return cpuid_has(1, ECX, FMA | POPCNT | OSXSAVE | AVX | F16C) && cpuid_has(7, EBX, AVX2) &&
           os_saves(XMM_YMM);
}

static bool has_avx512(void) {
    enum { AVX512F = 1 << 16, AVX512BW = 1 << 30, MASKS_ZMM = 0xe0 };
    return has_avx2() && cpuid_has(7, EBX, AVX512F | AVX512BW) && os_saves(MASKS_ZMM);
}

static bool has_vnni(void) {
    enum { AVX512_VNNI = 1 << 11 };
    static atomic_int known = -1;
    if (known < 0)
        known = cpuid_has(7, ECX, AVX512_VNNI);
    return known;
}
#endif

static bool always(void) { return true; }

extern const kernel_table avx512_vnni_kernels, avx512_kernels, avx2_kernels, neon_kernels,
    portable_kernels;

static const struct {
    const char *name;
    const kernel_table *kernels;
    bool (*supported)(void);
} isas[] = {
#if PS_X86
    {"avx512", &avx512_kernels, has_avx512},
    {"avx2", &avx2_kernels, has_avx2},
#elif PS_ARM
    {"neon", &neon_kernels, always},
#endif
    {"portable", &portable_kernels, always},
};

enum { ISAS = sizeof isas / sizeof *isas };

/* Each set implies those after it, so the usable ones are a tail of the list. */
static int best_isa(void) {
    static atomic_int known = -1;
    int best = known;
    if (best < 0) {
        for (best = 0; !isas[best].supported(); best++) {
        }
        known = best;
    }
    return best;
}

static atomic_int chosen;

const char *ps_isa_name(int index) {
    return index >= 0 && index < ISAS - best_isa() ? isas[best_isa() + index].name : NULL;
}

int ps_get_isa(void) { return chosen; }

void ps_set_isa(int index) {
    if (ps_isa_name(index))
        chosen = index;
}

const kernel_table *current_kernels(void) {
    const kernel_table *table = isas[best_isa() + chosen].kernels;
#if PS_X86
    if (table == &avx512_kernels && has_vnni())
        return &avx512_vnni_kernels;
#endif
    return table;
}

double ps_peak_flops(int64_t steps) { return current_kernels()->peak_flops(steps); }
