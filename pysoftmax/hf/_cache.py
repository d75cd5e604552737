"""A transformers cache made of `KVCache`s."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import torch
import transformers

import pysoftmax as ps
from pysoftmax.hf import _cache_layers, _layer_code
from pysoftmax.hf._store import Store


# Models and libraries take any other kind of cache for a static one.
class Cache(transformers.DynamicCache):  # type: ignore[misc]
    """A ``DynamicCache`` that is written in place, and that our attention reads.

    After `accelerate`, a model makes these itself. A layer whose keys or values are used by
    anything but our attention becomes transformers' own, with the numbers that it held.

    Parameters
    ----------
    dtype : {"int16", "int8", "float32", "bfloat16", "float16"}, optional
        As for `KVCache`. By default it is "int16" for float32 keys, and else the keys' own type.
        Each layer's keys and values may stand here instead, as they do for ``DynamicCache``.
    **options
        As for ``DynamicCache``. With `config`, sliding layers hold only their window, and recurrent
        layers have their state.

    Examples
    --------
    >>> model, cache = pysoftmax.hf.accelerate(model), pysoftmax.hf.Cache("int8")
    >>> model.generate(torch.tensor([[1, 2, 3]]), cache=cache, max_new_tokens=5).shape
    torch.Size([1, 8])
    >>> cache.get_seq_length()
    7
    """

    layers: list[Any]
    layer_class_to_replicate: Any
    _in_plain_call = False  # of an accelerated model, without gradients or any mode
    _real: Any = None  # false at the padding, by the mask of the model's latest call

    def __init__(self, dtype: Any = None, **options: Any) -> None:
        if isinstance(dtype, Iterable) and not isinstance(
            dtype, str | transformers.PreTrainedConfig
        ):
            options["ddp_cache_data"], dtype = dtype, None
        elif dtype is not None:
            dtype = ps.KVCache(dtype).dtype  # Refuse a bad type before the model runs.
        super().__init__(**options)
        self._dtype = dtype
        for layer in self.layers:
            _cache_layers.convert_to_paged(layer, dtype)
        if self.layer_class_to_replicate:
            self.layer_class_to_replicate = functools.partial(_cache_layers.new_layer, dtype)

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        """As for ``DynamicCache``."""
        if not torch.compiler.is_compiling():
            new = key_states.shape[-2]
            layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
            if self._in_plain_call and new == 1 and type(layer) is _cache_layers.FullLayer:
                return layer.step(key_states, value_states)
            if new > 1 and getattr(self._real, "shape", None) == (
                len(key_states),
                self.get_seq_length(layer_idx) + new,
            ):
                kwargs["real"] = self._real[:, -new:]
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def fork(self) -> "Cache":
        """Return a cache with the same tokens. The two share pages, but not later changes.

        Examples
        --------
        >>> model, cache = pysoftmax.hf.accelerate(model), pysoftmax.hf.Cache()
        >>> _ = model.generate(torch.tensor([[1, 2, 3]]), cache=cache, max_new_tokens=1)
        >>> branch = cache.fork()
        >>> branch.crop(-1)
        >>> cache.get_seq_length(), branch.get_seq_length()
        (3, 2)
        """
        twin = copy.copy(self)
        twin.layers = [_cache_layers.fork(layer) for layer in self.layers]
        return twin

    @property
    def nbytes(self) -> int:
        """The bytes of its pages and tensors, including those that it shares with a fork.

        A page that several of its own rows share, as beams do, is counted once.

        Examples
        --------
        >>> pysoftmax.hf.Cache().nbytes
        0
        """
        pages = ps.nbytes(row for store in stores_of(self) for row in store.rows)
        waiting = [store.waiting for store in stores_of(self)]
        return pages + _tensor_bytes([waiting, [vars(layer) for layer in self.layers]])


def stores_of(cache: Cache) -> list[Store]:
    return [layer.store for layer in cache.layers if isinstance(layer, _cache_layers.FullLayer)]


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, list | tuple | dict):
        return sum(map(_tensor_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, torch.Tensor) and value.ndim else 0


def prepare_callers_cache(model: Any, model_kwargs: dict[str, Any]) -> None:
    """transformers takes the caller's cache as it is, also where that would mix up the keys."""
    for argument in model_kwargs.values():
        if isinstance(argument, Cache):
            if model.config.is_encoder_decoder:
                raise ValueError(
                    f"{type(model).__name__} needs a second cache for cross-attention; pass no "
                    "cache after pysoftmax.hf.accelerate, or pass an EncoderDecoderCache"
                )
            if not argument.layers:
                _give_needed_layers(argument, model)
        cache = getattr(argument, "self_attention_cache", None)
        is_whisper = hasattr(model, "generate_with_fallback")
        if is_whisper and isinstance(cache, Cache) and cache.get_seq_length():
            raise ValueError(
                f"{type(model).__name__} would decode this segment on top of an earlier one, "
                "which is still in the pysoftmax.hf.Cache; pass no cache"
            )


def _give_needed_layers(cache: Cache, model: Any) -> None:
    """Plain layers serve unless the model has other state, or leaves its window to the cache."""
    layers = Cache(cache._dtype, config=model.config).layers
    plain_will_do: set[type] = {_cache_layers.FullLayer}
    if any(_layer_code.masks_its_window(type(module)) for module in model.modules()):
        plain_will_do.add(_cache_layers.SlidingLayer)
    if not plain_will_do.issuperset(map(type, layers)):
        cache.layers, cache.layer_class_to_replicate = layers, None
