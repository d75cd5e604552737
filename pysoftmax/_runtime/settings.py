"""The instruction set and the number of threads."""

import itertools
import os

from pysoftmax._boundary.convert import integer
from pysoftmax._core import ffi, lib
from pysoftmax._runtime.cpus import usable_cpus
from pysoftmax._types import Integer, Isa

MAX_THREADS = 1024
# The rows of the dispatch table, such as "avx2+vnni" and "avx2", and the instruction set of each.
KERNEL_ROWS = tuple(
    ffi.string(name).decode()
    for name in itertools.takewhile(bool, map(lib.ps_isa_name, itertools.count()))
)
_ISAS: tuple[Isa, ...] = tuple(row.partition("+")[0] for row in KERNEL_ROWS)


def available_isas() -> list[Isa]:
    """Return the instruction sets that this CPU can run, best first.

    Examples
    --------
    >>> ps.available_isas()[-1]
    'portable'
    """
    return list(dict.fromkeys(_ISAS))


def get_isa() -> Isa:
    """Return the instruction set in use: "amx", "avx512", "avx2", "neon" or "portable".

    Once the operating system has refused AMX to this process, it is "avx512".

    Examples
    --------
    >>> ps.get_isa() in ps.available_isas()
    True
    """
    return _ISAS[int(lib.ps_get_isa())]


def set_isa(name: Isa) -> None:
    """Choose the instruction set for the whole process.

    Parameters
    ----------
    name : str
        One of `available_isas`. The default is ``PYSOFTMAX_ISA``, or else the best.

    Examples
    --------
    >>> ps.set_isa("portable")
    >>> ps.get_isa()
    'portable'
    """
    _set_isa(name, "the instruction set")


def _set_isa(name: str, source: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{source} must be a name, one of {available_isas()}, not {name!r}")
    if name not in _ISAS:
        raise ValueError(f"{source} must be one of {available_isas()} on this CPU, not {name!r}")
    lib.ps_set_isa(_ISAS.index(name))


def get_num_threads() -> int:
    """Return the most threads that one call may use.

    Examples
    --------
    >>> ps.get_num_threads() >= 1
    True
    """
    return int(lib.ps_get_num_threads())


def set_num_threads(n: Integer) -> None:
    """Set the most threads that one call may use. Results don't depend on it.

    Parameters
    ----------
    n : int
        From 1 to 1024. The default is ``PYSOFTMAX_NUM_THREADS``, or else ``OMP_NUM_THREADS``, or
        else the CPUs that the process's affinity and its container's quota allow.

    Examples
    --------
    >>> ps.set_num_threads(2)
    >>> ps.get_num_threads()
    2
    """
    n = integer(n, "the number of threads")
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    lib.ps_set_num_threads(n)


def _default_threads() -> int:
    if own := os.environ.get("PYSOFTMAX_NUM_THREADS", "").strip():
        if not own.isdecimal() or not int(own):
            raise ValueError(f"PYSOFTMAX_NUM_THREADS must be a number above 0, not {own!r}")
        return int(own)
    # OpenMP's variable may list nesting levels, and is not ours to complain about.
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return (int(openmp) if openmp.isdecimal() else 0) or usable_cpus()


set_num_threads(min(_default_threads(), MAX_THREADS))
_set_isa(os.environ.get("PYSOFTMAX_ISA") or _ISAS[0], "PYSOFTMAX_ISA")
if hasattr(os, "register_at_fork"):  # cffi releases the GIL, so other threads go on meanwhile.
    os.register_at_fork(before=lib.ps_before_fork, after_in_parent=lib.ps_after_fork)
