"""Checks the arguments of attention, and makes the call."""

import functools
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


def _mismatch(problem: str, **shapes: Shape | None) -> ValueError:
    listed = ", ".join(f"{name} is {shape}" for name, shape in shapes.items() if shape is not None)
    return ValueError(f"{problem}: {listed}")


@functools.lru_cache(maxsize=64)  # every layer of a model asks the same
def _sizes(
    q: Shape, k: Shape, v: Shape | None, table: Shape | None
) -> tuple[Shape, int, int, Shape, float]:
    """Return the batch, the number of query heads and of keys, the result's shape and the scale."""
    values = k if v is None else v
    if len(q) < 2 or len(k) < 2 or len(values) < 2:
        raise _mismatch("q, k and v need at least a length and a head size", q=q, k=k, v=v)
    heads = q[-3] if len(q) > 2 else 1
    kv_heads = k[-3] if len(k) > 2 else 1
    if q[-1] != k[-1]:
        raise _mismatch("q and k must have the same head size", q=q, k=k, v=v)
    if k[-2] != values[-2] or kv_heads != (values[-3] if len(values) > 2 else 1):
        raise _mismatch("k and v must have the same heads and length", q=q, k=k, v=v)
    if heads % kv_heads if kv_heads else heads:
        raise _mismatch(f"{heads} query heads can't share {kv_heads} KV heads", q=q, k=k, v=v)

    batch, keys, others = q[:-3], k[-2], (k[:-3], values[:-3])
    if table is not None:
        if len(k) != 4 or k[:3] != values[:-1] or not table:
            problem = "block_table must be (B, pages), and k and v (pages, Hkv, page size, D)"
            raise _mismatch(problem, k=k, v=v, block_table=table)
        keys, others = keys * table[-1], (table[:-1], batch)
    if others != (batch, batch):
        try:
            batch = np.broadcast_shapes(batch, *others)
        except ValueError:
            problem = "the batches don't broadcast"
            raise _mismatch(problem, q=q, k=k, v=v, block_table=table) from None
    leading = () if len(q) == len(k) == len(values) == 2 else (*batch, heads)
    shape = (*leading, q[-2], keys if v is None else v[-1])
    return batch, heads, keys, shape, 1 / math.sqrt(q[-1] or 1)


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
    batch, heads, keys, shape, usual_scale = _sizes(
        q.shape,
        k.shape,
        None if v is None else v.shape,
        None if block_table is None else block_table.shape,
    )

    if scale is None:
        scale = usual_scale
    elif not math.isfinite(scale := real(scale, "scale")):
        raise ValueError(f"scale must be finite, not {scale}")
    left, right = (_NO_LIMIT, _NO_LIMIT) if window is None else _window(window)
    if type(causal) is not bool and not isinstance(causal, int | np.bool_ | None):
        raise TypeError(f"causal must be True or False, not {causal!r}")
    if causal:
        right = 0
    softcap = 0.0 if softcap is None else positive(softcap, "softcap")
    if mask is not None:
        mask = _mask(mask, (*batch, heads, shape[-2], keys))
    if q_offset is not None:
        q_offset = _per_sequence(q_offset, "q_offset", batch)
    if kv_lengths is not None:
        kv_lengths = _lengths(kv_lengths, batch, keys)
    if alibi_slopes is not None:
        alibi_slopes = _per_head(alibi_slopes, "alibi_slopes", heads)
    if sinks is not None:
        sinks = _per_head(sinks, "sinks", heads)

    dtype = q.dtype if q.itemsize == 2 else FLOAT32
    if out is None:
        result = np.empty(shape, result_dtype(dtype))
    else:
        destination = Destination(
            out,
            shape,
            dtype,
            (q, k, v, mask, q_offset, kv_lengths, alibi_slopes, sinks, block_table),
        )
        result = destination.array
    lse = np.empty(shape[:-1], FLOAT32) if return_lse else None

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
        ABSENT if mask is None else handle(mask),
        ABSENT if q_offset is None else handle(q_offset),
        ABSENT if kv_lengths is None else handle(kv_lengths),
        ABSENT if alibi_slopes is None else handle(alibi_slopes),
        ABSENT if sinks is None else handle(sinks),
        ABSENT if block_table is None else handle(block_table),
    )
    if status:
        check_memory(status)
        raise _bad_page(block_table, kv_lengths, k)
    output = result if out is None else destination.finish()
    return (output, lse) if return_lse else output
