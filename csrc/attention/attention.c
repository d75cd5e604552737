/* Attention over any source of keys. */
#include "attention/source.h"

#include "runtime/arena.h"

ps_status attend_source(ps_array q, const kv_source *source, const ps_attention_options *options,
                        ps_array out, ps_array lse, bool weights_only) {
    if (batch_of(&out, lse.dtype ? 1 : 0).count == 0)
        return PS_OK;
    double cap = options->softcap;
    attention_job job = {.q = q,
                         .out = out,
                         .lse = lse,
                         .options = options,
                         .source = source,
                         .weights_only = weights_only,
                         .table = current_kernels(),
                         .batch = options->q_lengths.dtype ? batch_of(&options->q_lengths, 0)
                                                           : batch_of(&out, 3),
                         .group = axis_size(&out, -3) / source->kv_heads,
                         .key_pitch = padded_pitch(source->key_dim + TILE_OVERSHOOT),
                         .value_pitch = padded_pitch(source->value_dim + TILE_OVERSHOOT),
                         .softcap = cap > 0 ? (float)fmin(fmax(cap, 0x1p-120), 0x1p120) : 0};

    enum { FEW = 16 };
    sequence_plan few[FEW];
    sequence_plan *plans =
        job.batch.count <= FEW ? few : malloc(size_product(job.batch.count, sizeof *plans));
    ps_status status = plans ? plan_sequences(&job, plans) : PS_NO_MEMORY;
    if (status == PS_OK)
        status = run_plans(&job, plans);
    if (plans != few)
        free(plans);
    return status;
}

int ps_attention(ps_array q, ps_array k, ps_array v, const ps_attention_options *options,
                 ps_array out, ps_array lse) {
    array_source arrays = source_of_arrays(k, v, options);
    return attend_source(q, &arrays.source, options, out, lse, false);
}

int ps_attention_weights(ps_array q, ps_array k, const ps_attention_options *options,
                         ps_array out) {
    array_source arrays = source_of_arrays(k, (ps_array){0}, options);
    return attend_source(q, &arrays.source, options, out, (ps_array){0}, true);
}
