"""Our attention on tensors, and which tensors it takes.

It takes plain CPU tensors: straight to C in eager mode, and through an operator where a compiler or
a function mode is watching. All else is PyTorch's, whatever new kind of tensor or tracer it may be.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from pysoftmax._boundary import native
from pysoftmax._boundary.convert import dtype_name
from pysoftmax.torch._threads import on_torch_threads

PRECISIONS = (None, "float32", "int16", "int8", "bfloat16")
# The precision that is about as exact as each type's own numbers.
OWN_PRECISION = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "int16"}
# What C raises for shapes that don't fit, and for tensors whose memory it can't read.
REFUSALS = (TypeError, ValueError, RuntimeError, BufferError)

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
_Key, _Keys = torch._C.DispatchKey, torch._C.DispatchKeySet
# Each dispatch mode, transform and tracer adds a key of its own to the thread's.
_EAGER_KEYS = (_Keys(_Key.BackendSelect) | _Keys(_Key.ADInplaceOrView)).raw_repr()


def precision_name(precision: Any) -> str | None:
    name = precision if precision is None else dtype_name(precision, "precision")
    if name not in PRECISIONS:
        raise ValueError(f"precision must be one of {list(PRECISIONS)}, not {name!r}")
    return name


def records_gradients(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_in_autograd_function() -> bool:
    """Checkpointing and compiled training run their forward pass there, with gradients off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _has_mode() -> bool:
    return bool(torch._C._dispatch_tls_local_include_set().raw_repr() & ~_EAGER_KEYS)


def is_plain_inference() -> bool:
    return not (torch.is_grad_enabled() or _has_mode())


def why_unsupported(q: Any, *others: Any) -> str | None:
    """What keeps these tensors from our kernels, if anything. Any but `q` may be None."""
    if torch.compiler.is_compiling():
        if torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active():
            return "an export or a transform"
    elif _has_mode():
        return "a tracer, a transform or a dispatch mode"
    elif is_in_autograd_function():
        return "gradients that are checkpointed"
    for x in (q, *others):
        if x is not None and (type(x) not in _PLAIN_TYPES or x.is_nested):
            return "a kind of tensor other than the plain one"
    if not q.is_cpu:
        return "a device other than the CPU"
    if q.dtype not in OWN_PRECISION:
        return "a type other than float32, bfloat16 or float16"
    if records_gradients(q, *others) or forward_ad._current_level >= 0:
        return "gradients (to record none, call the model under torch.no_grad())"
    return None


def needs_operator() -> bool:
    """The dispatcher costs as much as a short decode, so only a watched call goes through it."""
    return bool(torch.compiler.is_compiling() or torch._C._is_torch_function_mode_enabled())


def detached(tensor: Any) -> Any:
    """A parameter requires gradients even under `no_grad`, and C refuses such a tensor."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def attend(q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
    """`pysoftmax.attention`, on PyTorch's threads."""
    q, k, v, mask = map(detached, (q, k, v, mask))
    return on_torch_threads("attention", native.attention, q=q, k=k, v=v, mask=mask, **options)
