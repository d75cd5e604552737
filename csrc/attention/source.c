/* Keys and values in the caller's arrays. */
#include "attention/source.h"

static bool pages_exist(const attention_job *job, const ps_array *pool, const sequence_plan *plan) {
    row_view pages = batch_row(&job->batch, plan->sequence, &job->options->block_table);
    for (size_t page = 0; page * axis_size(pool, -2) < plan->keys; page++)
        if ((uint64_t)integer_at(&pages, page) >= axis_size(pool, -4))
            return false;
    return true;
}

static ps_status measure(const attention_job *job, const sequence_plan *before,
                         sequence_plan *plan) {
    const array_source *arrays = (const array_source *)job->source;
    const ps_attention_options *options = job->options;
    plan->first_key = arrays->end_to_end ? before->first_key + before->keys : 0;
    plan->key_dtype = arrays->k.dtype;
    plan->value_dtype = arrays->v.dtype;
    plan->keys = arrays->source.most_keys - plan->first_key;
    if (options->kv_lengths.dtype) {
        int64_t length = per_sequence(job, &options->kv_lengths, plan->sequence);
        if ((uint64_t)length > plan->keys)
            return PS_BAD_COUNT;
        plan->keys = (size_t)length;
    }
    return options->block_table.dtype && !pages_exist(job, &arrays->k, plan) ? PS_BAD_ID : PS_OK;
}

static kv_rows rows_of(const attention_job *job, const sequence_plan *plan, size_t kv_head,
                       const ps_array *a) {
    const ps_array *table = &job->options->block_table;
    kv_rows r = {.rows = {a->data, a->dtype, axis_stride(a, -2), axis_stride(a, -1), NULL},
                 .head_stride = axis_stride(a, -3)};
    if (!a->dtype)
        return r;
    if (table->dtype) {
        r.pages = batch_row(&job->batch, plan->sequence, table);
        r.page_size = axis_size(a, -2);
        r.page_stride = axis_stride(a, -4);
    } else {
        r.rows.data = batch_item(&job->batch, plan->sequence, a, 3);
    }
    r.rows.data = matrix_row(&r.rows, plan->first_key) + (ptrdiff_t)kv_head * axis_stride(a, -3);
    return r;
}

static void find(const attention_job *job, const sequence_plan *plan, size_t kv_head, kv_rows *k,
                 kv_rows *v) {
    const array_source *arrays = (const array_source *)job->source;
    *k = rows_of(job, plan, kv_head, &arrays->k);
    *v = rows_of(job, plan, kv_head, &arrays->v);
}

static bool heads_within_tokens(const ps_array *a) {
    return axis_stride(a, -3) > 0 && axis_stride(a, -3) < axis_stride(a, -2) &&
           axis_stride(a, -1) == dtype_size(a->dtype);
}

array_source source_of_arrays(ps_array k, ps_array v, const ps_attention_options *options) {
    bool small_pages =
        options->block_table.dtype && axis_stride(&k, -3) > 0 && axis_stride(&k, -3) <= MEMORY_PAGE;
    kv_source source = {.kv_heads = axis_size(&k, -3),
                        .key_dim = axis_size(&k, -1),
                        .value_dim = v.dtype ? axis_size(&v, -1) : 0,
                        .most_keys = axis_size(&k, -2) * axis_size(&options->block_table, -1),
                        .interleaved =
                            heads_within_tokens(&k) || heads_within_tokens(&v) || small_pages,
                        .head_bytes = axis_size(&k, -1) * (size_t)dtype_size(k.dtype) +
                                      axis_size(&v, -1) * (size_t)dtype_size(v.dtype),
                        .measure = measure,
                        .find = find};
    return (array_source){source, k, v, options->q_lengths.dtype && k.ndim < 4};
}
