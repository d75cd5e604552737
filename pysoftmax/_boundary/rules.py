"""What a setting of sampling may hold. Each check takes the value and its name."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from pysoftmax._boundary.convert import as_array, floats, integer, integers, real
from pysoftmax._types import Array

# C holds ids in 32 bits.
MAX_VOCABULARY = 2**31 - 1


@dataclass(frozen=True)
class Range:
    """Checks a number. The test works on an array of them too."""

    test: Callable[[Any], Any]
    wanted: str
    whole: bool = False

    def __call__(self, value: Any, name: str) -> Any:
        number = min(integer(value, name), 2**53) if self.whole else real(value, name)
        if not self.test(number):
            raise ValueError(f"{name} must be {self.wanted}, not {value!r}")
        return max(number, 0) if self.whole else number


FINITE = Range(lambda x: abs(x) < math.inf, "finite")
NOT_NEGATIVE = Range(lambda x: (x >= 0) & (x < math.inf), "finite and 0 or more")
POSITIVE = Range(lambda x: (x > 0) & (x < math.inf), "finite and above 0")
AT_LEAST_ONE = Range(lambda x: (x >= 1) & (x < math.inf), "finite and 1 or more")
FRACTION = Range(lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
DECAY = Range(lambda x: (x >= 0) & (x <= 0.99), "from 0 to 0.99")
COUNT = Range(lambda x: x >= 0, "0 or more", whole=True)
COUNT_OR_OFF = Range(lambda x: x >= -1, "0 or more, or -1", whole=True)
# The settings that may differ by row, and the value at which each is off.
_PER_ROW = {"temperature": (NOT_NEGATIVE, 1.0), "top_k": (COUNT_OR_OFF, 0)}
_PER_ROW |= {"top_p": (FRACTION, 1.0), "min_p": (FRACTION, 0.0)}


def row_setting(value: Any, name: str) -> Any:
    """Return a number or an array. None stands for off."""
    allowed, off = _PER_ROW[name]
    if value is None:
        return off
    if type(value) in (list, tuple):
        value = [off if entry is None else entry for entry in value]
    if type(value) in (float, int) or not (array := as_array(value, name)).ndim:
        return allowed(value, name)
    if not allowed.whole and array.dtype.kind == "b":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    array = integers(array, name) if allowed.whole else floats(array, name).astype(np.float64)
    if (bad := array[~allowed.test(array)]).size:
        raise ValueError(f"{name} must be {allowed.wanted}, but holds {bad[0]}")
    return np.maximum(array, 0) if allowed.whole else array


def token_id(value: Any, name: str) -> int:
    token = integer(value, name)
    if not 0 <= token < MAX_VOCABULARY:
        raise ValueError(f"{name} must be a token id, from 0 to {MAX_VOCABULARY - 1}, not {token}")
    return token


def id_vector(value: Any, name: str) -> Array:
    """Return a vector of ids, from one or from a batch of one."""
    if isinstance(value, Set | Iterator):
        value = sorted(value) if isinstance(value, Set) else list(value)
    ids = integers(value, name)
    if not ids.ndim or ids.shape[:-1] not in ((), (1,)):
        raise ValueError(f"{name} must be one sequence of token ids, but has shape {ids.shape}")
    return ids.reshape(-1)


def any_ids(value: Any, name: str) -> tuple[int, ...]:
    return tuple(id_vector(value, name).tolist())


def token_ids(value: Any, name: str) -> tuple[int, ...]:
    ids = any_ids(value, name)
    token_id(min(ids, default=0), f"each entry of {name}")
    token_id(max(ids, default=0), f"each entry of {name}")
    return ids


def id_sequences(value: Any, name: str) -> tuple[tuple[int, ...], ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be sequences of token ids, not {value!r}")
    sequences = tuple(token_ids(sequence, f"an entry of {name}") for sequence in value)
    if () in sequences:
        raise ValueError(f"{name} holds an empty sequence")
    return sequences


def one_of(*choices: str) -> Callable[[Any, str], str]:
    def check(value: Any, name: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")
        return str(value)

    return check


def biases(value: Any, name: str) -> dict[int, float] | None:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must map token ids to numbers, not {value!r}")
    checked: dict[int, float] = {}
    for key, bias in value.items():
        from_json = isinstance(key, str) and key.removeprefix("-").isdecimal()
        token = token_id(int(key) if from_json else key, f"a key of {name}")
        if token in checked:
            raise ValueError(f"{name} names id {token} twice")
        checked[token] = real(bias, f"a value of {name}")
        if math.isnan(checked[token]):
            raise ValueError(f"{name} holds NaN for id {token}; it must be a number or -inf")
    return checked or None
