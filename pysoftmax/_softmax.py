"""The softmax family."""

from typing import Any, TypeAlias

import numpy as np

from pysoftmax._arrays import (
    FLOAT32,
    FLOAT_CODES,
    INT64,
    Array,
    ArrayLike,
    Destination,
    DType,
    as_array,
    check_broadcasts,
    floats,
    handle,
    integers,
    result_dtype,
    rows,
)
from pysoftmax._checks import check_memory, count, integer, positive
from pysoftmax._core import lib

Axis: TypeAlias = int | tuple[int, ...] | None

_SOFTMAX, _LOG_SOFTMAX, _c_softmax = lib.PS_SOFTMAX, lib.PS_LOG_SOFTMAX, lib.ps_softmax
_c_plain_softmax, _empty, _ndarray = lib.ps_plain_softmax, np.empty, np.ndarray
_LAST, _ONE = -1, 1.0


def _axis_bits(axis: Axis, ndim: int) -> int:
    """One bit for each axis of a row. The lowest is the last axis."""
    if type(axis) is int and -ndim <= axis < ndim:
        return 1 << ~axis % ndim
    if axis is None:
        return (1 << ndim) - 1
    bits = 0
    for entry in axis if isinstance(axis, tuple | list) else (axis,):
        index = integer(entry, "axis")
        if not -ndim <= index < ndim:
            raise np.exceptions.AxisError(index, ndim)
        if bits >> ~index % ndim & 1:
            raise ValueError(f"axis names an axis twice: {axis}")
        bits |= 1 << ~index % ndim
    return bits


def _checked_where(where: ArrayLike, x: Array) -> Array:
    mask = as_array(where, "where")
    if mask.dtype.kind != "b" and mask.size:
        raise TypeError(f"where must be boolean, not {mask.dtype}")
    check_broadcasts(mask, x.shape, "where", "the shape of x")
    return mask.astype(bool, copy=False)


def _at_least_float32(dtype: DType) -> DType:
    return FLOAT32 if dtype.itemsize == 2 else dtype


def _normalise(
    op: int, x: ArrayLike, axis: Axis, temperature: float, where: ArrayLike, out: ArrayLike
) -> Any:
    x = floats(x, "x")
    axes = _axis_bits(axis, x.ndim)
    if type(temperature) is not float or temperature != 1.0:
        temperature = positive(temperature, "temperature")
    if where is not None:
        where = _checked_where(where, x)
    dtype = x.dtype
    if out is None:
        result = np.empty(x.shape, result_dtype(dtype))
    else:
        destination = Destination(out, x.shape, dtype, (x, where), in_place_on=x)
        result = destination.array
    source, target = id(x) + FLOAT_CODES[dtype], id(result) + FLOAT_CODES[result.dtype]
    if status := _c_softmax(op, source, axes, temperature, handle(where), target):
        check_memory(status)
    return result if out is None else destination.finish()


def _reduce(
    op: int, x: Array, axes: int, temperature: float, where: "Array | None", dtype: DType
) -> Array:
    result = np.empty(
        [size for i, size in enumerate(x.shape[::-1]) if not axes >> i & 1][::-1], dtype
    )
    check_memory(_c_softmax(op, handle(x), axes, temperature, handle(where), handle(result)))
    return result


def softmax(
    x: ArrayLike,
    axis: Axis = _LAST,
    *,
    temperature: float = _ONE,
    where: ArrayLike = None,
    out: ArrayLike = None,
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
    result: Array
    # On a small array, the general checks would take longer than the work.
    defaults = axis is _LAST and temperature is _ONE and where is None and out is None
    if defaults and type(x) is _ndarray and x.dtype is FLOAT32 and (shape := x.shape):
        result = _empty(shape, FLOAT32)
        if _c_plain_softmax(id(x), id(result)):
            check_memory(lib.PS_NO_MEMORY)
    else:
        result = _normalise(_SOFTMAX, x, axis, temperature, where, out)
    return result


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: float = 1.0,
    where: ArrayLike = None,
    out: ArrayLike = None,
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
    result: Array = _normalise(_LOG_SOFTMAX, x, axis, temperature, where, out)
    return result


def logsumexp(
    x: ArrayLike, axis: Axis = -1, *, where: ArrayLike = None, keepdims: bool = False
) -> Any:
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
    x = floats(x, "x")
    axes = _axis_bits(axis, x.ndim)
    mask = None if where is None else _checked_where(where, x)
    result = _reduce(lib.PS_LOGSUMEXP, x, axes, 1.0, mask, result_dtype(x.dtype))
    if keepdims:
        result = result.reshape(
            [1 if axes >> i & 1 else size for i, size in enumerate(x.shape[::-1])][::-1]
        )
    return result if result.ndim else result[()]


def entropy(logits: ArrayLike, axis: Axis = -1, *, temperature: float = 1.0) -> Any:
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
    x = floats(logits, "logits")
    axes, temperature = _axis_bits(axis, x.ndim), positive(temperature, "temperature")
    result = _reduce(lib.PS_ENTROPY, x, axes, temperature, None, _at_least_float32(x.dtype))
    return result if result.ndim else result[()]


def token_logprobs(
    logits: ArrayLike, targets: ArrayLike, *, ignore_index: int | None = None
) -> Any:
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
    check_memory(lib.ps_token_logprobs(handle(x), handle(ids), handle(result)))
    return result if result.ndim else result[()]


def top_logprobs(logits: ArrayLike, k: int) -> tuple[Array, Array]:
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
    x = rows(logits, "logits")
    if count(k, "k") > x.shape[-1]:
        raise ValueError(f"k must be at most the vocabulary size, {x.shape[-1]}, not {k}")
    shape = (*x.shape[:-1], count(k, "k"))
    logprobs, ids = np.empty(shape, _at_least_float32(x.dtype)), np.empty(shape, INT64)
    check_memory(lib.ps_top_logprobs(handle(x), handle(logprobs), handle(ids)))
    return logprobs, ids
