"""Checks the arguments of attention, and makes the call."""

import math
from typing import Any

import numpy as np

from pysoftmax._arrays import (
    ABSENT,
    FLOAT32,
    FLOAT_CODES,
    Array,
    ArrayLike,
    Destination,
    Shape,
    as_array,
    check_broadcasts,
    floats,
    handle,
    integers,
    result_dtype,
)
from pysoftmax._checks import check_memory, count, positive, real
from pysoftmax._core import lib

_NO_LIMIT = -1


def _mismatch(problem: str, **arrays: "Array | None") -> ValueError:
    shapes = ", ".join(f"{name} is {a.shape}" for name, a in arrays.items() if a is not None)
    return ValueError(f"{problem}: {shapes}")


def _shapes(q: Array, k: Array, v: "Array | None", table: "Array | None") -> tuple[Shape, int, int]:
    """Return the batch shape, the number of query heads and the number of keys."""
    q_shape, k_shape = q.shape, k.shape
    v_shape = k_shape if v is None else v.shape
    if len(q_shape) < 2 or len(k_shape) < 2 or len(v_shape) < 2:
        raise _mismatch("q, k and v need at least a length and a head size", q=q, k=k, v=v)
    heads = q_shape[-3] if len(q_shape) > 2 else 1
    kv_heads = k_shape[-3] if len(k_shape) > 2 else 1
    if q_shape[-1] != k_shape[-1]:
        raise _mismatch("q and k must have the same head size", q=q, k=k, v=v)
    if k_shape[-2] != v_shape[-2] or kv_heads != (v_shape[-3] if len(v_shape) > 2 else 1):
        raise _mismatch("k and v must have the same heads and length", q=q, k=k, v=v)
    if heads % kv_heads if kv_heads else heads:
        raise _mismatch(f"{heads} query heads can't share {kv_heads} KV heads", q=q, k=k, v=v)

    batch, keys, others = q_shape[:-3], k_shape[-2], (k_shape[:-3], v_shape[:-3])
    if table is not None:
        if len(k_shape) != 4 or k_shape[:3] != v_shape[:-1] or not table.ndim:
            problem = "block_table must be (B, pages), and k and v (pages, Hkv, page size, D)"
            raise _mismatch(problem, k=k, v=v, block_table=table)
        keys, others = keys * table.shape[-1], (table.shape[:-1], batch)
    if others != (batch, batch):
        try:
            batch = np.broadcast_shapes(batch, *others)
        except ValueError:
            raise _mismatch(
                "the batches don't broadcast", q=q, k=k, v=v, block_table=table
            ) from None
    return batch, heads, keys


def _window(window: Any) -> tuple[int, int]:
    if not isinstance(window, tuple | list | np.ndarray):
        raise TypeError(f"window must be a pair (left, right), not {window!r}")
    if len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), not {window!r}")
    left, right = (
        _NO_LIMIT if side is None else count(side, "a side of window that is not None")
        for side in window
    )
    return left, right


def _mask(mask: ArrayLike, shape: Shape) -> Array:
    array = as_array(mask, "mask")
    if array.dtype.kind in "iu":
        raise TypeError(
            f"mask has type {array.dtype}; it must be boolean (true keeps a key) or float (added)"
        )
    check_broadcasts(array, shape, "mask", "(..., H, L, S)")
    return array if array.dtype.kind == "b" else floats(array, "mask")


def _per_sequence(value: ArrayLike, name: str, batch: Shape) -> Array:
    array = integers(value, name)
    check_broadcasts(array, batch, name, "the batch")
    return array


def _lengths(value: ArrayLike, batch: Shape, keys: int) -> Array:
    array = _per_sequence(value, "kv_lengths", batch)
    lengths = array.ravel().tolist()
    if lengths and not 0 <= min(lengths) <= max(lengths) <= keys:
        raise ValueError(f"kv_lengths must be from 0 to the number of keys, {keys}, not {array}")
    return array


