"""What a benchmark case is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pysoftmax._types import Array

OURS = "pysoftmax"
Call: TypeAlias = Callable[[], Any]


class Contender(NamedTuple):
    call: Call  # is timed
    result: Array  # is checked


# By name. An entry imports and loads its library only when called, so that it can fail alone.
Entries: TypeAlias = dict[str, Callable[[], Contender]]


def by_own_result(call: Call) -> Contender:
    return Contender(call, np.asarray(call()))


def in_turn(layers: list[Contender]) -> Contender:
    """One call goes through all the layers, and the first one's result stands for them."""
    calls = [layer.call for layer in layers]
    return Contender(lambda: [call() for call in calls], layers[0].result)


@dataclass
class Race:
    entries: Entries
    exact: Array
    # The work that can't be avoided takes as long as `limit_repeats` calls of `limit`.
    limit_name: str
    limit: Call
    limit_repeats: float = 1
    tolerance: float = 0.01  # far above any contender's rounding
    layers: int = 1  # that one call goes through
    stand_ins: Entries = field(default_factory=dict)  # take part if no other peer does

    def error(self, result: Array) -> float:
        """The largest difference from float64, relative to the largest value."""
        finite = np.isfinite(self.exact)
        exact = self.exact[finite]
        difference = result.reshape(self.exact.shape)[finite] - exact
        return float(abs(difference).max(initial=0) / (abs(exact).max(initial=0) or 1))
