/* Attention on arrays. */
#include "python/bindings.h"
#include "python/scores.h"
#include "runtime/arena.h"

static void check_heads(call *c, const ps_array *q, const ps_array *k, const ps_array *v) {
    size_t heads = axis_size(q, -3), kv_heads = axis_size(k, -3);
    if (q->ndim < 2 || k->ndim < 2 || v->ndim < 2)
        fail_shapes(c, "q, k and v need at least a length and a head size");
    if (axis_size(q, -1) != axis_size(k, -1))
        fail_shapes(c, "q and k must have the same head size");
    if (axis_size(k, -2) != axis_size(v, -2) || kv_heads != axis_size(v, -3))
        fail_shapes(c, "k and v must have the same heads and length");
    if (kv_heads ? heads % kv_heads : heads)
        fail_shapes(c, "%zu query heads can't share %zu KV heads", heads, kv_heads);
    check_limits(c, q, name.q, PS_MOST_HEADS);
    check_limits(c, k, name.k, PS_MOST_HEADS);
    check_limits(c, v, name.v, PS_MOST_HEADS);
}

/* The leading axes of q, and of k and v or else of the block table, broadcast together. */
static shape find_batch(call *c, const ps_array *q, const ps_array *k, const ps_array *v,
                        const ps_array *table) {
    shape batch = all_but_last(shape_of(q), 3), of_k = all_but_last(shape_of(k), 3),
          of_v = all_but_last(shape_of(v), 3);
    if (table->dtype) {
        if (k->ndim != 4 || !same_shape(of_k, of_v) || !table->ndim)
            fail_shapes(c,
                        "block_table must be (B, pages), and k and v (pages, Hkv, page size, D)");
        of_k = of_v = all_but_last(shape_of(table), 1);
    }
    if (!broadcast(c, batch, of_k, &batch) || !broadcast(c, batch, of_v, &batch))
        fail_shapes(c, "the batches don't broadcast");
    return batch;
}

/* For sequences that lie end to end. `batch` is that of k, v and the table. */
static void check_packed(call *c, const ps_array *q, const ps_array *k, const ps_array *v,
                         shape batch, ps_attention_options *options) {
    shape sequences = shape_of(&options->q_lengths);
    if (q->ndim > 3 || k->ndim > 4 || k->ndim != v->ndim)
        fail_shapes(c, "with q_lengths, q is (H, T, D), and k and v (B, Hkv, S, D) or (Hkv, T, D)");
    check_parts(c, &options->q_lengths, "q_lengths", axis_size(q, -2), "the number of queries");
    if (batch.ndim && !same_shape(batch, SHAPE(1)) && !same_shape(batch, sequences))
        fail_shapes(c, "the batches differ");
    check_broadcasts(c, &options->kv_lengths, name.kv_lengths, sequences, "the batch");
    if (k->ndim == 4 || c->failed)
        return;
    bool given = options->kv_lengths.dtype;
    options->kv_lengths =
        given ? broadcast_to(c, &options->kv_lengths, sequences) : options->q_lengths;
    check_parts(c, &options->kv_lengths, given ? "kv_lengths" : "q_lengths, without kv_lengths,",
                axis_size(k, -2), "the number of keys");
}

static size_t longest(const ps_array *lengths) {
    int64_t most = 0;
    for (size_t i = 0; i < axis_size(lengths, -1); i++)
        most = integer_in(lengths, i) > most ? integer_in(lengths, i) : most;
    return (size_t)most;
}

static void read_window(call *c, ps_attention_options *options) {
    PyObject *window = argument(c, name.window);
    options->left = options->right = NO_LIMIT;
    if (window == Py_None)
        return;
    if (!PyTuple_CheckExact(window) || PyTuple_Size(window) != 2)
        window = convert(c, "pair", window, name.window);
    for (int i = 0; i < 2 && !c->failed; i++)
        if (PyTuple_GetItem(window, i) != Py_None)
            *(i ? &options->right : &options->left) =
                read_count_from(c, PyTuple_GetItem(window, i), name.window);
}

