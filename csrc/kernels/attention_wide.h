/* Attention for many queries. Each lane holds one query row, so K and V are only ever broadcast
 * and the softmax has no step across lanes. */
enum { WIDE_BLOCK = WIDE_VECTORS * LANES };

/* The length of a sum. Terms from `shared` on count for only one half of a block's rows: the first
 * if the other is empty, or the second, which on the diagonal of a causal mask sees more keys. */
typedef struct {
    size_t shared, total;
    bool first_half;
} term_count;

TEMPLATE void add_terms(size_t rows, int first_vector, int end_vector, const float *a, size_t a_row,
                        size_t a_step, const float *b, size_t count,
                        vec sums[WIDE_ROWS][WIDE_VECTORS]) {
    const float *b_end = b + count * WIDE_BLOCK;
    UNROLL_TWICE
    for (; b < b_end; a += a_step, b += WIDE_BLOCK) {
        UNROLL
        for (size_t i = 0; i < rows; i++) {
            vec factor = vsplat(a[i * a_row]);
            UNROLL
            for (int j = first_vector; j < end_vector; j++)
                sums[i][j] = vfma(factor, vload(b + j * LANES), sums[i][j]);
        }
    }
}

/* out[i] = out[i] * carry + sum over t of a[i * a_row + t * a_step] * b[t], for i < rows, where
 * out[i] and b[t] are WIDE_BLOCK floats. Without a carry, out is overwritten. */
TEMPLATE void register_tile(size_t rows, const float *a, size_t a_row, size_t a_step,
                            const float *b, term_count depth, const vec *carry, float *out) {
    vec sums[WIDE_ROWS][WIDE_VECTORS];
    UNROLL
    for (size_t i = 0; i < rows; i++)
        for (int j = 0; j < WIDE_VECTORS; j++)
            sums[i][j] = vzero();
    add_terms(rows, 0, WIDE_VECTORS, a, a_row, a_step, b, depth.shared, sums);
    a += depth.shared * a_step;
    b += depth.shared * WIDE_BLOCK;
    size_t rest = depth.total - depth.shared;
    if (rest && depth.first_half)
        add_terms(rows, 0, WIDE_VECTORS / 2, a, a_row, a_step, b, rest, sums);
    else if (rest)
        add_terms(rows, WIDE_VECTORS / 2, WIDE_VECTORS, a, a_row, a_step, b, rest, sums);
    UNROLL
    for (size_t i = 0; i < rows; i++) {
        UNROLL
        for (int j = 0; j < WIDE_VECTORS; j++) {
            float *to = out + i * WIDE_BLOCK + j * LANES;
            vstore(to, carry ? vfma(vload(to), carry[j], sums[i][j]) : sums[i][j]);
        }
    }
}

/* The same for any number of rows, of which it may do up to TILE_OVERSHOOT - 1 too many. */
TEMPLATE void multiply(size_t rows, const float *a, size_t a_row, size_t a_step, const float *b,
                       term_count depth, const vec *carry, float *out) {
    size_t i = 0;
    /* Two rows alone could not keep the FMA units busy, so never leave those. */
    for (; i + WIDE_ROWS <= rows && rows - i != WIDE_ROWS + 2; i += WIDE_ROWS)
        register_tile(WIDE_ROWS, a + i * a_row, a_row, a_step, b, depth, carry,
                      out + i * WIDE_BLOCK);
    for (; i < rows; i += TILE_OVERSHOOT)
        register_tile(TILE_OVERSHOOT, a + i * a_row, a_row, a_step, b, depth, carry,
                      out + i * WIDE_BLOCK);
}

TEMPLATE bool is_half_empty(const query_block *block) { return block->rows <= WIDE_BLOCK / 2; }

