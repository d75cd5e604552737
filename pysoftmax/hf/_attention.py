"""The attention function that transformers' layers call.

It stands in for one of three, whose masks it gets: "sdpa" or "eager" after `accelerate`, and
"pysoftmax" after `register`, which has eager attention's results and either kind of mask.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pysoftmax.hf import _layer_code, _models, _weights
from pysoftmax.hf._log import left_to_stock
from pysoftmax.hf._stand_in import StandIn
from pysoftmax.torch import _kernel

# Each changes the result in a way that the mask does not show.
_UNSUPPORTED = frozenset({"block_indices", "cache", "head_mask", "indices"})
_MASKS = {"sdpa": sdpa_mask, "eager": eager_mask, _models.NAME: _models.make_mask}


def register() -> None:
    """Make "pysoftmax" available to ``set_attn_implementation`` and ``attn_implementation=``.

    Examples
    --------
    >>> pysoftmax.hf.register()
    >>> model.set_attn_implementation("pysoftmax")
    """
    _models.watch_models()
    _register(_models.NAME, _models.NAME, "float32")


def name_for(stock: str, precision: str) -> str:
    return f"pysoftmax_{precision}_for_{stock}"


def _register(name: str, stock: str, precision: str) -> None:
    transformers.AttentionInterface.register(name, _standing_in_for(stock, precision))
    # Without a mask function of the same name, transformers silently drops padding.
    transformers.AttentionMaskInterface.register(name, _MASKS[stock])


def _standing_in_for(stock: str, precision: str) -> Callable[..., Any]:
    def attention(
        module: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if args:
            reason = "arguments without names"
        elif stock != "sdpa" and _weights.are_wanted(kwargs):
            reason = "output_attentions"
        else:
            result = _attend(stock, precision, module, query, key, value, attention_mask, kwargs)
            if not isinstance(result, str):
                return result, None
            reason = result
        left_to_stock(f"attention with {reason}")
        key, value = (x.tensor(None) if type(x) is StandIn else x for x in (key, value))
        function = _stock_function(stock, module)
        if stock == _models.NAME:
            _refuse_what_is_lost(function, module, kwargs)
            attention_mask = _as_eager_mask(module, query, key, attention_mask, kwargs)
        return function(module, query, key, value, attention_mask, *args, **kwargs)

    return attention


def _attend(
    stock: str, precision: str, module: Any, q: Any, k: Any, v: Any, mask: Any, kwargs: Any
) -> Any:
    """Return the output, or else the words for what keeps the call from our kernels."""
    sinks, softcap = kwargs.get("s_aux", kwargs.get("sinks")), kwargs.get("softcap") or None
    if reason := _unsupported_option(stock, sinks, softcap, kwargs):
        return reason
    causal = mask is None and q.shape[2] > 1 and _is_causal(stock, module, kwargs)
    # SDPA lines the first query up with the first key, and our cache the last with the last.
    q_offset = 0 if causal and stock == "sdpa" else None
    if (bias := kwargs.get("position_bias")) is not None:
        mask = _with_bias(mask, bias)
    options = sinks, kwargs.get("scaling"), softcap, causal

    store = None
    if type(k) is StandIn or type(v) is StandIn:
        if _are_one_store(k, v) and (q_offset is None or q.shape[2] == k.store.length):
            store = k.store
        else:
            k, v = (x.tensor() if type(x) is StandIn else x for x in (k, v))
    exported = _kernel.is_exported()
    if exported and stock != _models.NAME:
        return "a graph that is being exported"
    inputs = store.waiting if store else (k, v)
    if not exported and (reason := _kernel.obstacle(q, *inputs, mask, sinks)):
        return reason

    if stock != "sdpa" and mask is not None and not store:
        mask = mask[..., : k.shape[-2]]
    # The dispatcher costs as much as a short decode, so only a traced call goes through it.
    if exported or torch.compiler.is_compiling():
        return torch.ops.pysoftmax.attention(q, k, v, mask, *options, q_offset, precision)
    try:
        if store:
            return store.attend(q, mask, *options)
        return _kernel.attention(q, k, v, mask, *options, q_offset, precision)
    except (*_kernel.REFUSALS, IndexError):
        return "tensors of an unusual shape or kind"


def _unsupported_option(stock: str, sinks: Any, softcap: Any, kwargs: Any) -> str | None:
    if kwargs.get("dropout"):
        return "dropout"
    if stock == "sdpa" and (softcap or sinks is not None):
        return "a softcap or sinks, which SDPA does not apply"
    if sinks is not None and sinks.ndim > 1:
        return "sinks for each token"
    for name in kwargs:
        if name in _UNSUPPORTED and kwargs[name] is not None:
            return str(name)
    return None


def _are_one_store(k: Any, v: Any) -> bool:
    both = type(k) is type(v) and k.store is v.store and (k.side, v.side) == (0, 1)
    return both and "store" in vars(k.layer)  # It has not been handed back.


def _is_causal(stock: str, module: Any, kwargs: Any) -> bool:
    """What a missing mask means."""
    if stock == "eager":
        return False
    if stock == _models.NAME and not _models.follows_sdpa(getattr(module, "config", None)):
        return False
    stated = kwargs.get("is_causal")
    return bool(getattr(module, "is_causal", True) if stated is None else stated)


def _with_bias(mask: Any, bias: Any) -> Any:
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return torch.where(mask, bias, torch.finfo(bias.dtype).min)
    return bias + mask


def _stock_function(stock: str, module: Any) -> Any:
    eager = None if stock == "sdpa" else _layer_code.eager_function(type(module))
    return ALL_ATTENTION_FUNCTIONS["sdpa"] if eager is None else eager


def _refuse_what_is_lost(function: Any, module: Any, kwargs: Any) -> None:
    """A model that sees the name "pysoftmax" may pass what it would have put in a stock mask."""
    for name in kwargs:
        passed = name in _UNSUPPORTED and kwargs[name] is not None
        if passed and name not in inspect.signature(function).parameters:
            raise ValueError(
                f'the "pysoftmax" attention does not support the {name} that '
                f"{type(module).__name__} passes; use pysoftmax.hf.accelerate for this model"
            )


def _as_eager_mask(module: Any, q: Any, k: Any, mask: Any, kwargs: Any) -> Any:
    queries, keys = q.shape[2], k.shape[2]
    if mask is None and _is_causal(_models.NAME, module, kwargs):
        mask = q.new_ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
    is_boolean = mask is not None and mask.dtype == torch.bool
    return _with_bias(mask, q.new_zeros(())) if is_boolean else mask


# At import, since unpickling an accelerated model calls nothing else of ours.
for _stock in _MASKS:
    for _precision in _kernel.PRECISIONS:
        _register(name_for(_stock, _precision), _stock, _precision)
