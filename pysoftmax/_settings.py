"""The settings of a sampler. Each is declared here once, and its number once in pysoftmax.h."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar, get_args

import numpy as np

from pysoftmax._arrays import FLOAT64, INT64
from pysoftmax._core import ffi, lib
from pysoftmax._rules import (
    AT_LEAST_ONE,
    COUNT,
    COUNT_OR_OFF,
    FINITE,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    biases,
    id_sequences,
    one_of,
    token_ids,
)
from pysoftmax._types import Array, ArrayLike, Integer, Real, Seed

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # it is in the standard library only from Python 3.11

    def dataclass_transform(**_):
        return lambda decorator: decorator


_NUMBERS = [
    ffi.string(name).decode()
    for name in itertools.takewhile(bool, map(lib.ps_setting_name, itertools.count()))
]
# A stage is named after the setting that drives it.
_STAGES = {
    name.removesuffix("_probability"): place
    for place, name in enumerate(_NUMBERS)
    if lib.ps_is_stage(place)
}
_AS_NUMBERS = {None: math.inf, "cdf": 0, "gumbel": 1}
_CUTOFFS = "epsilon_cutoff eta_cutoff xtc"
_ORDERS = {
    "transformers": f"temperature top_n_sigma top_k top_p min_p typical_p {_CUTOFFS}",
    "vllm": f"temperature top_n_sigma min_p top_k top_p typical_p {_CUTOFFS}",
    "llama.cpp": f"top_n_sigma top_k typical_p top_p min_p {_CUTOFFS} temperature",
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
_Class = TypeVar("_Class")


class Setting(Generic[_Held, _Given]):
    """A keyword of `Sampler`, and the attribute that reads and changes it."""

    def __init__(self, default: Any, check: Callable[[Any, str], Any]) -> None:
        self.default, self.check = default, check

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.__name__ = name
        example = f">>> ps.Sampler().{name} == {self.default!r}\nTrue"
        self.__doc__ = f"The `Sampler`'s `{name}`, which may be set between steps.\n\n{example}"

    def checked(self, value: Any) -> Any:
        return self.default if value is None else self.check(value, self.name)

    def __get__(self, sampler: Any, owner: type | None = None) -> _Held:
        value: Any = self if sampler is None else sampler._arguments[self.name]
        return MappingProxyType(value) if type(value) is dict else value  # type: ignore[return-value]

    def __set__(self, sampler: Any, value: _Given | None) -> None:
        if "_core" in vars(sampler):
            sampler._configure(sampler._arguments | {self.name: self.checked(value)})
        else:  # a subclass's attribute of the same name, set before our __init__
            vars(sampler).setdefault("_arguments", {})[self.name] = value


@dataclass_transform(kw_only_default=True, eq_default=False)
def _with_keywords(cls: type[_Class]) -> type[_Class]:
    """Give the class an __init__ with a keyword for each setting, as a dataclass would.

    A real dataclass would pass its fields on to subclasses that are dataclasses themselves.
    """
    hints = inspect.get_annotations(cls)
    del hints["rng"]
    hints = {"rng": Seed} | {name: get_args(hint)[1] | None for name, hint in hints.items()}
    defaults = {name: getattr(getattr(cls, name), "default", None) for name in hints}
    delattr(cls, "rng")

    def __init__(self: Any, *, rng: Seed = None, **given: Any) -> None:
        self._begin(rng, checked_arguments(given))

    keyword = inspect.Parameter.KEYWORD_ONLY
    __init__.__annotations__, __init__.__kwdefaults__ = hints, defaults
    __init__.__qualname__ = "Sampler.__init__"
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        + [inspect.Parameter(n, keyword, default=defaults[n], annotation=hints[n]) for n in hints]
    )
    cls.__init__ = __init__  # type: ignore[method-assign]
    return cls


_Stage: TypeAlias = Literal[
    "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff",
    "top_n_sigma", "xtc",
]  # fmt: skip
_Engine: TypeAlias = Literal["transformers", "vllm", "llama.cpp"]
_Order: TypeAlias = Setting[
    str | tuple[str, ...], _Engine | list[str] | list[_Stage] | tuple[str, ...]
]
_Number: TypeAlias = Setting[float, Real]
_Count: TypeAlias = Setting[int, Integer]
_Window: TypeAlias = Setting[int | None, Integer]
_Ids: TypeAlias = Setting[tuple[int, ...], Iterable[Integer] | ArrayLike]
_Sequences: TypeAlias = Setting[tuple[tuple[int, ...], ...], Iterable[ArrayLike]]
_Biases: TypeAlias = Setting[Mapping[int, float] | None, Mapping[Any, Real]]


@_with_keywords
class Settings:
    """In the order in which a step applies them. `Sampler` says what each does."""

    rng: InitVar[Seed] = None
    order: _Order = Setting("transformers", _order)
    logit_bias: _Biases = Setting(None, biases)
    penalty_window: _Window = Setting(None, COUNT)
    repetition_penalty: _Number = Setting(1.0, POSITIVE)
    frequency_penalty: _Number = Setting(0.0, FINITE)
    presence_penalty: _Number = Setting(0.0, FINITE)
    dry_multiplier: _Number = Setting(0.0, NOT_NEGATIVE)
    dry_base: _Number = Setting(1.75, AT_LEAST_ONE)
    dry_allowed_length: _Count = Setting(2, COUNT)
    dry_window: _Window = Setting(None, COUNT)
    dry_breakers: _Ids = Setting((), token_ids)
    no_repeat_ngram_size: _Count = Setting(0, COUNT)
    min_tokens: _Count = Setting(0, COUNT)
    stop_ids: _Ids = Setting((), token_ids)
    banned_sequences: _Sequences = Setting((), id_sequences)
    temperature: _Number = Setting(1.0, NOT_NEGATIVE)
    dynatemp_range: _Number = Setting(0.0, NOT_NEGATIVE)
    dynatemp_exponent: _Number = Setting(1.0, NOT_NEGATIVE)
    top_k: _Count = Setting(0, COUNT_OR_OFF)
    top_p: _Number = Setting(1.0, FRACTION)
    min_p: _Number = Setting(0.0, FRACTION)
    typical_p: _Number = Setting(1.0, FRACTION)
    epsilon_cutoff: _Number = Setting(0.0, FRACTION)
    eta_cutoff: _Number = Setting(0.0, FRACTION)
    top_n_sigma: _Number = Setting(0.0, NOT_NEGATIVE)
    xtc_probability: _Number = Setting(0.0, FRACTION)
    xtc_threshold: _Number = Setting(0.1, FRACTION)
    mirostat_tau: _Number = Setting(0.0, NOT_NEGATIVE)
    mirostat_eta: _Number = Setting(0.1, NOT_NEGATIVE)
    draw: Setting[str, Literal["cdf", "gumbel"]] = Setting("cdf", one_of("cdf", "gumbel"))


SETTINGS: dict[str, Setting[Any, Any]] = {
    name: setting for name, setting in vars(Settings).items() if isinstance(setting, Setting)
}
DEFAULTS = {name: setting.default for name, setting in SETTINGS.items()}


def checked_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting, as a plain Python value."""
    if unknown := given.keys() - SETTINGS.keys():
        raise TypeError(f"Sampler got an unexpected keyword argument {min(unknown)!r}")
    return DEFAULTS | {name: SETTINGS[name].checked(value) for name, value in given.items()}


