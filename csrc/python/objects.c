#include "python/objects.h"

#include "python/bindings.h"

PyObject *new_core(call *c, const object_type *type, void *object, void (*free_object)(void *)) {
    PyObject *core =
        HOLD(c, object ? PyCapsule_New(object, type->class_name, type->destroy) : PyErr_NoMemory());
    if (object && c->failed)
        free_object(object);
    return core;
}

/* A new reference, or NULL if it is not of this type. */
static PyObject *core_of(PyObject *owner, const object_type *type) {
    PyObject *core =
        PyCapsule_CheckExact(owner) ? Py_NewRef(owner) : PyObject_GetAttr(owner, name._core);
    if (core && PyCapsule_IsValid(core, type->class_name))
        return core;
    Py_XDECREF(core);
    PyErr_Clear();
    return NULL;
}

objects read_self(call *c, const object_type *type) {
    objects one = {1, (void **)take_words(c, 1), argument(c, name.self), NULL};
    PyObject *core = c->failed ? NULL : core_of(one.owners, type);
    if (!core)
        fail(c, PyExc_TypeError, "this %s has not been initialised", type->class_name);
    one.cores = hold(c, core);
    one.pointers[0] = c->failed ? NULL : PyCapsule_GetPointer(core, type->class_name);
    return one;
}

objects read_objects(call *c, PyObject *keyword, const object_type *type) {
    PyObject *given = argument(c, keyword);
    bool is_list = PyList_Check(given) || PyTuple_Check(given);
    PyObject *owners =
        HOLD(c, PySequence_Tuple(is_list ? given : convert(c, "listed", given, keyword)));
    size_t count = c->failed ? 0 : (size_t)PyTuple_Size(owners);
    objects all = {count, take_memory(c, count, sizeof(void *)), owners,
                   HOLD(c, PyTuple_New((Py_ssize_t)count))};
    for (Py_ssize_t i = 0; i < (Py_ssize_t)count && !c->failed; i++) {
        PyObject *core = core_of(PyTuple_GetItem(owners, i), type);
        if (!core || PyTuple_SetItem(all.cores, i, core) != 0)
            fail(c, PyExc_TypeError, "%U must be a sequence of %s objects, not %R", keyword,
                 type->class_name, given);
        else
            all.pointers[i] = PyCapsule_GetPointer(core, type->class_name);
    }
    PyObject *distinct = count > 1 ? HOLD(c, PySet_New(all.cores)) : Py_None;
    if (distinct != Py_None && (size_t)PySet_Size(distinct) < count)
        refuse(c, "%U holds one %s twice; each sequence needs its own", keyword, type->class_name);
    all.count = c->failed ? 0 : count;
    return all;
}

typedef struct {
    const object_type *type;
    PyObject *cores; /* which keep the objects alive */
    size_t count;
    int64_t changes[]; /* of the type's size, and aligned */
} record;

static void *change_at(record *r, size_t i) {
    return (char *)r->changes + i * r->type->change_size;
}

static void close_record(PyObject *capsule) {
    record *r = PyCapsule_GetPointer(capsule, "change");
    for (size_t i = 0; i < r->count; i++)
        r->type->close(change_at(r, i));
    Py_DECREF(r->cores);
    PyMem_Free(r);
}

void *record_changes(call *c, const objects *changed, const object_type *type) {
    if (c->failed)
        return NULL;
    record *r = PyMem_Calloc(1, sizeof *r + changed->count * type->change_size);
    PyObject *capsule = r ? PyCapsule_New(r, "change", close_record) : PyErr_NoMemory();
    if (capsule)
        *r = (record){type, Py_NewRef(changed->cores), changed->count};
    else
        PyMem_Free(r);
    c->failed = !capsule || PyList_Append(argument(c, name.changes), capsule) != 0;
    Py_XDECREF(capsule);
    return c->failed ? NULL : r->changes;
}

PyObject *py_undo(call *c) {
    record *r = PyCapsule_GetPointer(argument(c, name.change), "change");
    c->failed = !r;
    if (start_work(c, SIZE_MAX)) {
        for (size_t i = 0; i < r->count; i++)
            r->type->undo(change_at(r, i));
        finish_work(c, PS_OK);
    }
    return Py_None;
}
