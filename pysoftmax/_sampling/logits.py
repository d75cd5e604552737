"""Choosing tokens from logits, with no history."""

from typing import Any

from pysoftmax._boundary import native, undo
from pysoftmax._sampling.random import generator_for
from pysoftmax._types import Allowed, Array, ArrayLike, Flag, PerRow, Seed, Size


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
    return native.greedy(logits=logits, allowed=allowed)


def sample(
    logits: ArrayLike,
    *,
    temperature: ArrayLike | None = 1.0,
    top_k: ArrayLike | None = 0,
    top_p: ArrayLike | None = 1.0,
    min_p: ArrayLike | None = 0.0,
    allowed: Allowed = None,
    size: Size | None = None,
    replace: Flag = True,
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
    replace : bool
        If false, a row's draws are distinct, and come in the order of drawing. They are made from
        the logits, so tokens whose probabilities underflow keep their proportions. It takes
        neither `u` nor `return_logprob`.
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
        If a row holds a NaN, or has too few candidates left.

    Examples
    --------
    >>> ps.sample([[1, 2, 3], [1, 2, 3]], temperature=[0, 1], u=[0.2, 0.2])
    array([2, 1])
    """
    changes: list[Any] = []
    try:  # all_or_nothing would pack the arguments, which takes longer than a short row does.
        return native.sample(
            logits=logits,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            allowed=allowed,
            size=size,
            replace=replace,
            generator=generator_for(rng, u),
            u=u,
            return_logprob=return_logprob,
            changes=changes,
        )
    except BaseException:
        undo(changes)
        raise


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
    ndarray, shape (..., V)
        It is float64 for float64 logits, integers and lists, and else float32.

    Examples
    --------
    >>> ps.sampling_probs([1, 4, 4, 4], top_k=2)
    array([0. , 0.5, 0.5, 0. ])
    """
    return native.sampling_probs(
        logits=logits,
        allowed=allowed,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
    )
