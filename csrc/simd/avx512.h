/* AVX-512F and BW, and with PS_BYTE_DOT also VNNI. portable.h says what each operation means. */
#ifdef PS_DOUBLE
typedef double real;
typedef __m512d vec;
typedef __mmask8 vmask;
#define LANES 8
#define OP(name) _mm512_##name##_pd
#define COMPARE _mm512_cmp_pd_mask
#define SHUFFLE_QUARTERS _mm512_shuffle_f64x2
#else
typedef float real;
typedef __m512 vec;
typedef __mmask16 vmask;
#define LANES 16
#define OP(name) _mm512_##name##_ps
#define COMPARE _mm512_cmp_ps_mask
#define SHUFFLE_QUARTERS _mm512_shuffle_f32x4
#endif

#include "simd/x86.h"

#define FUSED_FMA 1
#define PREFILL_VECTORS 2
#define PREFILL_ROWS 8
#define DECODE_ROWS 4

TEMPLATE vec vabs(vec a) { return OP(abs)(a); }

TEMPLATE vmask vless(vec a, vec b) { return COMPARE(a, b, _CMP_LT_OQ); }
TEMPLATE vmask vat_least(vec a, vec b) { return COMPARE(a, b, _CMP_GE_OQ); }
TEMPLATE vmask vequal(vec a, vec b) { return COMPARE(a, b, _CMP_EQ_OQ); }
TEMPLATE vec vzero_where(vmask m, vec a) { return OP(maskz_mov)((vmask)~m, a); }
TEMPLATE vec vselect(vmask m, vec yes, vec no) { return OP(mask_blend)(m, no, yes); }
TEMPLATE bool vany(vmask m) { return m != 0; }

/* a * 2^n for a whole n, and 0 whatever a is if 2^n is less than a normal number. */
#define HAS_LDEXP
TEMPLATE vec vldexp(vec a, vec n) {
    vec least = vsplat(sizeof(real) == 4 ? FLT_MIN_EXP - 1 : DBL_MIN_EXP - 1);
    return OP(maskz_scalef)(COMPARE(n, least, _CMP_NLT_UQ), a, n);
}

TEMPLATE vec vload_first(const void *from, size_t count) {
    return OP(maskz_loadu)((vmask)((1u << count) - 1), from);
}
TEMPLATE void vstore_first(void *to, vec a, size_t count) {
    OP(mask_storeu)(to, (vmask)((1u << count) - 1), a);
}

TEMPLATE real vmax_across(vec a) { return OP(reduce_max)(a); }

/* Transposes the 128-bit quarters of four vectors that lie `step` apart. */
TEMPLATE void transpose_quarters(vec *to, const vec *from, int step) {
    vec even_low = SHUFFLE_QUARTERS(from[0], from[step], 0x88);
    vec odd_low = SHUFFLE_QUARTERS(from[0], from[step], 0xdd);
    vec even_high = SHUFFLE_QUARTERS(from[2 * step], from[3 * step], 0x88);
    vec odd_high = SHUFFLE_QUARTERS(from[2 * step], from[3 * step], 0xdd);
    to[0] = SHUFFLE_QUARTERS(even_low, even_high, 0x88);
    to[step] = SHUFFLE_QUARTERS(odd_low, odd_high, 0x88);
    to[2 * step] = SHUFFLE_QUARTERS(even_low, even_high, 0xdd);
    to[3 * step] = SHUFFLE_QUARTERS(odd_low, odd_high, 0xdd);
}

TEMPLATE void vtranspose(vec rows[LANES]) {
    vec pairs[LANES];
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = OP(unpacklo)(rows[i], rows[i + 1]);
        pairs[i + 1] = OP(unpackhi)(rows[i], rows[i + 1]);
    }
#ifdef PS_DOUBLE
    const vec *quarters = pairs;
#else
    vec quarters[LANES];
    for (int i = 0; i < LANES; i += 4)
        for (int j = 0; j < 2; j++) {
            quarters[i + 2 * j] = _mm512_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0x44);
            quarters[i + 2 * j + 1] = _mm512_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0xee);
        }
#endif
    for (int i = 0; i < LANES / 4; i++)
        transpose_quarters(rows + i, quarters + i, LANES / 4);
}

#ifdef PS_DOUBLE

TEMPLATE vec vshift_to_exponent(vec a) {
    return _mm512_castsi512_pd(_mm512_slli_epi64(_mm512_castpd_si512(a), 52));
}
TEMPLATE double vsum_across(vec a) { return _mm512_reduce_add_pd(a); }

#else

TEMPLATE __m256 high_half(vec a) { return _mm512_castps512_ps256(SHUFFLE_QUARTERS(a, a, 0xee)); }

TEMPLATE vec vshift_to_exponent(vec a) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23));
}
TEMPLATE double vsum_across(vec a) {
    return _mm512_reduce_add_pd(
        _mm512_add_pd(_mm512_cvtps_pd(_mm512_castps512_ps256(a)), _mm512_cvtps_pd(high_half(a))));
}

