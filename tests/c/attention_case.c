#include "cases.h"

enum { MAX_KEYS = 2400 };

typedef struct {
    size_t batch, heads, kv_heads, queries, keys, dim, value_dim, page_size;
    ps_array q, k, v, out, lse, weights, mask, offsets, lengths, slopes, sinks, table;
    double scale, softcap;
    int64_t left, right;
    ps_precision precision;
} problem;

/* Which row of K and V holds a key. */
static size_t cache_row(const problem *p, size_t sequence, size_t head, size_t key) {
    size_t page = p->table.dtype ? (size_t)get(&p->table, (sequence * p->keys + key) / p->page_size)
                                 : sequence;
    return (page * p->kv_heads + head / (p->heads / p->kv_heads)) * p->page_size +
           key % p->page_size;
}

static double score(const problem *p, size_t row, size_t sequence, size_t head, size_t key) {
    double length = p->lengths.dtype ? get(&p->lengths, sequence) : (double)p->keys, dot = 0;
    double offset = p->offsets.dtype ? get(&p->offsets, sequence) : length - (double)p->queries;
    double ahead = (double)key - offset - (double)(row % p->queries);
    if ((double)key >= length || (p->left >= 0 && -ahead > (double)p->left) ||
        (p->right >= 0 && ahead > (double)p->right))
        return -INFINITY;
    for (size_t i = 0, first = cache_row(p, sequence, head, key) * p->dim; i < p->dim; i++)
        dot += p->scale * get(&p->q, row * p->dim + i) * get(&p->k, first + i);
    return (p->softcap ? p->softcap * tanh(dot / p->softcap) : dot) -
           (p->slopes.dtype ? get(&p->slopes, head) * fabs(ahead) : 0) +
           (p->mask.dtype ? get(&p->mask, row % p->queries * p->keys + key) : 0);
}

static void check_row(const problem *p, size_t row) {
    size_t head = row / p->queries % p->heads, sequence = row / p->queries / p->heads;
    double weights[MAX_KEYS], sum = p->sinks.dtype ? exp(get(&p->sinks, head)) : 0;
    for (size_t key = 0; key < p->keys; key++)
        sum += weights[key] = exp(score(p, row, sequence, head, key));
    double error = tolerance_of(p->precision, false);
    CHECK(is_close(get(&p->lse, row), log(sum), 1e-6, error));
    for (size_t key = 0; key < p->keys; key++) {
        weights[key] /= sum ? sum : 1;
        CHECK(is_close(get(&p->weights, row * p->keys + key), weights[key], 0, 1e-6));
    }
    for (size_t i = 0; i < p->value_dim; i++) {
        double expected = 0;
        for (size_t key = 0; key < p->keys; key++)
            expected +=
                weights[key] * get(&p->v, cache_row(p, sequence, head, key) * p->value_dim + i);
        CHECK(is_close(get(&p->out, row * p->value_dim + i), expected, 0, error));
    }
}

static bool sometimes(void) { return pick(3) == 2; }
static ps_dtype any_integer(void) { return pick(2) ? PS_I32 : PS_I64; }
static size_t any_dim(void) { return pick(2) ? any_size(140) : 16 * (1 + pick(5)); }

static int64_t any_side(size_t keys) {
    return !sometimes() ? -1 : wild && sometimes() ? INT64_MAX : (int64_t)pick(keys + 1);
}

static void make_inputs(problem *p) {
    p->batch = any_size(2);
    p->kv_heads = 1 + pick(2);
    p->heads = p->kv_heads * any_size(3);
    p->queries = pick(2) ? any_size(5) : pick(3) ? any_size(100) : 90 + pick(200);
    p->keys = p->page_size = any_size(p->queries < 6 ? MAX_KEYS - 20 : 400);
    p->dim = any_dim();
    p->value_dim = any_dim();
    size_t pages = p->batch;
    if (sometimes()) {
        p->page_size = 1 + pick(20);
        p->keys = round_up(p->keys, p->page_size);
        pages = any_size(9);
        p->table = filled(any_array(any_integer(), SHAPE(p->batch, p->keys / p->page_size)), 0,
                          (double)pages);
    }
    p->q = filled(any_array(any_float(), SHAPE(p->batch, p->heads, p->queries, p->dim)), -2, 2);
    p->k = filled(any_array(any_float(), SHAPE(pages, p->kv_heads, p->page_size, p->dim)), -2, 2);
    p->v = filled(any_array(any_float(), SHAPE(pages, p->kv_heads, p->page_size, p->value_dim)), -2,
                  2);
}

