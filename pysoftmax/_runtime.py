"""The instruction set and the number of threads."""

import itertools
import os
import posixpath
import sys

from pysoftmax._checks import integer
from pysoftmax._core import ffi, lib
from pysoftmax._types import Integer, Isa

_MAX_THREADS = 1024
_ISAS: tuple[Isa, ...] = tuple(
    ffi.string(name).decode()
    for name in itertools.takewhile(bool, map(lib.ps_isa_name, itertools.count()))
)


def available_isas() -> list[Isa]:
    """Return the instruction sets that this CPU can run, best first.

    Examples
    --------
    >>> ps.available_isas()[-1]
    'portable'
    """
    return list(_ISAS)


def get_isa() -> Isa:
    """Return the instruction set in use: "avx512", "avx2", "neon" or "portable".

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
        raise TypeError(f"{source} must be a name, one of {list(_ISAS)}, not {name!r}")
    if name not in _ISAS:
        raise ValueError(f"{source} must be one of {list(_ISAS)} on this CPU, not {name!r}")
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
    if not 1 <= n <= _MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {_MAX_THREADS}, not {n}")
    lib.ps_set_num_threads(n)


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _with_parents(path: str) -> list[str]:
    parent = posixpath.dirname(path)
    return [path] if parent == path else [path, *_with_parents(parent)]


def _cpu_quotas(root: str) -> list[int]:
    """The quota, in CPUs, of each Linux control group that holds this process."""
    quotas = []
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        # A mount's name may list the controllers in another order, and "cpu" usually links to it.
        mounts = {controllers, ",".join(sorted(controllers.split(","))), controllers and "cpu"}
        for mount, folder in itertools.product(mounts, _with_parents(group)):
            files = (f"{root}/sys/fs/cgroup/{mount}/{folder}/{name}" for name in names)
            fields = " ".join(map(_read, files)).split()
            if len(fields) == 2 and fields[0].isdecimal():
                quotas.append(max(1, int(fields[0]) // int(fields[1])))
    return quotas


def _usable_cpus(root: str = "") -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cpus or 1, *_cpu_quotas(root)])


def _default_threads() -> int:
    if own := os.environ.get("PYSOFTMAX_NUM_THREADS", "").strip():
        if not own.isdecimal() or not int(own):
            raise ValueError(f"PYSOFTMAX_NUM_THREADS must be a number above 0, not {own!r}")
        return int(own)
    # OpenMP's variable may list nesting levels, and is not ours to complain about.
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return (int(openmp) if openmp.isdecimal() else 0) or _usable_cpus()


def _is_our_command() -> bool:
    as_module = sys.argv[:1] == ["-m"] and {"pysoftmax", "-mpysoftmax"} & set(sys.orig_argv)
    return bool(as_module) or os.path.basename("".join(sys.argv[:1])).split(".")[0] == "pysoftmax"


try:
    set_num_threads(min(_default_threads(), _MAX_THREADS))
    _set_isa(os.environ.get("PYSOFTMAX_ISA") or _ISAS[0], "PYSOFTMAX_ISA")
except ValueError as error:
    if _is_our_command():  # whose own handler is not imported yet
        sys.exit(f"pysoftmax: error: {error}")
    raise
