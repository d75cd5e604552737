"""OpenVINO's PagedAttention. Its own pass makes that of a layer that keeps its past as state."""

import functools
from typing import Any

import numpy as np
import openvino as ov
from openvino import _offline_transformations, opset13
from openvino.op import util

import pysoftmax as ps
from pysoftmax._types import Array
from pysoftmax.cli.race import Contender, in_turn

_PAGE_TOKENS = 32


def _paged_layer(heads: int, kv_heads: int, dim: int) -> Any:
    op = opset13
    declared: dict[str, Any] = {
        "q": ([-1, -1, heads, dim], "f4"),
        "key": ([-1, -1, kv_heads, dim], "f4"),
        "value": ([-1, -1, kv_heads, dim], "f4"),
        "beam_idx": ([-1], "i4"),
    } | dict.fromkeys(["input_ids", "position_ids", "attention_mask"], ([-1, -1], "i8"))
    given = {
        n: op.parameter(shape, np.dtype(kind), name=n) for n, (shape, kind) in declared.items()
    }
    for name, node in given.items():
        node.output(0).set_names({name})
    swap, stores = np.array([0, 2, 1, 3]), []

    def with_past(name: str) -> Any:
        info = util.VariableInfo()
        info.variable_id, info.data_type = f"past_key_values.0.{name}", ov.Type.f32
        info.data_shape = ov.PartialShape([-1, kv_heads, -1, dim])
        state, rows = util.Variable(info), op.gather(op.shape_of(given["input_ids"]), [0], 0)
        no_tokens = op.concat([rows, op.constant(np.array([kv_heads, 0, dim]))], 0)
        past = op.read_value(op.broadcast(np.float32(0), no_tokens), state)
        both = op.concat(
            [op.gather(past, given["beam_idx"], 0), op.transpose(given[name], swap)], 2
        )
        stores.append(op.assign(both, state))
        if heads == kv_heads:
            return both
        both = op.unsqueeze(both, 2)
        repeated = op.multiply(op.shape_of(both), np.array([1, 1, heads // kv_heads, 1, 1]))
        both = op.broadcast(both, repeated, broadcast_spec="BIDIRECTIONAL")
        return op.reshape(both, [0, heads, -1, dim], True)

    operands = op.transpose(given["q"], swap), with_past("key"), with_past("value")
    mask = op.unsqueeze(op.convert(given["attention_mask"], np.float32), [1, 2])
    output = op.scaled_dot_product_attention(*operands, mask, op.constant(np.float32(dim**-0.5)))
    model = ov.Model([op.result(op.transpose(output, swap))], stores, list(given.values()))
    # Private, but no public call makes a PagedAttention node.
    _offline_transformations.paged_attention_transformation(model)
    return model


def attention(q: Array, k: Array, v: Array, layers: int, kind: str) -> Contender:
    """A call appends the queries' tokens, and attends. With bf16 it also computes in that."""
    (heads, queries, dim), (kv_heads, keys, _) = q.shape, k.shape
    settings = {"INFERENCE_NUM_THREADS": ps.get_num_threads(), "ENABLE_CPU_PINNING": False}
    if kind == "bf16" and "BF16" not in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise NotImplementedError("this CPU has no bfloat16 instructions")
    arithmetic = "bf16" if kind == "bf16" else "f32"
    precisions = {"INFERENCE_PRECISION_HINT": arithmetic, "KV_CACHE_PRECISION": kind}
    model = ov.Core().compile_model(
        _paged_layer(heads, kv_heads, dim), "CPU", settings | precisions
    )
    ports, pages = {port.get_any_name(): port for port in model.inputs}, -(-keys // _PAGE_TOKENS)
    pools = {
        name: ov.Tensor(port.element_type, [pages, *list(port.partial_shape.get_min_shape())[1:]])
        for name, port in ports.items()
        if "_cache" in name
    }

    def request_for(q: Array, first: int, own_pools: dict[str, Any]) -> Any:
        end, request = first + q.shape[1], model.create_infer_request()
        used = -(-end // _PAGE_TOKENS)
        new = {"q": q, "key": k[:, first:end], "value": v[:, first:end]}
        inputs: dict[str, Any] = {name: x.swapaxes(0, 1)[:, None].copy() for name, x in new.items()}
        inputs |= dict.fromkeys(["input_ids", "position_ids"], np.arange(first, end))
        inputs |= {"past_lens": [first], "max_context_len": end, "block_indices": range(used)}
        inputs |= {"subsequence_begins": [0, end - first], "block_indices_begins": [0, used]}
        for name, port in ports.items():
            tensor = own_pools.get(name) or ov.Tensor(
                np.array(inputs[name], port.element_type.to_dtype())
            )
            request.set_tensor(name, tensor)
        request.infer()
        return request

    if past := keys - queries:
        request_for(np.zeros((heads, past, dim), np.float32), 0, pools)
    requests = []
    for _ in range(layers):
        own = {name: ov.Tensor(pool.element_type, pool.shape) for name, pool in pools.items()}
        for name, pool in pools.items():
            pool.copy_to(own[name])
        requests.append(request_for(q, past, own))
    output = requests[0].get_output_tensor().data.reshape(queries, heads, dim).swapaxes(0, 1).copy()
    calls = [functools.partial(request.infer, share_outputs=True) for request in requests]
    return in_turn([Contender(call, output) for call in calls])
