/* KVCache. Another thread may be using a cache, so even counting is done without the GIL. */
#include "python/bindings.h"
#include "python/objects.h"
#include "python/scores.h"

/* Each head of each page costs memory, however few numbers it has. */
#define MOST_HEADS ((size_t)1 << 16)

static void free_cache(void *cache) { ps_cache_free(cache); }
/* A capsule's context is the bytes that its cache has borrowed pages from, if any. */
static void destroy(PyObject *core) {
    free_cache(PyCapsule_GetPointer(core, "KVCache"));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(core));
}
static void undo(void *change) { ps_cache_undo(change); }
static void close_change(void *change) { ps_cache_close(change); }
static const object_type cache_type = {"KVCache", destroy, sizeof(ps_cache_change), undo,
                                       close_change};

static ps_cache_counts counts_of(call *c, const objects *caches, size_t index) {
    ps_cache_counts counts = {0};
    RUN(c, (counts = ps_cache_count(caches->pointers[index]), PS_OK));
    return counts;
}

PyObject *py_cache_new(call *c) {
    PyObject *window = argument(c, name.window);
    ps_precision precision = read_precision(c, name.dtype, true);
    int64_t left = window == Py_None ? NO_LIMIT : read_count_from(c, window, name.window);
    int64_t kept = read_count_from(c, argument(c, name.keep_first), name.keep_first);
    if (kept && window == Py_None)
        refuse(c, "keep_first needs a window; without one, all tokens are kept");
    return new_core(c, &cache_type, ps_cache_new(precision, left, c->failed ? 0 : (size_t)kept),
                    free_cache);
}

PyObject *py_cache_fork(call *c) {
    objects cache = read_self(c, &cache_type);
    ps_cache *fork = NULL;
    RUN(c, (fork = ps_cache_fork(cache.pointers[0]), PS_OK));
    PyObject *core = new_core(c, &cache_type, fork, free_cache);
    if (!c->failed)
        PyCapsule_SetContext(core, Py_XNewRef((PyObject *)PyCapsule_GetContext(cache.cores)));
    return core;
}

PyObject *py_cache_counts(call *c) {
    objects cache = read_self(c, &cache_type);
    ps_cache_counts n = counts_of(c, &cache, 0);
    return HOLD(c, Py_BuildValue("LLLLL", (long long)n.kv_heads, (long long)n.key_dim,
                                 (long long)n.value_dim, (long long)n.length, (long long)n.first));
}

PyObject *py_cache_bytes(call *c) {
    objects all = read_objects(c, name.caches, &cache_type);
    int64_t bytes = 0;
    RUN(c, (bytes = ps_cache_bytes((ps_cache *const *)all.pointers, all.count)) < 0 ? PS_NO_MEMORY
                                                                                    : PS_OK);
    return HOLD(c, PyLong_FromLongLong(bytes));
}

PyObject *py_cache_rewind(call *c) {
    objects cache = read_self(c, &cache_type);
    PyObject *given = argument(c, name.n);
    int64_t n = read_count_from(c, given, name.n);
    ps_cache_change *change = record_changes(c, &cache, &cache_type);
    ps_status status = RUN(c, ps_cache_rewind(cache.pointers[0], n, change));
    if (status == PS_FREED)
        refuse(c, "can't rewind %S tokens: the window has freed keys from before them", given);
    else if (status)
        refuse(c, "n must be at most the %lld tokens in the cache, not %S",
               (long long)counts_of(c, &cache, 0).length, given);
    return Py_None;
}

/* Appending and attending */

typedef struct {
    objects caches;
    bool stacked; /* whether the arrays have a leading axis with an entry for each cache */
    ps_array q, k, v, q_lengths;
} step;

static void check_axes(call *c, const step *s, const ps_array *a, PyObject *keyword) {
    size_t count = s->stacked ? s->caches.count : 1;
    check_limits(c, a, keyword, MOST_HEADS);
    if (!a->dtype || (a->ndim == 4 && axis_size(a, -4) == count))
        return;
    if (s->stacked)
        fail_shapes(c, "%zu caches need (%zu, heads, tokens, head size)", count, count);
    else if (a->ndim != 2 && a->ndim != 3)
        fail_shapes(c, "arrays must be (heads, tokens, head size), perhaps after an axis of 1");
}

