"""Whether a model wants its attention weights.

Eager attention always returns them, so not every model tells the attention function that it does.
"""

import sys
from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector


def are_wanted(extra: dict[str, Any]) -> bool:
    """Call this straight from the attention function, with the keywords that it was passed."""
    if extra.get("output_attentions"):
        return True
    if torch.compiler.is_compiling():  # The compiler can read only what was set up in its graph.
        return _active_collector.compiling and _are_collected()
    # Falcon's layers take the flag as an argument, and keep it to themselves.
    layer = sys._getframe(2)
    if "output_attentions" in layer.f_code.co_varnames and layer.f_locals.get("output_attentions"):
        return True
    return _are_collected()


def _are_collected() -> bool:
    """GPT-2 and SigLIP tell only the hooks that collect their layers' outputs."""
    return any(name.endswith("attentions") for name in _active_collector.get() or ())
