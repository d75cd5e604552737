"""Calls on tensors use PyTorch's thread count, and its own threads where they are OpenMP's.

After a PyTorch operation those threads spin for a while, so our pool would get little of the CPUs.
"""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pysoftmax._core import lib


def _find_openmp() -> int:
    """The address of `GOMP_parallel` in the runtime that PyTorch is linked to, or 0."""
    for library in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
        try:
            return ctypes.cast(ctypes.CDLL(str(library)).GOMP_parallel, ctypes.c_void_p).value or 0
        except (AttributeError, OSError):
            continue
    return 0


def _use_our_pool() -> None:
    global _openmp
    _openmp = 0


_is_profiling = torch.autograd._profiler_enabled
_openmp = _find_openmp() if torch.backends.openmp.is_available() else 0
if hasattr(os, "register_at_fork"):
    # In a child, OpenMP would wait for ever for its parent's threads.
    os.register_at_fork(after_in_child=_use_our_pool)


def on_torch_threads(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`name` is what `torch.profiler` shows for the call."""
    try:
        lib.ps_borrow_threads(torch.get_num_threads(), _openmp)
        if _is_profiling():
            with torch.profiler.record_function(f"pysoftmax::{name}"):
                return function(*args, **kwargs)
        return function(*args, **kwargs)
    finally:
        lib.ps_borrow_threads(0, 0)
