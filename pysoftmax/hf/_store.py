"""One layer's keys and values for a whole batch."""

import copy
import weakref
from typing import Any

import torch

import pysoftmax as ps
from pysoftmax._boundary import native
from pysoftmax.hf import _arrays, _padding
from pysoftmax.torch._kernel import detached
from pysoftmax.torch._threads import on_torch_threads

REWINDABLE = 128  # the tokens that a `KVCache` with a window can always take back
# Fewer tokens wait for the next step, which may never come: new pages would cost more than they do.
_LEAST_WORTH_PAGES = 128
_DEFAULT_TYPE = {torch.float32: "int16", torch.bfloat16: "bfloat16", torch.float16: "float16"}

_by_address: "weakref.WeakValueDictionary[int, Store]" = weakref.WeakValueDictionary()


class Store:
    """The older tokens are in a `KVCache` for each row, and the newest wait as tensors.

    They wait so that one call of C can append and attend, and so that nothing is rounded for a
    model that turns out to need tensors. Padding has a position, but takes no room in a `KVCache`.
    """

    _padded: Any = None  # false at the padding among the first positions; all later ones are real
    has_dropped_padding = False

    def __init__(self, dtype: Any, window: int | None) -> None:
        self.dtype = dtype
        self.window = window  # the keys that a query sees, its own among them
        self.length = 0  # in positions
        self.rows: list[ps.KVCache] = []
        self.waiting: tuple[Any, ...] = ()  # keys and values, or nothing
        self._no_tokens: tuple[Any, ...] = ()  # the same, with the rows' types and head sizes
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # An operator can't be given an object, and a compiler would take a number for a constant.
        self._address = torch.tensor(id(self), device="cpu")
        _by_address[id(self)] = self

    def add(self, keys: Any, values: Any) -> None:
        """They are copied, since the caller may go on to change them."""
        self.length += keys.shape[-2]
        new = keys, values
        self.waiting = (
            _joined(self.waiting, new) if self.waiting else (keys.clone(), values.clone())
        )

    def mark_padding(self, real: Any) -> None:
        """`real` is false at the padding among the last positions, which are still waiting."""
        if not real.all():
            earlier = self._real(len(real), self.length - real.shape[1])
            self._padded = torch.cat([earlier, real], dim=1)

    def _real(self, batch: int, positions: int) -> Any:
        known = self._padded
        known = torch.ones(batch, 0, dtype=torch.bool) if known is None else known
        return torch.nn.functional.pad(known, (0, positions - known.shape[1]), value=True)

    def _paged(self) -> int:
        return self.length - (self.waiting[0].shape[-2] if self.waiting else 0)

    def attend(
        self, q: Any, mask: Any, tokens: int, sinks: Any, scale: Any, softcap: Any, causal: bool
    ) -> Any:
        """Return (B, L, H, Dv), over the last `tokens` positions."""
        queries = q.shape[2]
        if mask is not None and (mask.ndim < 4 or mask.shape[-1] != tokens):
            mask = mask.expand(torch.broadcast_shapes(mask.shape, (1, 1, 1, tokens)))
        needs_mask = True
        if self._padded is not None:
            if mask is None:
                mask = q.new_ones(len(q), 1, queries, tokens, dtype=torch.bool)
                mask, causal = mask.tril(tokens - queries if causal else tokens), False
            needs_mask = not _padding.hides_only_padding(mask, self._padded, self.length)
            if needs_mask and _padding.shows_padding(
                mask, self._real(len(q), self.length), queries
            ):
                self._take_padding_for_tokens()
        if queries == 1 or (self.rows and self._stays_in_window(mask, queries, tokens)):
            return self._attend_to_pages(
                q, mask if needs_mask else None, sinks, scale, softcap, causal
            )
        precision = self.dtype or _arrays.DEFAULT_PRECISION[q.dtype]
        precision = "int16" if precision == "float16" else precision
        keys, values = last_tokens(self.tensors(), tokens)
        output = _arrays.attend(
            q, keys, values, mask, sinks, scale, softcap, causal, None, precision
        )
        self.page_if_long()
        return output

    def _take_padding_for_tokens(self) -> None:
        if self.has_dropped_padding:
            raise _padding.DroppedPaddingError
        self._padded = None

    def held_positions(self) -> Any:
        """False where it has dropped padding, among its first positions. None if it has not."""
        return self._padded if self.has_dropped_padding else None

    def _stays_in_window(self, mask: Any, queries: int, tokens: int) -> bool:
        """In a chunk the mask alone says what a query sees, which may be more than the window."""
        if not self.window or tokens <= self.window:
            return True
        if mask is None or mask.shape[2] != queries:
            return False
        return not _padding.shown(mask).tril(tokens - queries - self.window).any()

    def _attend_to_pages(
        self, q: Any, mask: Any, sinks: Any, scale: Any, softcap: Any, causal: bool
    ) -> Any:
        batch, heads, queries, _ = q.shape
        if self._padded is not None:
            if self._padded.shape[1] > self._paged():
                self.move_to_pages()  # Each row gets its own number of tokens.
            if mask is not None:
                mask = _padding.without_padding(mask, self._real(batch, self.length))
        elif mask is not None:
            mask = _padding.extended(mask, self.length)
        keys, values = self.waiting or (None, None)
        rows = self.rows or self._new_rows()
        output = q.new_empty(batch, queries, heads, self._no_tokens[1].shape[3])
        on_torch_threads(
            "attend_to_cache",
            native.attend_batch,
            caches=rows,
            q=detached(q),
            k=keys,
            v=values,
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

    def _type(self) -> Any:
        return self.dtype or _DEFAULT_TYPE[self.example_tensor(0).dtype]

    def _new_rows(self) -> list[ps.KVCache]:
        self._no_tokens = tuple(x.new_empty(0, x.shape[1], 0, x.shape[3]) for x in self.waiting)
        earlier = None if self.window is None else self.window - 1
        return [ps.KVCache(self._type(), window=earlier) for _ in self.waiting[0]]

    def page_if_long(self) -> None:
        # Latent attention caches two things of different sizes, and will need them back.
        is_long = self.length >= _LEAST_WORTH_PAGES and self.shape(0, 0) == self.shape(1, 0)
        if self.rows or is_long:
            self.move_to_pages()

    def move_to_pages(self) -> None:
        if self.waiting:
            rows = self.rows or self._new_rows()
            reals = self._real(len(rows), self.length)[:, self._paged() :]
            for row, real, *new in zip(rows, reals, *self.waiting, strict=True):
                on_torch_threads(
                    "append_to_cache",
                    row.append,
                    *(new if real.all() else (x[:, real] for x in new)),
                )
            self.rows, self.waiting = rows, ()
            self.has_dropped_padding = self._padded is not None

    def _read(self, positions: int) -> list[Any]:
        """The keys and the values of the last positions that are in pages."""
        reals = self._real(len(self.rows), self._paged())[:, self._paged() - positions :]
        sides = zip(*(on_torch_threads("read_cache", row.read) for row in self.rows), strict=True)
        return [
            torch.stack([*map(_padding.with_padding, map(torch.from_numpy, side), reals)]).to(like)
            for side, like in zip(sides, self._no_tokens, strict=True)
        ]

    def tensors(self) -> tuple[Any, ...]:
        """The keys and the values that it holds, or at least all that a query may still see."""
        if not self.rows:
            return self.waiting
        positions = min(self._paged(), self.window + REWINDABLE) if self.window else self._paged()
        if torch.compiler.is_compiling():
            held = _read_pages(self._address, *self._no_tokens, len(self.rows), positions)
        else:
            held = self._read(positions)
        return _joined(held, self.waiting) if self.waiting else tuple(held)

    def move_to_tensors(self) -> tuple[Any, ...]:
        if self.rows:
            self._hold(self.tensors())
        return self.waiting

    def trim_to_window(self) -> None:
        """A `KVCache` does so itself."""
        if self.window and self.waiting and not self.rows:
            self._hold(last_tokens(self.waiting, self.window - 1))

    def _hold(self, latest: tuple[Any, ...]) -> None:
        if self._padded is not None:
            self._padded = self._padded[:, self.length - latest[0].shape[-2] :]
        self.rows, self.waiting, self.length = [], latest, latest[0].shape[-2]

    def example_tensor(self, side: int) -> Any:
        """A tensor with the type and device of the keys (side 0) or the values (side 1)."""
        return (self.waiting or self._no_tokens)[side]

    def shape(self, side: int, tokens: int) -> Any:
        batch, heads, _, size = self.example_tensor(side).shape
        return torch.Size((len(self.rows) or batch, heads, tokens, size))

    def drop_last(self, count: int) -> None:
        kept, paged = self.length - count, self._paged()
        if kept < paged:
            counts = self._real(len(self.rows), paged)[:, kept:].sum(1).tolist()
            for row, real_tokens in zip(self.rows, counts, strict=True):
                row.rewind(real_tokens)
        self.waiting = () if kept < paged else tuple(x[:, :, : kept - paged] for x in self.waiting)
        self.length, self._padded = kept, None if self._padded is None else self._padded[:, :kept]

    def keep_rows(self, indices: list[int]) -> None:
        """A row that is kept more than once is forked."""
        self.waiting = tuple(x[indices] for x in self.waiting)
        self._padded = None if self._padded is None else self._padded[indices]
        if self.rows:
            untaken = dict(enumerate(self.rows))
            self.rows = [untaken.pop(i) if i in untaken else self.rows[i].fork() for i in indices]

    def fork(self) -> "Store":
        twin = copy.copy(self)
        twin.rows = [row.fork() for row in self.rows]
        twin.waiting = tuple(x.clone() for x in self.waiting)
        return twin


_read_pages = torch.library.custom_op(
    "pysoftmax::read_pages",
    lambda address, keys, values, rows, positions: _by_address[int(address)]._read(positions),
    mutates_args=(),
    schema="(Tensor address, Tensor k, Tensor v, SymInt rows, SymInt positions) -> Tensor[]",
)
_read_pages.register_fake(
    lambda address, keys, values, rows, positions: [
        x.new_empty(rows, x.shape[1], positions, x.shape[3]) for x in (keys, values)
    ]
)


def last_tokens(tensors: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return tuple(x[..., max(x.shape[-2] - count, 0) :, :] for x in tensors)


def _joined(earlier: Any, later: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(torch.cat(pair, dim=-2) for pair in zip(earlier, later, strict=True))
