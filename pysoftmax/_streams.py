"""A sampler's uniform numbers, one a step.

C holds the numbers, and uses one and adds a token as a single act. Python only refills them, so a
sampler needs no lock here, and an exception or signal at any moment finds it between two steps.
"""

from __future__ import annotations  # so that numpy.random is imported only when it is needed

import functools
import math
import os
import weakref
from typing import Any

import numpy as np

from pysoftmax._core import lib
from pysoftmax._native import Core, call
from pysoftmax._random import bookmark, generator_of, is_stateful, put_back


class OwnStream:
    """From a generator that nobody else can see: a first state, and a count in C."""

    __slots__ = ("__weakref__", "core", "origin")

    def __init__(self, core: Core, origin: Any, seeded: bool) -> None:
        self.core, self.origin = core, origin
        if not seeded:
            _unseeded.add(self)

    def _bits_after(self, used: int) -> np.random.PCG64:
        bits = np.random.PCG64(0)
        bits.state = self.origin
        return bits.advance(used % 2**128)

    def refill(self) -> None:
        used = lib.ps_sampler_count(self.core.pointer).numbers_used
        numbers = np.random.Generator(self._bits_after(used)).random(lib.PS_SUPPLY)
        call(lib.py_sampler_supply, self.core.address, used, numbers)

    def after_failure(self) -> None:
        """The step has used nothing."""

    def mark(self) -> None:
        """`undo` needs none."""

    def undo(self, steps: int, mark: Any) -> None:
        lib.ps_sampler_rewind(self.core.pointer, steps, steps)

    def save(self, snapshot: Core) -> dict[str, Any]:
        used = lib.ps_sampler_count(snapshot.pointer).numbers_used
        return {"pcg64": self._bits_after(used).state, "seeded": self not in _unseeded}

    def start_earlier(self, ahead: list[float]) -> None:
        """State version 1 is past some numbers that it drew ahead, and holds them last first."""
        bits = self._bits_after(-len(ahead))
        self.origin = bits.state
        if np.random.Generator(bits).random(len(ahead)).tolist() != ahead[::-1]:
            raise ValueError(f"its numbers drawn ahead are not its generator's: {ahead}")


class SharedStream:
    """From the caller's generator, which lends a number just before each step."""

    __slots__ = ("_lender", "_mark", "core", "generator")

    def __init__(self, core: Core, generator: np.random.Generator) -> None:
        self.core, self.generator, self._mark = core, generator, None
        # No bytecode, and so no signal handler, runs between the drawing and the lending.
        lend = functools.partial(lib.ps_sampler_lend, core.pointer)
        self._lender = map(lend, iter(generator.random, None))

    def refill(self) -> None:
        self._mark = bookmark(self.generator)
        next(self._lender)

    def after_failure(self) -> None:
        if not math.isnan(number := lib.ps_sampler_lend(self.core.pointer, math.nan)):
            put_back(self.generator, np.array([number]), self._mark)

    def mark(self) -> Any:
        return self.generator.bit_generator.state

    def undo(self, steps: int, mark: Any) -> None:
        lib.ps_sampler_rewind(self.core.pointer, steps, 0)
        put_back(self.generator, steps, mark)

    def save(self, snapshot: Core) -> dict[str, Any]:
        number = lib.ps_sampler_lend(snapshot.pointer, math.nan)
        return {"generator": self.generator, "lent": None if math.isnan(number) else number}


Stream = OwnStream | SharedStream
_unseeded: weakref.WeakSet[OwnStream] = weakref.WeakSet()


def _reseed() -> None:
    for stream in _unseeded:
        stream.origin = np.random.PCG64().state
        call(lib.py_sampler_supply, stream.core.address, 0, np.empty(0))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed)


def new_stream(core: Core, rng: Any) -> Stream:
    generator = generator_of(rng)
    if is_stateful(rng):
        return SharedStream(core, generator)
    return OwnStream(core, generator.bit_generator.state, seeded=rng is not None)


def forget_stream(core: Core) -> None:
    """Ready a copy for a new stream."""
    lib.ps_sampler_rewind(core.pointer, 0, lib.ps_sampler_count(core.pointer).numbers_used)
    lib.ps_sampler_lend(core.pointer, math.nan)


def restored_stream(core: Core, saved: dict[str, Any]) -> Stream:
    if "generator" not in saved:
        stream = OwnStream(core, saved["pcg64"], saved["seeded"])
        stream.start_earlier(list(saved.get("ahead", ())))
        return stream
    if (number := saved.get("lent")) is not None:
        if not 0 <= number < 1:
            raise ValueError(f"its next number is {number}, which is not from 0 to 1")
        lib.ps_sampler_lend(core.pointer, number)
    return SharedStream(core, generator_of(saved["generator"]))
