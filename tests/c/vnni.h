/* VNNI in plain C: each word of the sum gains the products of the numbers in that word of a and b.
 */
#define DOT_PRODUCT(name, vector, a_type, b_type)                                                  \
    static NOINLINE vector name(vector sum, vector a, vector b) {                                  \
        uint32_t sums[sizeof sum / 4];                                                             \
        a_type x[sizeof a / sizeof(a_type)];                                                       \
        b_type y[sizeof b / sizeof(b_type)];                                                       \
        memcpy(sums, &sum, sizeof sum);                                                            \
        memcpy(x, &a, sizeof a);                                                                   \
        memcpy(y, &b, sizeof b);                                                                   \
        for (size_t i = 0; i < sizeof x / sizeof *x; i++)                                          \
            sums[i * sizeof *x / 4] += (uint32_t)(x[i] * y[i]);                                    \
        memcpy(&sum, sums, sizeof sum);                                                            \
        return sum;                                                                                \
    }
