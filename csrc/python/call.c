#include "python/call.h"

#include "runtime/fp_mode.h"
#include "tuning.h"

struct names name;
PyObject *converters;

PyObject *run_binding(binding *function, PyObject *const *values, PyObject *keywords) {
    call c; /* Its arrays are large, and not worth zeroing. */
    c.failed = false;
    c.held_count = c.input_count = 0;
    c.words = c.first_words;
    c.words_end = c.words + sizeof c.first_words / sizeof *c.words;
    c.bfloat16 = c.out = c.stand_in = NULL;
    c.values = values;
    c.argument_count = keywords ? (int)min_size((size_t)PyTuple_Size(keywords), MOST_ARGUMENTS) : 0;
    for (int i = 0; i < c.argument_count; i++)
        c.keywords[i] = PyTuple_GetItem(keywords, i);

    uint64_t callers_mode = fp_mode_get();
    PyObject *result = function(&c);
    fp_mode_restore(callers_mode);
    result = c.failed ? NULL : Py_NewRef(result);
    while (c.held_count)
        Py_DecRef(c.held[--c.held_count]);
    return result;
}

PyObject *argument(const call *c, PyObject *keyword) {
    for (int i = 0; i < c->argument_count; i++)
        if (c->keywords[i] == keyword)
            return c->values[i];
    return Py_None;
}

PyObject *hold(call *c, PyObject *object) {
    if (object && c->held_count < MOST_HELD)
        return c->held[c->held_count++] = object;
    if (object)
        fail(c, PyExc_SystemError, "a call of pysoftmax holds too many objects");
    Py_XDECREF(object);
    c->failed = true;
    return Py_None;
}

intptr_t *take_words(call *c, size_t count) {
    enum { MORE_WORDS = 3 * MAX_AXES * MOST_ARGUMENTS }; /* which no call uses up */
    assert(count <= sizeof c->spare_words / sizeof *c->spare_words);
    if (count > (size_t)(c->words_end - c->words)) {
        PyObject *more = HOLD(c, PyBytes_FromStringAndSize(NULL, sizeof(intptr_t[MORE_WORDS])));
        if (c->failed)
            return c->spare_words;
        c->words = (intptr_t *)PyBytes_AsString(more);
        c->words_end = c->words + MORE_WORDS;
    }
    c->words += count;
    return c->words - count;
}

void *take_memory(call *c, size_t count, size_t item_size) {
    size_t bytes = count * item_size, words = ceil_div(bytes, sizeof(intptr_t));
    if (c->failed)
        return NULL;
    if (words <= MAX_AXES)
        return memset(take_words(c, words), 0, bytes);
    PyObject *memory = hold(c, PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes));
    return c->failed ? NULL : memset(PyBytes_AsString(memory), 0, bytes);
}

PyObject *convert(call *c, const char *function, PyObject *value, PyObject *keyword) {
    return HOLD(c, PyObject_CallMethod(converters, function, "OO", value, keyword));
}

void fail(call *c, PyObject *type, const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (!c->failed)
        PyErr_FormatV(type, format, values);
    va_end(values);
    c->failed = true;
}

int64_t read_integer_from(call *c, PyObject *value, PyObject *keyword) {
    if (!PyLong_CheckExact(value))
        value = convert(c, "integer", value, keyword);
    int overflow = 0;
    int64_t number = c->failed ? 0 : PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow ? overflow * INT64_MAX : number;
}

int64_t read_count_from(call *c, PyObject *value, PyObject *keyword) {
    int64_t number = read_integer_from(c, value, keyword);
    if (number < 0)
        refuse(c, "%U must be 0 or more, not %S", keyword, value);
    return clamp(number, 0, (int64_t)1 << 53);
}

double read_number(call *c, PyObject *keyword) {
    PyObject *value = argument(c, keyword);
    if (PyLong_CheckExact(value)) {
        int64_t whole = read_integer_from(c, value, keyword);
        if (whole > -INT64_MAX && whole < INT64_MAX)
            return (double)whole;
    }
    if (!PyFloat_CheckExact(value))
        value = convert(c, "real", value, keyword);
    return c->failed ? 1 : PyFloat_AsDouble(value);
}

double read_positive(call *c, PyObject *keyword) {
    double number = read_number(c, keyword);
    if (!(number > 0 && number < INFINITY))
        refuse(c, "%U must be a finite number above 0, not %R", keyword, argument(c, keyword));
    return number;
}

bool read_flag(call *c, PyObject *keyword) {
    PyObject *value = argument(c, keyword);
    if (value != Py_True && value != Py_False && value != Py_None)
        value = convert(c, "flag", value, keyword);
    return value == Py_True;
}

bool start_work(call *c, size_t elements) {
    c->thread = c->failed || elements < LEAST_WITHOUT_GIL ? NULL : PyEval_SaveThread();
    return !c->failed;
}

ps_status finish_work(call *c, int status) {
    if (c->thread)
        PyEval_RestoreThread(c->thread);
    if (status != PS_NO_MEMORY)
        return status;
    fail(c, PyExc_MemoryError, "%s", ps_status_text(status));
    return PS_OK;
}
