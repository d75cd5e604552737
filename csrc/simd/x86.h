/* The operations that are the same for AVX2 and AVX-512. */
TEMPLATE void vstream_one(real *to, real x) {
    int words[sizeof x / 4];
    memcpy(words, &x, sizeof x);
    for (size_t i = 0; i < sizeof x / 4; i++)
        _mm_stream_si32((int *)to + i, words[i]);
}
TEMPLATE void vstream_fence(void) { _mm_sfence(); }

/* gcc would load the vector again for each instruction that uses it. */
TEMPLATE vec vhold(vec a) {
#if defined(__GNUC__) && !defined(__clang__) && !defined(PS_NO_TEMPLATES)
    __asm__("" : "+v"(a));
#endif
    return a;
}
