"""The C API, for compiled loops. `lib` has the functions of pysoftmax.h, through cffi's `ffi`."""

from pathlib import Path

from pysoftmax import _core
from pysoftmax._core import ffi, lib

__all__ = ["ffi", "get_include", "get_library", "lib"]


def get_include() -> str:
    """Return the folder that holds pysoftmax.h.

    Examples
    --------
    >>> import os
    >>> os.listdir(ps.capi.get_include())
    ['pysoftmax.h']
    """
    return str(Path(__file__).with_name("include"))


def get_library() -> str:
    """Return the path of the shared library that has the functions of pysoftmax.h.

    Examples
    --------
    >>> import ctypes
    >>> hasattr(ctypes.CDLL(ps.capi.get_library()), "ps_softmax_f32")
    True
    """
    return _core.__file__
