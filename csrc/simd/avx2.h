/* AVX2 with FMA and F16C, and with PS_BYTE_DOT also AVX-VNNI. portable.h says what each operation
 * means. */
#ifdef PS_DOUBLE
typedef double real;
typedef __m256d vec;
#define LANES 4
#define OP(name) _mm256_##name##_pd
#else
typedef float real;
typedef __m256 vec;
#define LANES 8
#define OP(name) _mm256_##name##_ps
#endif
typedef vec vmask;
typedef __m256i iwords, isum;
#define WIDE(name) _mm256_##name
#define WHOLE(name) _mm256_##name##_si256
#define DOT(name) _mm256_##name##_avx_epi32
#define FROM_WORDS OP(castsi256)

#include "simd/x86.h"

#define FUSED_FMA 1
#define PREFILL_VECTORS 2
#define PREFILL_ROWS 6
#define DECODE_ROWS 3
#define INTEGER_VECTORS(bytes) 2

TEMPLATE vec vabs(vec a) { return OP(andnot)(vsplat(-0.0f), a); }

TEMPLATE vmask vless(vec a, vec b) { return OP(cmp)(a, b, _CMP_LT_OQ); }
TEMPLATE vmask vat_least(vec a, vec b) { return OP(cmp)(a, b, _CMP_GE_OQ); }
TEMPLATE vmask vequal(vec a, vec b) { return OP(cmp)(a, b, _CMP_EQ_OQ); }
TEMPLATE vec vzero_where(vmask m, vec a) { return OP(andnot)(m, a); }
TEMPLATE vec vselect(vmask m, vec yes, vec no) { return OP(blendv)(no, yes, m); }
TEMPLATE bool vany(vmask m) { return OP(movemask)(m) != 0; }

TEMPLATE __m256i word_numbers(void) { return _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7); }

TEMPLATE vec vload_first(const void *from, size_t count) {
    __m256i words = _mm256_set1_epi32((int)(count * sizeof(real) / 4));
    return OP(maskload)(from, _mm256_cmpgt_epi32(words, word_numbers()));
}

/* In pieces, because AMD's masked stores are slow. */
TEMPLATE void vstore_first(void *to, vec a, size_t count) {
    size_t bytes = count * sizeof(real);
    __m128i rest = _mm256_castsi256_si128(AS_WORDS(a));
    if (bytes & 16) {
        _mm_storeu_si128(to, rest);
        rest = _mm256_extracti128_si256(AS_WORDS(a), 1);
    }
    if (bytes & 8) {
        memcpy((char *)to + (bytes & 16), &(int64_t){_mm_cvtsi128_si64(rest)}, 8);
        rest = _mm_unpackhi_epi64(rest, rest);
    }
    if (bytes & 4)
        memcpy((char *)to + (bytes & 24), &(int32_t){_mm_cvtsi128_si32(rest)}, 4);
}

TEMPLATE void vtranspose(vec rows[LANES]) {
    vec halves[LANES];
    transpose_within_128_bits(rows, halves);
    for (int i = 0; i < LANES / 2; i++) {
        rows[i] = OP(permute2f128)(halves[i], halves[i + LANES / 2], 0x20);
        rows[i + LANES / 2] = OP(permute2f128)(halves[i], halves[i + LANES / 2], 0x31);
    }
}

TEMPLATE double sum_of_doubles(__m256d a) {
    __m128d pair = _mm_add_pd(_mm256_castpd256_pd128(a), _mm256_extractf128_pd(a, 1));
    return _mm_cvtsd_f64(_mm_add_sd(pair, _mm_unpackhi_pd(pair, pair)));
}

#ifdef PS_DOUBLE

#define HAS_LOAD_FLOATS
TEMPLATE vec vload_floats(const void *from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }
TEMPLATE void vstore_floats(void *to, vec a) { _mm_storeu_ps(to, _mm256_cvtpd_ps(a)); }

TEMPLATE real vmax_across(vec a) {
    a = vmax(a, _mm256_permute2f128_pd(a, a, 1));
    return _mm256_cvtsd_f64(vmax(a, _mm256_permute_pd(a, 5)));
}
TEMPLATE double vsum_across(vec a) { return sum_of_doubles(a); }

#else

