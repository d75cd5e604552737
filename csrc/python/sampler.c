/* Sampler. Python has checked its settings and token ids. */
#include "python/abi.h"
#include "python/bindings.h"
#include "python/draws.h"
#include "python/objects.h"

/* A generator that only this sampler knows is its stream in C. One that the caller may use too
 * must be asked through Python, which takes its lock. */
typedef struct {
    ps_sampler *sampler;
    PyObject *generator;
    bool shared;
    double lent; /* a number that a stored sampler had already taken from a shared one, or NaN */
} handle;

static void free_handle(void *object) {
    handle *h = object;
    ps_sampler_free(h->sampler);
    Py_XDECREF(h->generator);
    free(h);
}

static void destroy(PyObject *core) { free_handle(PyCapsule_GetPointer(core, "Sampler")); }
static void undo(void *change) { ps_sampler_undo(change); }
static void close_change(void *change) { ps_sampler_close(change); }
static const object_type sampler_type = {"Sampler", destroy, sizeof(ps_sampler_change), undo,
                                         close_change};

static ps_sampler *sampler_at(const objects *samplers, size_t index) {
    return ((handle *)samplers->pointers[index])->sampler;
}

static PyObject *new_handle(call *c, ps_sampler *sampler, double lent) {
    handle *h = sampler ? malloc(sizeof *h) : NULL;
    if (h)
        *h = (handle){sampler, NULL, false, lent};
    else if (sampler)
        ps_sampler_free(sampler);
    return new_core(c, &sampler_type, h, free_handle);
}

/* The names of the numeric settings, in C's order, and how many drive each kind of stage. */
PyObject *py_setting_names(call *c) {
#define WITH_SPACE(NAME, word, initial) #word " "
    return HOLD(c,
                Py_BuildValue("sii", PS_ALL_SETTINGS(WITH_SPACE), PS_STAGES, PS_STEERING_STAGES));
}

PyObject *py_sampler_new(call *c) { return new_handle(c, ps_sampler_new(), NAN); }

/* The copy has no generator yet. */
PyObject *py_sampler_copy(call *c) {
    objects one = read_self(c, &sampler_type);
    ps_sampler *copy = NULL;
    RUN(c, (copy = ps_sampler_copy(sampler_at(&one, 0)), PS_OK));
    return c->failed ? NULL : new_handle(c, copy, ((handle *)one.pointers[0])->lent);
}

/* For a sampler that no other thread knows. */
PyObject *py_sampler_use(call *c) {
    objects one = read_self(c, &sampler_type);
    PyObject *generator = argument(c, name.generator);
    PyObject *bits = HOLD(c, PyObject_GetAttr(generator, name.bit_generator));
    PyObject *capsule = HOLD(c, PyObject_GetAttrString(bits, "capsule"));
    double lent = is_given(c, name.lent) ? read_number(c, name.lent) : NAN;
    const numpy_bitgen *bitgen = c->failed ? NULL : PyCapsule_GetPointer(capsule, "BitGenerator");
    if ((c->failed = !bitgen))
        return NULL;
    handle *h = one.pointers[0];
    hold(c, h->generator ? h->generator : Py_NewRef(Py_None));
    *h = (handle){h->sampler, Py_NewRef(generator), read_flag(c, name.shared), lent};
    ps_stream stream = {bitgen->state, bitgen->next_double};
    RUN(c, (ps_sampler_start_stream(h->sampler, stream), PS_OK));
    return Py_None;
}

/* Likewise. Gives the tokens, the stages' states, the prompt's length, numbers used and `lent`. */
PyObject *py_sampler_state(call *c) {
    objects one = read_self(c, &sampler_type);
    if (c->failed)
        return NULL;
    ps_sampler_history h = ps_sampler_view(sampler_at(&one, 0));
    result tokens = new_result(c, PS_I32, SHAPE(h.length), false);
    result states = new_result(c, PS_F64, SHAPE(h.length, PS_STEERING_STAGES), false);
    if (h.length && !c->failed) {
        memcpy(tokens.array.data, h.tokens, h.length * sizeof *h.tokens);
        memcpy(states.array.data, h.states, h.length * sizeof(double[PS_STEERING_STAGES]));
    }
    return HOLD(c, Py_BuildValue("OOnLd", tokens.object, states.object, (Py_ssize_t)h.prompt_length,
                                 (long long)h.numbers_used, ((handle *)one.pointers[0])->lent));
}

