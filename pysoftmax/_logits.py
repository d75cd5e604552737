"""Checks logits, and the masks that say which tokens are allowed."""

import warnings
from typing import Any

import numpy as np

from pysoftmax._arrays import as_array, check_broadcasts, rows
from pysoftmax._rules import MAX_VOCABULARY
from pysoftmax._types import Array, ArrayLike


def checked_logits(logits: ArrayLike) -> Array:
    array = rows(logits, "logits")
    if array.shape[-1] > MAX_VOCABULARY:
        raise ValueError(
            f"logits has {array.shape[-1]} tokens; at most {MAX_VOCABULARY} are allowed"
        )
    return array


def checked_allowed(allowed: Any, logits: Array) -> Array | None:
    if allowed is None:
        return None
    by_row = isinstance(allowed, list | tuple) and logits.ndim == 2
    if by_row and not len(allowed) and not len(logits):
        return None
    by_row = by_row and any(
        row is None or getattr(row, "ndim", 0) for row in allowed[: len(logits)]
    )
    if by_row and (len(allowed) > 1 or allowed[0] is None):
        return _bitmask_of_rows(allowed, logits)
    mask, vocabulary = as_array(allowed, "allowed"), logits.shape[-1]
    packed = mask.dtype.kind in "iu" and mask.itemsize == 4
    if not packed and mask.dtype.kind != "b":
        raise TypeError(f"allowed must be boolean or an int32 bitmask, not {mask.dtype}")
    if not mask.ndim or (not packed and mask.shape[-1] != vocabulary):
        raise ValueError(f"allowed has shape {mask.shape}; it must cover {vocabulary} tokens")
    if packed and mask.shape[-1] == vocabulary > 2:
        raise ValueError(
            f"allowed has an int32 for each of the {vocabulary} tokens; pass booleans, or a "
            "bitmask with 32 tokens to a word"
        )
    # A serving engine's bitmask for one sequence has shape (1, words).
    batch = logits.shape[:-1] or (1,)
    check_broadcasts(mask, (*batch, mask.shape[-1]), "allowed", "the batch")
    if packed and 2 * 32 * mask.shape[-1] < vocabulary:
        warnings.warn(
            f"allowed is a bitmask that covers only {32 * mask.shape[-1]} of {vocabulary} tokens. "
            "If it is a list of ids, pass booleans over the vocabulary instead",
            stacklevel=3,
        )
    if packed:
        return mask.view(np.int32) if mask.dtype.isnative else mask.astype(np.int32)
    return mask


def _bitmask_of_rows(masks: Any, logits: Array) -> Array:
    """Join a mask, or None, for each row."""
    if logits.shape[:-1] != (len(masks),):
        raise ValueError(f"allowed has {len(masks)} entries, but logits has shape {logits.shape}")
    words = -(-logits.shape[-1] // 32)
    joined = np.zeros((len(masks), words), "<i4")
    for row, given in zip(joined, masks, strict=True):
        mask = checked_allowed(given, logits[0])
        if mask is None:
            row[:] = -1
        elif mask.dtype == bool:
            bits = np.packbits(mask, bitorder="little")
            row.view(np.uint8)[: len(bits)] = bits
        else:
            row[: mask.size] = mask.reshape(-1)[:words]
    return joined
