"""The attention function that transformers' layers call."""

from typing import Any

import torch
import transformers

from pysoftmax.hf import _cache, _models, _operators, _weights

# Each changes the result in a way that the mask does not show.
_UNSUPPORTED = ("block_indices", "cache", "head_mask", "indices")


def register() -> None:
    """Make "pysoftmax" available to ``set_attn_implementation`` and ``attn_implementation=``.

    Examples
    --------
    >>> pysoftmax.hf.register()
    >>> model.set_attn_implementation("pysoftmax")
    """
    _models.watch_models()
    transformers.AttentionInterface.register(_models.NAME, _attention)
    # Without a mask function of the same name, transformers silently drops padding.
    transformers.AttentionMaskInterface.register(_models.NAME, _models.make_mask)


def _with_bias(mask: Any, bias: Any) -> Any:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _check(module: Any, dropout: float, sinks: Any, extra: dict[str, Any]) -> None:
    if dropout:
        raise ValueError(
            f"pysoftmax attention has no dropout, but {type(module).__name__} asks for {dropout}; "
            "call model.eval()"
        )
    unsupported = [name for name in _UNSUPPORTED if extra.get(name) is not None]
    if sinks is not None and sinks.ndim > 1:
        unsupported.append("sinks for each token")
    if unsupported:
        raise ValueError(
            f"pysoftmax attention does not support the {unsupported[0]} that "
            f'{type(module).__name__} passes; use attn_implementation="eager" for this model'
        )


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **extra: Any,
) -> tuple[Any, Any]:
    sinks = extra.get("s_aux", extra.get("sinks"))
    _check(module, dropout, sinks, extra)
    if stored := isinstance(key, _cache.Stored) or isinstance(value, _cache.Stored):
        _cache.check(module, query, key, value, attention_mask)
    config = getattr(module, "config", None)
    causal = attention_mask is None and _models.follows_sdpa(config)
    causal = causal and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    mask = _with_bias(attention_mask, extra.get("position_bias"))
    if mask is not None and mask.shape[-1] > key.shape[2]:
        mask = mask[..., : key.shape[2]]
    options = mask, sinks, scaling, extra.get("softcap") or None, causal

    # The dispatcher costs as much as a short decode, so only a traced call goes through it.
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    operators = torch.ops.pysoftmax if traced else _operators
    if not traced and torch.is_grad_enabled():
        inputs = query, key, value, mask, sinks
        if any(isinstance(tensor, torch.Tensor) and tensor.requires_grad for tensor in inputs):
            raise TypeError(_operators.NO_GRADIENTS)
    with_weights = _weights.are_wanted(extra)
    if stored:
        keywords = _operators.keywords(*options)
        result: tuple[Any, Any] = _cache.attend(query, key, value, keywords, with_weights)
        return result
    weights = operators.attention_weights(query, key, *options) if with_weights else None
    return operators.attention(query, key, value, *options), weights
