"""transformers' cache layers, with their keys and values in a `Store`.

A layer changes class in place, and keeps its other attributes. So it can become transformers' own
again at any time, which is how it meets a model or a program that needs tensors.
"""

import copy
import operator
from typing import Any, ClassVar

import torch
from transformers import cache_utils

from pysoftmax.hf._log import left_to_stock
from pysoftmax.hf._store import REWINDABLE, Store, last_tokens
from pysoftmax.hf._tensor_proxy import TensorProxy
from pysoftmax.torch._kernel import why_unsupported


def _tensor_attribute(name: str) -> Any:
    """Whoever reads the tensor may also change it, so the layer has to hold it from then on."""

    def read(layer: Any) -> Any:
        if torch.compiler.is_compiling():  # A graph can't change the layer's class.
            return layer.held_tensors()[name == "values"]
        layer.revert_to_stock()
        layer.was_read = True  # It is logged only if the cache is used again.
        return getattr(layer, name)

    def write(layer: Any, tensor: Any) -> None:
        layer.revert_to_stock()
        setattr(layer, name, tensor)

    return property(read, write)


class FullLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    stock: ClassVar[Any] = cache_utils.DynamicLayer
    store: Store
    is_initialized: bool
    keys, values = _tensor_attribute("keys"), _tensor_attribute("values")

    def __copy__(self) -> Any:
        return fork(self)  # transformers' own layer never changes its tensors in place.

    def held_tensors(self) -> tuple[Any, ...]:
        """The keys and values that transformers' own layer would hold."""
        return self.store.move_to_tensors() or (None, None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def revert_to_stock(self, reason: str | None = None) -> None:
        if reason:
            left_to_stock(reason)
        held, self.has_zeros_for_padding = self.held_tensors(), self.store.has_dropped_padding
        del self.store
        self.__class__ = self.stock
        self.keys, self.values = held

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not self._can_take(key_states, value_states):
            self.revert_to_stock()
            return self.update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
        self.store.add(key_states, value_states)
        if "real" in kwargs:
            self.store.mark_padding(kwargs["real"])
        return self._seen_by(key_states.shape[-2])

    def step(self, keys: Any, values: Any) -> Any:
        """`update` for a model's own next token, which needs neither its checks nor its copies."""
        store = self.store
        if store.waiting or not store.rows:
            return self.update(keys, values)
        store.waiting, store.length = (keys, values), store.length + 1
        return TensorProxy.of(self, 0, store.length), TensorProxy.of(self, 1, store.length)

    def _can_take(self, keys: Any, values: Any) -> bool:
        return not why_unsupported(keys, values) and keys.ndim == values.ndim == 4

    def _seen_by(self, new_tokens: int) -> Any:
        if torch.compiler.is_compiling():
            return self.store.move_to_tensors()
        return TensorProxy.of(self, 0, self.store.length), TensorProxy.of(
            self, 1, self.store.length
        )

    def compact(self) -> None:
        """Called when no step is under way."""
        self.store.page_if_long()

    def get_seq_length(self) -> int:
        return self.store.length

    def reset(self) -> None:
        self.store, self.is_initialized = Store(self.store.dtype, self.store.window), False

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is how many to drop, and a positive one how many to keep."""
        tokens, length = operator.index(tokens_to_remove), self.store.length
        self.store.drop_last(min(-tokens, length) if tokens <= 0 else max(length - tokens, 0))

    def _row_numbers(self) -> Any:
        return torch.arange(self.store.shape(0, 0)[0], device="cpu")

    def _keep_rows(self, indices: list[int]) -> None:
        if indices:
            self.compact()  # so that rows which are kept twice share their pages
            self.store.keep_rows(indices)
        else:  # Only tensors can be a batch of no rows.
            self.revert_to_stock()
            self.batch_select_indices(indices)

    def batch_select_indices(self, indices: Any) -> None:
        if self.is_initialized:
            self._keep_rows(self._row_numbers()[indices].tolist())

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self._keep_rows(self._row_numbers().repeat_interleave(repeats).tolist())


class CrossLayer(FullLayer):
    """Cross-attention adds its keys once, and reads the attributes at every later step."""

    def _side(self, side: int) -> Any:
        if self.is_initialized and not torch.compiler.is_compiling():
            return TensorProxy.of(self, side, self.store.length)
        return self.held_tensors()[side]

    keys = FullLayer.keys.getter(lambda self: self._side(0))
    values = FullLayer.values.getter(lambda self: self._side(1))

    def revert_to_stock(self, reason: str | None = None) -> None:
        super().revert_to_stock()  # No log line: Whisper reads these once it has finished decoding.


class SlidingLayer(FullLayer, cache_utils.DynamicSlidingWindowLayer):  # type: ignore[misc]
    stock = cache_utils.DynamicSlidingWindowLayer
    cumulative_length: int
    recorded = 0  # with `record_past`, the tokens since the last crop, which the next may take back

    def held_tensors(self) -> tuple[Any, ...]:
        count = self.sliding_window - 1 + self.recorded
        return last_tokens(self.store.move_to_tensors(), count) or (None, None)

    def _can_take(self, keys: Any, values: Any) -> bool:
        too_far = self.record_past and self.recorded + keys.shape[-2] > REWINDABLE
        return super()._can_take(keys, values) and not (too_far and self.store.rows)

    def _seen_by(self, new_tokens: int) -> Any:
        store = self.store
        self.cumulative_length += new_tokens
        self.recorded += new_tokens if self.record_past else 0
        tokens = min(store.length, self.sliding_window - 1 + new_tokens)
        # Pages that a longer chunk frees would be lost to other layers that share these keys.
        fits_pages = tokens <= self.sliding_window or (store.rows and new_tokens <= REWINDABLE)
        if torch.compiler.is_compiling():
            store.move_to_tensors()
        elif fits_pages and self.recorded <= REWINDABLE:
            return TensorProxy.of(self, 0, tokens), TensorProxy.of(self, 1, tokens)
        seen = last_tokens(store.tensors(), tokens)
        self.compact()
        return seen

    def compact(self) -> None:
        if not self.record_past:
            self.store.trim_to_window()
            if not torch.compiler.is_compiling():
                super().compact()

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def reset(self) -> None:
        super().reset()
        self.cumulative_length = self.recorded = 0

    def crop(self, tokens_to_remove: int) -> None:
        store, length = self.store, self.store.length
        was_recorded = self.record_past and 0 <= -tokens_to_remove <= self.recorded
        if self.cumulative_length >= self.sliding_window and not was_recorded:
            self.revert_to_stock()
            self.crop(tokens_to_remove)
            return
        super().crop(tokens_to_remove)
        self.cumulative_length -= length - store.length
        self.recorded = 0
        store.trim_to_window()
        store.move_to_pages()


class HybridLayer(cache_utils.LinearAttentionAndFullAttentionLayer, FullLayer):  # type: ignore[misc]
    """Its recurrent state stays transformers' own."""

    stock = cache_utils.LinearAttentionAndFullAttentionLayer
    get_seq_length = FullLayer.get_seq_length

    def reorder_cache(self, beam_idx: Any) -> None:
        cache_utils.LinearAttentionLayer.reorder_cache(self, beam_idx)
        FullLayer.reorder_cache(self, beam_idx)


_OURS = {kind.stock: kind for kind in (FullLayer, SlidingLayer, HybridLayer)}


def convert_to_paged(layer: Any, dtype: str | None, is_cross: bool = False) -> Any:
    """Make a layer one of ours, if it is of a kind that we know. Return it."""
    kind = _OURS.get(type(layer))
    if kind is None or (kind is SlidingLayer and layer.sliding_window < 2):
        return layer
    store = Store(dtype, layer.sliding_window if kind is SlidingLayer else None)
    if layer.is_initialized:
        keys, values = layer.keys, layer.values
        if keys is None or why_unsupported(keys, values) or keys.ndim != 4 or keys.requires_grad:
            return layer
        store.waiting, store.length = (keys, values), keys.shape[-2]
        if getattr(layer, "record_past", False):
            layer.recorded = store.length
    layer.keys = layer.values = None
    layer.store, layer.__class__ = store, CrossLayer if is_cross and kind is FullLayer else kind
    return layer


def held_positions(layer: Any) -> Any:
    """(batch, first positions), false where a full layer has dropped padding. Or None."""
    if getattr(layer, "is_sliding", True):
        return None
    if isinstance(layer, FullLayer):
        return layer.store.held_positions()
    return layer.keys[:, 0].any(-1) if vars(layer).get("has_zeros_for_padding") else None


def new_layer(dtype: str | None) -> Any:
    return convert_to_paged(cache_utils.DynamicLayer(), dtype)


def fork(layer: Any) -> Any:
    """Return a copy that shares the layer's pages. All other state is copied."""
    if not isinstance(layer, FullLayer):
        return copy.deepcopy(layer)
    layer.compact()
    return copy.deepcopy(layer, {id(layer.store): layer.store.fork()})
