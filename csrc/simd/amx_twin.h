/* AMX's eight matrix registers in plain C, with the hardware's bits, so that any CPU can test the
 * kernel. Each is 16 rows of 16 words, and a word is a float or two bfloat16. Where the hardware
 * would fault or crawl, this aborts. */
static THREAD_LOCAL amx_configuration twin_configuration;
static THREAD_LOCAL uint32_t twin_registers[8][16][16];

static void twin_check(int r, const void *memory, size_t stride) {
    const amx_configuration *c = &twin_configuration;
    if (c->palette != 1 || c->rows[r] != 16 || c->row_bytes[r] != CACHE_LINE ||
        ((uintptr_t)memory | stride) % CACHE_LINE)
        abort();
}

TEMPLATE void save_configuration(amx_configuration *to) { *to = twin_configuration; }
/* It may be one of zeros, which releases the registers. */
TEMPLATE void load_configuration(const amx_configuration *from) {
    twin_configuration = *from;
    memset(twin_registers, 0, sizeof twin_registers);
}

static void twin_move(int r, bool loads, char *memory, size_t stride) {
    twin_check(r, memory, stride);
    for (size_t row = 0; row < 16; row++, memory += stride)
        memcpy(loads ? (char *)twin_registers[r][row] : memory,
               loads ? memory : (char *)twin_registers[r][row], CACHE_LINE);
}

/* c[i][j] += the dot product of row i of a, and column j of b. The words' lower and upper halves
 * are summed apart. Products of bfloat16 are exact, and callers flush subnormals as AMX does. */
static void twin_multiply(int c, int a, int b) {
    twin_check(c, NULL, 0);
    float lower[16][16], upper[16][16];
    for (int k = 0; k < 16; k++) {
        for (int j = 0; j < 16; j++) {
            lower[k][j] = float_of_bits(twin_registers[b][k][j] << 16);
            upper[k][j] = float_of_bits(twin_registers[b][k][j] & 0xffff0000);
        }
    }
    for (int i = 0; i < 16; i++) {
        vec even[16 / LANES], odd[16 / LANES];
        for (int j = 0; j < 16 / LANES; j++)
            even[j] = odd[j] = vsplat(0);
        for (int k = 0; k < 16; k++) {
            uint32_t word = twin_registers[a][i][k];
            for (int j = 0; j < 16 / LANES; j++) {
                even[j] = vadd(
                    even[j], vmul(vsplat(float_of_bits(word << 16)), vload(lower[k] + j * LANES)));
                odd[j] = vadd(odd[j], vmul(vsplat(float_of_bits(word & 0xffff0000)),
                                           vload(upper[k] + j * LANES)));
            }
        }
        for (int j = 0; j < 16 / LANES; j++) {
            uint32_t *sums = twin_registers[c][i] + j * LANES;
            vstore(sums, vadd(vload(sums), vadd(even[j], odd[j])));
        }
    }
}

#define MATRIX_ZERO(r)                                                                             \
    (twin_check(r, NULL, 0), memset(twin_registers[r], 0, sizeof twin_registers[r]))
#define MATRIX_LOAD(r, from, stride) twin_move(r, true, (char *)(from), stride)
#define MATRIX_STORE(r, to, stride) twin_move(r, false, (char *)(to), stride)
#define MATRIX_MULTIPLY(c, a, b) twin_multiply(c, a, b)
/* A load that should not displace other data from the L1 cache. */
#define MATRIX_STREAM MATRIX_LOAD
/* Eight instructions that do nothing. While the core's other thread runs, AMX's instructions take
 * 1.6 times as long back to back as with those between them. Six are too few. */
#define MATRIX_GAP ((void)0)
