"""The calls of the other libraries in a benchmark. Each library takes part if it is installed."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import pysoftmax as ps
from pysoftmax._types import Array
from pysoftmax.cli import plain_numpy
from pysoftmax.cli.race import Contender, Entries, by_own_result


def _has_onnx() -> bool:
    return bool(find_spec("onnxruntime") and find_spec("onnx"))


def _torch() -> Any:
    import torch

    torch.set_num_threads(ps.get_num_threads())
    return torch


def _onnx(operator: str, inputs: list[Array], **attributes: int) -> Contender:
    import onnxruntime
    from onnx import helper

    feed = {f"input{i}": array for i, array in enumerate(inputs)}
    kind = helper.np_dtype_to_tensor_dtype
    graph = helper.make_graph(
        [helper.make_node(operator, list(feed), ["output"], **attributes)],
        operator,
        [helper.make_tensor_value_info(name, kind(a.dtype), a.shape) for name, a in feed.items()],
        [helper.make_tensor_value_info("output", kind(inputs[0].dtype), None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = ps.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return by_own_result(lambda: session.run(None, feed)[0])


def _engine(module: str, function: str, *arguments: Any, **settings: Any) -> Contender:
    engine = import_module(f"pysoftmax.cli.engines.{module}")
    contender: Contender = getattr(engine, function)(*arguments, **settings)
    return contender


def softmax_family(name: str, x: Array, axis: int, reuse_output: bool) -> Entries:
    half = x.itemsize == 2

    def with_numpy() -> Contender:
        function = getattr(plain_numpy, name)
        if half:  # NumPy is slow and imprecise in float16
            return by_own_result(lambda: function(x.astype(np.float32), axis))
        return by_own_result(partial(function, x, axis))

    def with_scipy() -> Contender:
        return by_own_result(partial(getattr(import_module("scipy.special"), name), x, axis))

    def with_torch() -> Contender:
        tensor = _torch().from_numpy(x)
        out = {"out": tensor.clone()} if reuse_output else {}
        return by_own_result(partial(getattr(_torch(), name), tensor, axis, **out))

    entries: Entries = {"NumPy": with_numpy}
    if find_spec("scipy") and not half:
        entries["SciPy"] = with_scipy
    if find_spec("torch"):
        entries["PyTorch"] = with_torch
    if _has_onnx() and name != "logsumexp":
        entries["ONNX Runtime"] = partial(_onnx, name.title().replace("_", ""), [x], axis=axis)
    # XNNPACK is handed no array, so it would be flattered on a tiny one.
    takes_it = name == "softmax" and axis in (-1, x.ndim - 1) and x.dtype == np.float32
    if takes_it and x.flags.c_contiguous and x.size > 1000 and find_spec("ai_edge_litert"):
        entries["XNNPACK"] = partial(_engine, "xnnpack", "softmax", x)
    return entries


def entropies(name: str, arrays: list[Array]) -> Entries:
    """For the entropy of one array of logits, or the KL divergence of two."""

    def with_scipy() -> Contender:
        softmax, stats = import_module("scipy.special").softmax, import_module("scipy.stats")
        return by_own_result(lambda: stats.entropy(*(softmax(x, -1) for x in arrays), axis=-1))

    def with_torch() -> Contender:
        tensors = [_torch().from_numpy(x) for x in arrays]

        def call() -> Any:
            logs, *other = (x.log_softmax(-1) for x in tensors)
            return (logs.exp() * (logs - other[0] if other else -logs)).sum(-1)

        return by_own_result(call)

    entries: Entries = {
        "NumPy": partial(by_own_result, partial(getattr(plain_numpy, name), *arrays))
    }
    others = {"SciPy": ("scipy", with_scipy), "PyTorch": ("torch", with_torch)}
    return entries | {peer: entry for peer, (module, entry) in others.items() if find_spec(module)}


def attention(q: Array, k: Array, v: Array, causal: bool, narrow: bool = False) -> Entries:
    """The peers get float32 K and V. With `narrow`, PyTorch also takes part in bfloat16."""
    k, v = k.astype(np.float32, copy=False), v.astype(np.float32, copy=False)
    queries, keys = q.shape[1], k.shape[1]
    square = causal and queries == keys
    needs_mask = causal and 1 < queries < keys
    arrays = [q[None], k[None], v[None]]
    if needs_mask:
        arrays.append(np.tri(queries, keys, keys - queries, np.bool_))

    def with_torch(dtype: str) -> Contender:
        torch = _torch()
        tensors = [torch.from_numpy(x) for x in arrays]
        tensors[:3] = (x.to(getattr(torch, dtype)) for x in tensors[:3])
        attend = torch.nn.functional.scaled_dot_product_attention
        call = partial(attend, *tensors, is_causal=square, enable_gqa=len(q) != len(k))
        return Contender(call, call().float().numpy())

    entries: Entries = {
        "NumPy": lambda: by_own_result(partial(plain_numpy.attention, q, k, v, causal))
    }
    if find_spec("torch"):
        entries["PyTorch"] = partial(with_torch, "float32")
        if narrow:
            entries["PyTorch bfloat16"] = partial(with_torch, "bfloat16")
    if _has_onnx():
        entries["ONNX Runtime"] = partial(_onnx, "Attention", arrays, is_causal=int(square))
    return entries


def sampling_engines(x: Array, **settings: Any) -> Entries:
    """Their results are the probabilities of the tokens that they keep."""
    if not find_spec("llama_cpp"):
        return {}
    return {"llama.cpp": partial(_engine, "llama_sampler", "sampling", x, **settings)}


def cache_engines(q: Array, k: Array, v: Array, dtype: str, layers: int) -> Entries:
    """Each with its cache type of the same width, and beside the integers also in bfloat16."""
    entries: Entries = {}
    if find_spec("llama_cpp") and (dtype != "int8" or q.shape[-1] % 32 == 0):
        kind = {"float32": "f32", "int8": "q8_0"}.get(dtype, "f16")
        ggml = partial(_engine, "ggml", "attention", q, k, v, layers, kind)
        entries[f"llama.cpp {kind}"] = partial(ggml, flash=False)
        entries[f"llama.cpp flash {kind}"] = partial(ggml, flash=True)
    if find_spec("openvino") and q.shape[-1] % 16 == 0:
        kinds = {"float32": ["f32"], "int8": ["u8", "bf16"]}.get(dtype, ["f16", "bf16"])
        for kind in kinds:
            entries[f"OpenVINO {kind}"] = partial(
                _engine, "openvino", "attention", q, k, v, layers, kind
            )
    return entries
