"""Hooks on one model, which turn each cache that transformers makes for it into one of ours.

transformers still decides when there is a new cache, and what layers it has. The cache becomes ours
once the first forward call has filled it, so a first prompt is attended on its fresh arrays.
Its pages are built at their first use, which after a plain forward call may never come.
"""

from typing import Any

import torch
import transformers

from pysoftmax.hf import _cache, _cache_layers, _layer_code, _padding
from pysoftmax.hf._log import left_to_stock
from pysoftmax.hf._override import Override
from pysoftmax.torch._kernel import is_plain_inference

_IS_DEFAULT = "_pysoftmax_may_take_over"


def install(module: Any, precision: str | None) -> None:
    """Calling this again only changes the precision."""
    if _layer_code.makes_a_cache(type(module)):
        if _after_forward not in module._forward_hooks.values():
            module.register_forward_hook(_after_forward, with_kwargs=True)
        module._pysoftmax_precision = precision
    serve_callers_caches(module)


def serve_callers_caches(module: Any) -> None:
    is_hooked = _before_forward in module._forward_pre_hooks.values()
    if _layer_code.makes_a_cache(type(module)) and not is_hooked:
        module.register_forward_pre_hook(_before_forward, with_kwargs=True)
    if isinstance(module, transformers.GenerationMixin):
        _MarkingDefaults.install(module)


def uninstall(module: Any) -> None:
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        hooks = getattr(module, name)
        for key in [key for key in hooks if hooks[key] in (_before_forward, _after_forward)]:
            del hooks[key], getattr(module, f"{name}_with_kwargs")[key]
    vars(module).pop("_pysoftmax_precision", None)
    _MarkingDefaults.uninstall(module)


class _MarkingDefaults(Override):
    """No public hook can tell the cache that `generate` makes from one that the user passes."""

    method = "_prepare_cache_for_generation"

    def __call__(self, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        model, was_passed = self.model, _cache_among(model_kwargs.values()) is not None
        _cache.prepare_callers_cache(model, model_kwargs)
        result = self.stock(generation_config, model_kwargs, *args, **kwargs)
        made = _cache_among(model_kwargs.values())
        if made is not None and not was_passed and not generation_config.cache_implementation:
            setattr(made, _IS_DEFAULT, True)
        return result


def _cache_among(values: Any) -> Any:
    return next((value for value in values if isinstance(value, transformers.Cache)), None)


def _real_tokens(kwargs: Any) -> Any:
    """Only a mask of two axes marks padding. Any other may hide a token now, and show it later."""
    mask = kwargs.get("attention_mask")
    is_plain = type(mask) is torch.Tensor and mask.ndim == 2 and mask.is_cpu
    return mask != 0 if is_plain else None


def _before_forward(module: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        cache = _cache_among((*args, *kwargs.values()))
        if isinstance(cache, _cache.Cache):
            cache._real = _real_tokens(kwargs)
            _refuse_dropped_padding(cache)
            is_accelerated = "_pysoftmax_precision" in vars(module)  # so `_after_forward` ends it
            cache._in_plain_call = is_accelerated and is_plain_inference()


def _refuse_dropped_padding(cache: Any) -> None:
    """Before any layer has changed, and also for layers that our attention no longer reads."""
    for held in map(_cache_layers.held_positions, () if cache._real is None else cache.layers):
        if held is not None:
            shown = cache._real[:, : held.shape[1]]
            if shown.shape == held.shape and (shown > held).any():
                raise _padding.DroppedPaddingError
            return


def _after_forward(module: Any, args: Any, kwargs: Any, output: Any) -> None:
    if torch.compiler.is_compiling():
        return
    cache = _cache_among((*args, *kwargs.values()))
    if cache is None and isinstance(output, dict | tuple):
        cache = _cache_among(output.values() if isinstance(output, dict) else output)
    elif cache is not None and not vars(cache).pop(_IS_DEFAULT, False):
        vars(cache).pop("_in_plain_call", None)
        if any(vars(layer).pop("was_read", False) for layer in getattr(cache, "layers", ())):
            left_to_stock("a cache whose keys or values were read as tensors")
        return
    real = _real_tokens(kwargs)
    if type(cache) is transformers.EncoderDecoderCache:
        _convert_to_paged(
            cache.cross_attention_cache, module._pysoftmax_precision, None, is_cross=True
        )
        cache, real = cache.self_attention_cache, None  # The mask may be the encoder's.
    _convert_to_paged(cache, module._pysoftmax_precision, real)


def _convert_to_paged(cache: Any, precision: Any, real: Any, is_cross: bool = False) -> None:
    if type(cache) is not transformers.DynamicCache:
        return
    layers = [_cache_layers.convert_to_paged(layer, precision, is_cross) for layer in cache.layers]
    for layer in layers:
        if isinstance(layer, _cache_layers.FullLayer):
            cache.__class__, cache._dtype = _cache.Cache, precision
            store, shape = layer.store, getattr(real, "shape", None)
            if store.waiting and shape == (len(store.waiting[0]), layer.get_seq_length()):
                store.mark_padding(real[:, -store.length :])
            if not getattr(layer, "record_past", False):
                store.trim_to_window()
