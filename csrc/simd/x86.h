/* The operations that are the same for AVX2 and AVX-512. */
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
