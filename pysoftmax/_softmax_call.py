"""The general way into the softmax family: checks and converts any arguments."""

from typing import Any

import numpy as np

from pysoftmax._arrays import (
    FLOAT32,
    FLOAT64,
    as_array,
    check_broadcasts,
    floats,
    integers,
    result_dtype,
)
from pysoftmax._checks import flag, integer, lengths_of_parts, positive
from pysoftmax._core import lib
from pysoftmax._destination import Destination
from pysoftmax._native import call
from pysoftmax._types import Array, ArrayLike, Axis, DType, Shape


def _axis_bits(axis: Axis, ndim: int) -> int:
    """One bit for each axis of a row. The lowest is the last axis."""
    if type(axis) is int and -ndim <= axis < ndim:
        return 1 << ~axis % ndim
    if axis is None:
        return (1 << ndim) - 1
    bits = 0
    for entry in axis if isinstance(axis, tuple | list | range) else (axis,):
        index = integer(entry, "axis")
        if not -ndim <= index < ndim:
            raise np.exceptions.AxisError(index, ndim)
        if bits >> ~index % ndim & 1:
            raise ValueError(f"axis names an axis twice: {axis}")
        bits |= 1 << ~index % ndim
    return bits


def checked_where(where: ArrayLike | None, x: Array) -> Array | None:
    if where is None:
        return None
    mask = as_array(where, "where")
    if mask.dtype.kind != "b" and mask.size:
        raise TypeError(f"where must be boolean, not {mask.dtype}")
    check_broadcasts(mask, x.shape, "where", "the shape of x")
    return mask.astype(bool, copy=False)


def at_least_float32(dtype: DType) -> DType:
    return FLOAT32 if dtype.itemsize == 2 else dtype


def _with_factors(x: Array, b: Any) -> tuple[Array, Array, DType]:
    """Return x, broadcast if b is larger, b and the result's type."""
    factors = floats(b, "b")
    try:
        shape = np.broadcast_shapes(x.shape, factors.shape)
    except ValueError:
        raise ValueError(
            f"b has shape {factors.shape}, and does not broadcast with x's, {x.shape}"
        ) from None
    dtype = x.dtype
    if type(b) not in (int, float) and factors.dtype != dtype:
        dtype = FLOAT64 if FLOAT64 in (dtype, factors.dtype) else FLOAT32
    return x if shape == x.shape else np.broadcast_to(x, shape), factors, dtype


def _segment_axis(x: Array, axis: Axis, axes: int, lengths: Array) -> int:
    if axes.bit_count() != 1 or not x.ndim:
        raise ValueError(f"lengths cuts one axis, but axis is {axis} and x has shape {x.shape}")
    index = x.ndim - axes.bit_length()
    if lengths.ndim != 1 or not x.size or not lengths.size:  # else C checks them
        lengths_of_parts(lengths, "lengths", x.shape[index], "the axis's size")
    return index


def _reduced(shape: Shape, axes: int, keepdims: Any) -> Shape:
    summed = [(n, axes >> (len(shape) - 1 - i) & 1) for i, n in enumerate(shape)]
    return tuple(1 if gone else n for n, gone in summed if keepdims or not gone)


def run(
    op: int,
    x: Array,
    axis: Axis,
    temperature: Any,
    where: Any,
    lengths: Any = None,
    out: Any = None,
    keepdims: Any = False,
    b: Any = None,
    return_sign: Any = False,
) -> Any:
    dtype, signs = at_least_float32(x.dtype) if op == lib.PS_ENTROPY else x.dtype, None
    if b is not None:
        x, b, dtype = _with_factors(x, b)
    axes, reduces = _axis_bits(axis, x.ndim or 1), op >= lib.PS_LOGSUMEXP
    temperature, where = positive(temperature, "temperature"), checked_where(where, x)
    shape = x.shape
    if lengths is not None:
        lengths = integers(lengths, "lengths")
        index = _segment_axis(x, axis, axes, lengths)
        shape = (*shape[:index], len(lengths), *shape[index + 1 :]) if reduces else shape
    elif reduces:
        shape = _reduced(shape, axes, keepdims)

    if out is None:
        fortran = x.flags.fnc and axis is not None and axes.bit_count() == 1
        result = np.empty(shape, result_dtype(dtype), "F" if fortran else "C")
    else:
        destination = Destination(out, shape, dtype, (x, where, b, lengths), None if reduces else x)
        result = destination.array
    if return_sign is not False and flag(return_sign, "return_sign"):
        signs, b = np.empty(shape, result_dtype(dtype)), 1.0 if b is None else b
    if call(lib.py_softmax, op, x, axes, temperature, where, b, lengths, result, signs):
        lengths_of_parts(lengths, "lengths", x.shape[index], "the axis's size")
        raise RuntimeError("lengths changed during the call")
    value = destination.finish() if out is not None else result[()] if reduces else result
    return value if signs is None else (value, signs[()])
