"""Lets threadpoolctl see and limit our threads, if the program has imported it before us."""

import sys
from typing import Any

from pysoftmax._runtime.settings import MAX_THREADS, get_num_threads, set_num_threads


def announce_to_threadpoolctl() -> None:
    threadpoolctl: Any = sys.modules.get("threadpoolctl")
    if not hasattr(threadpoolctl, "register"):  # also before its version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "pysoftmax"
        filename_prefixes, check_symbols = ("_core",), ("ps_logsumexp_f64",)

        def get_num_threads(self) -> int:
            return get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            set_num_threads(max(1, min(num_threads, MAX_THREADS)))

        def get_version(self) -> Any:
            return sys.modules["pysoftmax"].__version__

    threadpoolctl.register(Controller)
