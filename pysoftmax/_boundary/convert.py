"""Turns what a caller passes into something that C reads, or says why that can't be done.

C reads plain arrays, tensors and Python numbers itself. For anything else it calls these functions,
with the value and the argument's name.
"""

import contextlib
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from pysoftmax._types import Array

# DLPack's ordinary and pinned memory, and Metal's, which a Mac shares with its CPU.
_CPU, _PINNED, _METAL = 1, 3, 8
_PLAIN_ITEMS = {float, int, bool, np.ndarray}


def _lies_in_its_storage(tensor: Any) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    try:
        storage = tensor.untyped_storage()
        return bool(storage.data_ptr() and last * tensor.element_size() < storage.nbytes())
    except RuntimeError:
        return False


def _check_tensor(value: Any, name: str) -> Any:
    """Refuse a tensor that is not on the CPU, or that is more than its numbers."""
    # Whoever holds a tensor has imported its module already.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if not value.is_cpu:
            raise TypeError(f"{name} is a tensor on {value.device}; it must be on the CPU")
        if value.requires_grad:
            raise TypeError(f"{name} requires grad, but pysoftmax has no gradients; detach it")
        wraps = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wraps or value.layout != torch.strided or value.is_nested or value.is_quantized:
            raise TypeError(
                f"{name} is a sparse, nested, quantised or wrapped tensor, not a plain one"
            )
        if value.numel() and not _lies_in_its_storage(value):
            raise TypeError(
                f"{name} is a tensor without memory of its own, as under vmap or functionalize, "
                "or its storage has been freed"
            )
        return value.resolve_neg().resolve_conj()
    if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
        device = value.__dlpack_device__()
        if device[0] not in (_CPU, _PINNED, _METAL):
            raise TypeError(f"{name} is a tensor on DLPack device {device}; it must be on the CPU")
    return value


def exported(value: Any, name: str) -> Any:
    """Return a DLPack capsule, or None. Unlike `__array__`, DLPack can describe bfloat16."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return None
    tensor = _check_tensor(value, name)
    # Older exporters take no keywords, and any may decline. Then `as_array` has its turn.
    for options in ({"max_version": (1, 0), "dl_device": (_CPU, 0)}, {}):
        with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
            return tensor.__dlpack__(**options)
    return None


def _plain_items(items: Sequence[Any], name: str, depth: int = 0) -> Any:
    """NumPy would take the numbers of a sequence's items, and drop their masks or devices."""
    kinds = set(map(type, items))
    if depth > 64 or all(kind in _PLAIN_ITEMS or issubclass(kind, np.generic) for kind in kinds):
        return items
    return [
        _plain_items(item, name, depth + 1) if _is_sequence(item) else as_array(item, name)
        for item in items
    ]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | range | memoryview)


def _in_numpy_types(value: Any) -> Any:
    """A frame gives nullable and Arrow columns as objects, but a single column as numbers."""
    if not ((pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame)):
        return value
    if all(isinstance(kind, np.dtype) for kind in value.dtypes):
        return value
    return np.stack([np.asarray(column) for _, column in value.items()], axis=1)


def as_array(value: Any, name: str) -> Array:
    """View any array-like as a plain ndarray, without a copy if it has memory of its own."""
    if type(value) is np.ndarray:
        return value
    if (masked := sys.modules.get("numpy.ma")) and isinstance(value, masked.MaskedArray):
        raise TypeError(
            f"{name} is or holds a masked array, whose mask would be lost; use filled()"
        )
    value = _plain_items(value, name) if _is_sequence(value) else _check_tensor(value, name)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        in_numpy = value.dtype == torch.float16 or value.element_size() > 2
        value = value.float() if value.is_floating_point() and not in_numpy else value
    try:
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if only_dlpack else np.asanyarray(_in_numpy_types(value))
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} can't be read as an array: {error}") from None
    # A container's `__array__` may itself give a masked array.
    return np.asarray(array) if array is value else as_array(array, name)


def floats(value: Any, name: str) -> Array:
    """Return real numbers in a type that C reads. Any other type becomes float64."""
    array = as_array(value, name)
    if array.dtype.name in ("float32", "float64", "float16", "bfloat16"):
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        return native.view(np.float64) if native.itemsize == 8 else native
    if array.dtype.kind == "f" and array.itemsize > 8:  # What is finite must stay so.
        limit = np.finfo(np.float64).max
        return np.where(np.isinf(array), array, array.clip(-limit, limit)).astype(np.float64)
    if not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array.astype(np.float64)


def integers(value: Any, name: str) -> Array:
    """Return int64. A number that is too large for it becomes its largest."""
    array = as_array(value, name)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.dtype.kind == "u" and array.itemsize == 8:
        array = np.asarray(np.minimum(array, np.uint64(2**63 - 1)))
    return array.astype(np.int64, copy=False)


