"""The settings of a sampler. Each is declared here, and a number also in csrc/core.h."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import numpy as np

from pysoftmax._boundary import native
from pysoftmax._boundary.rules import (
    AT_LEAST_ONE,
    COUNT,
    COUNT_OR_OFF,
    DECAY,
    FINITE,
    FRACTION,
    MAX_VOCABULARY,
    NOT_NEGATIVE,
    POSITIVE,
    any_ids,
    biases,
    id_sequences,
    one_of,
    token_ids,
)
from pysoftmax._types import ArrayLike, Integer, Real, Seed

_names, _stage_count, _steering_count = native.setting_names()
_NUMBERS: list[str] = _names.split()
# A stage is named after the setting that drives it.
_STAGES = {name.removesuffix("_probability"): i for i, name in enumerate(_NUMBERS[:_stage_count])}
# Those with a state come last, and no two may be on.
STEERING: list[str] = _NUMBERS[_stage_count : _stage_count + _steering_count]
_AS_NUMBERS = {None: math.inf, "cdf": 0, "gumbel": 1}
_CUTOFFS = "epsilon_cutoff eta_cutoff xtc"
_ORDERS = {
    "transformers": f"temperature top_n_sigma top_h top_k top_p min_p typical_p {_CUTOFFS}",
    "vllm": f"temperature top_n_sigma top_h min_p top_k top_p typical_p {_CUTOFFS}",
    "llama.cpp": f"top_n_sigma top_h top_k typical_p top_p min_p {_CUTOFFS} temperature",
}


def _order(order: Any, name: str) -> str | tuple[str, ...]:
    if isinstance(order, str):
        if order not in _ORDERS:
            raise ValueError(f"{name} must be one of {list(_ORDERS)} or a list, not {order!r}")
        return order
    if not isinstance(order, Sequence) or not all(isinstance(stage, str) for stage in order):
        raise TypeError(f"{name} must be an engine's name or a list of stage names, not {order!r}")
    if not set(order) <= set(_STAGES) or len(set(order)) < len(order):
        raise ValueError(f"{name} must name stages from {list(_STAGES)}, once each, not {order!r}")
    return tuple(order)


_Held = TypeVar("_Held")
_Given = TypeVar("_Given")


class Setting(Generic[_Held, _Given]):
    """The attribute that reads and changes a setting."""

    def __init__(self, check: Callable[[Any, str], Any]) -> None:
        self.check = check

    def __set_name__(self, owner: Any, name: str) -> None:
        self.name = self.__name__ = name
        self.default = owner.__init__.__kwdefaults__[name]
        example = f">>> ps.Sampler().{name} == {self.default!r}\nTrue"
        self.__doc__ = f"The `Sampler`'s `{name}`, which may be set between steps.\n\n{example}"

    def checked(self, value: Any) -> Any:
        return (
            self.default if value is None or value is self.default else self.check(value, self.name)
        )

    def __get__(self, sampler: Any, owner: type | None = None) -> _Held:
        value: Any = self if sampler is None else sampler._arguments[self.name]
        return MappingProxyType(value) if type(value) is dict else value  # type: ignore[return-value]

    def __set__(self, sampler: Any, value: _Given | None) -> None:
        if "_arguments" not in vars(sampler):
            raise AttributeError(f"set {self.name} after Sampler.__init__, or pass it to that call")
        sampler._configure(sampler._arguments | {self.name: self.checked(value)})


Order: TypeAlias = Literal["transformers", "vllm", "llama.cpp"] | list[str] | tuple[str, ...]
Draw: TypeAlias = Literal["cdf", "gumbel"]
Biases: TypeAlias = Mapping[Any, Real]
Ids: TypeAlias = Iterable[Integer] | ArrayLike
Sequences: TypeAlias = Iterable[ArrayLike]

_Order: TypeAlias = Setting[str | tuple[str, ...], Order]
_Number: TypeAlias = Setting[float, Real]
_Count: TypeAlias = Setting[int, Integer]
_Window: TypeAlias = Setting[int | None, Integer]
_Ids: TypeAlias = Setting[tuple[int, ...], Ids]
_Sequences: TypeAlias = Setting[tuple[tuple[int, ...], ...], Sequences]
_Biases: TypeAlias = Setting[Mapping[int, float] | None, Biases]


class Settings:
    """In the order in which a step applies them. `Sampler` says what each does."""

    def __init__(
        self,
        *,
        rng: Seed = None,
        order: Order | None = "transformers",
        logit_bias: Biases | None = None,
        penalty_window: Integer | None = None,
        repetition_penalty: Real | None = 1.0,
        frequency_penalty: Real | None = 0.0,
        presence_penalty: Real | None = 0.0,
        penalty_exempt: Ids | None = (),
        dry_multiplier: Real | None = 0.0,
        dry_base: Real | None = 1.75,
        dry_allowed_length: Integer | None = 2,
        dry_window: Integer | None = None,
        dry_breakers: Ids | None = (),
        no_repeat_ngram_size: Integer | None = 0,
        min_tokens: Integer | None = 0,
        stop_ids: Ids | None = (),
        banned_sequences: Sequences | None = (),
        temperature: Real | None = 1.0,
        dynatemp_range: Real | None = 0.0,
        dynatemp_exponent: Real | None = 1.0,
        top_k: Integer | None = 0,
        top_p: Real | None = 1.0,
        min_p: Real | None = 0.0,
        typical_p: Real | None = 1.0,
        epsilon_cutoff: Real | None = 0.0,
        eta_cutoff: Real | None = 0.0,
        top_n_sigma: Real | None = 0.0,
        top_h: Real | None = 0.0,
        xtc_probability: Real | None = 0.0,
        xtc_threshold: Real | None = 0.1,
        mirostat_tau: Real | None = 0.0,
        mirostat_eta: Real | None = 0.1,
        adaptive_target: Real | None = 0.0,
        adaptive_decay: Real | None = 0.9,
        draw: Draw | None = "cdf",
    ) -> None:
        given = locals()
        self._begin(rng, {name: given[name] for name in _SETTINGS})

    def _begin(self, rng: Seed, given: Mapping[str, Any]) -> None:
        raise NotImplementedError

    order: _Order = Setting(_order)
    logit_bias: _Biases = Setting(biases)
    penalty_window: _Window = Setting(COUNT)
    repetition_penalty: _Number = Setting(POSITIVE)
    frequency_penalty: _Number = Setting(FINITE)
    presence_penalty: _Number = Setting(FINITE)
    penalty_exempt: _Ids = Setting(any_ids)
    dry_multiplier: _Number = Setting(NOT_NEGATIVE)
    dry_base: _Number = Setting(AT_LEAST_ONE)
    dry_allowed_length: _Count = Setting(COUNT)
    dry_window: _Window = Setting(COUNT)
    dry_breakers: _Ids = Setting(token_ids)
    no_repeat_ngram_size: _Count = Setting(COUNT)
    min_tokens: _Count = Setting(COUNT)
    stop_ids: _Ids = Setting(token_ids)
    banned_sequences: _Sequences = Setting(id_sequences)
    temperature: _Number = Setting(NOT_NEGATIVE)
    dynatemp_range: _Number = Setting(NOT_NEGATIVE)
    dynatemp_exponent: _Number = Setting(NOT_NEGATIVE)
    top_k: _Count = Setting(COUNT_OR_OFF)
    top_p: _Number = Setting(FRACTION)
    min_p: _Number = Setting(FRACTION)
    typical_p: _Number = Setting(FRACTION)
    epsilon_cutoff: _Number = Setting(FRACTION)
    eta_cutoff: _Number = Setting(FRACTION)
    top_n_sigma: _Number = Setting(NOT_NEGATIVE)
    top_h: _Number = Setting(FRACTION)
    xtc_probability: _Number = Setting(FRACTION)
    xtc_threshold: _Number = Setting(FRACTION)
    mirostat_tau: _Number = Setting(NOT_NEGATIVE)
    mirostat_eta: _Number = Setting(NOT_NEGATIVE)
    adaptive_target: _Number = Setting(FRACTION)
    adaptive_decay: _Number = Setting(DECAY)
    draw: Setting[str, Draw] = Setting(one_of("cdf", "gumbel"))


_SETTINGS = {name: value for name, value in vars(Settings).items() if isinstance(value, Setting)}
_DEFAULTS = {name: setting.default for name, setting in _SETTINGS.items()}


def checked_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting, as a plain Python value."""
    return _DEFAULTS | {name: _SETTINGS[name].checked(value) for name, value in given.items()}