/* Hides stretches of keys, with -inf or a number so low that the key's weight is 0. */
static void hide_stretches(const problem *p) {
    double hidden = ONE_OF(-INFINITY, -INFINITY, -3e4);
    size_t period = 1 + pick(300), slant = pick(3);
    for (size_t i = 0; i < p->queries * p->keys; i++) {
        size_t key = i % p->keys;
        bool shown = (key + i / p->keys * slant) / period % 3 == 1 || key == 0;
        set(&p->mask, i,
            shown                 ? p->mask.dtype == PS_BOOL
            : p->left < 0 || wild ? hidden
                                  : -INFINITY);
    }
}

static void choose_options(problem *p) {
    p->scale = setting(1 / sqrt((double)p->dim));
    p->softcap = setting(ONE_OF(0, 0, 0, 1, 30));
    p->precision = (ps_precision)pick(PS_FLOAT16);
    p->left = any_side(p->keys);
    p->right = any_side(3);
    if (sometimes())
        p->mask = filled(any_array(pick(2) ? PS_BOOL : any_float(), SHAPE(p->queries, p->keys)),
                         ONE_OF(-1, -3, 0), 1);
    if (p->mask.dtype && pick(2))
        hide_stretches(p);
    if (sometimes())
        p->offsets = filled(any_array(any_integer(), SHAPE(p->batch)), -9, (double)p->keys);
    if (sometimes())
        p->lengths = filled(any_array(any_integer(), SHAPE(p->batch)), 0, (double)p->keys + 1);
    if (sometimes())
        p->slopes = filled(any_array(any_float(), SHAPE(p->heads)), 0, 0.02);
    if (sometimes())
        p->sinks = filled(any_array(any_float(), SHAPE(p->heads)), -2, 2);
}

static int call(const problem *p) {
    ps_attention_options options = {.scale = p->scale,
                                    .softcap = p->softcap,
                                    .left = p->left,
                                    .right = p->right,
                                    .mask = p->mask,
                                    .alibi_slopes = p->slopes,
                                    .sinks = p->sinks,
                                    .q_offset = p->offsets,
                                    .kv_lengths = p->lengths,
                                    .block_table = p->table,
                                    .precision = p->precision};
    if (p->batch == 1 && sometimes()) /* The same problem, as a packed batch of one. */
        options.q_lengths =
            filled(any_array(any_integer(), SHAPE(1)), (double)p->queries, (double)p->queries);
    int status = ps_attention(p->q, p->k, p->v, &options, p->out, p->lse);
    return status ? status : ps_attention_weights(p->q, p->k, &options, p->weights);
}

static int merge_case(void) {
    size_t parts = any_size(4), rows = any_size(5), dim = any_size(70);
    ps_array outputs = filled(any_array(any_float(), SHAPE(parts, rows, dim)), -2, 2);
    ps_array lses = filled(any_array(PS_F32, SHAPE(parts, rows)), -9, 9);
    ps_array out = any_array(PS_F32, SHAPE(rows, dim)), lse = any_array(PS_F32, SHAPE(rows));
    int status = ps_merge_attention(outputs, lses, out, lse);
    for (size_t i = 0; i < rows * dim && !wild && !status; i++) {
        double sum = 0, total = 0;
        for (size_t part = 0; part < parts; part++) {
            double weight = exp(get(&lses, part * rows + i / dim));
            sum += weight;
            total += weight * get(&outputs, part * rows * dim + i);
        }
        CHECK(is_close(get(&out, i), total / sum, 0, 1e-6) &&
              is_close(get(&lse, i / dim), log(sum), 0, 1e-6));
    }
    return status;
}

int attention_case(void) {
    if (pick(10) == 9)
        return merge_case();
    problem p = {0};
    make_inputs(&p);
    choose_options(&p);
    p.out = any_array(wild ? any_float() : PS_F32, SHAPE(p.batch, p.heads, p.queries, p.value_dim));
    p.lse = any_array(PS_F32, SHAPE(p.batch, p.heads, p.queries));
    p.weights = any_array(PS_F32, SHAPE(p.batch, p.heads, p.queries, p.keys));
    int status = call(&p);
    /* The loops in double are slow under emulation, so they take a spread of the rows. */
    size_t rows = p.batch * p.heads * p.queries;
    for (size_t row = 0; row < rows && !wild && !status; row += 1 + pick(rows / 4 + 1))
        check_row(&p, rows - 1 - row);
    return status;
}
