"""Checks the masks that say which tokens are allowed."""

from typing import Any

import numpy as np

from pysoftmax._boundary.convert import as_array
from pysoftmax._types import Array, Shape


def check_allowed(allowed: Any, logits: Shape) -> Array:
    """Return booleans or an int32 bitmask, for logits of this shape. C checks the batch."""
    if _has_entry_for_each_row(allowed, logits):
        return _joined(allowed, logits)
    mask, vocabulary = as_array(allowed, "allowed"), logits[-1]
    packed = mask.dtype.kind in "iu" and mask.itemsize == 4
    if not packed and mask.dtype.kind != "b":
        raise TypeError(
            f"allowed must be boolean or an int32 bitmask, not {mask.dtype}; "
            f"for a list of ids, pass np.isin(np.arange({vocabulary}), ids)"
        )
    if not mask.ndim or (not packed and mask.shape[-1] != vocabulary):
        raise ValueError(f"allowed has shape {mask.shape}; it must cover {vocabulary} tokens")
    if mask.ndim > len(logits) and len(mask) == 1:  # as a serving engine's mask for one sequence
        mask = mask[0]
    if not packed:
        return mask
    _check_bitmask(mask, vocabulary)
    return mask.view(np.int32) if mask.dtype.isnative else mask.astype(np.int32)


def _check_bitmask(mask: Array, vocabulary: int) -> None:
    """Flags and lists of ids come as int32 too, and must not be read as bits."""
    words, needed = mask.shape[-1], -(-vocabulary // 32)
    # A tokenizer and its model may pad the vocabulary differently, by a few percent.
    fits = abs(words - needed) <= max(needed // 8, 1) and words > 0
    # Real words soon repeat, or use their high bits. In a very short list that proves nothing.
    start = mask.flat[:16].tolist()
    like_ids = len(set(start)) == len(start) and all(0 <= word < vocabulary for word in start)
    if words == vocabulary > 1:
        problem = f"allowed has an int32 for each of the {vocabulary} tokens"
    elif not fits and vocabulary:
        problem = f"allowed has {words} words, but a bitmask of {vocabulary} tokens has {needed}"
    elif start and like_ids and (words >= 8 or words > needed):
        problem = "allowed looks like a list of token ids"
    else:
        return
    raise ValueError(f"{problem}; pass booleans, or a bitmask with 32 tokens to a word")


def _has_entry_for_each_row(allowed: Any, logits: Shape) -> bool:
    if not isinstance(allowed, list | tuple) or len(logits) != 2:
        return False
    if len(allowed) < 2:  # One mask broadcasts, as it does in an array.
        return allowed[0] is None if allowed else not logits[0]
    return any(row is None or getattr(row, "ndim", 0) for row in allowed[: logits[0]])


def _joined(masks: Any, logits: Shape) -> Array:
    """One bitmask, from a mask of either kind or None for each row."""
    if len(masks) != logits[0]:
        raise ValueError(f"allowed has {len(masks)} entries, but logits has shape {logits}")
    words = -(-logits[-1] // 32)
    joined = np.zeros((len(masks), words), np.int32)
    for row, given in zip(joined, masks, strict=True):
        mask = np.full(words, -1) if given is None else check_allowed(given, logits[1:])
        if mask.ndim != 1:
            raise ValueError(f"an entry of allowed has shape {mask.shape}; it must be one row")
        if mask.dtype == bool:
            bits = np.packbits(mask, bitorder="little")
            row.view(np.uint8)[: len(bits)] = bits
        else:
            row[: len(mask)] = mask[:words]
    return joined
