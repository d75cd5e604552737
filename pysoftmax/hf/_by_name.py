"""`register`, which lets a model ask for our attention by name."""

import functools
import sys
from typing import Any

import transformers

from pysoftmax.hf import _attention, _default_cache, _layer_code
from pysoftmax.hf._accelerate import serve_layers
from pysoftmax.hf._log import left_to_stock
from pysoftmax.hf._stock_processors import StartingBatches


@functools.cache
def register() -> None:
    """Make "pysoftmax" available to ``set_attn_implementation`` and ``attn_implementation=``.

    Examples
    --------
    >>> pysoftmax.hf.register()
    >>> model.set_attn_implementation("pysoftmax")
    """
    _attention.register(_attention.NAME, _attention.NAME, "float32")
    # transformers checks only its own names against a model, and has no hook for any other.
    stock = transformers.PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(stock)
    def choose(model: Any, requested_attention: str | None, is_init_check: bool = False) -> Any:
        chosen = stock(model, requested_attention, is_init_check)
        return _admit(model, is_init_check) if chosen == _attention.NAME else chosen

    transformers.PreTrainedModel.get_correct_attn_implementation = choose


def _admit(model: Any, being_built: bool) -> str:
    """Return the implementation that a model gets when it asks for ours."""
    # transformers reads a class's source to see if it can switch, and a user's may have none.
    stock: Any = next(filter(_layer_code.is_stock, type(model).__mro__), None)
    has_table = being_built and any(map(_picks_layers_by_name, (type(model), stock)))
    if has_table or (stock and not stock._can_set_attn_implementation()):
        left_to_stock(f"the attention of {type(model).__name__}, which computes it itself")
        return "eager"
    for module in model.modules():
        _default_cache.serve_callers_caches(module)
    if isinstance(model, transformers.GenerationMixin):
        _SwitchingToEager.install(model)
    return _attention.NAME


def _picks_layers_by_name(kind: Any) -> bool:
    """Whether the class's module has a table of attention layers, which would lack ours."""
    names = getattr(sys.modules.get(getattr(kind, "__module__", "")), "__dict__", {})
    tables = (table for table in names.values() if isinstance(table, dict))
    return any(isinstance(table.get("eager"), type) for table in tables)


class _SwitchingToEager(StartingBatches):
    """Continuous batching refuses all names but transformers' own."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if model.config._attn_implementation == _attention.NAME:
            model.set_attn_implementation("eager")
            serve_layers(list(model.modules()), "float32")
        return super().__call__(*args, **kwargs)
