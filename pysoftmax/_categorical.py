"""Drawing from weights."""

from typing import overload

import numpy as np

from pysoftmax._arrays import FLOAT64, INT64, integers, rows
from pysoftmax._checks import failed_row, flag, row_error, row_name
from pysoftmax._core import lib
from pysoftmax._native import call
from pysoftmax._random import Uniforms, draws_shape
from pysoftmax._types import Array, ArrayLike, Flag, PerRow, Seed, Shape, Size

_RULE = "weights must be finite and not negative, and not all zero"


def _weights_error(name: str, row: Shape) -> ValueError:
    return row_error(f"{name}{row_name(row)} is not a distribution: {_RULE}", row)


def cdf(weights: ArrayLike) -> Array:
    """Return the cumulative probabilities along the last axis.

    Parameters
    ----------
    weights : array_like, shape (..., V)
        Finite, not negative, and not all zero in any row. They need not sum to 1.

    Returns
    -------
    ndarray of float64, shape (..., V)
        Each row ends at exactly 1.

    Examples
    --------
    >>> ps.cdf([1, 2, 1])
    array([0.25, 0.75, 1.  ])
    """
    array = rows(weights, "weights")
    result, statuses = np.empty(array.shape, FLOAT64), np.empty(array.shape[:-1], INT64)
    if result.size and call(lib.py_cdf, array, result, statuses):
        raise _weights_error("weights", failed_row(statuses, statuses.shape))
    return result


@overload
def categorical(
    weights: ArrayLike,
    size: Size,
    *,
    replace: Flag = True,
    rng: Seed = None,
    u: ArrayLike | None = None,
) -> Array: ...
@overload
def categorical(
    weights: ArrayLike,
    size: None = None,
    *,
    replace: Flag = True,
    rng: Seed = None,
    u: ArrayLike | None = None,
) -> PerRow: ...
def categorical(
    weights: ArrayLike,
    size: Size | None = None,
    *,
    replace: Flag = True,
    rng: Seed = None,
    u: ArrayLike | None = None,
) -> int | Array:
    """Draw ids in proportion to their weights.

    A draw is the first id whose `cdf` is above a uniform number. An id of weight 0 is never drawn.

    Parameters
    ----------
    weights : array_like, shape (..., V)
        As for `cdf`.
    size : int or tuple of int, optional
        The shape of the draws from each row.
    replace : bool
        If false, a row's draws are made in turn, each on the weights not yet drawn.
    rng : optional
        Anything that `numpy.random.default_rng` takes.
    u : array_like, optional
        The uniform numbers, from 0 to 1, in the result's shape. `rng` is then not used.

    Returns
    -------
    int or ndarray of int64, shape ``weights.shape[:-1] + size``

    Examples
    --------
    >>> ps.categorical([0.1, 0.6, 0.3], u=[0.08, 0.5, 0.85])
    array([0, 1, 2])
    """
    array = rows(weights, "weights")
    batch, replace = array.shape[:-1], replace is True or flag(replace, "replace")
    with Uniforms(rng, u, batch, draws_shape(size)) as numbers:
        ids = np.empty(numbers.shape, INT64)
        if status := call(lib.py_categorical, array, numbers, replace, ids):
            row = failed_row(ids, batch)
            if status != lib.PS_BAD_COUNT:
                raise _weights_error("weights", row)
            draws = f"{ids[row].size} draws without replacement"
            raise row_error(f"weights{row_name(row)} has too few above 0 for {draws}", row)
    return ids if ids.ndim else int(ids)


def verify_draft(
    target_probs: ArrayLike,
    draft_tokens: ArrayLike,
    draft_probs: ArrayLike | None = None,
    *,
    rng: Seed = None,
) -> Array:
    """Accept or replace drafted tokens, so that the result is distributed exactly as the target.

    A token is accepted while ``u * q < p``. The first that is not is replaced by a draw from
    ``max(p - q, 0)``. If all pass, one more is drawn from the target's last row. A sequence takes
    n + 1 uniform numbers: one for each drafted token, and the last for the draw.

    Parameters
    ----------
    target_probs : array_like, shape (..., n + 1, V)
        The target model's distribution p at each position. Rows need not sum to 1.
    draft_tokens : array_like of int, shape (..., n)
        A row's draft ends at its first -1.
    draft_probs : array_like, shape (..., n, V), optional
        The distributions q that the tokens were drawn from; None if the draft was certain.
        Their vocabulary may be smaller than the target's.
    rng : optional
        Anything that `numpy.random.default_rng` takes.

    Returns
    -------
    ndarray of int64, shape (..., n + 1)
        The accepted tokens and one more, padded with -1.

    Examples
    --------
    >>> ps.verify_draft([[0, 1, 0], [0, 0, 1], [1, 0, 0]], [1, 0])
    array([ 1,  2, -1])
    """
    target, tokens = rows(target_probs, "target_probs"), integers(draft_tokens, "draft_tokens")
    draft = None if draft_probs is None else rows(draft_probs, "draft_probs")
    batch, vocabulary = target.shape[:-2], target.shape[-1]
    if target.ndim < 2 or tokens.shape != (*batch, target.shape[-2] - 1):
        raise ValueError(
            "target_probs must be (..., n + 1, V) and draft_tokens (..., n), "
            f"not {target.shape} and {tokens.shape}"
        )
    if draft is not None and (draft.shape[:-1] != tokens.shape or draft.shape[-1] > vocabulary):
        wanted = (*tokens.shape, vocabulary)
        raise ValueError(f"draft_probs has shape {draft.shape}; it must be {wanted}, or narrower")
    drafted = tokens[np.logical_and.accumulate(tokens != -1, -1)]
    if (outside := drafted[(drafted < 0) | (drafted >= vocabulary)]).size:
        raise ValueError(f"draft_tokens holds {outside[0]}; ids must be from 0 to {vocabulary - 1}")

    ids = np.empty(target.shape[:-1], INT64)
    with Uniforms(rng, None, ids.shape) as numbers:
        if call(lib.py_verify_draft, target, tokens, draft, numbers, ids):
            row = failed_row(ids, batch)
            raise _bad_step(target, draft, row, [*tokens[row].tolist(), -1].index(-1))
    return ids


def _bad_step(target: Array, draft: Array | None, sequence: Shape, drafted: int) -> ValueError:
    def first_bad(probs: Array) -> Shape | None:
        steps = probs[sequence][: drafted + 1]
        no_draws, ids = np.zeros(len(steps)), np.empty(len(steps), INT64)
        failed = call(lib.py_categorical, steps, no_draws, True, ids)
        return sequence + failed_row(ids, ids.shape) if failed else None

    if (row := first_bad(target)) or draft is None:
        return _weights_error("target_probs", row or sequence)
    return _weights_error("draft_probs", first_bad(draft) or sequence)
