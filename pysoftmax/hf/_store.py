"""One layer's keys and values for a whole batch."""

import copy
from typing import Any

import torch

import pysoftmax as ps
from pysoftmax._boundary import native
from pysoftmax._types import Precision
from pysoftmax.torch._kernel import detached
from pysoftmax.torch._threads import on_torch_threads


class Store:
    """The older tokens are in a `KVCache` for each row, and the newest wait as tensors.

    They wait so that one call of C can append and attend, and so that nothing is rounded for a
    model that turns out to need tensors.
    """

    def __init__(self, dtype: Precision, window: int | None) -> None:
        self.dtype = dtype
        self.window = window  # the keys that a query sees, its own among them
        self.length = 0
        self.rows: list[ps.KVCache] = []
        self.waiting: tuple[Any, ...] = ()  # keys and values, or nothing
        self._no_tokens: tuple[Any, ...] = ()  # the same, with the rows' types and head sizes

    def add(self, keys: Any, values: Any) -> None:
        self.length += keys.shape[-2]
        self.waiting = _joined(self.waiting, (keys, values)) if self.waiting else (keys, values)

    def attend(self, q: Any, mask: Any, sinks: Any, scale: Any, softcap: Any, causal: bool) -> Any:
        """Return (B, L, H, Dv). If this raises, nothing has changed."""
        keys, values = self.waiting or (None, None)
        rows = self.rows or self._new_rows()
        if self.window and mask is not None and 1 < mask.shape[-1] < self.length:
            # transformers' mask starts at the window, and a KVCache's at the first token.
            mask = torch.nn.functional.pad(mask, (self.length - mask.shape[-1], 0))
        batch, heads, queries, _ = q.shape
        output = q.new_empty(batch, queries, heads, self._no_tokens[1].shape[3])
        on_torch_threads(
            native.attend_batch,
            caches=rows,
            q=detached(q),
            k=detached(keys),
            v=detached(values),
            mask=detached(mask),
            sinks=detached(sinks),
            scale=scale,
            softcap=softcap,
            causal=causal,
            out=output.transpose(1, 2),
            changes=[],
        )
        self.rows, self.waiting = rows, ()
        return output

    def _new_rows(self) -> list[ps.KVCache]:
        keys, values = self.waiting
        if keys.ndim != 4 or values.ndim != 4:
            raise ValueError("keys and values must be (batch, heads, tokens, head size)")
        self._no_tokens = tuple(x.new_empty(0, x.shape[1], 0, x.shape[3]) for x in self.waiting)
        earlier = None if self.window is None else self.window - 1
        return [ps.KVCache(self.dtype, window=earlier) for _ in range(len(keys))]

    def move_to_pages(self) -> None:
        if self.waiting:
            rows = self.rows or self._new_rows()
            for row, keys, values in zip(rows, *map(detached, self.waiting), strict=True):
                on_torch_threads(row.append, keys, values)
            self.rows, self.waiting = rows, ()

    def tensors(self) -> tuple[Any, ...]:
        """The keys and the values that it holds, which are at least a window's."""
        if not self.rows:
            return self.waiting
        sides = zip(*(on_torch_threads(row.read) for row in self.rows), strict=True)
        held = tuple(
            torch.stack([torch.from_numpy(row) for row in side]).to(like.dtype)
            for side, like in zip(sides, self._no_tokens, strict=True)
        )
        return _joined(held, self.waiting) if self.waiting else held

    def move_to_tensors(self) -> tuple[Any, ...]:
        """Return the keys and values that the newest token sees, and hold them as tensors."""
        if self.rows:
            self.rows, self.waiting = [], self.tensors()
        return last_tokens(self.waiting, self.window) if self.window else self.waiting

    def sample(self, side: int) -> Any:
        """A tensor with the type and device of the keys (side 0) or the values (side 1)."""
        return (self.waiting or self._no_tokens)[side]

    def shape(self, side: int) -> Any:
        """The shape that `move_to_tensors` would give them."""
        sizes = list(self.sample(side).shape)
        sizes[0] = len(self.rows) or sizes[0]
        sizes[-2] = min(self.length, self.window or self.length)
        return torch.Size(sizes)

    def drop_last(self, count: int) -> None:
        if self.rows:
            self.move_to_pages()
        self.length -= count
        self.waiting = tuple(x[..., : self.length, :] for x in self.waiting)
        for row in self.rows:
            row.rewind(count)

    def keep_rows(self, indices: list[int]) -> None:
        """A row that is kept more than once is forked."""
        self.waiting = tuple(x[indices] for x in self.waiting)
        if self.rows:
            untaken = dict(enumerate(self.rows))
            self.rows = [untaken.pop(i) if i in untaken else self.rows[i].fork() for i in indices]

    def fork(self) -> "Store":
        twin = copy.copy(self)
        twin.rows = [row.fork() for row in self.rows]
        return twin


def last_tokens(tensors: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return tuple(x[..., max(x.shape[-2] - count, 0) :, :] for x in tensors)


def _joined(earlier: tuple[Any, ...], later: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(torch.cat(pair, dim=-2) for pair in zip(earlier, later, strict=True))
