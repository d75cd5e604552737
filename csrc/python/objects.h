/* Samplers and caches. A Python object holds its C object in a capsule, as its `_core`.
 *
 * Python runs a signal's handler only once a call of C has returned, and the handler may raise. So
 * a call that changes an object adds the change to its list `changes`, where Python can undo it. */
#pragma once

#include "python/call.h"

typedef struct {
    const char *class_name;
    PyCapsule_Destructor destroy;
    size_t change_size;
    void (*undo)(void *change), (*close)(void *change);
} object_type;

/* It takes over the object, and reports NULL as a lack of memory. */
PyObject *new_core(call *c, const object_type *type, void *object, void (*free_object)(void *));

typedef struct {
    size_t count;
    void **pointers;
    PyObject *owners, *cores; /* tuples, or for one object the object and its capsule */
} objects;

objects read_self(call *c, const object_type *type);
/* A sequence of distinct ones. */
objects read_objects(call *c, PyObject *keyword, const object_type *type);
/* Room for a change to each, already listed in `changes`. NULL if the call has failed. */
void *record_changes(call *c, const objects *changed, const object_type *type);
