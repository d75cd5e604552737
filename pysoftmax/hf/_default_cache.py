"""Hooks on one model, which turn each cache that transformers makes for it into one of ours.

transformers still decides when there is a new cache, and what layers it has. The cache becomes ours
once the first forward call has filled it.
"""

import weakref
from typing import Any

import torch
import transformers

from pysoftmax.hf import _cache, _cache_layers, _layer_code
from pysoftmax.hf._log import left_to_stock

_IS_DEFAULT = "_pysoftmax_may_take_over"
# Fewer tokens wait for the next step, which may never come: new pages would cost more than they do.
_LEAST_WORTH_PAGES = 128


def install(module: Any, precision: str) -> None:
    """Calling this again only changes the precision."""
    if _layer_code.makes_a_cache(type(module)):
        if not hasattr(module, "_pysoftmax_precision"):
            module.register_forward_hook(_after_forward, with_kwargs=True)
        module._pysoftmax_precision = precision
    if isinstance(module, transformers.GenerationMixin):
        module._prepare_cache_for_generation = _MarkingDefaults(module)


class _MarkingDefaults:
    """Takes the place of one model's `_prepare_cache_for_generation`.

    No public hook can tell the cache that `generate` makes from one that the user passes.
    """

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)  # A cycle would keep a deleted model's weights alive.

    def __reduce__(self) -> Any:
        return type(self), (self._model(),)

    def __call__(self, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        was_passed = _cache_among(model_kwargs.values()) is not None
        stock = type(model)._prepare_cache_for_generation
        result = stock(model, generation_config, model_kwargs, *args, **kwargs)
        made = _cache_among(model_kwargs.values())
        if made is not None and not was_passed and not generation_config.cache_implementation:
            setattr(made, _IS_DEFAULT, True)
        return result


def _cache_among(values: Any) -> Any:
    for value in values:
        if isinstance(value, transformers.Cache):
            return value
    return None


def _after_forward(module: Any, args: Any, kwargs: Any, output: Any) -> None:
    if torch.compiler.is_compiling():
        return
    passed = _cache_among((*args, *kwargs.values()))
    if passed is not None:
        if vars(passed).pop(_IS_DEFAULT, False):
            _take_over(passed, module._pysoftmax_precision)
        elif any(vars(layer).pop("was_read", False) for layer in getattr(passed, "layers", ())):
            left_to_stock("a cache whose keys or values were read as tensors")
    elif isinstance(output, dict | tuple) and not torch.jit.is_tracing():
        made = _cache_among(output.values() if isinstance(output, dict) else output)
        for cache in _take_over(made, module._pysoftmax_precision):
            for store in _cache.stores_of(cache):
                # Latent attention caches two things of different sizes, and will need them back.
                if store.length >= _LEAST_WORTH_PAGES and store.shape(0) == store.shape(1):
                    store.move_to_pages()


def _take_over(cache: Any, precision: Any, is_cross: bool = False) -> list[_cache.Cache]:
    """Return the caches that have become ours."""
    if type(cache) is transformers.EncoderDecoderCache:
        own = _take_over(cache.self_attention_cache, precision)
        return own + _take_over(cache.cross_attention_cache, precision, is_cross=True)
    if type(cache) is not transformers.DynamicCache:
        return []
    for layer in cache.layers:
        _cache_layers.take_over(layer, precision, is_cross)
    if not _cache.stores_of(cache):
        return []
    cache.__class__, cache._dtype = _cache.Cache, precision
    return [cache]
