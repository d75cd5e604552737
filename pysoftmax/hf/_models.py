"""What a model declares about its attention, and the mask that follows from that.

transformers checks a model's declarations only for its own implementations. Under any other name,
a model that was written for eager attention would add a boolean mask to its scores, or get none.
"""

import functools
import sys
from typing import Any

import torch
import transformers
from transformers.masking_utils import eager_mask, sdpa_mask

NAME = "pysoftmax"
_STOCK_MODELS = "transformers.models."

_logger = transformers.logging.get_logger("transformers.pysoftmax")
# By the type of config, since that is all that masks and attention layers are given.
_declares_sdpa: dict[type, bool] = {}


def follows_sdpa(config: Any) -> bool:
    """Whether masks may be boolean, and a missing one leaves causality to `is_causal`."""
    return _declares_sdpa.get(type(config), False)


def make_mask(*args: Any, config: Any = None, **kwargs: Any) -> Any:
    """Booleans, or no mask at all, where that gives eager attention's results. They are faster."""
    if follows_sdpa(config):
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


def _note_parts(config: Any, sdpa: bool) -> None:
    """A part that is no model of its own is covered by what its parent declares."""
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            _declares_sdpa.setdefault(type(part), sdpa)
            _note_parts(part, sdpa)


def _can_dispatch(kind: type, being_built: bool) -> bool:
    """transformers reads a class's source to find out, and a user's subclass may have none."""
    stock: Any = next((p for p in kind.__mro__ if p.__module__.startswith(_STOCK_MODELS)), None)
    if stock is None:
        return True
    tables = (x for x in vars(sys.modules[stock.__module__]).values() if isinstance(x, dict))
    picks_layers_by_name = being_built and any("eager" in table for table in tables)
    return bool(stock._can_set_attn_implementation()) and not picks_layers_by_name


def _admit(model: Any, being_built: bool) -> str:
    """Return the implementation that a model gets when it asks for ours."""
    _declares_sdpa[type(model.config)] = bool(model._supports_sdpa)
    _note_parts(model.config, bool(model._supports_sdpa))
    if _can_dispatch(type(model), being_built):
        return NAME
    _logger.warning_once(
        f"{type(model).__name__} computes attention itself, so it can't use pysoftmax's. "
        "It runs with eager attention."
    )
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