def describe(arguments: dict[str, Any]) -> str:
    """The settings that are not at their default, as keywords."""
    shown = {n: arguments[n] for n in (*_NUMBERS, *SETTINGS) if arguments[n] != DEFAULTS[n]}
    return ", ".join(f"{name}={value!r}" for name, value in shown.items())


def for_c(arguments: dict[str, Any]) -> tuple[Array, ...]:
    """Return the fields of ps_sampler_settings."""
    order = arguments["order"]
    stages = _ORDERS[order].split() if isinstance(order, str) else order
    drivers = [(stage, _NUMBERS[place]) for stage, place in _STAGES.items()]
    for stage, name in (*drivers, ("temperature", "dynatemp_range")):
        if arguments[name] != DEFAULTS[name] and stage not in stages:
            raise ValueError(f"{name} is set, but order leaves out {stage!r}: {list(order)}")
    bias = arguments["logit_bias"] or {}
    return (
        np.array([_AS_NUMBERS.get(arguments[n], arguments[n]) for n in _NUMBERS], FLOAT64),
        np.array([_STAGES[stage] for stage in stages], INT64),
        np.array(list(bias), INT64),
        np.array(list(bias.values()), FLOAT64),
        np.array(arguments["dry_breakers"], INT64),
        np.array(arguments["stop_ids"], INT64),
        np.array([token for ids in arguments["banned_sequences"] for token in (*ids, -1)], INT64),
    )


def largest_ids(arguments: dict[str, Any]) -> dict[str, int]:
    """For each setting that names tokens, the largest that must be in the vocabulary."""
    named = {name: arguments[name] or () for name in ("logit_bias", "dry_breakers", "stop_ids")}
    named["banned_sequences"] = [ids[-1] for ids in arguments["banned_sequences"]]
    return {name: max(ids, default=-1) for name, ids in named.items()}
