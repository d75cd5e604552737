"""transformers' cache layers, with their keys and values in a `Store`.

A layer changes class in place, and keeps its other attributes. So it can become transformers' own
again at any time, which is how it meets a model or a program that needs tensors.
"""

import copy
import operator
from typing import Any, ClassVar

import torch
from transformers import cache_utils

from pysoftmax._types import Precision
from pysoftmax.hf._log import left_to_stock
from pysoftmax.hf._stand_in import StandIn
from pysoftmax.hf._store import Store, last_tokens
from pysoftmax.torch._kernel import obstacle


def _tensor_attribute(name: str) -> Any:
    """Whoever reads the tensor may also change it, so the layer has to hold it from then on."""

    def read(layer: Any) -> Any:
        layer.hand_back()
        layer.was_read = True  # It is logged only if the cache is used again.
        return getattr(layer, name)

    def write(layer: Any, tensor: Any) -> None:
        layer.hand_back()
        setattr(layer, name, tensor)

    return property(read, write)


class FullLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    stock: ClassVar[Any] = cache_utils.DynamicLayer
    store: Store
    is_initialized: bool
    keys, values = _tensor_attribute("keys"), _tensor_attribute("values")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hand_back(self, reason: str | None = None) -> None:
        if reason:
            left_to_stock(reason)
        store = self.store
        del self.store
        held = store.move_to_tensors()
        held = last_tokens(held, store.window - 1) if store.window else held
        self.__class__ = self.stock
        self.keys, self.values = held or (None, None)

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            self.hand_back("the cache, under torch.compile")
            return self.update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
        return self._add(key_states, value_states)

    def _add(self, keys: Any, values: Any) -> Any:
        self.store.add(keys, values)
        return StandIn.of(self, 0), StandIn.of(self, 1)

    def get_seq_length(self) -> int:
        return self.store.length

    def reset(self) -> None:
        self.store, self.is_initialized = Store(self.store.dtype, self.store.window), False

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is how many to drop, and a positive one how many to keep."""
        tokens, length = operator.index(tokens_to_remove), self.store.length
        self.store.drop_last(min(-tokens, length) if tokens <= 0 else max(length - tokens, 0))

    def _row_numbers(self) -> Any:
        return torch.arange(self.store.shape(0)[0], device="cpu")

    def batch_select_indices(self, indices: Any) -> None:
        if self.is_initialized:
            self.store.keep_rows(self._row_numbers()[indices].tolist())

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.store.keep_rows(self._row_numbers().repeat_interleave(repeats).tolist())


class CrossLayer(FullLayer):
    """Cross-attention adds its keys once, and reads the attributes at every later step."""

    def _side(self, side: int) -> Any:
        if self.is_initialized and not torch.compiler.is_compiling():
            return StandIn.of(self, side)
        self.hand_back()
        return (self.keys, self.values)[side]

    keys = FullLayer.keys.getter(lambda self: self._side(0))
    values = FullLayer.values.getter(lambda self: self._side(1))

    def hand_back(self, reason: str | None = None) -> None:
        super().hand_back()  # No log line: Whisper reads these once it has finished decoding.


class SlidingLayer(FullLayer, cache_utils.DynamicSlidingWindowLayer):  # type: ignore[misc]
    stock = cache_utils.DynamicSlidingWindowLayer
    cumulative_length: int

    def _add(self, keys: Any, values: Any) -> Any:
        store, count = self.store, keys.shape[-2]
        self.cumulative_length += count
        if count == 1 or self.cumulative_length <= self.sliding_window:
            return super()._add(keys, values)
        # Within a chunk, the mask alone says what a query sees. That may be more than the window.
        store.add(keys, values)
        seen = last_tokens(store.tensors(), self.sliding_window - 1 + count)
        if store.rows:
            store.move_to_pages()
        else:
            store.waiting = last_tokens(seen, self.sliding_window - 1)
            store.length = self.sliding_window - 1
        return seen

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def reset(self) -> None:
        super().reset()
        self.cumulative_length = 0

    # Going back needs tokens from before the window, which transformers' layer can keep.

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.hand_back()
        self.activate_past_recording(**kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        if self.cumulative_length < self.sliding_window:
            super().crop(tokens_to_remove)
            self.cumulative_length = self.store.length
        else:
            self.hand_back()
            self.crop(tokens_to_remove)


class HybridLayer(cache_utils.LinearAttentionAndFullAttentionLayer, FullLayer):  # type: ignore[misc]
    """Its recurrent state stays transformers' own."""

    stock = cache_utils.LinearAttentionAndFullAttentionLayer
    get_seq_length = FullLayer.get_seq_length

    def reorder_cache(self, beam_idx: Any) -> None:
        cache_utils.LinearAttentionLayer.reorder_cache(self, beam_idx)
        FullLayer.reorder_cache(self, beam_idx)


_OURS = {kind.stock: kind for kind in (FullLayer, SlidingLayer, HybridLayer)}


def take_over(layer: Any, dtype: Precision, is_cross: bool = False) -> Any:
    """Make a layer one of ours, if it is of a kind that we know. Return it."""
    kind = _OURS.get(type(layer))
    if kind is None or (kind is SlidingLayer and layer.record_past):
        return layer
    store = Store(dtype, layer.sliding_window if kind is SlidingLayer else None)
    if layer.is_initialized:
        keys, values = layer.keys, layer.values
        if keys is None or keys.ndim != 4 or keys.requires_grad or obstacle(keys, values):
            return layer
        store.add(keys, values)
    layer.keys = layer.values = None
    layer.store, layer.__class__ = store, CrossLayer if is_cross and kind is FullLayer else kind
    return layer


def new_layer(dtype: Precision) -> Any:
    return take_over(cache_utils.DynamicLayer(), dtype)


def fork(layer: Any) -> Any:
    """Return a copy that shares the layer's pages. All other state is copied."""
    shared = {id(layer.store): layer.store.fork()} if isinstance(layer, FullLayer) else {}
    return copy.deepcopy(layer, shared)
