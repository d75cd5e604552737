"""The one place where a caller's array becomes something that C can read."""

import sys
from typing import Any

import numpy as np

from pysoftmax._core import lib
from pysoftmax._types import Array, DType, Shape

FLOAT32, FLOAT64, INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
# Another library's bfloat16. NumPy has no such type, so results are float32.
FOREIGN_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

READABLE_FLOATS: set[DType] = {FLOAT32, FLOAT64, np.dtype(np.float16), FOREIGN_BFLOAT16}
_READABLE_INTEGERS = {np.dtype(np.int32), INT64}
_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory


class _Exporter:
    """Passes a tensor to np.from_dlpack, and bfloat16 as uint16."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.is_bfloat16 = tensor, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.tensor.__dlpack__(**options)
        self.is_bfloat16 = lib.py_relabel_bfloat16(id(capsule))
        return capsule


def _from_dlpack(tensor: Any, name: str) -> Array:
    exporter: Any = _Exporter(tensor)
    try:
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} can't be read through DLPack: {error}") from None
    return array.view(FOREIGN_BFLOAT16) if exporter.is_bfloat16 else array


def _from_torch(tensor: Any, torch: Any, name: str) -> Array:
    if not tensor.is_cpu:
        raise TypeError(f"{name} is a tensor on {tensor.device}; it must be on the CPU")
    if tensor.requires_grad:
        raise TypeError(f"{name} requires grad, but pysoftmax has no gradients; pass it detached")
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.resolve_neg().view(torch.int16).numpy()).view(FOREIGN_BFLOAT16)
    return np.asarray(tensor.numpy(force=True))


def as_array(value: Any, name: str) -> Array:
    """View any array-like as a plain ndarray, without a copy if it has memory of its own."""
    if type(value) is np.ndarray:
        return value
    # Whoever holds a tensor or a masked array has imported its module already.
    torch, masked = sys.modules.get("torch"), sys.modules.get("numpy.ma")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(value, torch, name)
    if masked and isinstance(value, masked.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; use its filled()")
    foreign = hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray)
    if foreign and (device := value.__dlpack_device__())[0] not in _DLPACK_HOST_DEVICES:
        raise TypeError(f"{name} is a tensor on DLPack device {device}; it must be on the CPU")
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return _from_dlpack(value, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    return array.view(FOREIGN_BFLOAT16) if foreign and array.dtype.name == "bfloat16" else array


def is_readable_float(dtype: DType) -> bool:
    if dtype not in READABLE_FLOATS and dtype.name == "bfloat16" and dtype.isnative:
        READABLE_FLOATS.add(dtype)  # ml_dtypes' type, which is not ours to import
    return dtype in READABLE_FLOATS


def floats(value: Any, name: str) -> Array:
    """Return real numbers in a type that C reads. Integers become float64."""
    if type(value) is np.ndarray and value.dtype in READABLE_FLOATS:
        return value
    array = as_array(value, name)
    for dtype in (array.dtype, array.dtype.newbyteorder("=")):
        if is_readable_float(dtype):
            return array.astype(dtype, copy=False)
    if array.dtype.kind == "f" or np.can_cast(array.dtype, FLOAT64):
        return array.astype(FLOAT64)
    raise TypeError(f"{name} must hold real numbers, not {array.dtype}")


def as_doubles(array: Array) -> Array:
    """Return a C-contiguous float64 copy of what `floats` gave."""
    if array.dtype == FOREIGN_BFLOAT16:
        array = np.asarray(array.view(np.uint16).astype(np.uint32) << 16, np.uint32).view(FLOAT32)
    return array.astype(FLOAT64, "C")


def rows(value: Any, name: str) -> Array:
    """Like `floats`, for an argument whose last axis is the vocabulary."""
    array = floats(value, name)
    if not array.ndim:
        raise ValueError(f"{name} must have shape (..., V), but is a scalar")
    return array


def integers(value: Any, name: str) -> Array:
    """Return int32 or int64. Numbers that don't fit int64 become its largest or smallest."""
    limit = 2**63 - 1
    if type(value) is int:
        return np.array(max(-limit, min(value, limit)), INT64)
    array = as_array(value, name)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.dtype.kind == "u" and array.itemsize == 8:
        array = np.asarray(np.minimum(array, np.uint64(limit)))
    return array if array.dtype in _READABLE_INTEGERS else array.astype(INT64)


def check_broadcasts(array: Array, shape: Shape, name: str, meaning: str) -> None:
    own = array.shape
    aligned = shape[len(shape) - len(own) :]
    if own != aligned and (
        len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own, aligned, strict=True))
    ):
        raise ValueError(f"{name} has shape {own}, which does not broadcast to {meaning}, {shape}")


def result_dtype(dtype: DType) -> DType:
    return FLOAT32 if dtype.names else dtype  # of the float types, only FOREIGN_BFLOAT16 has fields