TEMPLATE real vmax_across(vec a) {
    a = vmax(a, _mm256_permute2f128_ps(a, a, 1));
    a = vmax(a, _mm256_permute_ps(a, 0x4e));
    return _mm256_cvtss_f32(vmax(a, _mm256_permute_ps(a, 0xb1)));
}
TEMPLATE double vsum_across(vec a) {
    return sum_of_doubles(_mm256_add_pd(_mm256_cvtps_pd(_mm256_castps256_ps128(a)),
                                        _mm256_cvtps_pd(_mm256_extractf128_ps(a, 1))));
}

TEMPLATE vec vload_f16(const char *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}
TEMPLATE vec vload_bf16(const char *from) {
    __m256i words = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
    return _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
}
TEMPLATE vec vload_bool(const char *from) {
    __m128i bytes = _mm_cvtsi64_si128(read_integer(PS_I64, from));
    __m256i hidden = _mm256_cvtepi8_epi32(_mm_cmpeq_epi8(bytes, _mm_setzero_si128()));
    return _mm256_and_ps(_mm256_castsi256_ps(hidden), vsplat(-INFINITY));
}
TEMPLATE void vstore_f16(char *to, vec a) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

#define SUM_FOUR_DISTANCES {2, 1, 4}
TEMPLATE void vsum_four(float sums[4], const vec a[4]) {
    store_halves_reduced(false, sums, reduce_within_128_bits(false, a));
}
TEMPLATE void vmax_four(float maxima[4], const vec a[4]) {
    store_halves_reduced(true, maxima, reduce_within_128_bits(true, a));
}

TEMPLATE vec vcount_from(uint32_t first) {
    return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_set1_epi32((int)first), word_numbers()));
}
TEMPLATE vmask vclear_bits(uint32_t bits) {
    __m256i own_bit = _mm256_sllv_epi32(_mm256_set1_epi32(1), word_numbers());
    __m256i set = _mm256_and_si256(_mm256_set1_epi32((int)bits), own_bit);
    return _mm256_castsi256_ps(_mm256_cmpeq_epi32(set, _mm256_setzero_si256()));
}

/* For each 8-bit mask, the numbers of its set bits, a nibble each, lowest first. */
#define PUSH(m, i, later) ((later) << 4 * ((m) >> i & 1) | i * ((m) >> i & 1))
#define HIGH_BITS(m) PUSH(m, 4, PUSH(m, 5, PUSH(m, 6, PUSH(m, 7, 0u))))
#define BITS(m) PUSH(m, 0, PUSH(m, 1, PUSH(m, 2, PUSH(m, 3, HIGH_BITS(m)))))
#define BITS_4(m) BITS(m), BITS(m + 1), BITS(m + 2), BITS(m + 3)
#define BITS_16(m) BITS_4(m), BITS_4(m + 4), BITS_4(m + 8), BITS_4(m + 12)
#define BITS_64(m) BITS_16(m), BITS_16(m + 16), BITS_16(m + 32), BITS_16(m + 48)
static const uint32_t set_bits[256] = {BITS_64(0), BITS_64(64), BITS_64(128), BITS_64(192)};

TEMPLATE size_t vstore_chosen(void *to, vmask chosen, vec a) {
    unsigned mask = (unsigned)_mm256_movemask_ps(chosen);
    __m256i nibbles = _mm256_set1_epi32((int)set_bits[mask]);
    __m256i order = _mm256_srlv_epi32(nibbles, _mm256_slli_epi32(word_numbers(), 2));
    vstore(to, _mm256_permutevar8x32_ps(a, order));
    return (size_t)_mm_popcnt_u32(mask);
}

TEMPLATE vec vswap_lanes(vec a, int distance) {
    return distance == 1   ? _mm256_permute_ps(a, 0xb1)
           : distance == 2 ? _mm256_permute_ps(a, 0x4e)
                           : _mm256_permute2f128_ps(a, a, 1);
}

TEMPLATE __m128i as_int16(vec a) {
    __m256i words = _mm256_cvtps_epi32(a);
    return _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}
TEMPLATE void vstore_i16(int16_t *to, vec a) { _mm_storeu_si128((void *)to, as_int16(a)); }
TEMPLATE void vstore_bytes(char *to, vec a) {
    memcpy(to, &(int64_t){_mm_cvtsi128_si64(_mm_packus_epi16(as_int16(a), as_int16(a)))}, 8);
}

#endif
