"""Scaled dot-product attention on arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, overload

import numpy as np

from pysoftmax._boundary import native
from pysoftmax._boundary.convert import floats, integers
from pysoftmax._types import Array, ArrayLike, Flag, No, Precision, Real, Tensor, Window, Yes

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
    precision: Precision


@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: No = False,
    **options: "Unpack[_Options]",
) -> Array: ...
@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, return_lse: Yes, **options: "Unpack[_Options]"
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
    precision: Precision = "float32",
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
    precision : {"float32", "int16", "bfloat16", "int8"}
        How much rounding is allowed: on typical input, errors of 1e-6, 3e-4, 5e-3 and 2.5e-2. The
        call takes the fastest way on this CPU that stays within that, which may be float32.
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
    if block_table is not None and isinstance(k, np.ndarray) and isinstance(v, np.ndarray):
        k, v, block_table = _pages_to_convert(k, v, block_table)
    return native.attention(
        q=q,
        k=k,
        v=v,
        scale=scale,
        causal=causal,
        mask=mask,
        q_offset=q_offset,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        block_table=block_table,
        precision=precision,
        return_lse=return_lse,
        out=out,
    )


def _pages_to_convert(k: Array, v: Array, block_table: ArrayLike) -> tuple[Array, Array, Any]:
    """A pool of integers, or in the other byte order, is converted. This spares its other pages."""
    read_in_place = all(x.dtype.kind not in "iub" and x.dtype.isnative for x in (k, v))
    if read_in_place or k.ndim != 4 or k.shape[:1] != v.shape[:1]:
        return k, v, block_table
    table = integers(block_table, "block_table")
    exists = (table >= 0) & (table < len(k))
    pages = np.unique(table[exists])
    return k[pages], v[pages], np.where(exists, np.searchsorted(pages, table), table)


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
    return native.attention_weights(**locals())


def _stacked(parts: ArrayLike, name: str) -> ArrayLike:
    if not isinstance(parts, Sequence):
        return parts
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
    return native.merge_attention(
        outputs=_stacked(outputs, "outputs"), lses=_stacked(lses, "lses"), return_lse=True
    )
