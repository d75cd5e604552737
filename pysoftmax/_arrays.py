"""The one place where a caller's array becomes something that C can read.

C takes a handle: ``id(array) + code``, where the code names the element type. It finds the data,
shape and strides in the array object itself, so the array must be kept alive during the call.
"""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
DType: TypeAlias = "np.dtype[Any]"
Shape: TypeAlias = tuple[int, ...]
# NumPy's ArrayLike would refuse tensors that have no annotated __array__.
ArrayLike: TypeAlias = Any

# ps_dtype in pysoftmax.h
ABSENT, F32, F64, F16, BF16, BOOL, I32, I64 = range(8)

FLOAT32, FLOAT64, INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
# Another library's bfloat16. NumPy has no such type, so results are float32.
FOREIGN_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

FLOAT_CODES: dict[DType, int] = {
    FLOAT32: F32,
    FLOAT64: F64,
    np.dtype(np.float16): F16,
    FOREIGN_BFLOAT16: BF16,
}
_CODES: dict[DType, int] = {np.dtype(np.bool_): BOOL, np.dtype(np.int32): I32, INT64: I64}
_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory


def handle(array: "Array | None") -> int:
    if array is None:
        return ABSENT
    return id(array) + (FLOAT_CODES.get(array.dtype) or _CODES[array.dtype])


def _from_torch(tensor: Any, torch: Any, name: str) -> Array:
    if not tensor.is_cpu:
        raise TypeError(f"{name} is a tensor on {tensor.device}; it must be on the CPU")
    if tensor.requires_grad:
        raise TypeError(f"{name} requires grad, but pysoftmax has no gradients; pass it detached")
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.resolve_neg().view(torch.int16).numpy()).view(FOREIGN_BFLOAT16)
    return np.asarray(tensor.numpy(force=True))


def as_array(value: ArrayLike, name: str) -> Array:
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
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    return array.view(FOREIGN_BFLOAT16) if foreign and array.dtype.name == "bfloat16" else array


def _is_readable_float(dtype: DType) -> bool:
    if dtype not in FLOAT_CODES and dtype.name == "bfloat16" and dtype.isnative:
        FLOAT_CODES[dtype] = BF16  # ml_dtypes' type, which is not ours to import
    return dtype in FLOAT_CODES


def floats(value: ArrayLike, name: str) -> Array:
    """Return real numbers in a type that C reads. Integers become float64."""
    if type(value) is np.ndarray and value.dtype in FLOAT_CODES:
        return value
    array = as_array(value, name)
    for dtype in (array.dtype, array.dtype.newbyteorder("=")):
        if _is_readable_float(dtype):
            return array.astype(dtype, copy=False)
    if array.dtype.kind == "f" or np.can_cast(array.dtype, FLOAT64):
        return array.astype(FLOAT64)
    raise TypeError(f"{name} must hold real numbers, not {array.dtype}")


def rows(value: ArrayLike, name: str) -> Array:
    """Like `floats`, for an argument whose last axis is the vocabulary."""
    array = floats(value, name)
    if not array.ndim:
        raise ValueError(f"{name} must have shape (..., V), but is a scalar")
    return array


def integers(value: ArrayLike, name: str) -> Array:
    """Return int32 or int64. Numbers that don't fit int64 become its largest or smallest."""
    limit = 2**63 - 1
    if type(value) is int:
        return np.array(max(-limit, min(value, limit)), INT64)
    array = as_array(value, name)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.dtype.kind == "u" and array.itemsize == 8:
        array = np.asarray(np.minimum(array, np.uint64(limit)))
    return array if _CODES.get(array.dtype) in (I32, I64) else array.astype(INT64)


def check_broadcasts(array: Array, shape: Shape, name: str, meaning: str) -> None:
    own = array.shape
    aligned = shape[len(shape) - len(own) :]
    if own != aligned and (
        len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own, aligned, strict=True))
    ):
        raise ValueError(f"{name} has shape {own}, which does not broadcast to {meaning}, {shape}")


def result_dtype(dtype: DType) -> DType:
    return FLOAT32 if dtype.names else dtype  # of the float types, only FOREIGN_BFLOAT16 has fields


class Destination:
    """A caller's `out`. C writes to `array`, which is a stand-in if it can't write to `out`."""

    __slots__ = ("_out", "_view", "array")

    def __init__(
        self,
        out: ArrayLike,
        shape: Shape,
        dtype: DType,
        inputs: Sequence["Array | None"],
        in_place_on: "Array | None" = None,
    ) -> None:
        if not hasattr(out, "__dlpack_device__"):
            raise TypeError(f"out must be a NumPy array or a CPU tensor, not {type(out).__name__}")
        view = as_array(out, "out")
        native = view.dtype if view.dtype.isnative else view.dtype.newbyteorder("=")
        if native != dtype and not (dtype.itemsize == 2 and self._fits_half(native, dtype)):
            allowed = f"{_type_name(dtype)} or float32" if dtype.itemsize == 2 else dtype
            raise TypeError(f"out has type {_type_name(view.dtype)}; it must be {allowed}")
        if view.shape != shape:
            raise ValueError(f"out has shape {view.shape}; it must have shape {shape}")
        if not view.flags.writeable:
            raise ValueError("out is read-only; it must be writeable")

        direct = view.dtype.isnative
        for other in inputs:
            if other is None or (other is in_place_on and other is view):
                continue
            if np.may_share_memory(view, other):
                direct &= other is in_place_on and _same_elements(view, other)
        self._out, self._view = out, view
        self.array = view if direct else np.empty(shape, native)

    @staticmethod
    def _fits_half(offered: DType, half: DType) -> bool:
        same = _is_readable_float(offered) and FLOAT_CODES[offered] == FLOAT_CODES[half]
        return same or offered == FLOAT32

    def finish(self) -> Any:
        if self.array is not self._view:
            self._view[...] = self.array
        return self._out


def _type_name(dtype: DType) -> str:
    return "bfloat16" if dtype == FOREIGN_BFLOAT16 else str(dtype)


def _same_elements(a: Array, b: Array) -> bool:
    return (a.ctypes.data, a.strides, a.itemsize) == (b.ctypes.data, b.strides, b.itemsize)
