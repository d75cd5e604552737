"""A caller's `out`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pysoftmax._arrays import FLOAT32, FOREIGN_BFLOAT16, as_array, is_readable_float
from pysoftmax._types import Array, DType, Shape


class Destination:
    """C writes to `array`, which is a stand-in if it can't safely write to `out`."""

    __slots__ = ("_out", "_view", "array")

    def __init__(
        self,
        out: Any,
        shape: Shape,
        dtype: DType,
        inputs: Iterable[object],
        in_place_on: Array | None = None,
    ) -> None:
        view = out if type(out) is np.ndarray else _own_memory(out)
        native = view.dtype if view.dtype.isnative else view.dtype.newbyteorder("=")
        if native != dtype and not (dtype.itemsize == 2 and _fits_half(native, dtype)):
            allowed = f"{_type_name(dtype)} or float32" if dtype.itemsize == 2 else dtype
            raise TypeError(f"out has type {_type_name(view.dtype)}; it must be {allowed}")
        if view.shape != shape:
            raise ValueError(f"out has shape {view.shape}; it must have shape {shape}")
        flags = view.flags
        if not flags.writeable:
            raise ValueError("out is read-only; it must be writeable")
        if not flags.forc and _overlaps_itself(view):
            raise ValueError(f"out has elements that overlap: its strides are {view.strides}")

        direct = view.dtype.isnative
        for other in inputs:
            if type(other) is not np.ndarray or (other is in_place_on and other is view):
                continue
            if np.may_share_memory(view, other):
                direct &= other is in_place_on and _same_elements(view, other)
        self._out, self._view = out, view
        self.array: Array = view if direct else np.empty(shape, native)

    def finish(self) -> Any:
        if self.array is not self._view:
            self._view[...] = self.array
        return self._out


def _own_memory(out: Any) -> Array:
    if not hasattr(out, "__dlpack__") and not hasattr(out, "__dlpack_device__"):
        raise TypeError(f"out must be a NumPy array or a CPU tensor, not {type(out).__name__}")
    view = as_array(out, "out")
    if view.size and not np.may_share_memory(view, as_array(out, "out")):
        raise ValueError(f"out is a {type(out).__name__} that gives only copies of its memory")
    return view


def _overlaps_itself(a: Array) -> bool:
    axes = sorted((abs(step), n) for step, n in zip(a.strides, a.shape, strict=True) if n > 1)
    extent = a.itemsize
    for step, n in axes:
        if step < extent:  # the axes interleave, which only the offsets can settle
            offsets = sum(np.ix_(*(np.arange(n) * step for step, n in axes)))
            return bool(step == 0 or np.diff(np.sort(offsets, axis=None)).min() < a.itemsize)
        extent += step * (n - 1)
    return False


def _type_name(dtype: DType) -> str:
    return "bfloat16" if dtype == FOREIGN_BFLOAT16 else str(dtype)


def _fits_half(offered: DType, half: DType) -> bool:
    same = is_readable_float(offered) and _type_name(offered) == _type_name(half)
    return same or offered == FLOAT32


def _same_elements(a: Array, b: Array) -> bool:
    return (a.ctypes.data, a.strides, a.itemsize) == (b.ctypes.data, b.strides, b.itemsize)
