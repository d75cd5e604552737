/* Each binding reads its arguments while it holds the GIL, and works without it. */
#include "python/arguments.h"

int py_softmax(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    int op = (int)next_integer(&a);
    ps_array x = next_array(&a);
    ps_softmax_options options;
    options.axes = PyLong_AsUnsignedLongLongMask(next_object(&a));
    options.temperature = next_real(&a);
    options.where = next_array(&a);
    options.b = next_array(&a);
    options.lengths = next_array(&a);
    ps_array out = next_array(&a), signs = next_array(&a);
    RETURN_WITHOUT_GIL(ps_softmax(op, x, &options, out, signs));
}

int py_token_logprobs(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array logits = next_array(&a), targets = next_array(&a);
    double temperature = next_real(&a);
    ps_array where = next_array(&a), out = next_array(&a);
    RETURN_WITHOUT_GIL(ps_token_logprobs(logits, targets, temperature, where, out));
}

int py_top_logprobs(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array logits = next_array(&a);
    double temperature = next_real(&a);
    ps_array where = next_array(&a), out = next_array(&a), ids = next_array(&a);
    RETURN_WITHOUT_GIL(ps_top_logprobs(logits, temperature, where, out, ids));
}

static ps_attention_options next_attention_options(arguments *a) {
    ps_attention_options options;
    options.scale = next_real(a);
    options.softcap = next_real(a);
    options.left = next_integer(a);
    options.right = next_integer(a);
    options.mask = next_array(a);
    options.alibi_slopes = next_array(a);
    options.sinks = next_array(a);
    options.q_lengths = next_array(a);
    options.q_offset = next_array(a);
    options.kv_lengths = next_array(a);
    options.block_table = next_array(a);
    return options;
}

int py_attention(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array q = next_array(&a), k = next_array(&a), v = next_array(&a);
    ps_array out = next_array(&a), lse = next_array(&a);
    ps_attention_options options = next_attention_options(&a);
    RETURN_WITHOUT_GIL(v.dtype ? ps_attention(q, k, v, &options, out, lse)
                               : ps_attention_weights(q, k, &options, out));
}

int py_cache_attend(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array caches = next_array(&a), q = next_array(&a), k = next_array(&a), v = next_array(&a);
    ps_array out = next_array(&a), lse = next_array(&a);
    ps_attention_options options = q.dtype ? next_attention_options(&a) : (ps_attention_options){0};
    RETURN_WITHOUT_GIL(
        ps_cache_attend(caches.data, axis_size(&caches, -1), q, k, v, &options, out, lse));
}

int py_cache_read(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_cache *cache = next_address(&a);
    ps_array k = next_array(&a), v = next_array(&a);
    RETURN_WITHOUT_GIL(ps_cache_read(cache, k, v));
}

int py_cache_save(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_cache *cache = next_address(&a);
    ps_array records = next_array(&a);
    RETURN_WITHOUT_GIL(ps_cache_save(cache, records.data));
}

int py_cache_load(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_cache *cache = next_address(&a);
    ps_cache_counts counts = {0};
    counts.kv_heads = next_integer(&a);
    counts.key_dim = next_integer(&a);
    counts.value_dim = next_integer(&a);
    counts.length = next_integer(&a);
    counts.first = next_integer(&a);
    ps_array records = next_array(&a);
    RETURN_WITHOUT_GIL(ps_cache_load(cache, &counts, records.data, axis_size(&records, -1)));
}

int py_merge_attention(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array outputs = next_array(&a), lses = next_array(&a), out = next_array(&a),
             lse = next_array(&a);
    RETURN_WITHOUT_GIL(ps_merge_attention(outputs, lses, out, lse));
}

int py_cdf(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array weights = next_array(&a), out = next_array(&a), ids = next_array(&a);
    RETURN_WITHOUT_GIL(ps_cdf(weights, out, ids));
}

int py_categorical(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array weights = next_array(&a), u = next_array(&a);
    int replace = (int)next_integer(&a);
    ps_array ids = next_array(&a);
    RETURN_WITHOUT_GIL(ps_categorical(weights, u, replace, ids));
}

