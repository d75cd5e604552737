"""Which of a generation's settings a `Sampler` applies, and which stay with transformers."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

import transformers as tf

import pysoftmax as ps
from pysoftmax.hf._stock_processors import Processors

_REFUSED = (
    "assistant_early_exit",
    "assistant_model",
    "constraints",
    "custom_generate",
    "dola_layers",
    "force_words_ids",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
    "watermarking_config",
)
# The settings that both have: transformers' processor, and the values at which it makes one.
_SHARED: dict[str, tuple[type, Callable[[Any], bool]]] = {
    "repetition_penalty": (tf.RepetitionPenaltyLogitsProcessor, lambda value: value != 1),
    "no_repeat_ngram_size": (tf.NoRepeatNGramLogitsProcessor, lambda value: value > 0),
    "temperature": (tf.TemperatureLogitsWarper, lambda value: value != 1),
    "top_h": (tf.TopHLogitsWarper, lambda value: value > 0),
    "top_k": (tf.TopKLogitsWarper, lambda value: value != 0),
    "top_p": (tf.TopPLogitsWarper, lambda value: value < 1),
    "min_p": (tf.MinPLogitsWarper, lambda value: True),
    "typical_p": (tf.TypicalLogitsWarper, lambda value: value < 1),
    "epsilon_cutoff": (tf.EpsilonLogitsWarper, lambda value: 0 < value < 1),
    "eta_cutoff": (tf.EtaLogitsWarper, lambda value: 0 < value < 1),
}
_DEFAULTS = {name: p.default for name, p in inspect.signature(ps.Sampler).parameters.items()}
_NAMES = tuple(_DEFAULTS)
_PENALTIES = _NAMES[_NAMES.index("logit_bias") : _NAMES.index("temperature")]
OWN = tuple(name for name in _NAMES if name not in _SHARED)


def given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def refuse_unsupported(setting: Callable[[str], Any]) -> None:
    for name in _REFUSED:
        if setting(name):
            raise ValueError(f"pysoftmax.hf.generate does not support {name}")
    if setting("cache_implementation") == "paged":
        raise ValueError('pysoftmax.hf.generate does not support cache_implementation="paged"')
    if (setting("num_beams") or 1) > 1:
        raise ValueError("pysoftmax.hf.generate does not support beam search; pass num_beams=1")


def refuse_stages(own: dict[str, Any]) -> None:
    for name, value in given(own).items():
        if name in OWN and name not in (*_PENALTIES, "rng") and value != _DEFAULTS[name]:
            raise ValueError(f"{name} has no effect without do_sample=True")


def fit_to_transformers(kwargs: dict[str, Any], own: dict[str, Any]) -> None:
    """It refuses some values that a `Sampler` takes, before our loop gets to see them."""
    if isinstance(temperature := kwargs.get("temperature"), numbers.Real):
        kwargs["temperature"] = float(temperature) or None
        own.update({} if temperature else {"temperature": 0})
    if kwargs.get("repetition_penalty") is not None:
        kwargs["repetition_penalty"] = float(kwargs["repetition_penalty"])
    if kwargs.get("top_h") is not None:
        kwargs["top_h"] = ps.Sampler(top_h=kwargs["top_h"]).top_h or None
    if kwargs.get("top_k") is not None:
        kwargs["top_k"] = max(ps.Sampler(top_k=kwargs["top_k"]).top_k, 0)


def for_sampler(config: Any, own: dict[str, Any], callers_processors: Any) -> dict[str, Any]:
    """The settings that a Sampler applies. The others stay with transformers, in its order."""
    settings = given({name: own.get(name, getattr(config, name, None)) for name in _NAMES})
    if not config.do_sample:
        settings = {name: value for name, value in settings.items() if name in _PENALTIES}
    if "penalty_window" not in settings:
        settings.pop("no_repeat_ngram_size", None)
        if not settings.keys() & {"logit_bias", "penalty_exempt"}:  # which this penalty needs
            settings.pop("repetition_penalty", None)
    for name in _SHARED.keys() & set(_PENALTIES):  # The caller's processor takes their place.
        if _SHARED[name][0] in map(type, callers_processors):
            settings.pop(name, None)
    if not settings.keys() & {*OWN, "top_h"} - {"rng"}:
        settings.pop("top_k", None)  # transformers' keeps ties, and nothing has to come before it
    return {
        name: value for name, value in settings.items() if name in OWN or _SHARED[name][1](value)
    }


def without_taken(processors: Any, settings: dict[str, Any]) -> Any:
    """A caller's processor of the same class stays. It stands before transformers' own warper."""
    rest = Processors(processors)
    for name in settings.keys() & _SHARED.keys():
        made = [processor for processor in rest if type(processor) is _SHARED[name][0]]
        if made and (name, settings[name]) != ("temperature", 0):
            rest.remove(made[-1])
    return rest