def describe(arguments: dict[str, Any]) -> str:
    """The settings that are not at their default, as keywords."""
    shown = {n: arguments[n] for n in (*_NUMBERS, *_SETTINGS) if arguments[n] != _DEFAULTS[n]}
    return ", ".join(f"{name}={value!r}" for name, value in shown.items())


def for_c(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of ps_sampler_settings."""
    order = arguments["order"]
    stages = _ORDERS[order].split() if isinstance(order, str) else order
    drivers = [(stage, _NUMBERS[place]) for stage, place in _STAGES.items()]
    for stage, name in (*drivers, ("temperature", "dynatemp_range")):
        if arguments[name] != _DEFAULTS[name] and stage not in stages:
            raise ValueError(f"{name} is set, but order leaves out {stage!r}: {list(order)}")
    if len(steering := [name for name in STEERING if arguments[name]]) > 1:
        raise ValueError(f"{' and '.join(steering)} can't both be set: each must come last")
    exempt = [token for token in arguments["penalty_exempt"] if 0 <= token < MAX_VOCABULARY]
    bias = arguments["logit_bias"] or {}
    banned = [token for ids in arguments["banned_sequences"] for token in (*ids, -1)]
    return {
        "numbers": np.array([_AS_NUMBERS.get(arguments[n], arguments[n]) for n in _NUMBERS], float),
        "order": np.array([_STAGES[stage] for stage in stages], np.int64),
        "bias_ids": np.array(list(bias), np.int64),
        "biases": np.array(list(bias.values()), float),
        "breakers": np.array(arguments["dry_breakers"], np.int64),
        "stop_ids": np.array(arguments["stop_ids"], np.int64),
        "banned_sequences": np.array(banned, np.int64),
        "exempt_ids": np.array(exempt, np.int64),
    }


def named_ids(arguments: dict[str, Any]) -> dict[str, Iterable[int]]:
    """For each setting that names tokens, those that must be in the vocabulary."""
    named = {name: arguments[name] or () for name in ("logit_bias", "dry_breakers", "stop_ids")}
    return named | {"banned_sequences": [ids[-1] for ids in arguments["banned_sequences"]]}