static void check_shapes(call *c, const step *s) {
    const ps_array *q = &s->q, *k = &s->k, *v = &s->v;
    if (!k->dtype != !v->dtype)
        refuse(c, "k and v must be given together");
    check_axes(c, s, q, name.q);
    check_axes(c, s, k, name.k);
    check_axes(c, s, v, name.v);
    if (axis_size(k, -3) != axis_size(v, -3) || axis_size(k, -2) != axis_size(v, -2) ||
        !axis_size(k, -3))
        fail_shapes(c, "k and v must have the same heads, 1 or more, and length");
    if (q->dtype && k->dtype && axis_size(q, -1) != axis_size(k, -1))
        fail_shapes(c, "q and k must have the same head size");
    if (!s->q_lengths.dtype)
        return;
    check_parts(c, &s->q_lengths, "q_lengths", axis_size(q, -2), "the number of queries");
    if (axis_size(&s->q_lengths, -1) != s->caches.count ||
        (k->dtype && axis_size(k, -2) != axis_size(q, -2)))
        fail_shapes(c, "q_lengths must cut q, k and v alike, for %zu caches", s->caches.count);
}

static size_t value_dim_of(call *c, const step *s) {
    if (s->v.dtype)
        return axis_size(&s->v, -1);
    for (size_t i = 0; i < s->caches.count; i++) {
        ps_cache_counts counts = counts_of(c, &s->caches, i);
        if (counts.kv_heads)
            return (size_t)counts.value_dim;
    }
    refuse(c, "nothing has been appended to the cache yet, so pass k and v");
    return 0;
}

/* The most that any cache will hold once the new tokens are in. */
static size_t most_keys(call *c, const step *s) {
    size_t most = 0;
    if (!start_work(c, SIZE_MAX))
        return 0;
    for (size_t i = 0; i < s->caches.count; i++) {
        size_t arriving = !s->k.dtype          ? 0
                          : s->q_lengths.dtype ? (size_t)integer_in(&s->q_lengths, i)
                                               : axis_size(&s->k, -2);
        most = max_size(most, (size_t)ps_cache_count(s->caches.pointers[i]).length + arriving);
    }
    finish_work(c, PS_OK);
    return most;
}

/* Names the first cache whose sizes differ from those of the arrays, or from the first cache's. */
static void explain_shapes(call *c, const step *s, size_t value_dim) {
    size_t kv_heads = s->k.dtype ? axis_size(&s->k, -3) : 0;
    size_t key_dim = axis_size(s->k.dtype ? &s->k : &s->q, -1);
    for (size_t i = 0; i < s->caches.count && !c->failed; i++) {
        ps_cache_counts n = counts_of(c, &s->caches, i);
        shape held = SHAPE((size_t)n.kv_heads, (size_t)n.key_dim, (size_t)n.value_dim);
        kv_heads = kv_heads ? kv_heads : (size_t)n.kv_heads;
        if (n.kv_heads && !same_shape(held, SHAPE(kv_heads, key_dim, value_dim)))
            fail_shapes(c, "the shapes don't fit, since (Hkv, D, Dv) is %R in the cache",
                        shown(c, held));
    }
    fail_shapes(c, "the shapes don't fit, since H must be a multiple of Hkv, which is %zu",
                kv_heads);
}

static void run_step(call *c, const step *s, const ps_attention_options *options,
                     const attention_results *r) {
    ps_cache_change *changes = s->k.dtype ? record_changes(c, &s->caches, &cache_type) : NULL;
    ps_status status =
        RUN(c, ps_cache_attend((ps_cache *const *)s->caches.pointers, s->caches.count, s->q, s->k,
                               s->v, options, r->out.array, r->lse.array, changes));
    if (status == PS_BAD_SHAPE)
        explain_shapes(c, s, axis_size(s->v.dtype ? &s->v : &r->out.array, -1));
    else if (status == PS_FREED)
        refuse(c, "q has queries so old that the window has freed keys which they see");
    else if (status)
        refuse(c, "mask no longer covers the tokens of a cache that another thread uses");
}

