"""Calls from the plug-in use PyTorch's thread count."""

from collections.abc import Callable
from typing import Any

import torch

from pysoftmax._core import lib


def on_torch_threads(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        lib.ps_borrow_threads(torch.get_num_threads(), 0)
        return function(*args, **kwargs)
    finally:
        lib.ps_borrow_threads(0, 0)