def _per_head(value: ArrayLike, name: str, heads: int) -> Array:
    array = floats(value, name)
    if array.shape not in ((heads,), ()):
        raise ValueError(f"{name} has shape {array.shape}; it must be (H,), which is ({heads},)")
    return array


def _bad_page(table: Array, lengths: Array, k: Array) -> ValueError:
    pages, page_size = k.shape[0], k.shape[2]
    used = np.arange(table.shape[-1]) * page_size < lengths[..., None]
    table, bad = np.broadcast_arrays(table, used & ((table < 0) | (table >= pages)))
    index = tuple(np.argwhere(bad)[0].tolist())
    return ValueError(
        f"block_table holds page {table[index]} at {index}; ids must be from 0 to {pages - 1}"
    )


def attend(
    q: Array,
    k: Array,
    v: "Array | None",
    scale: float | None,
    causal: bool,
    mask: ArrayLike,
    q_offset: ArrayLike,
    kv_lengths: ArrayLike,
    window: Any,
    softcap: float | None,
    alibi_slopes: ArrayLike,
    sinks: ArrayLike,
    block_table: ArrayLike,
    return_lse: bool,
    out: ArrayLike,
) -> Any:
    """Return the output, or without `v` the weights."""
    if block_table is not None:
        block_table = integers(block_table, "block_table")
        if kv_lengths is None:
            raise ValueError("block_table needs kv_lengths, the number of keys in each sequence")
    batch, heads, keys = _shapes(q, k, v, block_table)
    queries, dim = q.shape[-2:]
    one_plain_head = q.ndim == k.ndim == 2 and (v is None or v.ndim == 2)
    row_shape = (queries,) if one_plain_head else (*batch, heads, queries)
    shape = (*row_shape, keys if v is None else v.shape[-1])

    if scale is None:
        scale = 1 / math.sqrt(dim or 1)
    elif not math.isfinite(scale := real(scale, "scale")):
        raise ValueError(f"scale must be finite, not {scale}")
    left, right = (_NO_LIMIT, _NO_LIMIT) if window is None else _window(window)
    if type(causal) is not bool and not isinstance(causal, int | np.bool_ | None):
        raise TypeError(f"causal must be True or False, not {causal!r}")
    if causal:
        right = 0
    softcap = 0.0 if softcap is None else positive(softcap, "softcap")
    if mask is not None:
        mask = _mask(mask, (*batch, heads, queries, keys))
    if q_offset is not None:
        q_offset = _per_sequence(q_offset, "q_offset", batch)
    if kv_lengths is not None:
        kv_lengths = _lengths(kv_lengths, batch, keys)
    if alibi_slopes is not None:
        alibi_slopes = _per_head(alibi_slopes, "alibi_slopes", heads)
    if sinks is not None:
        sinks = _per_head(sinks, "sinks", heads)
    extras = (mask, q_offset, kv_lengths, alibi_slopes, sinks, block_table)

    dtype = q.dtype if q.itemsize == 2 else FLOAT32
    if out is None:
        result = np.empty(shape, result_dtype(dtype))
    else:
        destination = Destination(out, shape, dtype, (q, k, v, *extras))
        result = destination.array
    lse = np.empty(row_shape, FLOAT32) if return_lse else None

    # Spelled out, because a decode step makes this call for every layer.
    status = lib.ps_attention(
        id(q) + FLOAT_CODES[q.dtype],
        id(k) + FLOAT_CODES[k.dtype],
        ABSENT if v is None else id(v) + FLOAT_CODES[v.dtype],
        id(result) + FLOAT_CODES[result.dtype],
        ABSENT if lse is None else handle(lse),
        scale,
        left,
        right,
        softcap,
        *[ABSENT if extra is None else handle(extra) for extra in extras],
    )
    if status:
        check_memory(status)
        raise _bad_page(block_table, kv_lengths, k)
    output = result if out is None else destination.finish()
    return (output, lse) if return_lse else output
