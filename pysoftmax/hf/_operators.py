"""Attention on tensors, also as PyTorch operators, which is how a traced graph can hold it."""

from typing import Any

import torch

import pysoftmax as ps
from pysoftmax.hf._threads import on_torch_threads

_SCHEMA = (
    "(Tensor q, Tensor k, {}Tensor? mask, Tensor? sinks, float? scale, float? softcap, "
    "bool causal) -> Tensor"
)
NO_GRADIENTS = (
    "pysoftmax attention has no gradients, so it can't be used for training; "
    "run the model under torch.no_grad() or torch.inference_mode()"
)


def keywords(mask: Any, sinks: Any, scale: Any, softcap: Any, causal: bool) -> dict[str, Any]:
    tensors = {"mask": detached(mask), "sinks": detached(sinks)}
    return tensors | {"scale": scale, "softcap": softcap, "causal": causal}


def detached(tensor: Any) -> Any:
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _empty_output(q: Any, k: Any, v: Any, *_: Any) -> Any:
    return q.new_empty(torch.sym_max(q.shape[0], k.shape[0]), q.shape[2], q.shape[1], v.shape[3])


def _empty_weights(q: Any, k: Any, *_: Any) -> Any:
    return q.new_empty(torch.sym_max(q.shape[0], k.shape[0]), *q.shape[1:3], k.shape[2])


def attention(q: Any, k: Any, v: Any, *options: Any) -> Any:
    """The output is (B, L, H, Dv), as transformers wants it."""
    if q.dtype == torch.float64:
        return attention(q.float(), k, v, *options).double()
    output = q.new_empty(max(q.shape[0], k.shape[0]), q.shape[2], q.shape[1], v.shape[3])
    on_torch_threads(
        ps.attention, *map(detached, (q, k, v)), out=output.transpose(1, 2), **keywords(*options)
    )
    return output


def attention_weights(q: Any, k: Any, *options: Any) -> Any:
    weights = on_torch_threads(ps.attention_weights, detached(q), detached(k), **keywords(*options))
    return torch.from_numpy(weights).to(q.dtype)


def _refuse_backward(*_: Any) -> None:
    raise TypeError(NO_GRADIENTS)


for _function, _values, _fake in (
    (attention, "Tensor v, ", _empty_output),
    (attention_weights, "", _empty_weights),
):
    _operator = torch.library.custom_op(
        f"pysoftmax::{_function.__name__}",
        _function,
        mutates_args=(),
        device_types="cpu",
        schema=_SCHEMA.format(_values),
    )
    _operator.register_fake(_fake)
    _operator.register_autograd(_refuse_backward)
