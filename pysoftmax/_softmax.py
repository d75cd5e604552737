"""The softmax family."""

from typing import Any

import numpy as np

from pysoftmax._arrays import (
    FLOAT32,
    INT64,
    as_array,
    check_broadcasts,
    floats,
    integers,
    result_dtype,
    rows,
)
from pysoftmax._checks import count, integer, positive
from pysoftmax._core import lib
from pysoftmax._destination import Destination
from pysoftmax._native import call
from pysoftmax._types import Array, ArrayLike, Axis, DType, Flag, Integer, PerRow, Real, Tensor

_SOFTMAX, _LOG_SOFTMAX = lib.PS_SOFTMAX, lib.PS_LOG_SOFTMAX
_LOGSUMEXP, _ENTROPY = lib.PS_LOGSUMEXP, lib.PS_ENTROPY
# Each function first offers its arguments, as they came, to csrc/python/quick.c.
_quick = lib.py_quick_softmax
_quick_token, _quick_top = lib.py_quick_token_logprobs, lib.py_quick_top_logprobs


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


def _checked_where(where: ArrayLike | None, x: Array) -> Array | None:
    if where is None:
        return None
    mask = as_array(where, "where")
    if mask.dtype.kind != "b" and mask.size:
        raise TypeError(f"where must be boolean, not {mask.dtype}")
    check_broadcasts(mask, x.shape, "where", "the shape of x")
    return mask.astype(bool, copy=False)


def _at_least_float32(dtype: DType) -> DType:
    return FLOAT32 if dtype.itemsize == 2 else dtype


def _run(
    op: int, x: Array, axis: Axis, temperature: Real, where: Any, out: Any, keepdims: Flag = False
) -> Any:
    axes, reduces = _axis_bits(axis, x.ndim or 1), op in (_LOGSUMEXP, _ENTROPY)
    temperature, where = positive(temperature, "temperature"), _checked_where(where, x)
    shape, dtype = x.shape, _at_least_float32(x.dtype) if op == _ENTROPY else x.dtype
    if reduces:
        summed = [(n, axes >> (x.ndim - 1 - i) & 1) for i, n in enumerate(shape)]
        shape = tuple(1 if gone else n for n, gone in summed if keepdims or not gone)
    if out is None:
        result = np.empty(shape, result_dtype(dtype))
        call(lib.py_softmax, op, x, axes, temperature, where, result)
        return result[()] if reduces and not shape else result
    destination = Destination(out, shape, dtype, (x, where), None if reduces else x)
    call(lib.py_softmax, op, x, axes, temperature, where, destination.array)
    return destination.finish()


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: Real = 1.0,
    where: ArrayLike | None = None,
    out: Tensor | None = None,
) -> Array:
    """Turn scores into probabilities: ``exp(x / temperature)``, scaled to sum to 1.

    An entry of -inf gets exactly 0, a row of them gets zeros, and entries of +inf share all the
    probability. A NaN makes its own row NaN.

    Parameters
    ----------
    x : array_like
        The scores.
    axis : int, tuple of int or None
        The axes that form a row; None for all. The default is the last, unlike SciPy's.
    temperature : float
        Any finite number above 0.
    where : array_like of bool, optional
        Broadcasts to `x`. A false entry counts as -inf, whatever it holds.
    out : ndarray or tensor, optional
        Filled and returned. It may be `x`.

    Returns
    -------
    ndarray
        Of the shape and float type of `x`; float64 for integers and lists.

    Examples
    --------
    >>> ps.softmax([1001, 1002, 1003]).round(4)
    array([0.09  , 0.2447, 0.6652])
    """
    given: list[Any] = [x, temperature, where, axis, out, _SOFTMAX]
    if not _quick(id(given)):
        given[0] = _run(_SOFTMAX, floats(x, "x"), axis, temperature, where, out)
    result: Array = given[0]
    return result


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: Real = 1.0,
    where: ArrayLike | None = None,
    out: Tensor | None = None,
) -> Array:
    """Return the logarithm of `softmax`, precise also where a probability is nearly 0 or 1.

    Parameters
    ----------
    x, axis, temperature, where, out
        As for `softmax`.

    Returns
    -------
    ndarray
        Of the shape and float type of `x`.

    Examples
    --------
    >>> print(f"{ps.log_softmax(np.float32([20, 0]))[0]:.4e}")
    -2.0612e-09
    """
    given: list[Any] = [x, temperature, where, axis, out, _LOG_SOFTMAX]
    if not _quick(id(given)):
        given[0] = _run(_LOG_SOFTMAX, floats(x, "x"), axis, temperature, where, out)
    result: Array = given[0]
    return result


