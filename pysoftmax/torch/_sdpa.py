"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

from typing import Any

import torch

from pysoftmax.torch import _kernel

# Bound now, so that a program may put our function in its place.
_pytorchs = torch.nn.functional.scaled_dot_product_attention


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str = "float32",
) -> Any:
    """Return what PyTorch's function of this name does, on PyTorch's threads.

    For gradients, dropout, float64, autocast or another device, it calls PyTorch's function. Under
    ``torch.compile`` it is one operator, and does not break the graph.

    Parameters
    ----------
    query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        As for ``torch.nn.functional.scaled_dot_product_attention``. With `is_causal`, the first
        query sees only the first key.
    precision : {"float32", "int16", "int8"}
        As for `attention`.

    Returns
    -------
    Tensor, shape (..., H, L, Dv)
        It has the type of `query`.

    Examples
    --------
    >>> zeros, values = torch.zeros(3, 4), torch.tensor([[3.0], [6.0], [9.0]])
    >>> pysoftmax.torch.scaled_dot_product_attention(zeros, zeros, values, is_causal=True).ravel()
    tensor([3.0000, 4.5000, 6.0000])
    """
    _kernel.check_precision(precision)
    if not dropout_p and _is_ours(query, key, value, attn_mask, is_causal, enable_gqa):
        arguments = query, key, value, attn_mask, None, scale, None, is_causal, 0, precision
        if not torch.compiler.is_compiling():
            try:
                return _kernel.attention(*arguments, _empty_output(query, value))
            except _kernel.REFUSALS:
                pass  # PyTorch broadcasts in more ways, and else has its own words for the error.
        elif query.ndim == 4 and query.shape[0] == key.shape[0]:
            output = torch.ops.pysoftmax.attention(*arguments).transpose(1, 2)
            return output.contiguous() if query.is_contiguous() else output
    return _pytorchs(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _is_ours(q: Any, k: Any, v: Any, mask: Any, causal: bool, grouped: bool) -> bool:
    """C would also take some arguments that PyTorch refuses, or gives another meaning."""
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested:
            return False
    if _kernel.obstacle(*tensors) or _kernel.is_exported() or torch.is_autocast_enabled("cpu"):
        return False
    if mask is not None and (
        causal or mask.ndim < 2 or mask.dtype not in (torch.bool, torch.float32, q.dtype)
    ):
        return False
    if not (q.dtype == k.dtype == v.dtype and q.ndim == k.ndim == v.ndim >= 2):
        return False
    if q.ndim == 2:
        return not grouped
    heads, kv_heads = q.shape[-3], k.shape[-3]
    shared_evenly = kv_heads in (1, heads) or (grouped and kv_heads and not heads % kv_heads)
    return bool(shared_evenly and k.shape[:-1] == v.shape[:-1])


def _empty_output(q: Any, v: Any) -> Any:
    """It is laid out as the queries are, like PyTorch's, so that the same views of it work."""
    size = v.shape[-1]
    return torch.empty_like(q) if q.shape[-1] == size else q.new_empty(*q.shape[:-1], size)
