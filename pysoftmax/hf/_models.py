"""For `register`: what a model declares about its attention, and the mask that follows.

transformers checks a model's declarations only for its own implementations. Under any other name,
a model that was written for eager attention would add a boolean mask to its scores, or get none.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.masking_utils import eager_mask, sdpa_mask

from pysoftmax.hf._log import left_to_stock

NAME = "pysoftmax"

# By the type of config, since that is all that masks and attention layers are given.
_declares_sdpa: dict[type, bool] = {}
# Those that a model from outside transformers has used. Whatever it declares, it may compute
# attention itself, and then only eager attention's mask is safe.
_used_outside: set[type] = set()


def follows_sdpa(config: Any) -> bool:
    """Whether a missing mask leaves causality to `is_causal`."""
    return _declares_sdpa.get(type(getattr(config, "model_config", config)), False)


def make_mask(*args: Any, config: Any = None, **kwargs: Any) -> Any:
    """Booleans, or no mask at all, where that gives eager attention's results. They are faster."""
    if follows_sdpa(config) and type(config) not in _used_outside:
        # Without a mask the queries count as the newest tokens, as they don't in a static cache.
        if kwargs.get("q_length") not in (1, kwargs["kv_length"]):
            kwargs["allow_is_causal_skip"] = False
        mask = sdpa_mask(*args, config=config, **kwargs)
        if mask is None or mask.shape[2] == 1:
            return mask
        # Eager attention spreads a row of padding over all keys, and a model may pool that row.
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and mask.any(-1).all():
            return mask
    return eager_mask(*args, config=config, **kwargs)


def _parts(config: Any) -> Iterator[Any]:
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            yield part
            yield from _parts(part)


def _note_declarations(model: Any) -> None:
    sdpa, parts = bool(model._supports_sdpa), [type(part) for part in _parts(model.config)]
    _declares_sdpa[type(model.config)] = sdpa
    for part in parts:  # One that is no model of its own is covered by what its parent declares.
        _declares_sdpa.setdefault(part, sdpa)
    if not is_stock(type(model)):
        _used_outside.update([type(model.config), *parts])


def is_stock(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("transformers.models.")


def _picks_layers_by_name(kind: type) -> bool:
    """Whether the class's module has a table of attention layers, which would lack ours."""
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    tables = (table for table in names.values() if isinstance(table, dict))
    return any(isinstance(table.get("eager"), type) for table in tables)


def _can_dispatch(kind: type, being_built: bool) -> bool:
    """transformers reads a class's source to find out, and a user's subclass may have none."""
    stock: Any = next(filter(is_stock, kind.__mro__), None)
    if being_built and (_picks_layers_by_name(kind) or (stock and _picks_layers_by_name(stock))):
        return False
    return stock is None or bool(stock._can_set_attn_implementation())


def _admit(model: Any, being_built: bool) -> str:
    """Return the implementation that a model gets when it asks for ours."""
    _note_declarations(model)
    if _can_dispatch(type(model), being_built):
        return NAME
    left_to_stock(f"the attention of {type(model).__name__}, which computes it itself")
    return "eager"


@functools.cache
def watch_models() -> None:
    """See each model as it is built or switched. Other implementations are not affected."""
    stock = transformers.PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(stock)
    def choose(model: Any, requested_attention: str | None, is_init_check: bool = False) -> Any:
        chosen = stock(model, requested_attention, is_init_check)
        return _admit(model, is_init_check) if chosen == NAME else chosen

    transformers.PreTrainedModel.get_correct_attn_implementation = choose
