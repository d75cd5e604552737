"""The public functions inside ``numba.njit``, through the C API. Only numba imports this module."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding
from numba import carray, typeof, types
from numba.core import cgutils, ir_utils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload, register_jitable

import pysoftmax as ps
from pysoftmax._core import ffi, lib

_NO_MEMORY = lib.PS_NO_MEMORY
_TEXTS = tuple(ffi.string(lib.ps_status_text(-i)).decode() for i in range(1 - lib.PS_BAD_SETTING))
_INTEGER, _REAL = (types.Integer, "an integer"), (types.Integer | types.Float, "a number")
_SCALARS: dict[str, tuple[Any, str]] = {
    "axis": _INTEGER,
    "size": (types.NoneType, "None: pass u"),
    "temperature": _REAL,
    "top_k": _INTEGER,
    "top_p": _REAL,
    "min_p": _REAL,
}


def register() -> None:
    """numba's entry point, which it calls before it first compiles."""
    for symbol in filter(lambda name: name.startswith("ps_"), dir(lib)):
        binding.add_symbol(symbol, int(ffi.cast("uintptr_t", ffi.addressof(lib, symbol))))
    for function in (ps.softmax, ps.log_softmax):
        _overload(function, _elementwise(function.__name__))
        for module in ("pysoftmax", function.__module__):
            ir_utils.alias_func_extensions[function.__name__, module] = _may_be_out
    _overload(ps.logsumexp, _logsumexp)
    _overload(ps.sample, _sample)
    _overload(ps.categorical, _categorical)


def _overload(function: Callable[..., Any], choose: Callable[..., Any]) -> None:
    """`choose` gets the arguments' types by the names that they have outside numba.

    numba knows no keyword-only parameters, and passes arguments on as they came. So what `choose`
    returns must begin with the positional parameters of `function`.
    """
    signature, taken = inspect.signature(function), inspect.signature(choose).parameters

    def bind(*args: Any, **kwargs: Any) -> Any:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypingError(f"pysoftmax.{function.__name__}: {error}") from None
        for name, kind in given.items():
            if name not in taken:
                raise TypingError(f"in numba, pysoftmax.{function.__name__} does not take {name}")
            kinds, words = _SCALARS.get(name, (object, ""))
            if not isinstance(_plain(kind), kinds):
                raise TypingError(f"in numba, {name} must be {words}, not {kind}")
        return choose(**{name: _plain(kind) for name, kind in given.items()})

    overload(function, strict=False)(bind)


def _plain(kind: Any) -> Any:
    """The default of a compiled function's own parameter has a type of its own."""
    return typeof(kind.value) if isinstance(kind, types.Omitted) else kind


def _may_be_out(result: str, arguments: Any, aliases: Any, outside_aliases: set[str]) -> None:
    """With `parallel=True`, numba drops writes to an array that it takes for new and unused."""
    outside_aliases.add(result)


def _bits_of(name: str, x: Any) -> int:
    if not (isinstance(x, types.Array) and x.ndim and x.dtype in (types.float32, types.float64)):
        raise TypingError(
            f"in numba, pysoftmax.{name} takes an array of float32 or float64, not {x}"
        )
    return int(x.dtype.bitwidth)


def _from_c(name: str, x: Any, result: Any, *arguments: Any) -> Any:
    """The function for the type of the array `x`. A call by name lets numba cache the caller."""
    symbol = f"ps_{name}_f{_bits_of(name, x)}"
    return types.ExternalFunction(symbol, result(types.voidptr, *arguments))


_int, _pointer, _count = types.intc, types.voidptr, types.uintp
_softmax_in_c = types.ExternalFunction(
    "ps_softmax_for_numba", _int(_int, _int, _pointer, _pointer, _count, _count, types.float64)
)
_many_draws_in_c = types.ExternalFunction(
    "ps_categorical_for_numba", _int(_int, _pointer, _count, _count, _pointer, _count, _pointer)
)


def _on_rows(name: str, x: Any) -> Any:
    op, bits = ("softmax", "log_softmax", "logsumexp").index(name), _bits_of(name, x)
    return register_jitable(
        lambda x, out, rows, t: _softmax_in_c(op, bits, x.ctypes, out.ctypes, rows, x.shape[-1], t)
    )


@register_jitable  # type: ignore[untyped-decorator]
def _fail(status: int) -> None:
    if status == _NO_MEMORY:
        raise MemoryError(_TEXTS[-status])
    raise ValueError(_TEXTS[-status])


@register_jitable  # type: ignore[untyped-decorator]
def _checked(result: int) -> int:
    if result < 0:
        _fail(result)
    return result


