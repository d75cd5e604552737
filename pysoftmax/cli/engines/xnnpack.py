"""XNNPACK's softmax along the last axis, which LiteRT runs for a model of that one operator."""

import flatbuffers
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema

import pysoftmax as ps
from pysoftmax._types import Array
from pysoftmax.cli.race import Contender


def softmax(x: Array) -> Contender:
    """It works in its own buffers, so a call copies and allocates nothing."""
    model, graph = schema.ModelT(), schema.SubGraphT()
    code, node = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.SOFTMAX
    node.builtinOptionsType = schema.BuiltinOptions.SoftmaxOptions
    node.builtinOptions = schema.SoftmaxOptionsT()
    node.builtinOptions.beta = 1.0
    node.inputs, node.outputs = graph.inputs, graph.outputs = [0], [1]
    graph.operators, graph.tensors = [node], [schema.TensorT(), schema.TensorT()]
    for tensor in graph.tensors:
        tensor.shape = list(x.shape)
    model.version, model.buffers = 3, [schema.BufferT()]
    model.subgraphs, model.operatorCodes = [graph], [code]

    packed = flatbuffers.Builder()
    packed.Finish(model.Pack(packed), b"TFL3")
    runner = interpreter.Interpreter(
        model_content=bytes(packed.Output()), num_threads=ps.get_num_threads()
    )
    runner.allocate_tensors()
    runner.set_tensor(0, x)
    runner.invoke()
    return Contender(runner.invoke, runner.get_tensor(1))
