"""Checks the arguments of attention, and makes the call."""

import functools
import math
from typing import Any

import numpy as np

from pysoftmax._arrays import (
    FLOAT32,
    READABLE_FLOATS,
    check_broadcasts,
    floats,
    integers,
    is_readable_float,
    result_dtype,
)
from pysoftmax._attention_options import (
    NO_LIMIT,
    checked_mask,
    checked_scale,
    checked_window,
    mismatch,
    per_head,
    per_sequence,
)
from pysoftmax._checks import flag, lengths_of_parts, positive
from pysoftmax._core import lib
from pysoftmax._destination import Destination
from pysoftmax._native import call
from pysoftmax._types import Array, Shape

_attention = lib.py_attention


@functools.lru_cache(maxsize=64)  # every layer of a model asks the same
def _sizes(
    q: Shape, k: Shape, v: Shape | None, table: Shape | None
) -> tuple[Shape, int, int, Shape, float]:
    """Return the batch, the number of query heads and of keys, the result's shape and the scale."""
    values = k if v is None else v
    if len(q) < 2 or len(k) < 2 or len(values) < 2:
        raise mismatch("q, k and v need at least a length and a head size", q=q, k=k, v=v)
    heads = q[-3] if len(q) > 2 else 1
    kv_heads = k[-3] if len(k) > 2 else 1
    if q[-1] != k[-1]:
        raise mismatch("q and k must have the same head size", q=q, k=k, v=v)
    if k[-2] != values[-2] or kv_heads != (values[-3] if len(values) > 2 else 1):
        raise mismatch("k and v must have the same heads and length", q=q, k=k, v=v)
    if heads % kv_heads if kv_heads else heads:
        raise mismatch(f"{heads} query heads can't share {kv_heads} KV heads", q=q, k=k, v=v)

    batch, keys, others = q[:-3], k[-2], (k[:-3], values[:-3])
    if table is not None:
        if len(k) != 4 or k[:3] != values[:-1] or not table:
            problem = "block_table must be (B, pages), and k and v (pages, Hkv, page size, D)"
            raise mismatch(problem, k=k, v=v, block_table=table)
        keys, others = keys * table[-1], (table[:-1], batch)
    if others != (batch, batch):
        try:
            batch = np.broadcast_shapes(batch, *others)
        except ValueError:
            problem = "the batches don't broadcast"
            raise mismatch(problem, q=q, k=k, v=v, block_table=table) from None
    leading = () if len(q) == len(k) == len(values) == 2 else (*batch, heads)
    shape = (*leading, q[-2], keys if v is None else v[-1])
    return batch, heads, keys, shape, 1 / math.sqrt(q[-1] or 1)


def _packed(
    q: Array, k: Array, v: Any, q_lengths: Any, kv_lengths: Any, table: Any, batch: Shape
) -> tuple[Array, Any]:
    """Check the lengths of sequences that lie end to end. `batch` is that of k, v and the table."""
    if q.ndim > 3 or k.ndim > 4 or k.ndim != v.ndim:
        problem = "with q_lengths, q is (H, T, D), and k and v (B, Hkv, S, D) or (Hkv, T, D)"
        raise mismatch(problem, q=q.shape, k=k.shape, v=v.shape)
    q_lengths = lengths_of_parts(q_lengths, "q_lengths", q.shape[-2], "the number of queries")
    if batch not in ((), (1,), q_lengths.shape):
        holder = {"k": k.shape} if table is None else {"block_table": table.shape}
        raise mismatch("the batches differ", q_lengths=q_lengths.shape, **holder)
    if k.ndim < 4:
        name = "q_lengths, without kv_lengths," if kv_lengths is None else "kv_lengths"
        given = q_lengths if kv_lengths is None else integers(kv_lengths, name)
        check_broadcasts(given, q_lengths.shape, name, "the batch")
        given = np.broadcast_to(given, q_lengths.shape)
        kv_lengths = lengths_of_parts(given, name, k.shape[-2], "the number of keys")
    return q_lengths, kv_lengths


def _check_lengths(lengths: Array, keys: int) -> None:
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= keys:
        raise ValueError(f"kv_lengths must be from 0 to the number of keys, {keys}, not {lengths}")


