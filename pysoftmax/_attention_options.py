"""Checks the options that `attention` and `KVCache` share."""

import math
from typing import Any

import numpy as np

from pysoftmax._arrays import as_array, check_broadcasts, floats, integers
from pysoftmax._checks import count, real
from pysoftmax._types import Array, Shape

NO_LIMIT = -1


def mismatch(problem: str, **shapes: Shape | None) -> ValueError:
    listed = ", ".join(f"{name} is {shape}" for name, shape in shapes.items() if shape is not None)
    return ValueError(f"{problem}: {listed}")


def checked_scale(scale: Any) -> float:
    number = real(scale, "scale")
    if not math.isfinite(number):
        raise ValueError(f"scale must be finite, not {number}")
    return number


def checked_window(window: Any) -> tuple[int, int]:
    if not isinstance(window, tuple | list | np.ndarray):
        raise TypeError(f"window must be a pair (left, right), not {window!r}")
    if len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), not {window!r}")
    left, right = (
        NO_LIMIT if side is None else count(side, "a side of window that is not None")
        for side in window
    )
    return left, right


def checked_mask(mask: Any, shape: Shape, may_be_longer: bool = False) -> Array:
    array = as_array(mask, "mask")
    if array.dtype.kind in "iu":
        raise TypeError(
            f"mask has type {array.dtype}; it must be boolean (true keeps a key) or float (added)"
        )
    if may_be_longer and array.ndim and array.shape[-1] > shape[-1]:
        shape = (*shape[:-1], array.shape[-1])
    check_broadcasts(array, shape, "mask", "(..., H, L, S)")
    return array if array.dtype.kind == "b" else floats(array, "mask")


def per_sequence(value: Any, name: str, batch: Shape) -> Array:
    array = integers(value, name)
    check_broadcasts(array, batch, name, "the batch")
    return array


def per_head(value: Any, name: str, batch: Shape, heads: int) -> Array:
    array = floats(value, name)
    if array.shape[-1:] not in ((heads,), ()):
        raise ValueError(f"{name} has shape {array.shape}; it must be (H,), which is ({heads},)")
    check_broadcasts(array, (*batch, heads), name, "(..., H)")
    return array
