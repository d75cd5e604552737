#include "python/shapes.h"

/* An axis counts from the end, and one that is missing has size 1. */
static intptr_t size_at(shape s, int axis) {
    return s.ndim + axis < 0 ? 1 : s.sizes[s.ndim + axis];
}

bool same_shape(shape a, shape b) {
    bool same = a.ndim == b.ndim;
    for (int axis = 0; same && axis < a.ndim; axis++)
        same = a.sizes[axis] == b.sizes[axis];
    return same;
}

shape joined(call *c, shape first, shape second) {
    int ndim = first.ndim + second.ndim;
    intptr_t *sizes = take_words(c, (size_t)ndim);
    for (int axis = 0; axis < ndim; axis++)
        sizes[axis] = axis < first.ndim ? first.sizes[axis] : second.sizes[axis - first.ndim];
    return (shape){ndim, sizes};
}

bool broadcast(call *c, shape a, shape b, shape *both) {
    int ndim = a.ndim > b.ndim ? a.ndim : b.ndim;
    intptr_t *sizes = take_words(c, (size_t)ndim);
    for (int axis = -ndim; axis < 0; axis++) {
        intptr_t one = size_at(a, axis), other = size_at(b, axis);
        if (one != other && one != 1 && other != 1)
            return false;
        sizes[ndim + axis] = one == 1 ? other : one;
    }
    *both = (shape){ndim, sizes};
    return true;
}

void check_broadcasts(call *c, const ps_array *a, PyObject *keyword, shape to,
                      const char *meaning) {
    shape own = shape_of(a);
    bool fits = own.ndim <= to.ndim;
    for (int axis = -own.ndim; fits && axis < 0; axis++)
        fits = size_at(own, axis) == 1 || size_at(own, axis) == size_at(to, axis);
    if (!fits)
        refuse(c, "%U has shape %R, which does not broadcast to %s, %R", keyword, shown(c, own),
               meaning, shown(c, to));
}

PyObject *shown(call *c, shape s) {
    PyObject *tuple = HOLD(c, PyTuple_New(s.ndim));
    for (int axis = 0; axis < s.ndim && !c->failed; axis++) {
        PyObject *size = PyLong_FromSsize_t(s.sizes[axis]);
        c->failed = !size || PyTuple_SetItem(tuple, axis, size) != 0;
    }
    return tuple;
}

PyObject *shown_index(call *c, shape s, size_t flat_index) {
    intptr_t *index = take_words(c, (size_t)s.ndim);
    for (int axis = s.ndim - 1; axis >= 0; flat_index /= (size_t)s.sizes[axis--])
        index[axis] = (intptr_t)(flat_index % (size_t)s.sizes[axis]);
    return shown(c, (shape){s.ndim, index});
}

void fail_shapes(call *c, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyObject *text = HOLD(c, PyUnicode_FromFormatV(format, values));
    va_end(values);
    for (int i = 0; i < c->input_count; i++)
        text = HOLD(c, PyUnicode_FromFormat("%U%s %U is %R", text, i ? "," : ":", c->inputs[i].name,
                                            shown(c, shape_of(&c->inputs[i].array))));
    refuse(c, "%U", text);
}
