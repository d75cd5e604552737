"""Drawing from weights."""

from typing import overload

from pysoftmax._boundary import all_or_nothing, native
from pysoftmax._sampling.random import generator_for
from pysoftmax._types import Array, ArrayLike, Flag, PerRow, Seed, Size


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
    return native.cdf(weights=weights)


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
        If false, a row's draws are made in turn, each on the weights not yet drawn. Without `u`,
        many draws are made in a quicker way that has the same distribution.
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
    return all_or_nothing(native.categorical, locals() | {"generator": generator_for(rng, u)})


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
    n + 1 uniform numbers: one for each drafted token, and the last for the draw. They are hashed
    first, so the draft may have been drawn with the same seed.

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
    return all_or_nothing(native.verify_draft, locals() | {"generator": generator_for(rng)})
