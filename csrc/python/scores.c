#include "python/scores.h"

#include "attention/precision.h"

void check_limits(call *c, const ps_array *a, PyObject *keyword, size_t most) {
    if (axis_size(a, -3) > most || axis_size(a, -1) > most || axis_size(a, -2) > PS_MOST_TOKENS)
        refuse(c, "%U has shape %R, past the limit of %zu heads, %zu tokens and a head size of %zu",
               keyword, shown(c, shape_of(a)), most, PS_MOST_TOKENS, most);
}

ps_precision read_precision(call *c, PyObject *keyword, bool of_cache) {
    PyObject *given = argument(c, keyword);
    PyObject *text = PyUnicode_Check(given) ? given : convert(c, "dtype_name", given, keyword);
    for (ps_precision precision = 0; !c->failed && precision < PS_PRECISIONS; precision++)
        if (!PyUnicode_CompareWithASCIIString(text, traits_of(precision)->name) &&
            (of_cache || !traits_of(precision)->only_for_caches))
            return precision;
    refuse(c, "%U must be 'float32', 'bfloat16', %s'int16' or 'int8', not %R", keyword,
           of_cache ? "'float16', " : "", given);
    return PS_FLOAT32;
}

static ps_array read_per_head(call *c, PyObject *keyword, shape batch, size_t heads) {
    ps_array a = read_optional(c, keyword, FLOATS);
    if (a.ndim && axis_size(&a, -1) != heads)
        refuse(c, "%U has shape %R; it must be (H,), which is (%zu,)", keyword,
               shown(c, shape_of(&a)), heads);
    if (a.ndim)
        check_broadcasts(c, &a, keyword, joined(c, batch, SHAPE(heads)), "(..., H)");
    return a;
}

void read_score_options(call *c, const ps_array *q, shape batch, ps_attention_options *options) {
    options->scale = is_given(c, name.scale) ? read_number(c, name.scale)
                                             : 1 / sqrt((double)max_size(axis_size(q, -1), 1));
    if (!isfinite(options->scale))
        refuse(c, "scale must be finite, not %S", argument(c, name.scale));
    options->softcap = is_given(c, name.softcap) ? read_positive(c, name.softcap) : 0;
    if (read_flag(c, name.causal))
        options->right = 0;
    options->alibi_slopes = read_per_head(c, name.alibi_slopes, batch, axis_size(q, -3));
    options->sinks = read_per_head(c, name.sinks, batch, axis_size(q, -3));
}

ps_array read_mask(call *c, shape rows, size_t keys, bool may_be_longer) {
    ps_array mask = read_optional(c, name.mask, BOOLEANS_OR_FLOATS);
    keys = may_be_longer ? max_size(keys, axis_size(&mask, -1)) : keys;
    if (mask.ndim)
        check_broadcasts(c, &mask, name.mask, joined(c, rows, SHAPE(keys)), "(..., H, L, S)");
    return mask;
}

attention_results open_results(call *c, const ps_array *q, shape s) {
    attention_results r = {open_output(c, q->dtype == PS_F64 ? PS_F32 : q->dtype, s, false, NULL),
                           NO_RESULT};
    if (read_flag(c, name.return_lse))
        r.lse = new_result(c, PS_F32, all_but_last(s, 1), false);
    return r;
}

PyObject *close_results(call *c, const attention_results *r) {
    return with_extra(c, close_output(c, &r->out), r->lse.object);
}
