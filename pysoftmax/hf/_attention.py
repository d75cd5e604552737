"""The attention function that transformers' layers call.

It stands in for one of transformers' own, whose masks it gets and whose meanings it keeps. Under
the name "pysoftmax", that one is eager attention, which every model has.
"""

import functools
import inspect
import math
from typing import Any

import torch
import transformers
from transformers.integrations.eager_paged import eager_paged_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pysoftmax.hf import _arrays, _layer_code, _padding, _weights
from pysoftmax.hf._log import left_to_stock
from pysoftmax.hf._tensor_proxy import TensorProxy
from pysoftmax.torch import _kernel

NAME, _PAGED = "pysoftmax", "paged|eager"
MASKS = {"sdpa": sdpa_mask, "eager": eager_mask, NAME: eager_mask, _PAGED: eager_mask}
_STOCK_FUNCTIONS = {"sdpa": sdpa_attention_forward, _PAGED: eager_paged_attention_forward}
# Between a model's matrix products, whose data push our code out of the CPU's caches, a call costs
# some 80 us more than stock's. It gains that back from this many products on: 75 tokens in MiniLM.
_LEAST_PRODUCTS = 2_000_000
# A narrower layer is a toy's, whose point is to try the code that a real model would run.
_LEAST_WIDTH = 128
# Each changes the result in a way that the mask does not show.
_UNSUPPORTED = frozenset({"block_indices", "cache", "head_mask", "indices"})


def name_for(stock: str, precision: str | None) -> str:
    return f"pysoftmax_{precision or 'default'}_for_{stock}"


def register(name: str, stock: str, precision: str | None) -> None:
    transformers.AttentionInterface.register(name, functools.partial(_attention, stock, precision))
    # Without a mask function of the same name, transformers silently drops padding.
    transformers.AttentionMaskInterface.register(name, MASKS[stock])


def _attention(
    stock: str,
    precision: str | None,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    registered = ALL_ATTENTION_FUNCTIONS.get(stock) if stock != NAME else None
    if registered is sdpa_attention_forward and _is_too_short(query, key, value):
        return registered(module, query, key, value, attention_mask, *args, **kwargs)
    if registered is not _STOCK_FUNCTIONS.get(stock):
        reason = f'another function registered as "{stock}"'
    elif args:
        reason = "arguments without names"
    elif stock != "sdpa" and _weights.are_wanted(kwargs):
        reason = "output_attentions"
    else:
        result = _attend(stock, precision, module, query, key, value, attention_mask, kwargs)
        if not isinstance(result, str):
            return result, None
        reason = result
    left_to_stock(f"attention with {reason}")
    key, value = (x.tensor(None) if type(x) is TensorProxy else x for x in (key, value))
    function: Any = registered or _layer_code.eager_function(type(module))
    if stock == NAME:
        function = function or functools.partial(sdpa_attention_forward, is_causal=False)
        _refuse_what_is_lost(function, module, kwargs)
    return function(module, query, key, value, attention_mask, *args, **kwargs)


def _is_too_short(q: Any, k: Any, v: Any) -> bool:
    if type(k) is not torch.Tensor or type(v) is not torch.Tensor or torch.compiler.is_compiling():
        return False
    shape = q.shape
    is_wide = shape[1] * shape[-1] >= _LEAST_WIDTH
    return bool(is_wide and math.prod(shape) * k.shape[-2] < _LEAST_PRODUCTS)


def _attend(
    stock: str, precision: str | None, module: Any, q: Any, k: Any, v: Any, mask: Any, kwargs: Any
) -> Any:
    """Return the output, or else the words for what keeps the call from our kernels."""
    sinks, softcap = kwargs.get("s_aux", kwargs.get("sinks")), kwargs.get("softcap") or None
    if stock == _PAGED:
        sinks, softcap = getattr(module, "sinks", None), None
    if reason := _unsupported_option(stock, sinks, softcap, kwargs):
        return reason
    if stock == "eager" and mask is not None and mask.dtype == torch.bool:
        return "a boolean mask, which eager attention adds as 0 and 1"
    causal = stock == "sdpa" and mask is None and q.shape[2] > 1 and _is_causal(module, kwargs)
    if (bias := kwargs.get("position_bias")) is not None:
        mask = _with_bias(mask, bias)

    store = None
    if type(k) is TensorProxy or type(v) is TensorProxy:
        # SDPA lines the first query up with the first key, and our cache the last with the last.
        if _are_one_store(k, v) and (not causal or q.shape[2] == k.tokens):
            store = k.store
        else:
            k, v = (x.tensor() if type(x) is TensorProxy else x for x in (k, v))
    if stock != "sdpa" and mask is not None:
        mask = mask[..., : k.shape[-2]]
    options = sinks, kwargs.get("scaling"), softcap, causal
    if stock == NAME and not store and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
        return torch.ops.pysoftmax.attention(q, k, v, mask, *options, 0, precision)
    if reason := _kernel.why_unsupported(q, mask, sinks, *(() if store else (k, v))):
        return reason

    if torch.is_autocast_enabled("cpu"):
        narrow = torch.get_autocast_dtype("cpu")
        q, k, v = q.to(narrow), *((k, v) if store else (k.to(narrow), v.to(narrow)))
    precision = precision or _arrays.DEFAULT_PRECISION[q.dtype]
    if not store and _kernel.needs_operator():
        return torch.ops.pysoftmax.attention(q, k, v, mask, *options, 0, precision)
    try:
        if store:
            return store.attend(q, mask, k.tokens, *options)
        if "read_index" in kwargs:
            requests = _arrays.Requests(module, kwargs)
            if requests.are_all_of(mask):
                return requests.attend(q, k, v, *options[:3], precision)
        return _arrays.attend(q, k, v, mask, *options, 0, precision)
    except _padding.DroppedPaddingError:
        raise
    except (*_kernel.REFUSALS, IndexError):
        return "tensors of an unusual shape or kind"


def _unsupported_option(stock: str, sinks: Any, softcap: Any, kwargs: Any) -> str | None:
    if kwargs.get("dropout"):
        return "dropout"
    if stock == "sdpa" and (softcap or sinks is not None):
        return "a softcap or sinks, which SDPA does not apply"
    if sinks is not None and sinks.ndim > 1:
        return "sinks for each token"
    for name in _UNSUPPORTED.intersection(kwargs):
        if kwargs[name] is not None:
            return name
    return None


def _are_one_store(k: Any, v: Any) -> bool:
    both = type(k) is type(v) and k.store is v.store and (k.side, v.side) == (0, 1)
    return both and "store" in vars(k.layer)  # It has not reverted to stock.


def _is_causal(module: Any, kwargs: Any) -> bool:
    stated = kwargs.get("is_causal")
    return bool(getattr(module, "is_causal", True) if stated is None else stated)


def _with_bias(mask: Any, bias: Any) -> Any:
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return torch.where(mask, bias, torch.finfo(bias.dtype).min)
    return bias + mask


def _refuse_what_is_lost(function: Any, module: Any, kwargs: Any) -> None:
    """A model that sees the name "pysoftmax" may pass what it would have put in a stock mask."""
    for name in kwargs:
        passed = name in _UNSUPPORTED and kwargs[name] is not None
        if passed and name not in inspect.signature(function).parameters:
            raise ValueError(
                f'the "pysoftmax" attention does not support the {name} that '
                f"{type(module).__name__} passes; use pysoftmax.hf.accelerate for this model"
            )


# At import, since unpickling an accelerated model calls nothing else of ours.
for _stock in MASKS:
    for _precision in _kernel.PRECISIONS:
        register(name_for(_stock, _precision), _stock, _precision)
