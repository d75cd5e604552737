/* Sampling without a history. */
#include "python/draws.h"

#include "python/bindings.h"
#include "sampling/settings.h"

ps_array read_logits(call *c) {
    ps_array logits = read_rows(c, name.logits);
    if (axis_size(&logits, -1) > INT32_MAX)
        refuse(c, "logits has %zu tokens; at most %d are allowed", axis_size(&logits, -1),
               INT32_MAX);
    return logits;
}

ps_array read_allowed(call *c, const ps_array *logits) {
    if (!is_given(c, name.allowed))
        return (ps_array){0};
    PyObject *mask =
        convert(c, "check_allowed", argument(c, name.allowed), shown(c, shape_of(logits)));
    ps_array allowed = read_array_from(c, mask, name.allowed, BOOLEANS_OR_BITS);
    shape wanted = joined(c, all_but_last(shape_of(logits), 1), SHAPE(axis_size(&allowed, -1)));
    check_broadcasts(c, &allowed, name.allowed, wanted, "the batch");
    return allowed;
}

void check_fraction(call *c, double u) {
    if (!(u >= 0 && u <= 1))
        refuse(c, "u must be from 0 to 1, not %R", HOLD(c, PyFloat_FromDouble(u)));
}

/* NumPy's default can step back. Any other's state is saved, which takes longer than a draw. */
static PyObject *state_to_go_back_to(PyObject *bits) {
    PyObject *kind = PyObject_GetAttr((PyObject *)Py_TYPE(bits), name.__name__);
    bool steps_back = kind && !PyUnicode_CompareWithASCIIString(kind, "PCG64");
    Py_XDECREF(kind);
    return steps_back ? Py_NewRef(Py_None) : kind ? PyObject_GetAttr(bits, name.state) : NULL;
}

PyObject *draw_numbers(call *c, PyObject *generator, PyObject *size) {
    PyObject *bits = c->failed ? NULL : PyObject_GetAttr(generator, name.bit_generator);
    PyObject *state = bits ? state_to_go_back_to(bits) : NULL;
    PyObject *numbers =
        state ? PyObject_CallMethodObjArgs(generator, name.random, size, NULL) : NULL;
    PyObject *change = Py_BuildValue("NNN", bits, state, numbers);
    c->failed = !change || PyList_Append(argument(c, name.changes), change) != 0;
    Py_XDECREF(change);
    return c->failed ? NULL : numbers;
}

static ps_array as_array(call *c, double number) {
    double *place = take_memory(c, 1, sizeof number);
    if (place)
        *place = number;
    return (ps_array){.data = place, .dtype = PS_F64};
}

static void fail_draws(call *c, shape batch, size_t row, shape draws) {
    bool of_logits = is_given(c, name.logits);
    fail_row(c, batch, row, "%s row %S has too few %s for %zu draws without replacement",
             of_logits ? "logits" : "weights", row_name(c, batch, row),
             of_logits ? "candidates" : "above 0", count_of(draws) / count_of(batch));
}

static void check_draws(call *c, shape batch, shape draws, size_t most) {
    if (!c->failed && count_of(batch) && count_of(draws) / count_of(batch) > most)
        fail_draws(c, batch, 0, draws);
}

/* The caller's `u` as plain float64, or else fresh numbers. A row may have up to `most`. */
static ps_array read_uniforms(call *c, shape batch, size_t most) {
    bool has_size = is_given(c, name.size);
    ps_array size = read_optional(c, name.size, INTEGERS);
    if (size.ndim > 1 || axis_size(&size, -1) > MAX_AXES)
        refuse(c, "size must be a number or a shape");
    intptr_t sizes[MAX_AXES];
    shape draws = {has_size && !c->failed ? (int)axis_size(&size, -1) : 0, sizes};
    for (int axis = 0; axis < draws.ndim; axis++)
        if ((sizes[axis] = (intptr_t)integer_in(&size, (size_t)axis)) < 0)
            refuse(c, "size must be 0 or more, not %zd", sizes[axis]);
    shape wanted = joined(c, batch, draws);
    if (!is_given(c, name.u)) {
        check_draws(c, batch, wanted, most);
        PyObject *sizes_wanted = wanted.ndim ? shown(c, wanted) : NULL;
        PyObject *numbers = draw_numbers(c, argument(c, name.generator), sizes_wanted);
        return numbers && wanted.ndim ? read_array_from(c, numbers, name.u, FLOATS)
                                      : as_array(c, numbers ? PyFloat_AsDouble(numbers) : 0);
    }

    ps_array u = read_array(c, name.u, FLOATS);
    shape start = {has_size || u.ndim < batch.ndim ? u.ndim : batch.ndim, u.shape};
    if (!same_shape(start, wanted))
        refuse(c, "u has shape %R; it must %s %R", shown(c, shape_of(&u)),
               has_size ? "be" : "start with the batch's,", shown(c, wanted));
    check_draws(c, batch, shape_of(&u), most);
    bool in_place = u.dtype == PS_F64 && is_contiguous(&u, false) && (uintptr_t)u.data % 8 == 0;
    ps_array numbers = in_place ? u : new_result(c, PS_F64, shape_of(&u), false).array;
    double *values = numbers.data;
    batch_shape all = batch_of(&u, 0);
    for (size_t i = 0; i < all.count && !c->failed; i++) {
        if (!in_place)
            values[i] = read_real(u.dtype, batch_item(&all, i, &u, 0));
        check_fraction(c, values[i]);
    }
    return numbers;
}

