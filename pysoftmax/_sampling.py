"""Choosing tokens from logits, with no history."""

from typing import Any

import numpy as np

from pysoftmax._arrays import FLOAT32, INT64, rows
from pysoftmax._checks import failed_row, logits_error
from pysoftmax._core import lib
from pysoftmax._logits import checked_allowed, checked_logits
from pysoftmax._native import call
from pysoftmax._random import Uniforms, draws_shape
from pysoftmax._settings import SETTINGS
from pysoftmax._types import Allowed, Array, ArrayLike, Flag, PerRow, Seed, Shape, Size

_ROW_SETTINGS: list[Any] = [SETTINGS[n] for n in ("temperature", "top_k", "top_p", "min_p")]
_OFF = tuple(setting.default for setting in _ROW_SETTINGS)


def _row_settings(batch: Shape, *values: Any) -> list[Any]:
    checked = list(_OFF)
    for i, value in enumerate(values):
        if type(value) is list:
            value = [_OFF[i] if entry is None else entry for entry in value]
        if value is not None and not (type(value) is type(_OFF[i]) and value == _OFF[i]):
            checked[i] = _ROW_SETTINGS[i].check.per_row(value, _ROW_SETTINGS[i].name, batch)
    return checked


def greedy(logits: ArrayLike, *, allowed: Allowed = None) -> PerRow:
    """Return the best id of each row. Ties go to the lowest.

    Parameters
    ----------
    logits : array_like, shape (..., V)
    allowed : array_like, optional
        As for `sample`.

    Returns
    -------
    int or ndarray of int64, shape (...)

    Raises
    ------
    ValueError
        If a row holds a NaN, or nothing but -inf.

    Examples
    --------
    >>> ps.greedy([1.0, 4.0, 4.0])
    1
    """
    x = rows(logits, "logits")
    ids = np.empty(x.shape[:-1], INT64)
    if status := call(
        lib.py_greedy, x, None if allowed is None else checked_allowed(allowed, x), ids
    ):
        raise logits_error(status, failed_row(ids, ids.shape))
    return ids if ids.ndim else int(ids)


def sample(
    logits: ArrayLike,
    *,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = 0,
    top_p: ArrayLike | None = 1.0,
    min_p: ArrayLike | None = 0.0,
    allowed: Allowed = None,
    size: Size | None = None,
    rng: Seed = None,
    u: ArrayLike | None = None,
    return_logprob: Flag = False,
) -> PerRow:
    """Draw a token from each row of logits.

    The stages run in the order of the parameters, each on what the earlier ones kept. Each setting
    is a scalar, or an array that broadcasts to the batch.

    Parameters
    ----------
    logits : array_like, shape (..., V)
    temperature : float
        Divides the logits. 0 keeps only the best token.
    top_k : int
        Keep the best k tokens; 0 or -1 keeps all. Ties go to the lowest id.
    top_p : float
        Keep the fewest best tokens whose probabilities add up to this.
    min_p : float
        Keep the tokens that are at least this times as likely as the best.
    allowed : array_like, optional
        Booleans of shape (..., V), or an int32 bitmask in which token t is bit ``t % 32`` of word
        ``t // 32``. For (B, V), also a list of such masks, with None for a row that has none.
    size : int or tuple of int, optional
        The shape of the draws from each row.
    rng : optional
        Anything that `numpy.random.default_rng` takes.
    u : array_like, optional
        The uniform numbers, from 0 to 1, in the batch's shape. Further axes give many draws a row.
    return_logprob : bool
        Also return each token's log-probability under `sampling_probs`.

    Returns
    -------
    ids : int or ndarray of int64, shape ``logits.shape[:-1] + size``
    logprobs : float or ndarray of float64
        Only with `return_logprob`.

    Raises
    ------
    ValueError
        If a row holds a NaN, or has no candidate left.

    Examples
    --------
    >>> ps.sample([[1, 2, 3], [1, 2, 3]], temperature=[0, 1], u=[0.2, 0.2])
    array([2, 1])
    """
    x = checked_logits(logits)
    batch = x.shape[:-1]
    settings = _row_settings(batch, temperature, top_k, top_p, min_p)
    mask = checked_allowed(allowed, x)
    with Uniforms(rng, u, batch, draws_shape(size)) as numbers:
        ids = np.empty(numbers.shape, INT64)
        logprobs = np.empty(numbers.shape) if return_logprob else None
        if status := call(lib.py_sample, x, *settings, mask, numbers, ids, logprobs, None):
            raise logits_error(status, failed_row(ids, batch))
    if logprobs is None:
        return ids if ids.ndim else int(ids)
    return (ids, logprobs) if ids.ndim else (int(ids), float(logprobs))


def sampling_probs(
    logits: ArrayLike,
    *,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = 0,
    top_p: ArrayLike | None = 1.0,
    min_p: ArrayLike | None = 0.0,
    allowed: Allowed = None,
) -> Array:
    """Return the distribution that `sample` draws from.

    Parameters
    ----------
    logits, temperature, top_k, top_p, min_p, allowed
        As for `sample`.

    Returns
    -------
    ndarray of float32, shape (..., V)

    Examples
    --------
    >>> ps.sampling_probs([1, 4, 4, 4], top_k=2)
    array([0. , 0.5, 0.5, 0. ], dtype=float32)
    """
    x = checked_logits(logits)
    batch = x.shape[:-1]
    settings = _row_settings(batch, temperature, top_k, top_p, min_p)
    mask = checked_allowed(allowed, x)
    probs, statuses = np.empty(x.shape, FLOAT32), np.empty(batch, INT64)
    if x.size and (status := call(lib.py_sample, x, *settings, mask, None, statuses, None, probs)):
        raise logits_error(status, failed_row(statuses, batch))
    return probs
