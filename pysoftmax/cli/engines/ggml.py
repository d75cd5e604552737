"""llama.cpp's attention, from the library that llama-cpp-python compiles for this CPU."""

import ctypes
import functools
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import pysoftmax as ps
from pysoftmax._types import Array
from pysoftmax.cli.race import Contender, in_turn

_TYPES = {"f32": 0, "f16": 1, "q8_0": 8}
# ggml's functions: the result, then the arguments. p is a pointer, n a count, i an int, f a float.
_PROTOTYPES = {
    "new_tensor_4d": "p pinnnn",
    "get_data": "p p",
    "quantize_chunk": "n ippnnnp",
    "flash_attn_ext": "p pppppfff",
    "mul_mat": "p ppp",
    "soft_max_ext": "p pppff",
    "new_graph": "p p",
    "build_forward_expand": "i pp",
    "backend_cpu_init": "p ",
    "backend_cpu_set_n_threads": "i pi",
    "backend_alloc_ctx_tensors": "p pp",
    "backend_graph_compute": "i pp",
    "backend_buffer_free": "i p",
    "free": "i p",
}
_C_TYPES = {"p": ctypes.c_void_p, "n": ctypes.c_int64, "i": ctypes.c_int, "f": ctypes.c_float}


class _Room(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_size_t), ("at", ctypes.c_void_p), ("no_data", ctypes.c_bool))


@functools.cache
def _load() -> tuple[Any, int]:
    package: Any = find_spec("llama_cpp")
    path = next(Path(package.origin).parent.glob("lib/*ggml-cpu.*"), None)
    if path is None:
        raise FileNotFoundError("llama_cpp has no ggml-cpu library in its lib folder")
    lib = ctypes.CDLL(str(path))
    lib.ggml_init.restype, lib.ggml_init.argtypes = ctypes.c_void_p, [_Room]
    for name, prototype in _PROTOTYPES.items():
        function = getattr(lib, f"ggml_{name}")
        function.restype, *function.argtypes = (_C_TYPES[c] for c in prototype.replace(" ", ""))
    return lib, lib.ggml_backend_cpu_init()


def _layer(q: Array, k: Array, v: Array, mask: Array, kind: str, flash: bool) -> Contender:
    lib, backend = _load()
    context, pending = lib.ggml_init(_Room(1 << 20, None, True)), []

    def tensor(x: Array, kind: str = "f32") -> int:
        made: int = lib.ggml_new_tensor_4d(context, _TYPES[kind], *x.shape[::-1], 1)
        pending.append((made, _TYPES[kind], np.ascontiguousarray(x, np.float32)))
        return made

    (heads, queries, dim), scale = q.shape, q.shape[-1] ** -0.5
    if flash:
        operands = tensor(q), tensor(k, kind), tensor(v, kind), tensor(mask, "f16")
        result = lib.ggml_flash_attn_ext(context, *operands, scale, 0, 0)
    else:  # V is stored transposed, and then can't be quantised
        scores = lib.ggml_mul_mat(context, tensor(k, kind), tensor(q))
        weights = lib.ggml_soft_max_ext(context, scores, tensor(mask), scale, 0)
        values = tensor(v.swapaxes(1, 2), kind.replace("q8_0", "f16"))
        result = lib.ggml_mul_mat(context, values, weights)
    graph = lib.ggml_new_graph(context)
    lib.ggml_build_forward_expand(graph, result)
    buffer = lib.ggml_backend_alloc_ctx_tensors(context, backend)
    for made, code, x in pending:
        size = x.size // x.shape[-1], x.shape[-1]
        lib.ggml_quantize_chunk(code, x.ctypes.data, lib.ggml_get_data(made), 0, *size, None)

    lib.ggml_backend_cpu_set_n_threads(backend, ps.get_num_threads())
    call = functools.partial(lib.ggml_backend_graph_compute, backend, graph)
    weakref.finalize(call, lambda: (lib.ggml_backend_buffer_free(buffer), lib.ggml_free(context)))
    call()
    output = np.frombuffer(ctypes.string_at(lib.ggml_get_data(result), 4 * q.size), np.float32)
    return Contender(call, output.reshape(queries, heads, dim).swapaxes(0, 1) if flash else output)


def attention(q: Array, k: Array, v: Array, layers: int, kind: str, flash: bool) -> Contender:
    """The cache is padded to 256 tokens, as llama.cpp's is. Its append is not timed."""
    queries, keys = q.shape[1], k.shape[1]
    k, v = (np.pad(x, [(0, 0), (0, -keys % 256), (0, 0)]) for x in (k, v))
    positions = np.minimum(np.arange(queries + -queries % 64) + keys - queries, keys - 1)
    mask = np.where(np.arange(k.shape[1]) > positions[None, :, None], -np.inf, 0)
    return in_turn([_layer(q, k, v, mask, kind, flash) for _ in range(layers)])
