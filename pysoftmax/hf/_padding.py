"""Between a model's masks, which count padding, and a cache that holds none.

`real` is a boolean tensor of (batch, positions), which is false at the padding.
"""

from typing import Any

import torch


class DroppedPaddingError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "this call would attend to tokens that an earlier attention_mask marked as padding, "
            "which pysoftmax's cache has dropped; go on passing a mask that hides them, or pass a "
            "transformers.DynamicCache() as the cache from the first call on"
        )


def shown(mask: Any) -> Any:
    """Eager attention's masks hide a key with the least finite number."""
    return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2


def extended(mask: Any, positions: int) -> Any:
    """A sliding layer's mask starts at its window, and a `KVCache`'s at the first token."""
    if mask.shape[-1] == positions:
        return mask
    hidden = False if mask.dtype == torch.bool else -torch.inf
    return torch.nn.functional.pad(mask, (positions - mask.shape[-1], 0), value=hidden)


def hides_only_padding(mask: Any, real: Any, positions: int) -> bool:
    """Whether a step needs no mask over the real tokens. `real` may lack the last positions."""
    if mask.shape[:3] != (len(real), 1, 1):
        return False
    # NumPy is several times quicker on arrays this small.
    seen, first = (mask if mask.dtype == torch.bool else mask == 0).numpy()[:, 0, 0], real.shape[1]
    if seen.shape[1] < positions:  # Without its padding, a window would reach tokens before it.
        return bool(first <= positions - seen.shape[1] and seen.all())
    return bool(seen[:, first:].all() and (seen[:, :first] == real.numpy()).all())


def shows_padding(mask: Any, real: Any, queries: int) -> bool:
    """To a query that is not padding itself."""
    keys, rows = real[:, None, None, -mask.shape[-1] :], real[:, None, -queries:, None]
    return bool((shown(mask) & ~keys & rows).any())


def without_padding(mask: Any, real: Any) -> Any:
    """Return the mask over each row's real tokens."""
    real_first = torch.argsort(~real, stable=True)[:, None, None, : real.sum(1).max()]
    return extended(mask, real.shape[1]).take_along_dim(real_first, dim=-1)


def with_padding(row: Any, real: Any) -> Any:
    """Spread one row's latest tokens, (heads, tokens, size), over positions. Padding gets zeros."""
    places = real.nonzero()[:, 0]
    count = min(len(places), row.shape[1])
    spread = row.new_zeros(row.shape[0], len(real), row.shape[2])
    spread[:, places[len(places) - count :]] = row[:, row.shape[1] - count :]
    return spread