def booleans(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if array.dtype.kind != "b" and array.size:
        raise TypeError(f"{name} must be boolean, not {array.dtype}")
    return array.astype(bool, copy=False)


def booleans_or_floats(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if "int" in array.dtype.name:
        raise TypeError(
            f"{name} has type {array.dtype}; it must be boolean (true keeps a key) or float (added)"
        )
    return array if array.dtype.kind == "b" else floats(array, name)


def integer(value: Any, name: str) -> int:
    if not isinstance(value, bool | np.bool_) and "bool" not in str(getattr(value, "dtype", "")):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {value!r}")


def real(value: Any, name: str) -> float:
    if type(value) is float:
        return value
    if type(value) is int:
        return float(value) if value.bit_length() < 1024 else math.inf if value > 0 else -math.inf
    array = as_array(value, name)
    if array.ndim or array.dtype.kind == "b" or not np.can_cast(array.dtype, np.longdouble):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    return float(array)


def temperatures(value: Any, name: str) -> "float | Array":
    """Return one number, or a copy of an array of them that no other thread can change."""
    if isinstance(value, float | int) and 0 < (value := real(value, name)) < math.inf:
        return float(value)
    array = as_array(value, name)
    if array.dtype.kind == "b" or not (array.ndim or np.can_cast(array.dtype, np.longdouble)):
        raise TypeError(f"{name} must be a real number or an array of them, not {value!r}")
    array = floats(array, name).astype(np.float64)
    if array.size and not 0 < array.min() <= array.max() < np.inf:
        bad = array[~((array > 0) & (array < np.inf))]
        raise ValueError(
            f"{name} must be a finite number above 0, not {bad[0] if array.ndim else value}"
        )
    return array.item() if array.size == 1 else array


def is_float64(value: Any, name: str) -> bool:
    with contextlib.suppress(TypeError):
        if (chosen := np.dtype(dtype_name(value, name)).name) in ("float32", "float64"):
            return chosen == "float64"
    raise TypeError(f"{name} must be float64, float32 or None, not {value!r}")


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def dtype_name(value: Any, name: str) -> str:
    if isinstance(value, str):
        return str(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if not isinstance(value, type | np.dtype):
        raise TypeError(f"{name} must be a type or its name, not a {type(value).__name__}")
    return np.dtype(value).name


def pair(value: Any, name: str) -> tuple[Any, ...]:
    is_sequence = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim)
    if not is_sequence or len(value) != 2:
        error = ValueError if is_sequence else TypeError
        raise error(f"{name} must be a pair (left, right), not {value!r}")
    return tuple(value)


def listed(value: Any, name: str) -> list[Any]:
    """A single object is no sequence of them. It becomes a list of None, which C then refuses."""
    return list(value) if isinstance(value, Iterable) else [None]


def refuse_axis(axis: Any, ndim: int) -> NoReturn:
    raise np.exceptions.AxisError(operator.index(axis), ndim)


def with_sum(lengths: list[int], _: None) -> str:
    return f"{np.array2string(np.array(lengths), separator=', ')} add up to {sum(lengths)}"


# A caller's `out`


def own_memory(out: Any, name: str) -> Any:
    """Return an ndarray or a capsule that is `out` itself, and no copy of it."""
    if not hasattr(out, "__dlpack__") and not hasattr(out, "__dlpack_device__"):
        raise TypeError(f"{name} must be a NumPy array or a CPU tensor, not {type(out).__name__}")
    try:
        is_bfloat16 = str(getattr(out, "dtype", "")) == "torch.bfloat16"
        view = None if is_bfloat16 else as_array(out, name)
    except (TypeError, ValueError):
        if exported(out, name) is None:
            raise
        view = None
    if view is None:  # NumPy lacks its type.
        return exported(out, name)
    if view.size and not np.may_share_memory(view, as_array(out, name)):
        raise ValueError(f"{name} is a {type(out).__name__} that gives only copies of its memory")
    return view


def mark_written(out: Any, _: str) -> None:
    """Autograd may have saved the tensor, and must then refuse to go back through it."""
    if (torch := sys.modules.get("torch")) and isinstance(out, torch.Tensor):
        torch.autograd.graph.increment_version(out)


def in_native_order(out: Any, name: str) -> Any:
    is_swapped = isinstance(out, np.ndarray) and out.dtype.kind == "f"
    return out.view(out.dtype.newbyteorder("=")) if is_swapped else None


def type_name(out: Any, name: str) -> Any:
    return getattr(out, "dtype", "unknown to pysoftmax")


def check_elements_apart(out: Array, name: str) -> None:
    """For axes that interleave, which only the elements' offsets can settle."""
    steps = [np.arange(n) * step for n, step in zip(out.shape, out.strides, strict=True) if n > 1]
    if any(not step[1] for step in steps) or (
        np.diff(np.sort(sum(np.ix_(*steps)), axis=None)).min() < out.itemsize
    ):
        raise ValueError(f"{name} has elements that overlap: its strides are {out.strides}")
