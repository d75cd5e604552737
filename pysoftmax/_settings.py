"""The settings of sampling: what each may hold, and the orders of the stages."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pysoftmax._arrays import FLOAT64, Array, ArrayLike, Shape, as_array, check_broadcasts, integers
from pysoftmax._checks import count, integer, real
from pysoftmax._core import lib

# C holds ids in 32 bits.
MAX_VOCABULARY = 2**31 - 1

# Each test works on a float and on an array.
_Rule = tuple[Callable[[Any], Any], str]
_FINITE: _Rule = (lambda x: abs(x) < math.inf, "finite")
_NOT_NEGATIVE: _Rule = (lambda x: (x >= 0) & (x < math.inf), "finite and 0 or more")
_FRACTION: _Rule = (lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
_COUNT: _Rule = (lambda x: x >= 0, "0 or more")

_RULES: dict[str, _Rule] = {
    "temperature": _NOT_NEGATIVE,
    "top_k": _COUNT,
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "typical_p": _FRACTION,
    "epsilon_cutoff": _FRACTION,
    "eta_cutoff": _FRACTION,
    "top_n_sigma": _NOT_NEGATIVE,
    "xtc_probability": _FRACTION,
    "xtc_threshold": _FRACTION,
    "repetition_penalty": (lambda x: (x > 0) & (x < math.inf), "finite and above 0"),
    "frequency_penalty": _FINITE,
    "presence_penalty": _FINITE,
    "penalty_window": _COUNT,
    "dry_multiplier": _NOT_NEGATIVE,
    "dry_base": (lambda x: (x >= 1) & (x < math.inf), "finite and 1 or more"),
    "dry_allowed_length": _COUNT,
    "no_repeat_ngram_size": _COUNT,
}
# Where C expects each setting. A stage is known by the place of the setting that drives it.
PLACES: dict[str, int] = {name: getattr(lib, f"PS_{name.upper()}") for name in _RULES}
_STAGES = {
    name.removesuffix("_probability"): name for name, i in PLACES.items() if i < lib.PS_STAGES
}

_CUTOFFS = "epsilon_cutoff eta_cutoff xtc"
_ORDERS = {
    "transformers": f"temperature top_n_sigma top_k top_p min_p typical_p {_CUTOFFS}",
    "vllm": f"temperature top_n_sigma min_p top_k top_p typical_p {_CUTOFFS}",
    "llama.cpp": f"top_n_sigma top_k typical_p top_p min_p {_CUTOFFS} temperature",
}


def scalar(name: str, value: Any) -> float:
    rule = _RULES[name]
    if rule is _COUNT:
        return count(value, name)
    number = real(value, name)
    if not rule[0](number):
        raise ValueError(f"{name} must be {rule[1]}, not {value!r}")
    return number


def _per_row(name: str, value: ArrayLike, batch: Shape) -> "Array | float":
    array = as_array(value, name)
    if not array.ndim:
        return scalar(name, value)
    test, wanted = rule = _RULES[name]
    if rule is _COUNT:
        array = integers(array, name)
    elif array.dtype.kind == "b" or not np.can_cast(array.dtype, np.longdouble):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    check_broadcasts(array, batch, name, "the batch")
    if (bad := array[~test(array)]).size:
        raise ValueError(f"{name} must be {wanted}, but holds {bad[0]}")
    return array


def row_settings(batch: Shape, **settings: ArrayLike) -> Array:
    """Return the settings along a last axis, after axes that broadcast to the batch."""
    if all(type(value) in (float, int) for value in settings.values()):
        return np.array([scalar(name, value) for name, value in settings.items()], FLOAT64)
    table = np.empty((*batch, len(settings)))
    for name, value in settings.items():
        table[..., PLACES[name]] = _per_row(name, value, batch)
    return table


def stage_names(order: str | Sequence[str], changed: Sequence[str]) -> list[str]:
    """Check an order. `changed` names the settings that are not at their default."""
    if isinstance(order, str):
        if order not in _ORDERS:
            raise ValueError(f"order must be one of {list(_ORDERS)} or a list, not {order!r}")
        return _ORDERS[order].split()
    if not isinstance(order, Sequence) or not all(isinstance(name, str) for name in order):
        raise TypeError(f"order must be an engine's name or a list of stage names, not {order!r}")
    if not set(order) <= set(_STAGES) or len(set(order)) < len(order):
        raise ValueError(f"order must name stages from {list(_STAGES)}, once each, not {order!r}")
    for stage, setting in _STAGES.items():
        if setting in changed and stage not in order:
            raise ValueError(f"{setting} is set, but order leaves out {stage!r}: {order!r}")
    return list(order)


def stage_places(names: Sequence[str]) -> Array:
    return np.array([PLACES[_STAGES[name]] for name in names], np.int32)


def token_id(value: Any, name: str) -> int:
    token = integer(value, name)
    if not 0 <= token < MAX_VOCABULARY:
        raise ValueError(f"{name} must be a token id, from 0 to {MAX_VOCABULARY - 1}, not {token}")
    return token


def id_vector(value: ArrayLike, name: str) -> Array:
    """Return a vector of ids, from one or from a batch of one."""
    ids = integers(sorted(value) if isinstance(value, set | frozenset) else value, name)
    if not ids.ndim or ids.shape[:-1] not in ((), (1,)):
        raise ValueError(f"{name} must be one sequence of token ids, but has shape {ids.shape}")
    return ids.reshape(-1)


def token_ids(value: ArrayLike, name: str) -> Array:
    ids = id_vector(value, name)
    if ids.size:
        token_id(ids.min(), f"each entry of {name}")
        token_id(ids.max(), f"each entry of {name}")
    return ids


def biases(logit_bias: Mapping[int, float] | None) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping | None):
        raise TypeError(f"logit_bias must map token ids to numbers, not {logit_bias!r}")
    checked = {
        token_id(token, "a key of logit_bias"): real(bias, "a value of logit_bias")
        for token, bias in (logit_bias or {}).items()
    }
    for token, bias in checked.items():
        if math.isnan(bias):
            raise ValueError(f"logit_bias holds NaN for id {token}; it must be a number or -inf")
    return checked
