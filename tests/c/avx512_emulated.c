/* The AVX-512 kernels on any CPU, through SIMDe. It replaces csrc/isa/ and the dispatcher, and is
 * compiled four times, as they are: as is, with PS_DOUBLE, with PS_BYTE_DOT and with PS_AMX, whose
 * registers are the twin. */
#define PS_NO_TEMPLATES
#include "kernels/table.h"
#include "vnni.h"

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

/* What SIMDe lacks, or does by touching masked-off lanes, written from Intel's descriptions. */
typedef uint8_t __mmask8;
typedef uint16_t __mmask16;

#ifdef PS_DOUBLE
typedef double element;
typedef __m512d zmm;
#else
typedef float element;
typedef __m512 zmm;
#endif
enum { COUNT = 64 / sizeof(element) };
typedef union {
    zmm whole;
    element at[COUNT];
} opened;

static inline zmm masked_load(unsigned mask, const void *from) {
    opened v = {.at = {0}};
    for (int i = 0; i < COUNT; i++)
        if (mask >> i & 1)
            memcpy(&v.at[i], (const char *)from + i * sizeof(element), sizeof(element));
    return v.whole;
}

static inline void masked_store(void *to, unsigned mask, zmm a) {
    opened v = {a};
    for (int i = 0; i < COUNT; i++)
        if (mask >> i & 1)
            memcpy((char *)to + i * sizeof(element), &v.at[i], sizeof(element));
}

static inline void aligned_store(void *to, zmm a) {
    if ((uintptr_t)to % sizeof a)
        abort();
    memcpy(to, &a, sizeof a);
}

/* SIMDe's rounds twice. */
static inline zmm fused(zmm a, zmm b, zmm c) {
    opened x = {a}, y = {b}, z = {c};
    for (int i = 0; i < COUNT; i++)
        x.at[i] =
            sizeof(element) == 4 ? fmaf(x.at[i], y.at[i], z.at[i]) : fma(x.at[i], y.at[i], z.at[i]);
    return x.whole;
}

static inline element largest_lane(zmm a) {
    opened v = {a};
    for (int i = 1; i < COUNT; i++)
        v.at[0] = v.at[0] > v.at[i] ? v.at[0] : v.at[i];
    return v.at[0];
}

static inline double sum_of_lanes(__m512d a) {
    double at[8];
    memcpy(at, &a, sizeof at);
    return ((at[0] + at[4]) + (at[2] + at[6])) + ((at[1] + at[5]) + (at[3] + at[7]));
}

static inline zmm shuffled_quarters(zmm a, zmm b, int order) {
    zmm result;
    for (int i = 0; i < 4; i++)
        memcpy((char *)&result + 16 * i, (char *)(i < 2 ? &a : &b) + 16 * (order >> 2 * i & 3), 16);
    return result;
}

/* Converts `count` elements of one type to another. */
#define CONVERTER(name, from_type, from_dtype, to_type, to_dtype, count)                           \
    static inline to_type name(from_type a) {                                                      \
        to_type result;                                                                            \
        for (int i = 0; i < count; i++)                                                            \
            write_real(to_dtype, (char *)&result + i * dtype_size(to_dtype),                       \
                       read_real(from_dtype, (char *)&a + i * dtype_size(from_dtype)));            \
        return result;                                                                             \
    }
CONVERTER(doubles_of_floats, __m256, PS_F32, __m512d, PS_F64, 8)
CONVERTER(floats_of_doubles, __m512d, PS_F64, __m256, PS_F32, 8)
CONVERTER(floats_of_halves, __m256i, PS_F16, __m512, PS_F32, 16)
CONVERTER(halves_of_floats, __m512, PS_F32, __m256i, PS_F16, 16)

static inline __m512i widened(__m256i a) {
    uint16_t narrow[16];
    uint32_t wide[16];
    memcpy(narrow, &a, sizeof a);
    for (int i = 0; i < 16; i++)
        wide[i] = narrow[i];
    return _mm512_loadu_si512(wide);
}

static inline __m512i rounded(__m512 a) {
    float reals[16];
    int32_t words[16];
    memcpy(reals, &a, sizeof a);
    for (int i = 0; i < 16; i++)
        words[i] = fabsf(reals[i]) < 0x1p31f ? (int32_t)lrintf(reals[i]) : INT32_MIN;
    return _mm512_loadu_si512(words);
}

static inline __m512 floats_of_words(__m512i a) {
    int32_t words[16];
    float reals[16];
    memcpy(words, &a, sizeof a);
    for (int i = 0; i < 16; i++)
        reals[i] = (float)words[i];
    return _mm512_loadu_ps(reals);
}

