"""One step of many samplers."""

from collections.abc import Sequence
from typing import Any, overload

from pysoftmax._boundary import all_or_nothing, native
from pysoftmax._sampling.sampler import Sampler
from pysoftmax._types import Allowed, Array, ArrayLike, Flag, No, Yes


@overload
def sample_batch(
    samplers: Sequence[Sampler],
    logits: ArrayLike,
    *,
    allowed: Allowed = None,
    return_logprob: No = False,
) -> Array: ...
@overload
def sample_batch(
    samplers: Sequence[Sampler], logits: ArrayLike, *, allowed: Allowed = None, return_logprob: Yes
) -> tuple[Array, Array]: ...
@overload
def sample_batch(
    samplers: Sequence[Sampler], logits: ArrayLike, *, allowed: Allowed = None, return_logprob: Flag
) -> Any: ...
def sample_batch(
    samplers: Sequence[Sampler],
    logits: ArrayLike,
    *,
    allowed: Allowed = None,
    return_logprob: Flag = False,
) -> Any:
    """Take one step of many samplers, in parallel. If any row fails, no sampler changes.

    Parameters
    ----------
    samplers : sequence of Sampler
        A different one for each row.
    logits : array_like, shape (B, V)
    allowed : array_like, optional
        As for `sample`.
    return_logprob : bool
        Also return each token's log-probability.

    Returns
    -------
    ids : ndarray of int64, shape (B,)
        What each sampler would have drawn alone.
    logprobs : ndarray of float64, shape (B,)
        Only with `return_logprob`.

    Examples
    --------
    >>> samplers = [ps.Sampler(temperature=0), ps.Sampler(logit_bias={1: -np.inf})]
    >>> ps.sample_batch(samplers, [[1, 2], [1, 2]])
    array([1, 0])
    """
    return all_or_nothing(native.sample_batch, locals())
