/* Random calls on two caches, each beside a plain copy of its tokens. */
#include "cases.h"

enum { CACHES = 2, MAX_TOKENS = 1500, MAX_KV_HEADS = 2, MAX_DIM = 150 };

typedef struct {
    ps_cache *cache;
    ps_precision precision;
    int64_t window;
    size_t keep_first, length;
    float k[MAX_TOKENS][MAX_KV_HEADS][MAX_DIM], v[MAX_TOKENS][MAX_KV_HEADS][MAX_DIM];
} model;

static model models[CACHES];
static size_t kv_heads, group, dim, value_dim;

/* `row` counts over the heads of q and out, and `position` in the cache. */
static void check_row(const model *m, const ps_array *q, const ps_array *out, size_t row,
                      size_t kv_head, size_t position) {
    double sum = 0, totals[MAX_DIM] = {0};
    size_t first =
        m->window >= 0 && position > (size_t)m->window ? position - (size_t)m->window : 0;
    float query[MAX_DIM];
    for (size_t i = 0; i < dim; i++)
        query[i] = (float)get(q, row * dim + i);
    for (size_t key = 0; key <= position; key++) {
        if (key >= m->keep_first && key < first)
            continue;
        double dot = 0;
        for (size_t i = 0; i < dim; i++)
            dot += (double)query[i] * m->k[key][kv_head][i];
        double weight = exp(dot / sqrt((double)dim));
        sum += weight;
        for (size_t i = 0; i < value_dim; i++)
            totals[i] += weight * m->v[key][kv_head][i];
    }
    for (size_t i = 0; i < value_dim; i++)
        CHECK(is_close(get(out, row * value_dim + i), totals[i] / sum, 0,
                       tolerance_of(m->precision, true)));
}

static void remember(model *m, const ps_array *k, const ps_array *v, size_t first, size_t count) {
    size_t tokens = axis_size(k, -2);
    for (size_t t = first; t < first + count; t++, m->length++) {
        for (size_t head = 0; head < kv_heads; head++) {
            for (size_t i = 0; i < dim; i++)
                m->k[m->length][head][i] = (float)get(k, (head * tokens + t) * dim + i);
            for (size_t i = 0; i < value_dim; i++)
                m->v[m->length][head][i] = (float)get(v, (head * tokens + t) * value_dim + i);
        }
    }
}

/* Returns whether the change stays. */
static bool keep_or_undo(ps_cache_change *change) {
    bool stays = pick(6) != 5;
    if (!stays)
        ps_cache_undo(change);
    ps_cache_close(change);
    return stays;
}

static int rewind_cache(model *m, size_t count) {
    ps_cache_change change = {0};
    int status = ps_cache_rewind(m->cache, (int64_t)count, &change);
    m->length -= keep_or_undo(&change) && !status ? count : 0;
    return status == PS_NO_MEMORY ? status : PS_OK;
}

static int attend(void) {
    size_t counts[CACHES], total = 0, heads = kv_heads * group;
    ps_array lengths = any_array(PS_I64, SHAPE(CACHES)), none = {0};
    ps_cache *caches[CACHES];
    bool only_append = pick(3) == 2;
    for (size_t i = 0; i < CACHES; i++) {
        size_t most = only_append && dim < 20 ? 1200 : pick(3) == 2 ? 140 : 4;
        total += counts[i] = pick(min_size(most, MAX_TOKENS - models[i].length) + 1);
        set(&lengths, i, (double)counts[i]);
        caches[i] = models[i].cache;
    }
    ps_array q =
        only_append ? none : filled(any_array(any_float(), SHAPE(heads, total, dim)), -2, 2);
    ps_array k = filled(any_array(any_float(), SHAPE(kv_heads, total, dim)), -2, 2);
    ps_array v = filled(
        any_array(any_float(), SHAPE(kv_heads, total, value_dim + (wild && pick(9) == 8))), -2, 2);
    ps_array out = only_append ? none : any_array(PS_F32, SHAPE(heads, total, value_dim));
    ps_attention_options options = {
        .scale = setting(1 / sqrt((double)dim)), .softcap = setting(0), .q_lengths = lengths};
    if (wild && pick(3) == 2)
        options.mask = filled(any_array(pick(2) ? PS_BOOL : PS_F32, SHAPE(any_size(MAX_TOKENS))),
                              ONE_OF(-1, -1e9), 1);
    ps_cache_change changes[CACHES] = {{0}};
    int status = ps_cache_attend(caches, CACHES, q, k, v, &options, out, none, changes);
    for (size_t i = 0, first = 0; i < CACHES; first += counts[i++]) {
        if (!keep_or_undo(&changes[i]) || status)
            continue;
        remember(&models[i], &k, &v, first, counts[i]);
        for (int trial = 0; trial < 2 && counts[i] && q.dtype && !wild; trial++) {
            size_t head = pick(heads), query = pick(counts[i]);
            check_row(&models[i], &q, &out, head * total + first + query, head / group,
                      models[i].length - counts[i] + query);
        }
    }
    return status;
}