#define NARROWER(name, vector, type)                                                               \
    static inline vector name(__m512i a) {                                                         \
        uint32_t wide[16];                                                                         \
        type narrow[16];                                                                           \
        vector result;                                                                             \
        memcpy(wide, &a, sizeof a);                                                                \
        for (int i = 0; i < 16; i++)                                                               \
            narrow[i] = (type)wide[i];                                                             \
        memcpy(&result, narrow, sizeof result);                                                    \
        return result;                                                                             \
    }
NARROWER(truncated, __m256i, uint16_t)
NARROWER(low_bytes, __m128i, uint8_t)

#ifdef PS_AMX
typedef uint64_t __mmask64;

static inline zmm above_floor(zmm a) {
    opened v = {a};
    for (int i = 0; i < COUNT; i++)
        v.at[i] = isinf(v.at[i]) ? 0 : v.at[i] - floorf(v.at[i]);
    return v.whole;
}
#undef _mm512_reduce_ps
#define _mm512_reduce_ps(a, rounding) above_floor(a)
#endif

DOT_PRODUCT(dot_bytes, __m512i, uint8_t, int8_t)
DOT_PRODUCT(dot_pairs, __m512i, int16_t, int16_t)

static inline __m512i shifted_with_sign(__m512i a, int bits) {
    int16_t numbers[32];
    memcpy(numbers, &a, sizeof a);
    for (int i = 0; i < 32; i++)
        numbers[i] = (int16_t)(numbers[i] >> bits);
    return _mm512_loadu_si512(numbers);
}

#undef _mm512_dpbusd_epi32
#undef _mm512_dpwssd_epi32
#undef _mm512_srai_epi16
#undef _mm512_cvtepi32_epi8
#define _mm512_dpbusd_epi32 dot_bytes
#define _mm512_dpwssd_epi32 dot_pairs
#define _mm512_srai_epi16 shifted_with_sign
#define _mm512_cvtepi32_epi8 low_bytes
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_fmadd_ps
#undef _mm512_fmadd_pd
#undef _mm512_shuffle_f32x4
#undef _mm512_shuffle_f64x2
#define _mm512_fmadd_ps fused
#define _mm512_fmadd_pd fused
#define _mm512_shuffle_f32x4 shuffled_quarters
#define _mm512_shuffle_f64x2 shuffled_quarters
#define _mm512_maskz_loadu_ps masked_load
#define _mm512_maskz_loadu_pd masked_load
#define _mm512_mask_storeu_ps masked_store
#define _mm512_mask_storeu_pd masked_store
#define _mm512_reduce_max_ps largest_lane
#define _mm512_reduce_max_pd largest_lane
#define _mm512_reduce_add_pd sum_of_lanes
#define _mm512_cvtps_pd doubles_of_floats
#define _mm512_cvtpd_ps floats_of_doubles
#define _mm512_cvtph_ps floats_of_halves
#define _mm512_cvtps_ph(a, rounding) halves_of_floats(a)
#define _mm512_cvtepu16_epi32 widened
#define _mm512_cvtps_epi32 rounded
#define _mm512_cvtepi32_ps floats_of_words
#define _mm512_cvtepi32_epi16 truncated
#define _mm512_stream_ps aligned_store
#define _mm512_stream_pd aligned_store
#define _mm_popcnt_u32 __builtin_popcount

#include "simd/avx512.h"

#ifdef PS_AMX
#include "simd/amx_twin.h"

static bool always(void) { return true; }

#define ISA(name) avx512_##name
#define AMX_IS_ALLOWED always
#include "kernels/amx/attend.h"

/* Whether a job has left the calling thread's configuration as it found it. */
bool amx_is_released(void) { return twin_configuration.palette == 0; }
#elif defined(PS_BYTE_DOT)
#define ISA(name) avx512_vnni_##name
#include "kernels/integer/attend.h"
#else
#define ISA(name) avx512_##name
#include "kernels/all.h"
#endif

#ifdef PS_FLOAT
extern const real_kernels avx512_f64;
extern const integer_kernels avx512_vnni_integer;
extern const amx_kernels avx512_amx;
bool amx_is_released(void);

static bool never(void) { return false; }
static const amx_kernels refused_amx = {.is_allowed = never};
static const kernel_table tables[] = {KERNEL_TABLE(avx512, avx512, &avx512_amx),
                                      KERNEL_TABLE(avx512, avx512_vnni, &refused_amx),
                                      KERNEL_TABLE(avx512, avx512, NULL)};
static int chosen;

const char *ps_isa_name(int index) {
    static const char *const names[] = {"amx", "avx512+vnni, with AMX refused", "avx512", NULL};
    return names[index];
}
int ps_get_isa(void) { return chosen; }
void ps_set_isa(int index) { chosen = index; }
const kernel_table *current_kernels(void) {
    if (!amx_is_released())
        abort();
    return &tables[chosen];
}
double ps_peak_flops(int64_t steps) { return peak_flops(steps); }
#endif