/* Errors */

PyObject *row_name(call *c, shape batch, size_t row) {
    return batch.ndim > 1 ? shown_index(c, batch, row) : HOLD(c, PyLong_FromSize_t(row));
}

void fail_row(call *c, shape batch, size_t row, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyObject *message = HOLD(c, PyUnicode_FromFormatV(format, values));
    va_end(values);
    PyObject *index = shown_index(c, batch, row);
    PyObject *error = HOLD(c, PyObject_CallFunctionObjArgs(PyExc_ValueError, message, NULL));
    if (!c->failed && PyObject_SetAttrString(error, "row", index) == 0)
        PyErr_SetObject(PyExc_ValueError, error);
    c->failed = true;
}

size_t failed_row(const int64_t *ids, size_t count, shape batch) {
    size_t row = 0, per_row = count / count_of(batch);
    while (ids[row * per_row] >= 0)
        row++;
    return row;
}

void fail_logits(call *c, ps_status status, shape batch, size_t row) {
    fail_row(c, batch, row, "logits row %S %s", row_name(c, batch, row),
             status == PS_NAN_LOGITS ? "holds a NaN"
                                     : "has no candidate left: every token is -inf or banned");
}

static void fail_weights(call *c, PyObject *keyword, shape batch, size_t row) {
    fail_row(
        c, batch, row,
        "%U row %S is not a distribution: weights must be finite and not negative, and not all "
        "zero",
        keyword, row_name(c, batch, row));
}

static size_t first_failed(const result *ids, shape batch) {
    return failed_row(ids->array.data, count_of(shape_of(&ids->array)), batch);
}

/* Weights */

PyObject *py_cdf(call *c) {
    ps_array weights = read_rows(c, name.weights);
    shape batch = all_but_last(shape_of(&weights), 1);
    result out = new_result(c, PS_F64, shape_of(&weights), false);
    if (!count_of(shape_of(&weights)))
        return out.object;
    result statuses = new_result(c, PS_I64, batch, false);
    if (RUN(c, ps_cdf(weights, out.array, statuses.array)))
        fail_weights(c, name.weights, batch, first_failed(&statuses, batch));
    return out.object;
}

PyObject *py_categorical(call *c) {
    ps_array weights = read_rows(c, name.weights);
    shape batch = all_but_last(shape_of(&weights), 1);
    ps_replacement how = read_flag(c, name.replace) ? PS_WITH_REPLACEMENT
                         : is_given(c, name.u)      ? PS_IN_TURN
                                                    : PS_IN_ANY_WAY;
    ps_array u =
        read_uniforms(c, batch, how == PS_WITH_REPLACEMENT ? SIZE_MAX : axis_size(&weights, -1));
    result ids = new_result(c, PS_I64, shape_of(&u), false);
    ps_status status = RUN(c, ps_categorical(weights, u, how, ids.array));
    size_t row = status ? first_failed(&ids, batch) : 0;
    if (status == PS_BAD_COUNT)
        fail_draws(c, batch, row, shape_of(&u));
    else if (status)
        fail_weights(c, name.weights, batch, row);
    return as_python_scalar(c, &ids);
}

static void explain_draft(call *c, ps_status status, const ps_array *tokens, const ps_array *ids,
                          size_t vocabulary) {
    size_t steps = axis_size(ids, -1), step = steps - 1;
    const int64_t *marks = ids->data;
    size_t row = failed_row(marks, count_of(shape_of(ids)), all_but_last(shape_of(ids), 1));
    while (marks[row * steps + step] != status)
        step--;
    size_t drafted = row * (steps - 1) + step;
    if (status == PS_BAD_WEIGHTS)
        fail_weights(c, name.target_probs, shape_of(ids), row * steps + step);
    else if (status == PS_BAD_DRAFT)
        fail_weights(c, name.draft_probs, shape_of(tokens), drafted);
    else
        refuse(c, "draft_tokens holds %lld; ids must be from 0 to %zu",
               (long long)(count_of(shape_of(tokens)) ? integer_in(tokens, drafted) : 0),
               vocabulary - 1);
}

