"""Calls into C. csrc/python/bindings.h says what each function takes."""

from collections.abc import Callable
from typing import Any, NoReturn

from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

from pysoftmax._core import ffi, lib

lib.py_use_numpy(id(_ARRAY_API))

_NO_MEMORY = lib.PS_NO_MEMORY


def out_of_memory() -> NoReturn:
    raise MemoryError("pysoftmax could not allocate its scratch memory")


def call(function: Callable[[int], int], *arguments: object) -> int:
    """Return the status. Every array must be of a type that C reads."""
    status = function(id(arguments))
    if status == _NO_MEMORY:
        out_of_memory()
    return status


class Core:
    """Owns an object in C."""

    __slots__ = ("address", "pointer")

    def __init__(self, pointer: Any, free: Any) -> None:
        if not pointer:
            out_of_memory()
        self.pointer = ffi.gc(pointer, free)
        self.address = int(ffi.cast("uintptr_t", pointer))