PyObject *py_sampler_configure(call *c) {
    objects one = read_self(c, &sampler_type);
    ps_sampler_settings settings = {read_array(c, name.numbers, FLOATS),
                                    read_array(c, name.order, INTEGERS),
                                    read_array(c, name.bias_ids, INTEGERS),
                                    read_array(c, name.biases, FLOATS),
                                    read_array(c, name.breakers, INTEGERS),
                                    read_array(c, name.stop_ids, INTEGERS),
                                    read_array(c, name.banned_sequences, INTEGERS),
                                    read_array(c, name.exempt_ids, INTEGERS)};
    RUN(c, ps_sampler_configure(sampler_at(&one, 0), &settings));
    return Py_None;
}

/* The history */

/* Another thread may add tokens after they have been counted, so it tries until they fit. */
PyObject *py_sampler_tokens(call *c) {
    objects one = read_self(c, &sampler_type);
    enum { SPARE_TOKENS = 4096 };
    bool generated = read_flag(c, name.generated);
    for (size_t room = 0, count = 0;; room = count + SPARE_TOKENS) {
        result ids = new_result(c, PS_I32, SHAPE(room), false);
        int32_t *tokens = ids.array.data;
        RUN(c, (count = ps_sampler_tokens(sampler_at(&one, 0), generated, tokens, room), PS_OK));
        if (count <= room || c->failed)
            return HOLD(c, PySequence_GetSlice(ids.object, 0, (Py_ssize_t)count));
    }
}

PyObject *py_sampler_reset(call *c) {
    objects one = read_self(c, &sampler_type);
    ps_array prompt = read_array(c, name.tokens, INTEGERS);
    ps_sampler_change *change = record_changes(c, &one, &sampler_type);
    RUN(c, ps_sampler_reset(sampler_at(&one, 0), prompt, change));
    return Py_None;
}

PyObject *py_sampler_accept(call *c) {
    objects one = read_self(c, &sampler_type);
    ps_array tokens = read_array(c, name.tokens, INTEGERS),
             states = read_optional(c, name.states, FLOATS);
    ps_sampler_change *change = record_changes(c, &one, &sampler_type);
    RUN(c, ps_sampler_accept(sampler_at(&one, 0), tokens, states, change));
    return Py_None;
}

/* Returns whether there were that many. */
PyObject *py_sampler_rewind(call *c) {
    objects one = read_self(c, &sampler_type);
    int64_t n = read_count_from(c, argument(c, name.n), name.n);
    ps_sampler_change *change = record_changes(c, &one, &sampler_type);
    return RUN(c, ps_sampler_rewind(sampler_at(&one, 0), n, change)) ? Py_False : Py_True;
}

/* Steps */

static void fail_step(call *c, ps_status status, PyObject *owner, const ps_array *logits,
                      size_t row) {
    shape batch = all_but_last(shape_of(logits), 1);
    if (status != PS_BAD_ID) {
        fail_logits(c, status, batch, row);
        return;
    }
    Py_ssize_t vocabulary = (Py_ssize_t)axis_size(logits, -1);
    PyObject *culprit = HOLD(c, PyObject_CallMethod(owner, "_id_outside", "n", vocabulary));
    fail_row(c, batch, row, "%S, but logits row %S has only ids 0 to %zd", culprit,
             row_name(c, batch, row), vocabulary - 1);
}

/* NaN stands for the next of the sampler's own stream. */
static double next_number(call *c, handle *h) {
    double number = h->lent;
    if (!h->shared)
        return NAN;
    h->lent = NAN;
    PyObject *drawn = isnan(number) ? draw_numbers(c, h->generator, NULL) : NULL;
    return drawn ? PyFloat_AsDouble(drawn) : number;
}

static ps_status step_one(call *c, const objects *one, ps_array logits, ps_array allowed, double u,
                          int64_t *token, double *logprob) {
    if (c->failed)
        return PS_OK;
    ps_sampler *sampler = sampler_at(one, 0);
    u = isnan(u) ? next_number(c, one->pointers[0]) : u;
    ps_sampler_change *change = record_changes(c, one, &sampler_type);
    return RUN(c, ps_sampler_step(&sampler, logits, allowed, &u, token, logprob, change));
}

static ps_array read_one_row(call *c) {
    ps_array logits = read_logits(c);
    if (logits.ndim > 2 || axis_size(&logits, -2) != 1)
        refuse(c, "logits has shape %R; a Sampler takes (V,) or (1, V), so use sample_batch",
               shown(c, shape_of(&logits)));
    return logits;
}

PyObject *py_sampler_probs(call *c) {
    objects one = read_self(c, &sampler_type);
    ps_array logits = read_one_row(c), allowed = read_allowed(c, &logits);
    bool as_logs = is_given(c, name.log);
    result probs = new_result(c, at_least_float32(logits.dtype), shape_of(&logits), false);
    ps_status status =
        RUN(c, ps_sampler_probs(sampler_at(&one, 0), logits, allowed, as_logs, probs.array));
    if (status)
        fail_step(c, status, one.owners, &logits, 0);
    return probs.object;
}