PyObject *py_verify_draft(call *c) {
    ps_array target = read_rows(c, name.target_probs);
    ps_array tokens = read_array(c, name.draft_tokens, INTEGERS);
    ps_array draft = is_given(c, name.draft_probs) ? read_rows(c, name.draft_probs) : (ps_array){0};
    size_t vocabulary = axis_size(&target, -1);
    shape drafted =
        joined(c, all_but_last(shape_of(&target), 2), SHAPE(axis_size(&target, -2) - 1));
    if (target.ndim < 2 || !same_shape(shape_of(&tokens), drafted))
        refuse(c, "target_probs must be (..., n + 1, V) and draft_tokens (..., n), not %R and %R",
               shown(c, shape_of(&target)), shown(c, shape_of(&tokens)));
    if (draft.dtype && (!same_shape(all_but_last(shape_of(&draft), 1), drafted) ||
                        axis_size(&draft, -1) > vocabulary))
        refuse(c, "draft_probs has shape %R; it must be %R, or narrower",
               shown(c, shape_of(&draft)), shown(c, joined(c, drafted, SHAPE(vocabulary))));
    ps_array u = read_uniforms(c, all_but_last(shape_of(&target), 1), SIZE_MAX);
    result ids = new_result(c, PS_I64, shape_of(&u), false);
    ps_status status = RUN(c, ps_verify_draft(target, tokens, draft, u, ids.array));
    if (status)
        explain_draft(c, status, &tokens, &ids.array, vocabulary);
    return ids.object;
}

/* Logits */

PyObject *py_greedy(call *c) {
    ps_array logits = read_rows(c, name.logits), allowed = read_allowed(c, &logits);
    shape batch = all_but_last(shape_of(&logits), 1);
    result ids = new_result(c, PS_I64, batch, false);
    ps_status status = RUN(c, ps_greedy(logits, allowed, ids.array));
    if (status)
        fail_logits(c, status, batch, first_failed(&ids, batch));
    return as_python_scalar(c, &ids);
}

/* A plain number in its range needs no more. Python checks anything else, or says what is wrong. */
static ps_array read_setting(call *c, ps_setting which, PyObject *keyword) {
    PyObject *given = argument(c, keyword);
    double value = PyLong_CheckExact(given) ? (double)read_integer_from(c, given, keyword)
                   : PyFloat_CheckExact(given) && which != PS_TOP_K ? PyFloat_AsDouble(given)
                                                                    : NAN;
    if (is_row_setting(which, value) && value < 0x1p53)
        return as_array(c, value);
    given = convert(c, "row_setting", given, keyword);
    return read_array_from(c, given, keyword, which == PS_TOP_K ? INTEGERS : FLOATS);
}

static ps_sampling_options read_settings(call *c, const ps_array *logits) {
    PyObject *keywords[PS_ROW_STAGES] = {name.temperature, name.top_k, name.top_p, name.min_p};
    ps_sampling_options options = {.allowed = read_allowed(c, logits)};
    for (int i = 0; i < PS_ROW_STAGES; i++) {
        options.settings[i] = read_setting(c, (ps_setting)i, keywords[i]);
        check_broadcasts(c, &options.settings[i], keywords[i], all_but_last(shape_of(logits), 1),
                         "the batch");
    }
    return options;
}

static void run_sample(call *c, ps_array logits, const ps_sampling_options *options, ps_array u,
                       const result *ids, ps_array logprobs, ps_array probs) {
    shape batch = all_but_last(shape_of(&logits), 1);
    ps_status status = RUN(c, ps_sample(logits, options, u, ids->array, logprobs, probs));
    if (status == PS_BAD_COUNT)
        fail_draws(c, batch, first_failed(ids, batch), shape_of(&u));
    else if (status)
        fail_logits(c, status, batch, first_failed(ids, batch));
}

PyObject *py_sample(call *c) {
    ps_array logits = read_logits(c);
    ps_sampling_options options = read_settings(c, &logits);
    bool wants_logprobs = read_flag(c, name.return_logprob);
    options.distinct = !read_flag(c, name.replace);
    if (options.distinct && (wants_logprobs || is_given(c, name.u)))
        refuse(c, "replace=False takes neither u nor return_logprob");
    ps_array u = read_uniforms(c, all_but_last(shape_of(&logits), 1),
                               options.distinct ? axis_size(&logits, -1) : SIZE_MAX);
    result ids = new_result(c, PS_I64, shape_of(&u), false);
    result logprobs = wants_logprobs ? new_result(c, PS_F64, shape_of(&u), false) : NO_RESULT;
    run_sample(c, logits, &options, u, &ids, logprobs.array, (ps_array){0});
    return with_extra(c, as_python_scalar(c, &ids), as_python_scalar(c, &logprobs));
}

PyObject *py_sampling_probs(call *c) {
    ps_array logits = read_logits(c), none = {0};
    ps_sampling_options options = read_settings(c, &logits);
    result probs = new_result(c, at_least_float32(logits.dtype), shape_of(&logits), false);
    if (!count_of(shape_of(&logits)))
        return probs.object;
    result statuses = new_result(c, PS_I64, all_but_last(shape_of(&logits), 1), false);
    run_sample(c, logits, &options, none, &statuses, none, probs.array);
    return probs.object;
}