static int fork_over(model *to, const model *from) {
    ps_cache *fork = ps_cache_fork(from->cache);
    if (!fork)
        return PS_NO_MEMORY;
    ps_cache_free(to->cache);
    *to = *from;
    to->cache = fork;
    return PS_OK;
}

static int store_and_read(model *m) {
    ps_cache_counts counts = ps_cache_count(m->cache);
    size_t kept = counts.first ? m->keep_first : 0,
           held = kept + (size_t)(counts.length - counts.first),
           bytes = ps_cache_save(m->cache, NULL);
    char *records = plain_array(PS_BOOL, SHAPE(bytes)).data;
    ps_cache_save(m->cache, records);
    ps_cache *loaded = ps_cache_new(m->precision, m->window, m->keep_first);
    if (!loaded)
        return PS_NO_MEMORY;
    bool damaged = wild && pick(2);
    if (damaged)
        *(pick(2)   ? &counts.length
          : pick(2) ? &counts.first
                    : &counts.key_dim) = (int64_t)ONE_OF(-1, 128, 1e18);
    for (size_t i = 0; damaged && bytes && i < 3; i++)
        records[pick(pick(2) ? bytes : min_size(bytes, 16))] = (char)pick(256);
    bool borrows;
    int status =
        ps_cache_load(loaded, damaged ? 1 + (int)pick(4) : 4, &counts, records, bytes, &borrows);
    bool replaces = !status && !damaged && !borrows; /* The records last only for this step. */
    ps_cache_free(replaces ? m->cache : loaded);
    if (!replaces)
        return status;
    m->cache = loaded;
    ps_array k = any_array(PS_F32, SHAPE(kv_heads, held, dim)),
             v = any_array(PS_F32, SHAPE(kv_heads, held, (size_t)counts.value_dim));
    status = ps_cache_read(loaded, k, v);
    if (held && !wild && !status) {
        size_t head = pick(kv_heads), t = pick(held), token = t < kept ? t : m->length - held + t,
               i = pick(dim), j = pick(value_dim);
        CHECK(is_close(get(&k, (head * held + t) * dim + i), m->k[token][head][i], 0,
                       tolerance_of(m->precision, true)));
        CHECK(is_close(get(&v, (head * held + t) * value_dim + j), m->v[token][head][j], 0,
                       tolerance_of(m->precision, true)));
    }
    return status;
}

static int count_bytes(void) {
    ps_cache *both[] = {models[0].cache, models[1].cache};
    int64_t together = ps_cache_bytes(both, 2), first = ps_cache_bytes(both, 1);
    int64_t second = ps_cache_bytes(both + 1, 1);
    if (together < 0 || first < 0 || second < 0)
        return PS_NO_MEMORY;
    CHECK(together >= first && together <= first + second);
    return PS_OK;
}

int cache_case(void) {
    kv_heads = 1 + pick(MAX_KV_HEADS);
    group = 1 + pick(3);
    dim = any_size(MAX_DIM);
    value_dim = any_size(MAX_DIM);
    int status = PS_OK;
    for (model *m = models; m < models + CACHES; m++) {
        m->precision = (ps_precision)pick(PS_PRECISIONS);
        m->window = (int64_t)ONE_OF(-1, -1, 0, 70);
        m->keep_first = m->window < 0 ? 0 : (size_t)ONE_OF(0, 4, 130);
        m->length = 0;
        status = (m->cache = ps_cache_new(m->precision, m->window, m->keep_first)) ? status
                                                                                   : PS_NO_MEMORY;
    }
    for (size_t step = status ? 0 : pick(8); step-- > 0 && (wild || !status); free_arrays()) {
        size_t action = pick(7), which = pick(CACHES), count = pick(200);
        if (action == 0)
            status = fork_over(&models[which], &models[1 - which]);
        else if (action == 1)
            status = store_and_read(&models[which]);
        else if (action == 2)
            status = rewind_cache(&models[which], count);
        else if (action == 3)
            status = count_bytes();
        else
            status = attend();
        for (model *m = models; m < models + CACHES; m++)
            CHECK((size_t)ps_cache_count(m->cache).length == m->length);
    }
    for (model *m = models; m < models + CACHES; m++)
        if (m->cache)
            ps_cache_free(m->cache);
    return status;
}