TEMPLATE vec vload_f16(const char *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}
TEMPLATE vec vload_bf16(const char *from) {
    __m512i words = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
    return _mm512_castsi512_ps(_mm512_slli_epi32(words, 16));
}
TEMPLATE vec vload_bool(const char *from) {
    __m128i hidden = _mm_cmpeq_epi8(_mm_loadu_si128((const void *)from), _mm_setzero_si128());
    return _mm512_maskz_mov_ps((vmask)_mm_movemask_epi8(hidden), vsplat(-INFINITY));
}
TEMPLATE void vstore_f16(char *to, vec a) {
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

#define SUM_FOUR_DISTANCES {2, 1, 8, 4}
TEMPLATE void vsum_four(float sums[4], const vec a[4]) {
    vec low = vadd(_mm512_unpacklo_ps(a[0], a[1]), _mm512_unpackhi_ps(a[0], a[1]));
    vec high = vadd(_mm512_unpacklo_ps(a[2], a[3]), _mm512_unpackhi_ps(a[2], a[3]));
    vec quarters = vadd(_mm512_shuffle_ps(low, high, 0x44), _mm512_shuffle_ps(low, high, 0xee));
    __m256 halves = _mm256_add_ps(_mm512_castps512_ps256(quarters), high_half(quarters));
    _mm_storeu_ps(sums,
                  _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1)));
}

TEMPLATE vec vcount_from(uint32_t first) {
    __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    return _mm512_castsi512_ps(_mm512_add_epi32(_mm512_set1_epi32((int)first), lanes));
}
TEMPLATE vmask vclear_bits(uint32_t bits) { return (vmask)~bits; }

/* Compresses in a register, because Zen 4 is very slow at compressing into memory. */
TEMPLATE size_t vstore_chosen(void *to, vmask chosen, vec a) {
    vstore(to, _mm512_maskz_compress_ps(chosen, a));
    return (size_t)_mm_popcnt_u32(chosen);
}

TEMPLATE void vmax_four(float maxima[4], const vec a[4]) {
    vec low = vmax(_mm512_unpacklo_ps(a[0], a[1]), _mm512_unpackhi_ps(a[0], a[1]));
    vec high = vmax(_mm512_unpacklo_ps(a[2], a[3]), _mm512_unpackhi_ps(a[2], a[3]));
    vec quarters = vmax(_mm512_shuffle_ps(low, high, 0x44), _mm512_shuffle_ps(low, high, 0xee));
    __m256 halves = _mm256_max_ps(_mm512_castps512_ps256(quarters), high_half(quarters));
    _mm_storeu_ps(maxima,
                  _mm_max_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1)));
}
TEMPLATE vec vswap_lanes(vec a, int distance) {
    return distance == 1   ? _mm512_shuffle_ps(a, a, 0xb1)
           : distance == 2 ? _mm512_shuffle_ps(a, a, 0x4e)
           : distance == 4 ? SHUFFLE_QUARTERS(a, a, 0xb1)
                           : SHUFFLE_QUARTERS(a, a, 0x4e);
}
TEMPLATE void vstore_i16(int16_t *to, vec a) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(a)));
}

#ifdef PS_AMX
TEMPLATE vec vtruncate_to_bf16(vec a) {
    return _mm512_castsi512_ps(
        _mm512_and_si512(_mm512_castps_si512(a), _mm512_set1_epi32(~0xffff)));
}
TEMPLATE vec vround_to_bf16(vec a) {
    return vtruncate_to_bf16(
        _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a), _mm512_set1_epi32(0x8000))));
}
/* One shuffle of bytes, where a conversion to bfloat16 would take several steps. */
TEMPLATE vec vpair_bf16(vec low, vec high) {
    const __mmask64 lower_halves = 0x3333333333333333;
    __m512i upper_bytes = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    return _mm512_castsi512_ps(_mm512_mask_shuffle_epi8(_mm512_castps_si512(high), lower_halves,
                                                        _mm512_castps_si512(low), upper_bytes));
}
TEMPLATE vec vfraction(vec x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
TEMPLATE vec vscale_by_floor(vec a, vec x) { return _mm512_scalef_ps(a, x); }
#endif

#define INTEGER_VECTORS(bytes) 4

typedef __m512i iwords, isum;

TEMPLATE iwords iload(const char *from) { return _mm512_loadu_si512((const void *)from); }
TEMPLATE iwords isplat(const char *word) {
    return _mm512_set1_epi32((int)read_integer(PS_I32, word));
}
TEMPLATE isum istart(int32_t x) { return _mm512_set1_epi32(x); }
TEMPLATE vec ito_real(isum sum) { return _mm512_cvtepi32_ps(sum); }
TEMPLATE isum ihold(isum sum) {
    KEEP_IN_REGISTER(sum);
    return sum;
}

#define FLIPS_BYTES 0
#ifdef PS_BYTE_DOT
#define BYTE_PRODUCTS 1

TEMPLATE isum idot(isum sum, iwords a, iwords b) { return ihold(_mm512_dpwssd_epi32(sum, a, b)); }
TEMPLATE void vstore_bytes(char *to, vec a) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a)));
}
TEMPLATE iwords iready_bytes(iwords stored) { return stored; }
TEMPLATE isum idot_keys(isum sum, iwords keys, iwords query) {
    return ihold(_mm512_dpbusd_epi32(sum, keys, query));
}
TEMPLATE isum idot_values(isum sum, iwords values, iwords weights) {
    return idot_keys(sum, weights, values);
}

#else
/* The one product of bytes that these CPUs have saturates. */
#define BYTE_PRODUCTS 0

TEMPLATE isum idot(isum sum, iwords a, iwords b) {
    return ihold(_mm512_add_epi32(sum, _mm512_madd_epi16(a, b)));
}
TEMPLATE iwords iwiden_bytes(iwords words, bool odd, bool is_signed) {
    if (is_signed)
        return _mm512_srai_epi16(odd ? words : _mm512_slli_epi16(words, 8), 8);
    return odd ? _mm512_srli_epi16(words, 8) : _mm512_and_si512(words, _mm512_set1_epi16(0xff));
}
TEMPLATE vec vswap_middle_lanes(vec a) { return _mm512_shuffle_ps(a, a, 0xd8); }
#endif

#endif