def _used_pages(table: Array, lengths: Array, pool: Array) -> tuple[Array, Array]:
    """Return the table and which of its entries are used, or say which of those is no page."""
    pages, page_size = pool.shape[0], pool.shape[2]
    table, used = np.broadcast_arrays(
        table, np.arange(table.shape[-1]) * page_size < lengths[..., None]
    )
    if (bad := used & ((table < 0) | (table >= pages))).any():
        index = tuple(np.argwhere(bad)[0].tolist())
        raise ValueError(
            f"block_table holds page {table[index]} at {index}; ids must be from 0 to {pages - 1}"
        )
    return table, used


def _converted(k: Array, v: Any, table: Any, lengths: Any) -> tuple[Array, Any, Any]:
    """Return k and v in types that C reads. Of a pool, only the pages in use are converted."""
    if table is not None and not (is_readable_float(k.dtype) and is_readable_float(v.dtype)):
        table, used = _used_pages(table, lengths, k)
        pages = np.unique(table[used])
        k, v, table = k[pages], v[pages], np.searchsorted(pages, table)
    return floats(k, "k"), None if v is None else floats(v, "v"), table


def attend(
    q: Array,
    k: Array,
    v: Any,
    scale: Any,
    causal: Any,
    mask: Any,
    q_offset: Any,
    q_lengths: Any,
    kv_lengths: Any,
    window: Any,
    softcap: Any,
    alibi_slopes: Any,
    sinks: Any,
    table: Any,
    return_lse: Any,
    out: Any,
) -> Any:
    """Return the output, or without `v` the weights."""
    if table is not None:
        table = integers(table, "block_table")
        if kv_lengths is None:
            raise ValueError("block_table needs kv_lengths, the number of keys in each sequence")
    batch, heads, keys, shape, usual_scale = _sizes(
        q.shape, k.shape, None if v is None else v.shape, None if table is None else table.shape
    )
    rows, end_to_end = batch, False
    if q_lengths is not None:
        q_lengths, kv_lengths = _packed(q, k, v, q_lengths, kv_lengths, table, batch)
        batch, rows, shape, end_to_end = q_lengths.shape, (), shape[-3:], k.ndim < 4

    left, right = (NO_LIMIT, NO_LIMIT) if window is None else checked_window(window)
    if causal is True or (causal is not False and flag(causal, "causal")):
        right = 0
    if mask is not None:
        longest = int(kv_lengths.max(initial=0)) if end_to_end else keys
        mask = checked_mask(mask, (*rows, heads, shape[-2], longest), end_to_end)
    if q_offset is not None:
        q_offset = per_sequence(q_offset, "q_offset", batch)
    if kv_lengths is not None:
        kv_lengths = per_sequence(kv_lengths, "kv_lengths", batch)
    if alibi_slopes is not None:
        alibi_slopes = per_head(alibi_slopes, "alibi_slopes", batch, heads)
    if sinks is not None:
        sinks = per_head(sinks, "sinks", batch, heads)
    scale = usual_scale if scale is None else checked_scale(scale)
    softcap = 0.0 if softcap is None else positive(softcap, "softcap")
    if k.dtype not in READABLE_FLOATS or (v is not None and v.dtype not in READABLE_FLOATS):
        k, v, table = _converted(k, v, table, kv_lengths)

    dtype = q.dtype if q.itemsize == 2 else FLOAT32
    if out is None:
        result = np.empty(shape, result_dtype(dtype))
    else:
        inputs = (q, k, v, mask, q_offset, q_lengths, kv_lengths, alibi_slopes, sinks, table)
        destination = Destination(out, shape, dtype, inputs)
        result = destination.array
    lse = np.empty(shape[:-1], FLOAT32) if return_lse else None

    if call(
        _attention, q, k, v, result, lse, scale, softcap, left, right, mask, alibi_slopes, sinks,
        q_lengths, q_offset, kv_lengths, table,
    ):  # fmt: skip
        _check_lengths(kv_lengths, keys)
        _used_pages(table, kv_lengths, k)
        raise RuntimeError("the lengths or block_table changed during the call")
    output = result if out is None else destination.finish()
    return (output, lse) if return_lse else output
