"""Checks the arguments of a call on KV caches, and makes it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pysoftmax._arrays import FLOAT32, floats, result_dtype
from pysoftmax._attention_options import (
    NO_LIMIT,
    checked_mask,
    checked_scale,
    mismatch,
    per_head,
)
from pysoftmax._checks import flag, lengths_of_parts, positive
from pysoftmax._core import lib
from pysoftmax._destination import Destination
from pysoftmax._native import Core, call
from pysoftmax._types import Array, Shape

_attend = lib.py_cache_attend


def _check_axes(batch: int | None, **shapes: Shape | None) -> None:
    """`batch` is the size of the leading axis, or None if that is left out or 1."""
    for shape in shapes.values():
        if shape is None or (len(shape) == 4 and shape[0] == (1 if batch is None else batch)):
            continue
        if batch is not None:
            raise mismatch(f"{batch} caches need ({batch}, heads, tokens, head size)", **shapes)
        if len(shape) not in (2, 3):
            problem = "arrays must be (heads, tokens, head size), perhaps after an axis of 1"
            raise mismatch(problem, **shapes)


@functools.lru_cache(maxsize=64)  # every layer of a model asks the same
def _leading_axes(q: Shape | None, k: Shape | None, v: Shape | None, batch: int | None) -> Shape:
    """Check the shapes among themselves, and return the result's axes before the last."""
    _check_axes(batch, q=q, k=k, v=v)
    if k is not None and v is not None:
        if (1, *k)[-3:-1] != (1, *v)[-3:-1] or not (1, *k)[-3]:
            raise mismatch("k and v must have the same heads, 1 or more, and length", k=k, v=v)
        if q is not None and q[-1] != k[-1]:
            raise mismatch("q and k must have the same head size", q=q, k=k)
    return () if q is None else q[:-1]


def _failure(status: int, cores: Sequence[Core], q: Any, k: Any, v: Any) -> ValueError:
    if status == lib.PS_FREED:
        return ValueError("q has queries so old that the window has freed keys which they see")
    if status != lib.PS_BAD_SHAPE:
        return ValueError("mask no longer covers the tokens of a cache that another thread uses")
    counts = [lib.ps_cache_count(core.pointer) for core in cores]
    held = dict.fromkeys((c.kv_heads, c.key_dim, c.value_dim) for c in counts if c.kv_heads)
    problem = "H must be a multiple of Hkv"
    if held:
        problem = f"(Hkv, D, Dv) is {' and '.join(map(str, held))} in the cache, and {problem}"
    shapes = (None if x is None else x.shape for x in (q, k, v))
    return mismatch(f"the shapes don't fit; {problem}", **dict(zip("qkv", shapes, strict=True)))


def append(core: Core, k: Array, v: Array) -> None:
    _leading_axes(None, k.shape, v.shape, None)
    if status := call(_attend, core.address, None, k, v, None, None):
        raise _failure(status, [core], None, k, v)


def _value_dim(cores: Sequence[Core]) -> int:
    for core in cores:
        if (counts := lib.ps_cache_count(core.pointer)).kv_heads:
            return int(counts.value_dim)
    raise ValueError("nothing has been appended to the cache yet, so pass k and v")


def _most_keys(cores: Sequence[Core], k: Any, q_lengths: Any) -> int:
    new = 0 if k is None else k.shape[-2] if q_lengths is None else q_lengths
    held = np.array([lib.ps_cache_count(core.pointer).length for core in cores], np.int64)
    return int((held + new).max(initial=0))


def attend(
    cores: Sequence[Core],
    batch: Shape,
    q: Any,
    k: Any,
    v: Any,
    q_lengths: Any,
    causal: Any,
    scale: Any,
    mask: Any,
    softcap: Any,
    alibi_slopes: Any,
    sinks: Any,
    return_lse: Any,
    out: Any,
) -> Any:
    """`batch` is (B,), or () for one cache."""
    q = floats(q, "q")
    rows = batch[0] if batch and q_lengths is None else None
    if k is not None and v is not None:
        k, v = floats(k, "k"), floats(v, "v")
        shape = (*_leading_axes(q.shape, k.shape, v.shape, rows), v.shape[-1])
    elif k is None and v is None:
        shape = (*_leading_axes(q.shape, None, None, rows), _value_dim(cores))
    else:
        raise ValueError("k and v must be given together")

    if q_lengths is not None:
        q_lengths = lengths_of_parts(q_lengths, "q_lengths", q.shape[-2], "the number of queries")
        if q_lengths.shape != batch or (k is not None and k.shape[-2] != q.shape[-2]):
            problem = f"q_lengths must cut q, k and v alike, for {len(cores)} caches"
            keys = None if k is None else k.shape
            raise mismatch(problem, q_lengths=q_lengths.shape, q=q.shape, k=keys)
    if mask is not None:
        wanted = (1, 1, *shape[:-1], _most_keys(cores, k, q_lengths))[-4:]
        mask = checked_mask(mask, wanted, may_be_longer=bool(batch))
    if alibi_slopes is not None:
        alibi_slopes = per_head(alibi_slopes, "alibi_slopes", batch or (1,), (1, *shape)[-3])
    if sinks is not None:
        sinks = per_head(sinks, "sinks", batch or (1,), (1, *shape)[-3])
    right = 0 if causal is True or flag(causal, "causal") else NO_LIMIT
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else checked_scale(scale)
    softcap = 0.0 if softcap is None else positive(softcap, "softcap")

    dtype = q.dtype if q.itemsize == 2 else FLOAT32
    if out is None:
        result = np.empty(shape, result_dtype(dtype))
    else:  # k and v are in the cache before anything is written
        destination = Destination(out, shape, dtype, (q, mask, alibi_slopes, sinks, q_lengths))
        result = destination.array
    lse = np.empty(shape[:-1], FLOAT32) if return_lse else None

    caches = np.array([core.address for core in cores], np.intp) if batch else cores[0].address
    if status := call(
        _attend, caches, q, k, v, result, lse, scale, softcap, NO_LIMIT, right, mask, alibi_slopes,
        sinks, q_lengths, None, None, None,
    ):  # fmt: skip
        raise _failure(status, cores, q, k, v)
    output = result if out is None else destination.finish()
    return (output, lse) if return_lse else output
