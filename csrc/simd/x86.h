/* The operations that are the same for AVX2 and AVX-512, but for the names of the intrinsics. */
#ifdef PS_DOUBLE
#define AS_WORDS WHOLE(castpd)
#else
#define AS_WORDS WHOLE(castps)
#endif

TEMPLATE vec vsplat(real x) { return OP(set1)(x); }
TEMPLATE vec vadd(vec a, vec b) { return OP(add)(a, b); }
TEMPLATE vec vsub(vec a, vec b) { return OP(sub)(a, b); }
TEMPLATE vec vmul(vec a, vec b) { return OP(mul)(a, b); }
TEMPLATE vec vdiv(vec a, vec b) { return OP(div)(a, b); }
TEMPLATE vec vfma(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }
TEMPLATE vec vmax(vec a, vec b) { return OP(max)(a, b); }
TEMPLATE vec vmin(vec a, vec b) { return OP(min)(a, b); }

TEMPLATE vec vload(const void *from) { return OP(loadu)(from); }
TEMPLATE void vstore(void *to, vec a) { OP(storeu)(to, a); }
TEMPLATE void vstream(void *to, vec a) { OP(stream)(to, a); }
TEMPLATE void vstream_one(real *to, real x) {
    int words[sizeof x / 4];
    memcpy(words, &x, sizeof x);
    for (size_t i = 0; i < sizeof x / 4; i++)
        _mm_stream_si32((int *)to + i, words[i]);
}
TEMPLATE void vstream_fence(void) { _mm_sfence(); }

/* Else gcc loads a vector again for each instruction that uses it, or copies sums about. */
#if defined(__GNUC__) && !defined(__clang__) && !defined(PS_NO_TEMPLATES)
#define KEEP_IN_REGISTER(a) __asm__("" : "+v"(a))
#else
#define KEEP_IN_REGISTER(a) (void)(a)
#endif

TEMPLATE vec vhold(vec a) {
    KEEP_IN_REGISTER(a);
    return a;
}

TEMPLATE vec vshift_to_exponent(vec a) {
    iwords bits = AS_WORDS(a);
    return FROM_WORDS(sizeof(real) == 8 ? WIDE(slli_epi64)(bits, 52) : WIDE(slli_epi32)(bits, 23));
}

/* The first steps of a transposition, which stay within each 128 bits. */
TEMPLATE void transpose_within_128_bits(const vec rows[LANES], vec to[LANES]) {
    for (int i = 0; i < LANES; i += 2) {
        to[i] = OP(unpacklo)(rows[i], rows[i + 1]);
        to[i + 1] = OP(unpackhi)(rows[i], rows[i + 1]);
    }
#ifndef PS_DOUBLE
    for (int i = 0; i < LANES; i += 4) {
        const vec pairs[4] = {to[i], to[i + 1], to[i + 2], to[i + 3]};
        for (int j = 0; j < 2; j++) {
            to[i + 2 * j] = OP(shuffle)(pairs[j], pairs[j + 2], 0x44);
            to[i + 2 * j + 1] = OP(shuffle)(pairs[j], pairs[j + 2], 0xee);
        }
    }
#endif
}

#ifndef PS_DOUBLE

TEMPLATE vec add_or_max(bool max, vec a, vec b) { return max ? vmax(a, b) : vadd(a, b); }
/* Leaves in lane i of each 128 bits the sum or the maximum of the same 128 bits of a[i]. */
TEMPLATE vec reduce_within_128_bits(bool max, const vec a[4]) {
    vec low = add_or_max(max, OP(unpacklo)(a[0], a[1]), OP(unpackhi)(a[0], a[1]));
    vec high = add_or_max(max, OP(unpacklo)(a[2], a[3]), OP(unpackhi)(a[2], a[3]));
    return add_or_max(max, OP(shuffle)(low, high, 0x44), OP(shuffle)(low, high, 0xee));
}
TEMPLATE void store_halves_reduced(bool max, float to[4], __m256 a) {
    __m128 low = _mm256_castps256_ps128(a), high = _mm256_extractf128_ps(a, 1);
    _mm_storeu_ps(to, max ? _mm_max_ps(low, high) : _mm_add_ps(low, high));
}

TEMPLATE iwords iload(const char *from) { return WHOLE(loadu)((const void *)from); }
TEMPLATE isum istart(int32_t x) { return WIDE(set1_epi32)(x); }
TEMPLATE iwords isplat(const char *word) { return istart((int32_t)read_integer(PS_I32, word)); }
TEMPLATE vec ito_real(isum sum) { return OP(cvtepi32)(sum); }
TEMPLATE isum ihold(isum sum) {
    KEEP_IN_REGISTER(sum);
    return sum;
}

#define FLIPS_BYTES 0
#ifdef PS_BYTE_DOT
#define BYTE_PRODUCTS 1

TEMPLATE isum idot(isum sum, iwords a, iwords b) { return ihold(DOT(dpwssd)(sum, a, b)); }
TEMPLATE iwords iready_bytes(iwords stored) { return stored; }
TEMPLATE isum idot_keys(isum sum, iwords keys, iwords query) {
    return ihold(DOT(dpbusd)(sum, keys, query));
}
TEMPLATE isum idot_values(isum sum, iwords values, iwords weights) {
    return idot_keys(sum, weights, values);
}

#else
/* The one product of bytes that these CPUs have saturates. */
#define BYTE_PRODUCTS 0

TEMPLATE isum idot(isum sum, iwords a, iwords b) {
    return ihold(WIDE(add_epi32)(sum, WIDE(madd_epi16)(a, b)));
}
TEMPLATE iwords iwiden_bytes(iwords words, bool odd, bool is_signed) {
    if (is_signed)
        return WIDE(srai_epi16)(odd ? words : WIDE(slli_epi16)(words, 8), 8);
    return odd ? WIDE(srli_epi16)(words, 8) : WHOLE (and)(words, WIDE(set1_epi16)(0xff));
}
TEMPLATE vec vswap_middle_lanes(vec a) { return OP(shuffle)(a, a, 0xd8); }
#endif

#endif
