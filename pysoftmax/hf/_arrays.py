"""Attention on a layer's tensors, with the result laid out as models want it: (B, L, H, Dv)."""

from typing import Any

import torch

from pysoftmax.torch import _kernel

DEFAULT_PRECISION = _kernel.OWN_PRECISION | {torch.float32: "int16"}


def empty_output(q: Any, k: Any, v: Any, *_: Any) -> Any:
    return q.new_empty(torch.sym_max(q.shape[0], k.shape[0]), q.shape[2], q.shape[1], v.shape[3])


def attend(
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
) -> Any:
    batch, heads, queries, _ = q.shape
    output = q.new_empty(max(batch, k.shape[0]), queries, heads, v.shape[3])
    scores = {"sinks": _kernel.detached(sinks), "scale": scale, "softcap": softcap}
    out = output.transpose(1, 2)
    _kernel.attend(
        q, k, v, mask, **scores, causal=causal, q_offset=q_offset, precision=precision, out=out
    )
    return output


torch.library.custom_op(
    "pysoftmax::attention",
    attend,
    mutates_args=(),
    device_types="cpu",
    schema="(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, float? scale, "
    'float? softcap, bool causal, int? q_offset=None, str precision="float32") -> Tensor',
).register_fake(empty_output)


def attend_requests(
    module: Any, q: Any, k: Any, v: Any, kwargs: Any, sinks: Any, precision: str
) -> Any:
    """Continuous batching lays its requests end to end. Their lengths replace its mask."""
    window = getattr(module.config, "sliding_window", None)
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds[module.layer_idx] == "sliding_attention" if kinds else window is not None
    output = empty_output(q, k, v)
    _kernel.attend(
        q[0],
        k[0],
        v[0],
        None,
        q_lengths=kwargs["cu_seq_lens_q"].diff(),
        kv_lengths=kwargs["cu_seq_lens_k"].diff(),
        causal=True,
        window=(window - 1, 0) if slides and window else None,
        scale=kwargs.get("scaling"),
        sinks=_kernel.detached(sinks),
        precision=precision,
        out=output[0].transpose(0, 1),
    )
    return output