/* Long dot products are summed in runs, because rounding errors grow with the length of a sum. */
static NOINLINE void wide_dots(const query_block *block, const key_tile *tile, size_t first,
                               size_t end, bool shared) {
    size_t dim = block->key_dim, run = dim <= 128 ? dim : 64, done = 0;
    vec ones[WIDE_VECTORS];
    for (int j = 0; j < WIDE_VECTORS; j++)
        ones[j] = vsplat(1);
    do {
        size_t n = min_size(run, dim - done);
        multiply(end - first, (const float *)matrix_row(&tile->keys, first) + done,
                 (size_t)tile->keys.row_stride / sizeof(float), 1,
                 block->queries + done * WIDE_BLOCK,
                 (term_count){shared ? n : 0, n, is_half_empty(block)}, done ? ones : NULL,
                 block->scores + first * WIDE_BLOCK);
    } while ((done += run) < dim);
}

static void wide_apply_rule(float *scores, size_t first, size_t end, const score_rule *rule) {
    for (size_t lane = 0; lane < WIDE_BLOCK; lane += LANES) {
        row_rule rows = {vload(rule->first + lane), vload(rule->end + lane),
                         vload(rule->anchor + lane), vload(rule->slope + lane)};
        vec key = vsplat((float)first);
        for (size_t j = first; j < end; j++, key = vadd(key, vsplat(1))) {
            size_t index = j * WIDE_BLOCK + lane;
            vstore(scores + index, apply_rule(vload(scores + index), rule, &rows, key, index));
        }
    }
}

/* Turns scores into weights, and gives the factor by which earlier totals must shrink. */
static NOINLINE void wide_weights(const query_block *block, float *scores, size_t keys,
                                  vec carry[WIDE_VECTORS]) {
    vec max[WIDE_VECTORS], shift[WIDE_VECTORS], sum[WIDE_VECTORS];
    for (int j = 0; j < WIDE_VECTORS; j++)
        max[j] = vload(block->max + j * LANES);
    for (size_t key = 0; key < keys; key++)
        for (int j = 0; j < WIDE_VECTORS; j++)
            max[j] = vmax(max[j], vload(scores + key * WIDE_BLOCK + j * LANES));
    for (int j = 0; j < WIDE_VECTORS; j++) {
        shift[j] = shift_for(max[j]);
        carry[j] = vexp(vsub(vload(block->max + j * LANES), shift[j]));
        vstore(block->max + j * LANES, max[j]);
        sum[j] = vzero();
    }
    UNROLL_TWICE
    for (size_t key = 0; key < keys; key++) {
        UNROLL
        for (int j = 0; j < WIDE_VECTORS; j++) {
            float *at = scores + key * WIDE_BLOCK + j * LANES;
            vec weight = vexp(vsub(vload(at), shift[j]));
            vstore(at, weight);
            sum[j] = vadd(sum[j], weight);
        }
    }
    for (int j = 0; j < WIDE_VECTORS; j++)
        vstore(block->sum + j * LANES, vfma(vload(block->sum + j * LANES), carry[j], sum[j]));
}

/* How many of the tile's keys the first half of the rows may see, in whole register tiles. */
TEMPLATE size_t count_shared_keys(const key_tile *tile, const score_rule *rule) {
    if (rule->plain_end == tile->end)
        return tile->end - tile->first;
    size_t end = (size_t)row_max(rule->end, WIDE_BLOCK / 2);
    return min_size(round_up(end - tile->first, TILE_OVERSHOOT), tile->end - tile->first);
}

static void wide_tile(const query_block *block, const key_tile *tile, const score_rule *rule) {
    bool half = is_half_empty(block);
    term_count keys = {half ? 0 : count_shared_keys(tile, rule), tile->end - tile->first, half};
    wide_dots(block, tile, tile->first, tile->first + keys.shared, true);
    if (keys.shared < keys.total)
        wide_dots(block, tile, tile->first + keys.shared, tile->end, false);
    wide_apply_rule(block->scores, tile->first, rule->plain_first, rule);
    wide_apply_rule(block->scores, rule->plain_end, tile->end, rule);

    float *weights = block->scores + tile->first * WIDE_BLOCK;
    vec carry[WIDE_VECTORS];
    wide_weights(block, weights, keys.total, carry);
    multiply(block->value_dim, (const float *)matrix_row(&tile->values, tile->first), 1,
             (size_t)tile->values.row_stride / sizeof(float), weights, keys, carry, block->totals);
}
