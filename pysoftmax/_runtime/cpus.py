"""How many CPUs this process may use."""

import itertools
import os
import posixpath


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
    """The quota, in CPUs and rounded up, of each Linux control group that holds this process."""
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
                quotas.append(-(-int(fields[0]) // int(fields[1])))
    return quotas


def usable_cpus(root: str = "") -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cpus or 1, *_cpu_quotas(root)])
