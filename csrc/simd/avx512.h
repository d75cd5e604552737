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
typedef __m512i iwords, isum;
#define WIDE(name) _mm512_##name
#define WHOLE(name) _mm512_##name##_si512
#define DOT(name) _mm512_##name##_epi32
#define FROM_WORDS OP(castsi512)

#include "simd/x86.h"

#define FUSED_FMA 1
#define PREFILL_VECTORS 2
#define PREFILL_ROWS 8
#define DECODE_ROWS 4
#define INTEGER_VECTORS(bytes) 4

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
    vec quarters[LANES];
    transpose_within_128_bits(rows, quarters);
    for (int i = 0; i < LANES / 4; i++)
        transpose_quarters(rows + i, quarters + i, LANES / 4);
}

#ifdef PS_DOUBLE

TEMPLATE double vsum_across(vec a) { return _mm512_reduce_add_pd(a); }

/* Compilers would convert half a vector at a time, through memory. */
#define HAS_LOAD_FLOATS
TEMPLATE vec vload_floats(const void *from) { return _mm512_cvtps_pd(_mm256_loadu_ps(from)); }
TEMPLATE void vstore_floats(void *to, vec a) { _mm256_storeu_ps(to, _mm512_cvtpd_ps(a)); }

#else

TEMPLATE __m256 high_half(vec a) { return _mm512_castps512_ps256(SHUFFLE_QUARTERS(a, a, 0xee)); }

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

/* Rounds to the nearest, and ties to even. Compilers would take half a vector at a time. */
#define HAS_STORE_BF16
TEMPLATE void vstore_bf16(char *to, vec a) {
    __m512i bits = AS_WORDS(vselect(vequal(a, a), a, vsplat(NAN)));
    __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), istart(1));
    bits = _mm512_add_epi32(_mm512_add_epi32(bits, istart(0x7fff)), odd);
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16(_mm512_srli_epi32(bits, 16)));
}

#define SUM_FOUR_DISTANCES {2, 1, 8, 4}
TEMPLATE void vsum_four(float sums[4], const vec a[4]) {
    vec all = reduce_within_128_bits(false, a);
    store_halves_reduced(false, sums, _mm256_add_ps(_mm512_castps512_ps256(all), high_half(all)));
}
TEMPLATE void vmax_four(float maxima[4], const vec a[4]) {
    vec all = reduce_within_128_bits(true, a);
    store_halves_reduced(true, maxima, _mm256_max_ps(_mm512_castps512_ps256(all), high_half(all)));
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

TEMPLATE vec vswap_lanes(vec a, int distance) {
    return distance == 1   ? _mm512_shuffle_ps(a, a, 0xb1)
           : distance == 2 ? _mm512_shuffle_ps(a, a, 0x4e)
           : distance == 4 ? SHUFFLE_QUARTERS(a, a, 0xb1)
                           : SHUFFLE_QUARTERS(a, a, 0x4e);
}
TEMPLATE void vstore_i16(int16_t *to, vec a) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(a)));
}
TEMPLATE void vstore_bytes(char *to, vec a) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a)));
}

#ifdef PS_AMX
TEMPLATE vec vtruncate_to_bf16(vec a) {
    return FROM_WORDS(_mm512_and_si512(AS_WORDS(a), istart(~0xffff)));
}
TEMPLATE vec vround_to_bf16(vec a) {
    return vtruncate_to_bf16(FROM_WORDS(_mm512_add_epi32(AS_WORDS(a), istart(0x8000))));
}
/* One shuffle of bytes, where a conversion to bfloat16 would take several steps. */
TEMPLATE vec vpair_bf16(vec low, vec high) {
    const __mmask64 lower_halves = 0x3333333333333333;
    __m512i upper_bytes = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    return FROM_WORDS(
        _mm512_mask_shuffle_epi8(AS_WORDS(high), lower_halves, AS_WORDS(low), upper_bytes));
}
/* Half-word i of the result is half-word `index` of the two vectors, which follow each other. */
#define PICK_HALVES(a, b, index)                                                                   \
    uint16_t indices[2 * LANES];                                                                   \
    EACH(i, 2 * LANES)                                                                             \
        indices[i] = (uint16_t)(index);                                                            \
    return FROM_WORDS(_mm512_permutex2var_epi16(AS_WORDS(a), iload((char *)indices), AS_WORDS(b)))
TEMPLATE vec vpack_bf16(vec first, vec second) { PICK_HALVES(first, second, 2 * i + 1); }
TEMPLATE vec vzip_bf16(vec low, vec high, int half) {
    PICK_HALVES(low, high, i % 2 * 2 * LANES + half * LANES + i / 2);
}
TEMPLATE vec vlargest_bf16(vec largest, vec a) {
    __m512i magnitudes = _mm512_and_si512(AS_WORDS(a), istart(0x7fff7fff));
    return FROM_WORDS(_mm512_max_epu16(AS_WORDS(largest), magnitudes));
}
TEMPLATE vec vfraction(vec x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
TEMPLATE vec vscale_by_floor(vec a, vec x) { return _mm512_scalef_ps(a, x); }
#endif

#endif
