"""Our attention on tensors: which ones it takes, and the operator that a traced graph holds."""

from typing import Any

import torch
from torch.autograd import forward_ad

from pysoftmax._boundary import native
from pysoftmax.torch._threads import on_torch_threads

PRECISIONS = ("float32", "int16", "int8")
# What C raises for shapes that don't fit, and for tensors whose memory it can't read.
REFUSALS = (TypeError, ValueError, RuntimeError, BufferError)

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def check_precision(precision: Any) -> None:
    if precision not in PRECISIONS:
        error = ValueError if isinstance(precision, str) else TypeError
        raise error(f"precision must be one of {list(PRECISIONS)}, not {precision!r}")


def obstacle(q: Any, *others: Any) -> str | None:
    """What keeps these tensors from our kernels, if anything. Any but `q` may be None."""
    if not q.is_cpu:
        return "a device other than the CPU"
    if q.dtype not in _FLOATS:
        return "a type other than float32, bfloat16 or float16"
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, *others)):
        return "gradients (to record none, call the model under torch.no_grad())"
    if forward_ad._current_level >= 0:
        return "forward-mode gradients"
    return None


def is_exported() -> bool:
    """Whether a graph is being recorded that may have to run without Python."""
    return bool(torch.compiler.is_exporting() or torch.jit.is_tracing())


def detached(tensor: Any) -> Any:
    """A parameter requires gradients even under `no_grad`, and C refuses such a tensor."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _empty_output(q: Any, k: Any, v: Any, *_: Any) -> Any:
    return q.new_empty(torch.sym_max(q.shape[0], k.shape[0]), q.shape[2], q.shape[1], v.shape[3])


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    sinks: Any,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    q_offset: int | None = None,
    precision: str = "float32",
    out: Any = None,
) -> Any:
    """Fill `out`, which is (..., H, L, Dv), or return a new (B, L, H, Dv) as models want it."""
    output = out
    if out is None:
        batch, heads, queries, _ = q.shape
        output = q.new_empty(max(batch, k.shape[0]), queries, heads, v.shape[3])
        out = output.transpose(1, 2)
    on_torch_threads(
        native.attention,
        q=detached(q),
        k=detached(k),
        v=detached(v),
        mask=detached(mask),
        sinks=detached(sinks),
        scale=scale,
        softcap=softcap,
        causal=causal,
        q_offset=q_offset,
        precision=precision,
        out=out,
    )
    return output


torch.library.custom_op(
    "pysoftmax::attention",
    attention,
    mutates_args=(),
    device_types="cpu",
    schema="(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, float? scale, "
    'float? softcap, bool causal, int? q_offset=None, str precision="float32") -> Tensor',
).register_fake(_empty_output)
