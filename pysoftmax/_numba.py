"""The public functions inside ``numba.njit``, through the C API. Only numba imports this module."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding
from numba import carray, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload, register_jitable

import pysoftmax as ps
from pysoftmax.capi import ffi, lib

_NO_MEMORY = lib.PS_NO_MEMORY
_TEXTS = tuple(ffi.string(lib.ps_status_text(-i)).decode() for i in range(1 - lib.PS_BAD_SETTING))


def register() -> None:
    """numba's entry point, which it calls before it first compiles."""
    for name in ("softmax", "log_softmax", "logsumexp", "sample", "categorical"):
        for symbol in (f"ps_{name}_f32", f"ps_{name}_f64"):
            binding.add_symbol(symbol, int(ffi.cast("uintptr_t", ffi.addressof(lib, symbol))))
    for function in (ps.softmax, ps.log_softmax):
        overload(function, strict=False)(_elementwise(function.__name__))
    overload(ps.logsumexp, strict=False)(_logsumexp)
    overload(ps.sample, strict=False)(_sample)
    overload(ps.categorical, strict=False)(_categorical)


def _from_c(name: str, x: Any, result: Any, *arguments: Any) -> Any:
    """The function for the type of the array `x`. A call by name lets numba cache the caller."""
    if not (isinstance(x, types.Array) and x.ndim and x.dtype in (types.float32, types.float64)):
        raise TypingError(
            f"in numba, pysoftmax.{name} takes an array of float32 or float64, not {x}"
        )
    symbol = f"ps_{name}_f{x.dtype.bitwidth}"
    return types.ExternalFunction(symbol, result(types.voidptr, *arguments))


def _on_rows(name: str, x: Any) -> Any:
    return _from_c(name, x, types.intc, types.voidptr, types.uintp, types.uintp)


@register_jitable  # type: ignore[untyped-decorator]
def _checked(result: int) -> int:
    if result == _NO_MEMORY:
        raise MemoryError(_TEXTS[-result])
    if result < 0:
        raise ValueError(_TEXTS[-result])
    return result


@register_jitable  # type: ignore[untyped-decorator]
def _run(function: Any, x: Any, axis: int, out: Any) -> None:
    if axis != -1 and axis != x.ndim - 1:
        raise ValueError("in numba, axis must be the last")
    rows = 1
    for outer in range(x.ndim - 1):
        rows *= x.shape[outer]
    _checked(function(np.ascontiguousarray(x).ctypes, out.ctypes, rows, x.shape[-1]))


def _elementwise(name: str) -> Callable[..., Any]:
    def choose(x: Any, axis: Any = -1, out: Any = None) -> Any:
        function = _on_rows(name, x)

        def into_new(x: Any, axis: Any = -1, out: Any = None) -> Any:
            result = np.empty(x.shape, x.dtype)
            _run(function, x, axis, result)
            return result

        def into_out(x: Any, axis: Any = -1, out: Any = None) -> Any:
            if out.shape != x.shape:
                raise ValueError("out must have the shape of x")
            _run(function, x, axis, out)
            return out

        if not isinstance(out, types.Array):
            return into_new
        if out.dtype != x.dtype or out.layout != "C" or not out.mutable:
            raise TypingError(f"in numba, out must be a writeable C array of {x.dtype}, not {out}")
        return into_out

    return choose


def _logsumexp(x: Any, axis: Any = -1) -> Any:
    function = _on_rows("logsumexp", x)

    def of_rows(x: Any, axis: Any = -1) -> Any:
        result = np.empty(x.shape[:-1], x.dtype)
        _run(function, x, axis, result)
        return result

    def of_one_row(x: Any, axis: Any = -1) -> Any:
        result = carray(_on_stack(x), 1)
        _run(function, x, axis, result)
        return result[0]

    return of_rows if x.ndim > 1 else of_one_row


@intrinsic  # type: ignore[untyped-decorator]
def _on_stack(context: Any, x: Any) -> Any:
    """Room for one element of `x`. Allocating it would take longer than a short row does."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(x.dtype))

    return types.CPointer(x.dtype)(x), generate


def _per_row(x: Any, u: Any, draw: Any) -> Any:
    """`draw` takes a contiguous row, a number and the settings. This gives it one row or many."""

    def one(x: Any, u: Any, settings: Any) -> Any:
        return _checked(draw(np.ascontiguousarray(x), u, settings))

    def many(x: Any, u: Any, settings: Any) -> Any:
        if u.shape != x.shape[:-1]:
            raise ValueError("in numba, u must have one number for each row")
        ids = np.empty(u.shape, np.int64)
        for row in np.ndindex(u.shape):
            ids[row] = _checked(draw(np.ascontiguousarray(x[row]), u[row], settings))
        return ids

    if getattr(u, "ndim", 0) != x.ndim - 1 or not isinstance(u, types.Number | types.Array):
        raise TypingError("in numba, pass u, with one uniform number for each row")
    return register_jitable(one if x.ndim == 1 else many)


def _categorical(weights: Any, u: Any = None) -> Any:
    function = _from_c("categorical", weights, types.int64, types.uintp, types.float64)
    draw = register_jitable(lambda row, u, _: function(row.ctypes, len(row), u))
    run = _per_row(weights, u, draw)
    return lambda weights, u=None: run(weights, u, None)


def _sample(
    logits: Any,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    u: Any = None,
) -> Any:
    if not isinstance(getattr(top_k, "value", top_k), int | types.Integer):
        raise TypingError(f"top_k must be an integer, not {top_k}")
    real, count = types.float64, types.int64
    function = _from_c("sample", logits, count, types.uintp, real, count, real, real, real)
    draw = register_jitable(
        lambda row, u, s: function(row.ctypes, len(row), s[0], s[1], s[2], s[3], u)
    )
    run = _per_row(logits, u, draw)
    return lambda logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, u=None: run(
        logits, u, (temperature, top_k, top_p, min_p)
    )
