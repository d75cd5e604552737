"""The softmax family."""

from typing import TYPE_CHECKING, Any, TypedDict, overload

from pysoftmax._boundary import native
from pysoftmax._types import (
    Array,
    ArrayLike,
    Axis,
    DTypeLike,
    Flag,
    Integer,
    No,
    PerRow,
    Tensor,
    Yes,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(TypedDict, total=False):
    temperature: ArrayLike
    dtype: DTypeLike | None
    where: ArrayLike | None
    lengths: ArrayLike | None
    out: Tensor | None


@overload
def softmax(
    x: ArrayLike, axis: Axis = -1, *, return_lse: No = False, **options: "Unpack[_Options]"
) -> Array: ...
@overload
def softmax(
    x: ArrayLike, axis: Axis = -1, *, return_lse: Yes, **options: "Unpack[_Options]"
) -> tuple[Array, PerRow]: ...
@overload
def softmax(
    x: ArrayLike, axis: Axis = -1, *, return_lse: Flag, **options: "Unpack[_Options]"
) -> Any: ...
def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    return_lse: Flag = False,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Any:
    """Turn scores into probabilities: ``exp(x / temperature)``, scaled to sum to 1.

    An entry of -inf gets exactly 0, a row of them gets zeros, and entries of +inf share all the
    probability. A NaN makes its own row NaN.

    Parameters
    ----------
    x : array_like
        The scores.
    axis : int, tuple of int or None
        The axes that form a row; None for all. The default is the last, unlike SciPy's.
    temperature : float or array_like
        Any finite number above 0. An array broadcasts to the rows, that is to the shape of `x`
        without `axis`. With `lengths` that axis stays, with an entry for each segment.
    where : array_like of bool, optional
        Broadcasts to `x`. A false entry counts as -inf, whatever it holds.
    lengths : array_like of int, optional
        Cuts the axis into consecutive segments, each a row of its own. They sum to its size.
    return_lse : bool
        Also return the `logsumexp` of ``x / temperature``, which costs little more.
    dtype : {np.float64, np.float32}, optional
        The type of the result. With float64, the work is done in it too, whatever `x` holds.
    out : ndarray or tensor, optional
        Filled and returned. It may be `x`.

    Returns
    -------
    ndarray
        Of the shape and float type of `x`; float64 for integers and lists.
    lse : ndarray or scalar
        Only with `return_lse`.

    Examples
    --------
    >>> ps.softmax([1001, 1002, 1003]).round(4)
    array([0.09  , 0.2447, 0.6652])
    """
    return native.softmax(
        x=x,
        axis=axis,
        temperature=temperature,
        where=where,
        lengths=lengths,
        return_lse=return_lse,
        dtype=dtype,
        out=out,
    )


@overload
def log_softmax(
    x: ArrayLike, axis: Axis = -1, *, return_lse: No = False, **options: "Unpack[_Options]"
) -> Array: ...
@overload
def log_softmax(
    x: ArrayLike, axis: Axis = -1, *, return_lse: Yes, **options: "Unpack[_Options]"
) -> tuple[Array, PerRow]: ...
@overload
def log_softmax(
    x: ArrayLike, axis: Axis = -1, *, return_lse: Flag, **options: "Unpack[_Options]"
) -> Any: ...
def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    return_lse: Flag = False,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Any:
    """Return the logarithm of `softmax`, precise also where a probability is nearly 0 or 1.

    Parameters
    ----------
    x, axis, temperature, where, lengths, return_lse, dtype, out
        As for `softmax`.

    Returns
    -------
    ndarray
        Of the shape and float type of `x`.
    lse : ndarray or scalar
        Only with `return_lse`.

    Examples
    --------
    >>> print(f"{ps.log_softmax(np.float32([20, 0]))[0]:.4e}")
    -2.0612e-09
    """
    return native.log_softmax(
        x=x,
        axis=axis,
        temperature=temperature,
        where=where,
        lengths=lengths,
        return_lse=return_lse,
        dtype=dtype,
        out=out,
    )


def logsumexp(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = 1.0,
    b: ArrayLike | None = None,
    where: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    keepdims: Flag = False,
    return_sign: Flag = False,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> PerRow:
    """Return ``log(sum(exp(x / temperature)))`` without overflow. It is -inf for an empty row.

    Parameters
    ----------
    x, axis, temperature, where, dtype, out
        As for `softmax`.
    b : array_like, optional
        Factors for ``exp(x)``, which broadcast with `x`. A 0 hides its term.
    lengths : array_like of int, optional
        As for `softmax`. The axis stays, with an entry for each segment.
    return_sign : bool
        Return the log of the sum's size, and its sign. Without this, a negative sum gives NaN.
    keepdims : bool
        Whether the summed axes stay, with size 1.

    Returns
    -------
    ndarray or scalar
        Of the float type of `x`, or of a wider `b`.
    sign : ndarray or scalar
        1, 0 or -1. Only with `return_sign`.

    Examples
    --------
    >>> ps.logsumexp([[1000, 1000], [0, -np.inf]]).round(4)
    array([1000.6931,    0.    ])
    """
    return native.logsumexp(
        x=x,
        axis=axis,
        temperature=temperature,
        b=b,
        where=where,
        lengths=lengths,
        keepdims=keepdims,
        return_sign=return_sign,
        dtype=dtype,
        out=out,
    )


def entropy(
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    keepdims: Flag = False,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> PerRow:
    """Return the entropy of the softmax, in nats. It is 0 for a row with no finite or +inf entry.

    Parameters
    ----------
    logits, axis, temperature, where, dtype, out
        As for `softmax`.
    lengths, keepdims
        As for `logsumexp`.

    Returns
    -------
    ndarray or scalar
        float64 for float64, integers and lists; otherwise float32.

    Examples
    --------
    >>> ps.entropy([[0, 0], [0, -np.inf]]).round(4)
    array([0.6931, 0.    ])
    """
    return native.entropy(
        logits=logits,
        axis=axis,
        temperature=temperature,
        where=where,
        lengths=lengths,
        keepdims=keepdims,
        dtype=dtype,
        out=out,
    )


def kl_divergence(
    logits: ArrayLike,
    other: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    keepdims: Flag = False,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> PerRow:
    """Return KL(softmax(logits) || softmax(other)) in nats, precise also when it is tiny.

    It is infinite if `other` gives probability 0 to an entry that `logits` does not.

    Parameters
    ----------
    logits : array_like
        The scores of the reference, such as a model before it was quantised.
    other : array_like
        The scores that are judged. They broadcast with `logits`.
    axis, temperature, dtype, out
        As for `softmax`. The temperature divides both.
    where : array_like of bool, optional
        A false entry is left out of both.
    lengths, keepdims
        As for `logsumexp`.

    Returns
    -------
    ndarray or scalar
        float64 if either is float64, integers or a list; otherwise float32.

    Examples
    --------
    >>> print(f"{ps.kl_divergence(np.float32([0, 0]), np.float32([0, 0.001])):.3e}")
    1.250e-07
    """
    return native.kl_divergence(
        logits=logits,
        other=other,
        axis=axis,
        temperature=temperature,
        where=where,
        lengths=lengths,
        keepdims=keepdims,
        dtype=dtype,
        out=out,
    )


def token_logprobs(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    ignore_index: Integer | None = None,
    dtype: DTypeLike | None = None,
) -> PerRow:
    """Return each target's log-probability, which is minus its cross-entropy loss.

    Parameters
    ----------
    logits : array_like, shape (..., V)
    targets : array_like of int
        Ids from 0 to V - 1, which broadcast with the rows. So ``logits[:, None]`` and targets of
        shape (B, k) score k ids of each row, and each row is still summed only once.
    temperature, where, dtype
        As for `softmax`.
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
    return native.token_logprobs(
        logits=logits,
        targets=targets,
        temperature=temperature,
        where=where,
        ignore_index=ignore_index,
        dtype=dtype,
    )


def top_logprobs(
    logits: ArrayLike,
    k: Integer,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """Return the `k` likeliest tokens of each row, best first. Ties go to the lowest id.

    Parameters
    ----------
    logits : array_like, shape (..., V)
    k : int
        From 0 to V.
    temperature, where, dtype
        As for `softmax`. A hidden token ranks as -inf.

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
    return native.top_logprobs(
        logits=logits, k=k, temperature=temperature, where=where, dtype=dtype
    )
