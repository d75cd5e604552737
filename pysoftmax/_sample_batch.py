"""One step of many samplers."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

import numpy as np

from pysoftmax._arrays import INT64
from pysoftmax._checks import failed_row
from pysoftmax._core import lib
from pysoftmax._logits import checked_allowed, checked_logits
from pysoftmax._native import call
from pysoftmax._sampler import Sampler
from pysoftmax._types import Allowed, Array, ArrayLike, Flag


@overload
def sample_batch(
    samplers: Sequence[Sampler],
    logits: ArrayLike,
    *,
    allowed: Allowed = None,
    return_logprob: Literal[False] = False,
) -> Array: ...
@overload
def sample_batch(
    samplers: Sequence[Sampler],
    logits: ArrayLike,
    *,
    allowed: Allowed = None,
    return_logprob: Literal[True],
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
    members = list(samplers) if isinstance(samplers, Iterable) else None
    if members is None or not all(isinstance(sampler, Sampler) for sampler in members):
        raise TypeError(f"samplers must be a sequence of Sampler objects, not {samplers!r}")
    if len(set(map(id, members))) < len(members):
        raise ValueError("samplers holds one Sampler twice; each sequence needs its own")
    x = checked_logits(logits)
    if x.shape[:-1] != (len(members),):
        raise ValueError(
            f"logits has shape {x.shape}; {len(members)} samplers need ({len(members)}, V)"
        )
    mask, ids = checked_allowed(allowed, x), np.empty(len(members), INT64)
    logprobs = np.empty(len(members)) if return_logprob else None
    addresses = np.array([sampler._core.address for sampler in members], np.intp)
    try:
        arguments = addresses, x, mask, ids, logprobs
        while (status := call(lib.py_sampler_steps, *arguments)) == lib.PS_NO_NUMBERS:
            for index in np.flatnonzero(ids).tolist():
                members[index]._stream.refill()
        if status:
            row = failed_row(ids, ids.shape)
            members[row[0]]._fail(status, x, row)
    except Exception:
        for sampler in reversed(members):
            sampler._stream.after_failure()
        raise
    return ids if logprobs is None else (ids, logprobs)
