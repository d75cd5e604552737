"""Calls into C. csrc/python/bindings.h says what each function takes."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import _cffi_backend  # noqa: F401  (C imports it, where PyInstaller and its kin can't see)
import numpy as np

from pysoftmax._core import ffi, lib

_NUMPY_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
lib.py_use_numpy(id(sys.modules[f"{_NUMPY_CORE}._multiarray_umath"]._ARRAY_API))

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
