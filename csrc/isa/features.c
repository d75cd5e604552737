#include "isa/features.h"

#if PS_X86

#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif

enum { EAX, EBX, ECX, EDX };

/* 0 for a leaf that the CPU lacks. */
static uint32_t cpuid(unsigned leaf, unsigned subleaf, int reg) {
    unsigned regs[4] = {0};
#ifdef _MSC_VER
    __cpuid((int *)regs, 0);
    if (regs[0] < leaf)
        return 0;
    __cpuidex((int *)regs, (int)leaf, (int)subleaf);
#else
    __get_cpuid_count(leaf, subleaf, &regs[0], &regs[1], &regs[2], &regs[3]);
#endif
    return regs[reg];
}

static bool cpuid_has(unsigned leaf, unsigned subleaf, int reg, uint32_t bits) {
    return (cpuid(leaf, subleaf, reg) & bits) == bits;
}

/* Our kernel needs palette 1 to have 8 registers of 16 rows of 64 bytes. A hypervisor may show
 * AMX's feature bits and leave this leaf empty. */
static bool has_amx_palette(void) {
    enum { PALETTES = 0x1d };
    uint32_t registers = cpuid(PALETTES, 1, EBX) >> 16,
             row_bytes = cpuid(PALETTES, 1, EBX) & 0xffff;
    uint32_t rows = cpuid(PALETTES, 1, ECX) & 0xffff;
    return cpuid(PALETTES, 0, EAX) >= 1 && registers >= 8 && rows >= 16 && row_bytes >= 64;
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

unsigned cpu_features(void) {
    enum { FMA = 1 << 12, POPCNT = 1 << 23, OSXSAVE = 1 << 27, AVX = 1 << 28, F16C = 1 << 29 };
    enum { AVX2 = 1 << 5, AVX512F = 1 << 16, AVX512DQ = 1 << 17, AVX512BW = 1 << 30 };
    enum { AVX512_VNNI = 1 << 11, AVX_VNNI = 1 << 4, AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24 };
    enum { XMM_YMM = 0x06, MASKS_ZMM = 0xe0, MATRICES = 0x60000 };
    if (!cpuid_has(1, 0, ECX, FMA | POPCNT | OSXSAVE | AVX | F16C) || !cpuid_has(7, 0, EBX, AVX2) ||
        !os_saves(XMM_YMM))
        return 0;
    unsigned features = HAS_AVX2 | (cpuid_has(7, 1, EAX, AVX_VNNI) ? HAS_AVX_VNNI : 0);
    if (cpuid_has(7, 0, EBX, AVX512F | AVX512BW) && os_saves(MASKS_ZMM))
        features |= HAS_AVX512 | (cpuid_has(7, 0, ECX, AVX512_VNNI) ? HAS_AVX512_VNNI : 0);
    if (cpuid_has(7, 0, EDX, AMX_BF16 | AMX_TILE) && cpuid_has(7, 0, EBX, AVX512DQ) &&
        os_saves(MATRICES) && has_amx_palette())
        features |= HAS_AMX;
    return features;
}

#elif PS_ARM && defined(__linux__)

#include <sys/auxv.h>

unsigned cpu_features(void) {
    enum { ASIMDDP = 1 << 20 };
    return HAS_NEON | (getauxval(AT_HWCAP) & ASIMDDP ? HAS_NEON_DOT : 0);
}

#elif PS_ARM && defined(_WIN32)

#include <windows.h>

unsigned cpu_features(void) {
    enum { ARM_V82_DP_INSTRUCTIONS = 43 };
    return HAS_NEON | (IsProcessorFeaturePresent(ARM_V82_DP_INSTRUCTIONS) ? HAS_NEON_DOT : 0);
}

#elif PS_ARM && defined(__ARM_FEATURE_DOTPROD) /* as on every Mac */
unsigned cpu_features(void) { return HAS_NEON | HAS_NEON_DOT; }
#elif PS_ARM
unsigned cpu_features(void) { return HAS_NEON; }
#else
unsigned cpu_features(void) { return 0; }
#endif
