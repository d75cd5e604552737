"""Checks of scalar arguments, and the errors for a status from C."""

import math
import operator
from typing import Any

import numpy as np

from pysoftmax._arrays import as_array, integers
from pysoftmax._core import lib
from pysoftmax._types import Array, Shape

_PROBLEMS = {
    lib.PS_NAN_LOGITS: "logits{row} holds a NaN",
    lib.PS_NO_CANDIDATE: "logits{row} has no candidate left: every token is -inf or banned",
}


def integer(value: Any, name: str) -> int:
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {value!r}")


def count(value: Any, name: str) -> int:
    """An integer that is not negative. One beyond any array's size is cut down to fit C."""
    number = integer(value, name)
    if number < 0:
        raise ValueError(f"{name} must be 0 or more, not {number}")
    return min(number, 2**53)


def real(value: Any, name: str) -> float:
    if type(value) is float:
        return value
    if type(value) is int:
        return float(value) if value.bit_length() < 1024 else math.inf if value > 0 else -math.inf
    array = as_array(value, name)
    if array.ndim or array.dtype.kind == "b" or not np.can_cast(array.dtype, np.longdouble):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    return float(array)


def positive(value: Any, name: str) -> float:
    number = real(value, name)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}")
    return number


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool_ | None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def lengths_of_parts(value: Any, name: str, total: int, whole: str) -> Array:
    """Check the lengths of consecutive parts of an axis."""
    array = integers(value, name)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one entry for each part, but has shape {array.shape}")
    lengths = array.tolist()
    if sum(lengths) != total or min(lengths, default=0) < 0:
        raise ValueError(
            f"{name} must be 0 or more and add up to {whole}, {total}, but "
            f"{np.array2string(array, separator=', ')} add up to {sum(lengths)}"
        )
    return array


def row_name(index: Shape) -> str:
    return f" row {index[0] if len(index) == 1 else index}" if index else " row 0"


def failed_row(ids: Array, batch: Shape) -> Shape:
    """The first row that C marked with a status."""
    first_ids = ids.reshape(math.prod(batch), -1)[:, 0]
    return tuple(map(int, np.unravel_index(np.argmax(first_ids < 0), batch)))


def row_error(message: str, row: Shape) -> ValueError:
    error = ValueError(message)
    error.row = row  # type: ignore[attr-defined]
    return error


def logits_error(status: int, row: Shape) -> ValueError:
    return row_error(_PROBLEMS[status].format(row=row_name(row)), row)