@intrinsic  # type: ignore[untyped-decorator]
def _address(context: Any, x: Any) -> Any:
    """Of a function's own argument, which its caller keeps alive. `ctypes` would count a reference
    to it, which takes longer than a short draw."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        return builder.bitcast(array.data, cgutils.voidptr_t)

    return types.voidptr(x), generate


@register_jitable  # type: ignore[untyped-decorator]
def _run(function: Any, x: Any, axis: int, temperature: float, out: Any) -> None:
    if axis != -1 and axis != x.ndim - 1:
        raise ValueError("in numba, axis must be the last")
    rows = 1
    for outer in range(x.ndim - 1):
        rows *= x.shape[outer]
    _checked(function(np.ascontiguousarray(x), out, rows, temperature))


@register_jitable  # type: ignore[untyped-decorator]
def _overlap(a: Any, b: Any) -> Any:
    return a.ctypes.data < b.ctypes.data + b.nbytes and b.ctypes.data < a.ctypes.data + a.nbytes


def _elementwise(name: str) -> Callable[..., Any]:
    def choose(x: Any, axis: Any = None, temperature: Any = None, out: Any = types.none) -> Any:
        function = _on_rows(name, x)

        def into_new(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
            result = np.empty(x.shape, x.dtype)
            _run(function, x, axis, temperature, result)
            return result

        def into_out(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
            if out.shape != x.shape:
                raise ValueError("out must have the shape of x")
            # C works in place, but takes no other overlap.
            apart = not _overlap(x, out) or x.ctypes.data == out.ctypes.data
            _run(function, x if apart else x.copy(), axis, temperature, out)
            return out

        if out == types.none:
            return into_new
        is_c_array = isinstance(out, types.Array) and out.layout == "C" and out.mutable
        if not is_c_array or out.dtype != x.dtype:
            raise TypingError(f"in numba, out must be a writeable C array of {x.dtype}, not {out}")
        return into_out

    return choose


def _logsumexp(x: Any, axis: Any = -1, temperature: Any = 1.0) -> Any:
    function = _on_rows("logsumexp", x)

    def of_rows(x: Any, axis: Any = -1, temperature: Any = 1.0) -> Any:
        result = np.empty(x.shape[:-1], x.dtype)
        _run(function, x, axis, temperature, result)
        return result

    def of_one_row(x: Any, axis: Any = -1, temperature: Any = 1.0) -> Any:
        result = carray(_on_stack(x), 1)
        _run(function, x, axis, temperature, result)
        return result[0]

    return of_rows if x.ndim > 1 else of_one_row


@intrinsic  # type: ignore[untyped-decorator]
def _on_stack(context: Any, x: Any) -> Any:
    """Room for one element of `x`. Allocating it would take longer than a short row does."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(x.dtype))

    return types.CPointer(x.dtype)(x), generate


def _per_row(x: Any, u: Any, draw: Any) -> Any:
    """`draw` takes a contiguous row, a number and the settings. This gives it one row or many.

    One row's id is left unchecked. numba drops its counting of references only in a function that
    can't raise, and that counting takes longer than a short draw.
    """

    def one(x: Any, u: Any, settings: Any) -> Any:
        return draw(np.ascontiguousarray(x), u, settings)

    def many(x: Any, u: Any, settings: Any) -> Any:
        if u.shape != x.shape[:-1]:
            raise ValueError("in numba, u must have one number for each row")
        ids = np.empty(u.shape, np.int64)
        for row in np.ndindex(u.shape):
            ids[row] = _checked(draw(np.ascontiguousarray(x[row]), u[row], settings))
        return ids

    number = u.dtype if isinstance(u, types.Array) and u.ndim else u
    if getattr(u, "ndim", 0) != x.ndim - 1 or not isinstance(number, _REAL[0]):
        raise TypingError("in numba, pass u, with one uniform number for each row")
    if x.ndim > 1:
        return register_jitable(many), register_jitable(lambda ids: ids)
    return draw if x.layout == "C" else register_jitable(one), _checked


def _many_draws(weights: Any, u: Any) -> Any:
    bits, axes = _bits_of("categorical", weights), weights.ndim - 1

    def draw(weights: Any, size: Any = None, u: Any = None) -> Any:
        if u.shape[:axes] != weights.shape[:-1]:
            raise ValueError("the shape of u must start with the batch's")
        rows, ids = 1, np.empty(u.shape, np.int64)
        for outer in range(axes):
            rows *= weights.shape[outer]
        plain, numbers = np.ascontiguousarray(weights), np.ascontiguousarray(u).astype(np.float64)
        n, draws = weights.shape[-1], u.size // max(rows, 1)
        _checked(_many_draws_in_c(bits, plain.ctypes, rows, n, numbers.ctypes, draws, ids.ctypes))
        return ids

    if not isinstance(u.dtype, _REAL[0]):
        raise TypingError(f"in numba, u must hold numbers, not {u.dtype}")
    return draw


def _categorical(weights: Any, size: Any = None, u: Any = None) -> Any:
    if isinstance(u, types.Array) and u.ndim >= getattr(weights, "ndim", 0) > 0:
        return _many_draws(weights, u)
    function = _from_c("categorical", weights, types.int64, types.uintp, types.float64)
    draw = register_jitable(lambda row, u, _: function(_address(row), len(row), u))
    run, checked = _per_row(weights, u, draw)
    return lambda weights, size=None, u=None: checked(run(weights, u, None))


def _sample(
    logits: Any,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    u: Any = None,
) -> Any:
    real, count = types.float64, types.int64
    function = _from_c("sample", logits, count, types.uintp, real, count, real, real, real)
    draw = register_jitable(
        lambda row, u, s: function(_address(row), len(row), s[0], s[1], s[2], s[3], u)
    )
    run, checked = _per_row(logits, u, draw)
    return lambda logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, u=None: checked(
        run(logits, u, (temperature, top_k, top_p, min_p))
    )
