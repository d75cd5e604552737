/* The parts of NumPy's and DLPack's binary interfaces that we use. With these written out, the
 * build needs neither's headers, and one wheel serves NumPy 1 and 2. */
#pragma once

#include "python/call.h"

/* The starts of NumPy's objects. */
typedef struct {
    PyObject_HEAD PyObject *scalar_type;
    char kind, code, byte_order, flags;
    int type_number;
} numpy_dtype;

typedef struct {
    PyObject_HEAD char *data;
    int ndim;
    const intptr_t *shape, *strides;
    PyObject *base;
    numpy_dtype *dtype;
    int flags;
} numpy_array;

enum {
    NUMPY_BOOL = 0,
    NUMPY_UINT16 = 4,
    NUMPY_INT = 5,
    NUMPY_LONG = 7,
    NUMPY_LONG_LONG = 9,
    NUMPY_FLOAT = 11,
    NUMPY_DOUBLE = 12,
    NUMPY_HALF = 23,
    NUMPY_BUILT_IN_TYPES = 24
};
enum { NUMPY_FORTRAN_ORDER = 0x2, NUMPY_WRITEABLE = 0x400 };

/* PyArray_Type, _DescrFromType, _Return and _NewFromDescr. module.c finds them. */
extern struct numpy_api {
    PyTypeObject *array_type;
    PyObject *(*dtype_from_number)(int);
    PyObject *(*unwrap_scalar)(PyObject *);
    PyObject *(*new_array)(PyTypeObject *, PyObject *dtype, int ndim, const intptr_t *shape,
                           const intptr_t *strides, void *data, int flags, PyObject *);
} numpy;

/* What a BitGenerator's capsule holds. */
typedef struct {
    void *state, *next_uint64, *next_uint32;
    double (*next_double)(void *state);
} numpy_bitgen;

/* DLTensor. Strides count elements, and may be null for C order. */
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct {
    uint32_t major, minor;
    void *context, *deleter;
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

/* DLPackExchangeAPI, through which a type describes its tensors without running any Python. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_tensor, *import_tensor;
    int (*describe)(void *object, dl_tensor *tensor);
} dl_exchange;

enum { DL_INT = 0, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };
enum { DL_CPU = 1, DL_PINNED = 3 };
enum { DL_READ_ONLY = 1 };
