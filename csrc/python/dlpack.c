/* NumPy refuses a DLPack tensor of bfloat16, but takes the same bits as uint16. */
#include "python/arguments.h"

/* The starts of DLTensor and DLManagedTensorVersioned. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
} dl_tensor;

typedef struct {
    uint32_t major, minor;
    void *context, (*deleter)(void *);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

int py_relabel_bfloat16(uintptr_t address) {
    enum { DL_UINT = 1, DL_BFLOAT = 4 };
    PyObject *capsule = (PyObject *)address;
    dl_tensor *tensor = NULL;
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        tensor = PyCapsule_GetPointer(capsule, "dltensor");
    } else if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        dl_versioned *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
        tensor = versioned->major == 1 ? &versioned->tensor : NULL;
    }
    if (!tensor || tensor->code != DL_BFLOAT || tensor->bits != 16)
        return false;
    tensor->code = DL_UINT;
    return true;
}
