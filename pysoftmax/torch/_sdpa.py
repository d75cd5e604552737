"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import contextlib
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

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
    precision: Any = None,
) -> Any:
    """Return what PyTorch's function of this name does, on PyTorch's threads.

    For gradients, dropout, float64, autocast, tracers or another device, it calls PyTorch's
    function. Under ``torch.compile`` it is one operator, and does not break the graph.

    Parameters
    ----------
    query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        As for ``torch.nn.functional.scaled_dot_product_attention``. With `is_causal`, the first
        query sees only the first key.
    precision : {"float32", "int16", "int8", "bfloat16"}, optional
        As for `attention`. By default it is as exact as the tensors' type: "float32", "bfloat16",
        or "int16" for float16.

    Returns
    -------
    Tensor, shape (..., H, L, Dv)
        It has the type and the strides of PyTorch's result.

    Examples
    --------
    >>> zeros, values = torch.zeros(3, 4), torch.tensor([[3.0], [6.0], [9.0]])
    >>> pysoftmax.torch.scaled_dot_product_attention(zeros, zeros, values, is_causal=True).ravel()
    tensor([3.0000, 4.5000, 6.0000])
    """
    precision = _kernel.precision_name(precision)
    if not (
        dropout_p
        or torch.is_autocast_enabled("cpu")
        or _kernel.why_unsupported(query, key, value, attn_mask)
    ):
        arguments = query, key, value, attn_mask, is_causal, scale, enable_gqa, precision
        if not _kernel.needs_operator():
            return _attend(*arguments)
        is_plain_scale = scale is None or isinstance(scale, float | int)  # NumPy's are traced.
        if is_plain_scale and _may_fuse():
            return torch.ops.pysoftmax.sdpa(*arguments)
    return _pytorchs(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _may_fuse() -> bool:
    return bool(torch.backends.cuda.flash_sdp_enabled())  # It is the CPU's flag too.


# What `torch.compiler.assume_constant_result` does, without the second that its import takes.
vars(_may_fuse)["_dynamo_marked_constant"] = True


def _attend(
    q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any, grouped: bool, precision: Any
) -> Any:
    # PyTorch broadcasts in more ways, and else has its own words for the error.
    with contextlib.suppress(*_kernel.REFUSALS):
        if _means_the_same(q, k, v, mask, causal, grouped):
            # Each of PyTorch's two kernels lays its result out in its own way.
            is_fused = torch._fused_sdp_choice(q, k, v, mask, 0.0, causal, enable_gqa=grouped)
            out = torch.empty_like(q) if is_fused else q.new_empty(*q.shape[:-1], v.shape[-1])
            precision = precision or _kernel.OWN_PRECISION[q.dtype]
            return _kernel.attend(
                q, k, v, mask, causal=causal, q_offset=0, scale=scale, precision=precision, out=out
            )
    return _as_pytorch(q, k, v, mask, causal, scale, grouped, precision)


def _as_pytorch(
    q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any, grouped: bool, precision: Any
) -> Any:
    return _pytorchs(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=grouped)


def _means_the_same(q: Any, k: Any, v: Any, mask: Any, causal: bool, grouped: bool) -> bool:
    """C would also take some arguments that PyTorch refuses, or gives another meaning."""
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


def _operator(*arguments: Any) -> Any:
    """A graph relies on the strides that it was traced with, which were the fused kernel's."""
    if _may_fuse():
        return _attend(*arguments)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return _attend(*arguments)


torch.library.custom_op(
    "pysoftmax::sdpa",
    _operator,
    mutates_args=(),
    device_types="cpu",
    schema="(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool grouped, "
    "str? precision) -> Tensor",
).register_fake(_as_pytorch)