PyObject *py_cache_append(call *c) {
    step s = {.caches = read_self(c, &cache_type)};
    s.k = read_array(c, name.k, FLOATS);
    s.v = read_array(c, name.v, FLOATS);
    check_shapes(c, &s);
    run_step(c, &s, &(ps_attention_options){0}, &(attention_results){NO_RESULT, NO_RESULT});
    return Py_None;
}

static PyObject *attend(call *c, objects caches, bool is_batch) {
    step s = {.caches = caches, .q = read_array(c, name.q, FLOATS)};
    s.k = read_optional(c, name.k, FLOATS);
    s.v = read_optional(c, name.v, FLOATS);
    s.q_lengths = read_optional(c, name.q_lengths, INTEGERS);
    s.stacked = is_batch && !s.q_lengths.dtype;
    check_shapes(c, &s);

    ps_attention_options options = {.left = NO_LIMIT, .right = NO_LIMIT, .q_lengths = s.q_lengths};
    read_score_options(c, &s.q, SHAPE(caches.count), &options);
    if (is_given(c, name.mask)) {
        shape rows = SHAPE(axis_size(&s.q, -4), axis_size(&s.q, -3), axis_size(&s.q, -2));
        options.mask = read_mask(c, rows, most_keys(c, &s), is_batch);
    }
    shape result_shape = joined(c, all_but_last(shape_of(&s.q), 1), SHAPE(value_dim_of(c, &s)));
    attention_results r = open_results(c, &s.q, result_shape);
    run_step(c, &s, &options, &r);
    return close_results(c, &r);
}

PyObject *py_cache_attend(call *c) { return attend(c, read_self(c, &cache_type), false); }
PyObject *py_attend_batch(call *c) {
    return attend(c, read_objects(c, name.caches, &cache_type), true);
}

/* The rest take a cache that no other thread knows. */

PyObject *py_cache_read(call *c) {
    objects cache = read_self(c, &cache_type);
    ps_cache_counts n = counts_of(c, &cache, 0);
    int64_t kept = n.first ? read_count_from(c, argument(c, name.keep_first), name.keep_first) : 0;
    size_t kv_heads = (size_t)n.kv_heads, held = (size_t)(kept + n.length - n.first);
    result k = new_result(c, PS_F32, SHAPE(kv_heads, held, (size_t)n.key_dim), false);
    result v = new_result(c, PS_F32, SHAPE(kv_heads, held, (size_t)n.value_dim), false);
    RUN(c, ps_cache_read(cache.pointers[0], k.array, v.array));
    return with_extra(c, k.object, v.object);
}

PyObject *py_cache_save(call *c) {
    objects cache = read_self(c, &cache_type);
    PyObject *records = HOLD(
        c, PyBytes_FromStringAndSize(NULL, (Py_ssize_t)ps_cache_save(cache.pointers[0], NULL)));
    char *bytes = c->failed ? NULL : PyBytes_AsString(records);
    RUN(c, (ps_cache_save(cache.pointers[0], bytes), PS_OK));
    return records;
}

PyObject *py_cache_load(call *c) {
    objects cache = read_self(c, &cache_type);
    ps_array given = read_array(c, name.counts, INTEGERS);
    int format = (int)read_integer_from(c, argument(c, name.format), name.format);
    char *records;
    Py_ssize_t bytes;
    if (c->failed ||
        (c->failed = PyBytes_AsStringAndSize(argument(c, name.records), &records, &bytes)))
        return NULL;
    ps_cache_counts n = {integer_in(&given, 0), integer_in(&given, 1), integer_in(&given, 2),
                         integer_in(&given, 3), integer_in(&given, 4)};
    shape held = SHAPE((size_t)n.kv_heads, (size_t)n.length - (size_t)n.first,
                       max_size((size_t)n.key_dim, (size_t)n.value_dim));
    check_limits(c, &(ps_array){.ndim = 3, .shape = held.sizes}, name.cache, MOST_HEADS);
    bool borrows = false;
    if (RUN(c, ps_cache_load(cache.pointers[0], format, &n, records, (size_t)bytes, &borrows)))
        refuse(c, "its sizes don't agree");
    if (borrows)
        PyCapsule_SetContext(cache.cores, Py_NewRef(argument(c, name.records)));
    return Py_None;
}
