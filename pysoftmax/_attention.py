"""Scaled dot-product attention."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import numpy as np

from pysoftmax._arrays import FLOAT32, as_array, floats, result_dtype
from pysoftmax._attention_call import attend
from pysoftmax._core import lib
from pysoftmax._native import call
from pysoftmax._types import Array, ArrayLike, Flag, Real, Tensor, Window

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ScoreOptions(TypedDict, total=False):
    scale: Real | None
    causal: Flag
    mask: ArrayLike | None
    softcap: Real | None
    alibi_slopes: ArrayLike | None
    sinks: ArrayLike | None
    out: Tensor | None


class _Options(ScoreOptions, total=False):
    q_offset: ArrayLike | None
    q_lengths: ArrayLike | None
    kv_lengths: ArrayLike | None
    window: Window | None
    block_table: ArrayLike | None


@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[_Options]",
) -> Array: ...
@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: "Unpack[_Options]",
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, return_lse: Flag, **options: "Unpack[_Options]"
) -> Any: ...
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: Real | None = None,
    causal: Flag = False,
    mask: ArrayLike | None = None,
    q_offset: ArrayLike | None = None,
    q_lengths: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    window: Window | None = None,
    softcap: Real | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    block_table: ArrayLike | None = None,
    return_lse: Flag = False,
    out: Tensor | None = None,
) -> Array | tuple[Array, Array]:
    """Return ``softmax(scale * q @ k.T) @ v`` without ever holding all the scores.

    Query i stands at position ``p = q_offset + i``. All the ways to hide keys combine. A hidden key
    has no effect even if it holds NaN, and a query that sees no key gives zeros.

    Parameters
    ----------
    q : array_like, shape (..., H, L, D) or (L, D)
    k : array_like, shape (..., Hkv, S, D) or (S, D)
    v : array_like, shape (..., Hkv, S, Dv) or (S, Dv)
        H is a multiple of Hkv, and query head h reads KV head ``h // (H // Hkv)``. The leading axes
        broadcast. Strided, float16 and bfloat16 arrays are read in place.
    scale : float, optional
        By default ``1 / sqrt(D)``.
    causal : bool
        Hide the keys j > p.
    mask : array_like, optional
        Broadcasts to (..., H, L, S). Booleans hide a key where false. Floats are added to the score
        last, and -inf hides.
    q_offset : int or array_like of int, optional
        One per sequence. By default the number of keys minus L, so that the queries are the newest
        tokens. PyTorch's ``is_causal`` is ``q_offset=0``.
    q_lengths : array_like of int, shape (B,), optional
        The queries of B sequences lie end to end: `q` is (H, T, D), where T is the sum, and so are
        the output and the mask. `k` and `v` have a batch, or are pools, or else are (Hkv, T', D)
        and cut end to end by `kv_lengths`, which then defaults to `q_lengths`.
    kv_lengths : int or array_like of int, optional
        The number of keys in each sequence. Those beyond it are hidden.
    window : (left, right), optional
        Keep only ``p - left <= j <= p + right``. None lifts the limit on one side.
    softcap : float, optional
        Replace each scaled dot product s by ``softcap * tanh(s / softcap)``.
    alibi_slopes : array_like, shape (H,) or (..., H), optional
        Subtract ``slope * abs(p - j)`` from each score.
    sinks : array_like, shape (H,), optional
        Add ``exp(sink)`` to each row's denominator.
    block_table : array_like of int, shape (B, pages per sequence), optional
        Each sequence's pages. `k` and `v` are then pools of shape (pages, Hkv, page size, D), and
        `kv_lengths` is required.
    return_lse : bool
        Also return each row's log-sum-exp, which `merge_attention` needs.
    out : ndarray or tensor, optional
        Filled and returned.

    Returns
    -------
    output : ndarray, shape (..., H, L, Dv)
        float32, or the type of a 16-bit NumPy `q`.
    lse : ndarray of float32, shape (..., H, L)
        Only with `return_lse`.

    Examples
    --------
    Equal scores give the mean of the visible values:

    >>> zeros = np.zeros((3, 4))
    >>> ps.attention(zeros, zeros, [[3], [6], [9]], causal=True).ravel()
    array([3. , 4.5, 6. ], dtype=float32)
    """
    q, k, v = floats(q, "q"), as_array(k, "k"), as_array(v, "v")
    result: Array | tuple[Array, Array] = attend(
        q, k, v, scale, causal, mask, q_offset, q_lengths, kv_lengths, window, softcap,
        alibi_slopes, sinks, block_table, return_lse, out,
    )  # fmt: skip
    return result


def attention_weights(
    q: ArrayLike,
    k: ArrayLike,
    *,
    scale: Real | None = None,
    causal: Flag = False,
    mask: ArrayLike | None = None,
    q_offset: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    window: Window | None = None,
    softcap: Real | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    out: Tensor | None = None,
) -> Array:
    """Return the weight that `attention` gives each key.

    Parameters
    ----------
    q, k, scale, causal, mask, q_offset, kv_lengths, window, softcap, alibi_slopes, sinks, out
        As for `attention`.

    Returns
    -------
    ndarray, shape (..., H, L, S)
        A row sums to 1, less the share of its sink, or to 0 if it sees no key.

    Examples
    --------
    >>> ps.attention_weights(np.zeros((2, 4)), np.zeros((2, 4)), causal=True)
    array([[1. , 0. ],
           [0.5, 0.5]], dtype=float32)
    """
    q, k = floats(q, "q"), floats(k, "k")
    result: Array = attend(
        q, k, None, scale, causal, mask, q_offset, None, kv_lengths, window, softcap, alibi_slopes,
        sinks, None, False, out,
    )  # fmt: skip
    return result


def _stacked(parts: ArrayLike, name: str) -> Array:
    if not isinstance(parts, Sequence):
        return floats(parts, name)
    arrays = [floats(part, name) for part in parts]
    if len({(part.shape, part.dtype) for part in arrays}) > 1:
        found = ", ".join(f"{part.dtype} {part.shape}" for part in arrays)
        raise ValueError(f"{name} must all have one shape and type, not {found}")
    return np.stack(arrays, dtype=arrays[0].dtype) if arrays else np.empty(0)


def merge_attention(outputs: ArrayLike, lses: ArrayLike) -> tuple[Array, Array]:
    """Combine the results of the same queries over disjoint sets of keys.

    Pass `sinks` to only one of the parts, or they count once for each.

    Parameters
    ----------
    outputs : sequence of array_like, each (..., Dv)
    lses : sequence of array_like, each (...)
        What `attention` returned with `return_lse`. Where a part saw no key, its log-sum-exp is
        -inf, or flash-attn's +inf, and its output is ignored.

    Returns
    -------
    output, lse : ndarray
        As `attention` returns them over all the keys.

    Examples
    --------
    >>> q, k, v = np.zeros((1, 4)), np.zeros((3, 4)), np.array([[3.0], [6.0], [9.0]])
    >>> parts = [ps.attention(q, k[s], v[s], return_lse=True) for s in (slice(2), slice(2, 3))]
    >>> ps.merge_attention(*zip(*parts))[0].round(4)
    array([[6.]], dtype=float32)
    """
    parts, part_lses = _stacked(outputs, "outputs"), _stacked(lses, "lses")
    if parts.ndim < 2 or not len(parts) or parts.shape[:-1] != part_lses.shape:
        raise ValueError(
            "outputs must be one or more parts of shape (..., Dv), and lses as many of (...): "
            f"stacked, outputs is {parts.shape} and lses is {part_lses.shape}"
        )
    output = np.empty(
        parts.shape[1:], result_dtype(parts.dtype) if parts.itemsize == 2 else FLOAT32
    )
    lse = np.empty(part_lses.shape[1:], FLOAT32)
    flat = (
        parts.reshape(len(parts), lse.size, parts.shape[-1]),
        part_lses.reshape(len(parts), lse.size),
        output.reshape(lse.size, parts.shape[-1]),
        lse.reshape(-1),
    )
    call(lib.py_merge_attention, *flat)
    return output, lse
