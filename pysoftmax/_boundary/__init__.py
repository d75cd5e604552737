"""The one way into C.

Each function of `native` takes a public function's arguments by name, as they came. It checks them,
does the work and returns the result. csrc/python/bindings.h lists them.
"""

import copy
import pickle
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import _cffi_backend  # noqa: F401  (C imports it, where PyInstaller and its kin can't see)
import numpy as np

from pysoftmax._boundary import allowed, convert, rules
from pysoftmax._core import ffi, lib

native: Any = ModuleType("pysoftmax._boundary.native")

_converters = SimpleNamespace(**vars(convert) | vars(allowed) | vars(rules))  # C calls these.
_numpy_core = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
_numpy_api = sys.modules[f"{_numpy_core}._multiarray_umath"]._ARRAY_API
if _problem := lib.pysoftmax_set_up(id(native), id(_converters), id(_numpy_api)):
    raise ImportError(ffi.string(_problem).decode())


def all_or_nothing(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call a function that changes caches, samplers or generators, and undo that if it raises.

    `arguments` is usually the public function's ``locals()``. The exception may also be a signal
    handler's, which Python runs just as C returns.
    """
    changes: list[Any] = []
    try:
        return function(changes=changes, **arguments)
    except BaseException:
        undo(changes)
        raise


def undo(changes: list[Any]) -> None:
    for change in reversed(changes):
        if type(change) is tuple:
            _put_numbers_back(*change)
        else:
            native.undo(change=change)


def _put_numbers_back(bits: Any, earlier_state: Any, numbers: Any) -> None:
    """If another thread has drawn meanwhile, the generator stays, so that no number repeats."""
    replay, count = copy.deepcopy(bits), np.size(numbers)
    if earlier_state is None:  # A PCG64 steps back, but forgets the spare 32 bits that it holds.
        earlier_state = replay.state | {"state": replay.advance(-count % 2**128).state["state"]}
    replay.state = earlier_state
    were_last = np.array_equal(np.random.Generator(replay).random(count), np.ravel(numbers))
    with bits.lock:
        if were_last and pickle.dumps(replay.state) == pickle.dumps(bits.state):
            bits.state = earlier_state