PyObject *py_sampler_sample(call *c) {
    objects one = read_self(c, &sampler_type);
    ps_array logits = read_one_row(c), allowed = read_allowed(c, &logits);
    bool wants_logprob = read_flag(c, name.return_logprob);
    double u = NAN, logprob = 0;
    if (is_given(c, name.u))
        check_fraction(c, u = read_number(c, name.u));
    int64_t token = 0;
    ps_status status = step_one(c, &one, logits, allowed, u, &token, &logprob);
    if (status)
        fail_step(c, status, one.owners, &logits, 0);
    return with_extra(c, HOLD(c, PyLong_FromLongLong(token)),
                      wants_logprob ? HOLD(c, PyFloat_FromDouble(logprob)) : Py_None);
}

/* The array without its leading axes, down to this many, at an index along the last of those. */
static ps_array item_of(const ps_array *a, int ndim, size_t index) {
    int dropped = a->ndim > ndim ? a->ndim - ndim : 0;
    if (!dropped)
        return *a;
    return (ps_array){(char *)a->data + (ptrdiff_t)index * axis_stride(a, -1 - ndim), a->dtype,
                      ndim, a->shape + dropped, a->strides + dropped};
}

static PyObject *as_list(call *c, ps_dtype dtype, const void *items, size_t count) {
    result array = new_result(c, dtype, SHAPE(count), false);
    if (!c->failed)
        memcpy(array.array.data, items, count * (size_t)dtype_size(dtype));
    return HOLD(c, PyObject_CallMethod(array.object, "tolist", NULL));
}

PyObject *py_sampler_verify(call *c) {
    objects one = read_self(c, &sampler_type);
    ps_array logits = read_logits(c), draft = read_array(c, name.draft, INTEGERS);
    size_t steps = axis_size(&draft, -1) + 1;
    shape batch = all_but_last(shape_of(&logits), 1);
    if (!same_shape(batch, SHAPE(steps)) && !same_shape(batch, SHAPE(1, steps)))
        refuse(c, "logits has shape %R; a draft of %zu needs (%zu, V)", shown(c, shape_of(&logits)),
               steps - 1, steps);
    logits = item_of(&logits, 2, 0);
    ps_array allowed = read_allowed(c, &logits);
    int64_t *tokens = take_memory(c, steps, sizeof *tokens);
    double *logprobs =
        read_flag(c, name.return_logprob) ? take_memory(c, steps, sizeof *logprobs) : NULL;

    size_t taken = 0;
    for (bool agrees = true; agrees && !c->failed; taken++) {
        ps_status status =
            step_one(c, &one, item_of(&logits, 1, taken), item_of(&allowed, 1, taken), NAN,
                     &tokens[taken], logprobs ? &logprobs[taken] : NULL);
        if (status)
            fail_step(c, status, one.owners, &logits, taken);
        agrees = taken + 1 < steps && tokens[taken] == integer_in(&draft, taken);
    }
    return with_extra(c, as_list(c, PS_I64, tokens, taken),
                      logprobs ? as_list(c, PS_F64, logprobs, taken) : Py_None);
}

PyObject *py_sample_batch(call *c) {
    objects all = read_objects(c, name.samplers, &sampler_type);
    ps_array logits = read_logits(c);
    shape batch = SHAPE(all.count);
    if (!same_shape(all_but_last(shape_of(&logits), 1), batch))
        refuse(c, "logits has shape %R; %zu samplers need (%zu, V)", shown(c, shape_of(&logits)),
               all.count, all.count);
    ps_array allowed = read_allowed(c, &logits);
    result ids = new_result(c, PS_I64, batch, false), logprobs = NO_RESULT;
    if (read_flag(c, name.return_logprob))
        logprobs = new_result(c, PS_F64, batch, false);

    ps_sampler **samplers = take_memory(c, all.count, sizeof *samplers);
    double *u = take_memory(c, all.count, sizeof *u);
    for (size_t i = 0; i < all.count && !c->failed; i++) {
        samplers[i] = sampler_at(&all, i);
        u[i] = next_number(c, all.pointers[i]);
    }
    ps_sampler_change *changes = record_changes(c, &all, &sampler_type);
    ps_status status = RUN(c, ps_sampler_step(samplers, logits, allowed, u, ids.array.data,
                                              logprobs.array.data, changes));
    if (status) {
        size_t row = failed_row(ids.array.data, all.count, batch);
        fail_step(c, status, PyTuple_GetItem(all.owners, (Py_ssize_t)row), &logits, row);
    }
    return with_extra(c, ids.object, logprobs.object);
}
