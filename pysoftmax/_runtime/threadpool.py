"""Lets threadpoolctl see and limit our threads, whichever of the two is imported first."""

import importlib.util
import sys
from types import ModuleType
from typing import Any

from pysoftmax._runtime.settings import MAX_THREADS, get_num_threads, set_num_threads


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # before its version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "pysoftmax"
        filename_prefixes, check_symbols = ("_core",), ("pysoftmax_is_here",)

        def get_num_threads(self) -> int:
            return get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            set_num_threads(max(1, min(num_threads, MAX_THREADS)))

        def get_version(self) -> Any:
            return sys.modules["pysoftmax"].__version__

    threadpoolctl.register(Controller)


class _ImportWatcher:
    """Has threadpoolctl found and loaded as usual, and then registers with it."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "threadpoolctl" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec:
            self._loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: Any) -> None:
        """Python makes an ordinary one."""

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__.loader = module.__loader__ = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        _register(module)


def announce_to_threadpoolctl() -> None:
    if threadpoolctl := sys.modules.get("threadpoolctl"):
        _register(threadpoolctl)
    else:
        sys.meta_path.insert(0, _ImportWatcher())