/* The core has refused a length or a page. This finds the first such, to name it. */
static void explain_refusal(call *c, shape batch, size_t keys, const ps_array *pool,
                            const ps_attention_options *options) {
    batch_shape sequences = {batch.ndim, batch.sizes, count_of(batch)};
    const ps_array *lengths = &options->kv_lengths, *table = &options->block_table;
    for (size_t i = 0; lengths->dtype && i < sequences.count && !c->failed; i++) {
        int64_t length = read_integer(lengths->dtype, batch_item(&sequences, i, lengths, 0));
        if ((uint64_t)length > keys)
            refuse(c, "kv_lengths must be from 0 to the number of keys, %zu, not %lld", keys,
                   (long long)length);
        row_view pages = batch_row(&sequences, i, table);
        for (size_t j = 0; table->dtype && !c->failed && j * axis_size(pool, -2) < (size_t)length;
             j++)
            if ((uint64_t)integer_at(&pages, j) >= axis_size(pool, -4))
                refuse(c, "block_table holds page %lld at %R, which the pool lacks",
                       (long long)integer_at(&pages, j),
                       shown_index(c, joined(c, batch, SHAPE(pages.length)), i * pages.length + j));
    }
    fail(c, PyExc_RuntimeError, "the lengths or block_table changed during the call");
}

static PyObject *attend(call *c, bool weights_only) {
    ps_array q = read_array(c, name.q, FLOATS), k = read_array(c, name.k, FLOATS);
    ps_array v = weights_only ? k : read_array(c, name.v, FLOATS);
    ps_attention_options options = {.block_table = read_optional(c, name.block_table, INTEGERS)};
    check_heads(c, &q, &k, &v);
    shape batch = find_batch(c, &q, &k, &v, &options.block_table);
    size_t keys = size_product(axis_size(&k, -2), axis_size(&options.block_table, -1));

    /* Which sequences there are, and how long they are. */
    options.q_lengths = read_optional(c, name.q_lengths, INTEGERS);
    options.kv_lengths = read_optional(c, name.kv_lengths, INTEGERS);
    options.q_offset = read_optional(c, name.q_offset, INTEGERS);
    if (options.block_table.dtype && !options.kv_lengths.dtype)
        refuse(c, "block_table needs kv_lengths, the number of keys in each sequence");
    bool packed = options.q_lengths.dtype, keys_packed = packed && k.ndim < 4;
    if (packed)
        check_packed(c, &q, &k, &v, batch, &options);
    shape rows = joined(c, packed ? SCALAR : batch, SHAPE(axis_size(&q, -3), axis_size(&q, -2)));
    batch = packed ? shape_of(&options.q_lengths) : batch;
    check_broadcasts(c, &options.kv_lengths, name.kv_lengths, batch, "the batch");
    check_broadcasts(c, &options.q_offset, name.q_offset, batch, "the batch");
    if (c->failed)
        return NULL;

    /* How they are scored. */
    options.precision =
        is_given(c, name.precision) ? read_precision(c, name.precision, false) : PS_FLOAT32;
    read_window(c, &options);
    read_score_options(c, &q, batch, &options);
    options.mask =
        read_mask(c, rows, keys_packed ? longest(&options.kv_lengths) : keys, keys_packed);

    bool has_heads = q.ndim > 2 || k.ndim > 2 || v.ndim > 2;
    shape s = joined(c, has_heads ? rows : last_axes(rows, 1),
                     SHAPE(weights_only ? keys : axis_size(&v, -1)));
    attention_results r = open_results(c, &q, s);
    if (RUN(c, weights_only ? ps_attention_weights(q, k, &options, r.out.array)
                            : ps_attention(q, k, v, &options, r.out.array, r.lse.array)))
        explain_refusal(c, batch, keys, &k, &options);
    return close_results(c, &r);
}

PyObject *py_attention(call *c) { return attend(c, false); }
PyObject *py_attention_weights(call *c) { return attend(c, true); }

PyObject *py_merge_attention(call *c) {
    ps_array parts = read_array(c, name.outputs, FLOATS), lses = read_array(c, name.lses, FLOATS);
    if (parts.ndim < 2 || !parts.shape[0] ||
        !same_shape(all_but_last(shape_of(&parts), 1), shape_of(&lses))) {
        fail_shapes(c, "outputs must be one or more parts of (..., Dv), and lses as many of (...)");
        return NULL;
    }
    attention_results r = open_results(c, &parts, last_axes(shape_of(&parts), parts.ndim - 1));
    RUN(c, ps_merge_attention(parts, lses, r.out.array, r.lse.array));
    return close_results(c, &r);
}
