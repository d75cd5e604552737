"""The calls of the other libraries in a benchmark. Each library takes part if it is installed."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np

import pysoftmax as ps
from pysoftmax._types import Array
from pysoftmax.cli import plain_numpy

Call: TypeAlias = Callable[[], Any]


def _has_onnx() -> bool:
    return bool(find_spec("onnxruntime") and find_spec("onnx"))


def _torch() -> Any:
    import torch

    torch.set_num_threads(ps.get_num_threads())
    return torch


def _onnx_call(operator: str, inputs: list[Array], **attributes: int) -> Call:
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
    return lambda: session.run(None, feed)[0]


def softmax_family(name: str, x: Array, axis: int, reuse_output: bool) -> dict[str, Call]:
    calls: dict[str, Call] = {"NumPy": partial(getattr(plain_numpy, name), x, axis)}
    if x.itemsize == 2:  # NumPy is slow and imprecise in float16
        calls["NumPy"] = lambda: getattr(plain_numpy, name)(x.astype(np.float32), axis)
    elif find_spec("scipy"):
        import scipy.special

        calls["SciPy"] = partial(getattr(scipy.special, name), x, axis)
    if find_spec("torch"):
        tensor = _torch().from_numpy(x)
        out = {"out": tensor.clone()} if reuse_output else {}
        calls["PyTorch"] = partial(getattr(_torch(), name), tensor, axis, **out)
    if _has_onnx() and name != "logsumexp":
        calls["ONNX Runtime"] = _onnx_call(name.title().replace("_", ""), [x], axis=axis)
    return calls


def attention(q: Array, k: Array, v: Array, causal: bool) -> dict[str, Call]:
    """The peers get a float32 cache, on which they are fastest."""
    k, v = k.astype(np.float32, copy=False), v.astype(np.float32, copy=False)
    calls: dict[str, Call] = {"NumPy": partial(plain_numpy.attention, q, k, v, causal)}
    queries, keys = q.shape[1], k.shape[1]
    square = causal and queries == keys
    needs_mask = causal and 1 < queries < keys
    arrays = [q[None], k[None], v[None]]
    if needs_mask:
        arrays.append(np.tri(queries, keys, keys - queries, np.bool_))
    if find_spec("torch"):
        calls["PyTorch"] = partial(
            _torch().nn.functional.scaled_dot_product_attention,
            *map(_torch().from_numpy, arrays),
            is_causal=square,
            enable_gqa=len(q) != len(k),
        )
    if _has_onnx():
        calls["ONNX Runtime"] = _onnx_call("Attention", arrays, is_causal=int(square))
    return calls


def softmax_engines(name: str, x: Array, axis: int) -> dict[str, tuple[Call, Array]]:
    """XNNPACK is handed no array, so it would be flattered on a tiny one."""
    suits = name == "softmax" and axis in (-1, x.ndim - 1) and x.dtype == np.float32
    if not (suits and x.flags.c_contiguous and x.size > 1000 and find_spec("ai_edge_litert")):
        return {}
    from pysoftmax.cli.engines import xnnpack

    return {"XNNPACK": xnnpack.softmax(x)}


def sampling_engines(x: Array, **settings: Any) -> dict[str, tuple[Call, Array]]:
    if not find_spec("llama_cpp"):
        return {}
    from pysoftmax.cli.engines import llama_sampler

    return {"llama.cpp": llama_sampler.sampling(x, **settings)}


def cache_engines(
    q: Array, k: Array, v: Array, dtype: str, layers: int
) -> dict[str, tuple[list[Call], Array]]:
    """Each with its cache type of the same width."""
    made = {}
    if find_spec("llama_cpp") and (dtype != "int8" or q.shape[-1] % 32 == 0):
        from pysoftmax.cli.engines import ggml

        kind = {"float32": "f32", "int16": "f16", "int8": "q8_0"}[dtype]
        made[f"llama.cpp {kind}"] = ggml.attention(q, k, v, layers, kind, False)
        made[f"llama.cpp flash {kind}"] = ggml.attention(q, k, v, layers, kind, True)
    if find_spec("openvino") and q.shape[-1] % 16 == 0:
        # Its converter, which comes with the import, would report to Intel.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        from pysoftmax.cli.engines import openvino

        kind = {"float32": "f32", "int16": "f16", "int8": "u8"}[dtype]
        made[f"OpenVINO {kind}"] = openvino.attention(q, k, v, layers, kind)
    return made
