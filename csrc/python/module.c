/* Sets up the boundary, once, through a call of cffi's. */
#include "python/abi.h"
#include "python/bindings.h"

#include "python/module.h"

struct numpy_api numpy;

#define DEFINE_ENTRY(word)                                                                         \
    static PyObject *enter_##word(PyObject *module, PyObject *const *values,                       \
                                  Py_ssize_t positional, PyObject *keywords) {                     \
        (void)module;                                                                              \
        return run_binding(py_##word, values + positional, keywords);                              \
    }
BINDINGS(DEFINE_ENTRY)

#define LIST_ENTRY(word)                                                                           \
    {#word, (PyCFunction)(void (*)(void))enter_##word, METH_FASTCALL | METH_KEYWORDS, NULL},
static PyMethodDef functions[] = {BINDINGS(LIST_ENTRY){0}};

/* The places in the table are fixed for a version of the ABI, which its first function gives. */
static bool find_numpy(void **table) {
    enum { NUMPY_1 = 0x01000009, NUMPY_2 = 0x02000000 };
    unsigned (*abi_version)(void);
    memcpy(&abi_version, &table[0], sizeof *table);
    if (abi_version() != NUMPY_1 && abi_version() != NUMPY_2)
        return false;
    numpy.array_type = table[2];
    memcpy(&numpy.dtype_from_number, &table[45], sizeof *table);
    memcpy(&numpy.unwrap_scalar, &table[76], sizeof *table);
    memcpy(&numpy.new_array, &table[94], sizeof *table);
    return true;
}

static const char *set_up(PyObject *native, PyObject *checks, PyObject *numpy_api) {
    void **table = PyCapsule_GetPointer(numpy_api, NULL);
    if (!table || !find_numpy(table))
        return "this NumPy has a binary interface that pysoftmax does not know; upgrade pysoftmax";
    converters = Py_NewRef(checks);
    bool whole = PyModule_AddFunctions(native, functions) == 0;
#define INTERN(word) whole = whole && (name.word = PyUnicode_InternFromString(#word));
    NAMES(INTERN)
    return whole ? NULL : "pysoftmax ran out of memory";
}

const char *pysoftmax_set_up(uintptr_t native, uintptr_t checks, uintptr_t numpy_api) {
    PyGILState_STATE state = PyGILState_Ensure(); /* cffi has released it. */
    const char *problem = set_up((PyObject *)native, (PyObject *)checks, (PyObject *)numpy_api);
    PyErr_Clear();
    PyGILState_Release(state);
    return problem;
}