def logsumexp(
    x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None, keepdims: Flag = False
) -> PerRow:
    """Return ``log(sum(exp(x)))`` without overflow. It is -inf for an empty row.

    Parameters
    ----------
    x, axis, where
        As for `softmax`.
    keepdims : bool
        Whether the summed axes stay, with size 1.

    Returns
    -------
    ndarray or scalar
        Of the float type of `x`.

    Examples
    --------
    >>> ps.logsumexp([[1000, 1000], [0, -np.inf]]).round(4)
    array([1000.6931,    0.    ])
    """
    given = [x, 1.0, where, axis, None, _LOGSUMEXP, keepdims]
    if _quick(id(given)):
        return given[0]
    return _run(_LOGSUMEXP, floats(x, "x"), axis, 1.0, where, None, keepdims)


def entropy(logits: ArrayLike, axis: Axis = -1, *, temperature: Real = 1.0) -> PerRow:
    """Return the entropy of the softmax, in nats. It is 0 for a row with no finite or +inf entry.

    Parameters
    ----------
    logits, axis, temperature
        As for `softmax`.

    Returns
    -------
    ndarray or scalar
        float64 for float64, integers and lists; otherwise float32.

    Examples
    --------
    >>> ps.entropy([[0, 0], [0, -np.inf]]).round(4)
    array([0.6931, 0.    ])
    """
    given = [logits, temperature, None, axis, None, _ENTROPY, False]
    if _quick(id(given)):
        return given[0]
    return _run(_ENTROPY, floats(logits, "logits"), axis, temperature, None, None)


def token_logprobs(
    logits: ArrayLike, targets: ArrayLike, *, ignore_index: Integer | None = None
) -> PerRow:
    """Return each target's log-probability, which is minus its cross-entropy loss.

    Parameters
    ----------
    logits : array_like, shape (..., V)
    targets : array_like of int, shape (...)
        Ids from 0 to V - 1.
    ignore_index : int, optional
        A target with this value gets 0.

    Returns
    -------
    ndarray or scalar, shape (...)
        float64 for float64, integers and lists; otherwise float32.

    Examples
    --------
    >>> ps.token_logprobs([[1, 2, 3], [1, 2, 3]], [2, -100], ignore_index=-100).round(4)
    array([-0.4076,  0.    ])
    """
    given = [logits, 1.0, None, targets]
    if ignore_index is None and _quick_token(id(given)):
        return given[0]
    x, ids = rows(logits, "logits"), integers(targets, "targets").astype(INT64, copy=False)
    if ids.shape != x.shape[:-1]:
        raise ValueError(
            f"targets has shape {ids.shape}; logits of shape {x.shape} need {x.shape[:-1]}"
        )
    bad = ids.view(np.uint64) >= x.shape[-1]
    if ignore_index is not None:
        ignored = ids == integers(integer(ignore_index, "ignore_index"), "ignore_index")
        bad &= ~ignored
    if bad.any():
        raise ValueError(
            f"targets holds {ids[bad][0]}; ids must be from 0 to {x.shape[-1] - 1}, or ignore_index"
        )
    if ignore_index is not None:
        ids = np.where(ignored, np.int64(-1), ids)
    result = np.empty(ids.shape, _at_least_float32(x.dtype))
    call(lib.py_token_logprobs, x, ids, 1.0, None, result)
    return result if result.ndim else result[()]


def top_logprobs(logits: ArrayLike, k: Integer) -> tuple[Array, Array]:
    """Return the `k` likeliest tokens of each row, best first. Ties go to the lowest id.

    Parameters
    ----------
    logits : array_like, shape (..., V)
    k : int
        From 0 to V.

    Returns
    -------
    logprobs : ndarray, shape (..., k)
        float64 for float64, integers and lists; otherwise float32.
    ids : ndarray of int64, shape (..., k)

    Examples
    --------
    >>> logprobs, ids = ps.top_logprobs([1, 3, 2], 2)
    >>> logprobs.round(4), ids
    (array([-0.4076, -1.4076]), array([1, 2]))
    """
    given: list[Any] = [logits, 1.0, None, k]
    if _quick_top(id(given)):
        return given[0], given[1]
    x = rows(logits, "logits")
    if count(k, "k") > x.shape[-1]:
        raise ValueError(f"k must be at most the vocabulary size, {x.shape[-1]}, not {k}")
    shape = (*x.shape[:-1], count(k, "k"))
    logprobs, ids = np.empty(shape, _at_least_float32(x.dtype)), np.empty(shape, INT64)
    call(lib.py_top_logprobs, x, 1.0, None, logprobs, ids)
    return logprobs, ids