int py_verify_draft(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array target = next_array(&a), tokens = next_array(&a), draft = next_array(&a),
             u = next_array(&a), ids = next_array(&a);
    RETURN_WITHOUT_GIL(ps_verify_draft(target, tokens, draft, u, ids));
}

int py_greedy(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array logits = next_array(&a), allowed = next_array(&a), ids = next_array(&a);
    RETURN_WITHOUT_GIL(ps_greedy(logits, allowed, ids));
}

int py_sample(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array logits = next_array(&a);
    ps_sampling_options options;
    for (int i = 0; i < PS_ROW_STAGES; i++)
        options.settings[i] = next_array(&a);
    options.allowed = next_array(&a);
    ps_array u = next_array(&a), ids = next_array(&a), logprobs = next_array(&a),
             probs = next_array(&a);
    RETURN_WITHOUT_GIL(ps_sample(logits, &options, u, ids, logprobs, probs));
}

int py_sampler_configure(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_sampler *sampler = next_address(&a);
    ps_sampler_settings settings;
    settings.numbers = next_array(&a);
    settings.order = next_array(&a);
    settings.bias_ids = next_array(&a);
    settings.biases = next_array(&a);
    settings.breakers = next_array(&a);
    settings.stop_ids = next_array(&a);
    settings.banned_sequences = next_array(&a);
    RETURN_WITHOUT_GIL(ps_sampler_configure(sampler, &settings));
}

int py_sampler_reset(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_sampler *sampler = next_address(&a);
    ps_array prompt = next_array(&a);
    RETURN_WITHOUT_GIL(ps_sampler_reset(sampler, prompt));
}

int py_sampler_accept(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_sampler *sampler = next_address(&a);
    ps_array tokens = next_array(&a), mus = next_array(&a);
    RETURN_WITHOUT_GIL(ps_sampler_accept(sampler, tokens, mus));
}

int py_sampler_history(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_sampler *sampler = next_address(&a);
    ps_array tokens = next_array(&a), mus = next_array(&a);
    RETURN_WITHOUT_GIL(ps_sampler_history(sampler, tokens, mus));
}

int py_sampler_supply(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_sampler *sampler = next_address(&a);
    int64_t first = next_integer(&a);
    ps_array numbers = next_array(&a);
    RETURN_WITHOUT_GIL(ps_sampler_supply(sampler, first, numbers));
}

int py_sampler_probs(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_sampler *sampler = next_address(&a);
    ps_array logits = next_array(&a), allowed = next_array(&a), probs = next_array(&a);
    RETURN_WITHOUT_GIL(ps_sampler_probs(sampler, logits, allowed, probs));
}

int py_sampler_steps(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_array samplers = next_array(&a), logits = next_array(&a), allowed = next_array(&a),
             ids = next_array(&a);
    ps_array logprobs = next_array(&a);
    RETURN_WITHOUT_GIL(
        ps_sampler_step(samplers.data, logits, allowed, (ps_array){0}, ids.data, logprobs.data));
}

static int step_alone(ps_sampler *sampler, ps_array logits, ps_array allowed, ps_array u,
                      double *logprob) {
    int64_t token;
    int status = ps_sampler_step(&sampler, logits, allowed, u, &token, logprob);
    return status == PS_OK ? (int)token : status;
}

int py_sampler_step(uintptr_t tuple) {
    arguments a;
    open_arguments(&a, tuple);
    ps_sampler *sampler = next_address(&a);
    ps_array logits = next_array(&a), allowed = next_array(&a), u = next_array(&a),
             logprob = next_array(&a);
    RETURN_WITHOUT_GIL(step_alone(sampler, logits, allowed, u, logprob.data));
}

int py_all_fractions(uintptr_t address) {
    const numpy_array *array = (const numpy_array *)address;
    const double *x = (const double *)array->data;
    batch_shape all = batch_of(&(ps_array){.ndim = array->ndim, .shape = array->shape}, 0);
    bool outside = false;
    for (size_t i = 0; i < all.count; i++)
        outside |= (x[i] < 0) | !(x[i] <= 1);
    return !outside;
}
