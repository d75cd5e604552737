"""Uniform numbers. A call that fails leaves the caller's generator as it was."""

from __future__ import annotations  # so that numpy.random is imported only when it is needed

import functools
import os
import weakref
from typing import Any, TypeAlias

import numpy as np

from pysoftmax._arrays import FLOAT64, Array, ArrayLike, Shape, floats
from pysoftmax._checks import real

# Whatever numpy.random.default_rng takes.
Seed: TypeAlias = Any

_unseeded_streams: weakref.WeakSet[Stream] = weakref.WeakSet()


@functools.cache
def _unseeded_generator() -> np.random.Generator:
    return np.random.default_rng()


def _reseed() -> None:
    _unseeded_generator.cache_clear()
    for stream in _unseeded_streams:
        stream.generator, stream.ahead = np.random.default_rng(), []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed)


def _generator(rng: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"rng must be a seed or a NumPy generator, not {rng!r}: {error}"
        ) from None


def _is_stateful(rng: Seed) -> bool:
    return isinstance(rng, np.random.Generator | np.random.BitGenerator | np.random.RandomState)


def checked_u(u: Any) -> float:
    number = real(u, "u")
    if not 0 <= number <= 1:
        raise ValueError(f"u must be from 0 to 1, not {number}")
    return number


class Uniforms:
    """The uniform numbers of one call: the caller's `u`, or else fresh ones from `rng`."""

    __slots__ = ("_bits", "_state", "values")

    def __init__(self, rng: Seed, u: ArrayLike, batch: Shape, size: Shape | None = None) -> None:
        self._state = None
        if u is None:
            generator = _unseeded_generator() if rng is None else _generator(rng)
            if _is_stateful(rng):
                self._bits = generator.bit_generator
                self._state = self._bits.state
            self.values: Array = generator.random(batch + (size or ()))
            return
        self.values = values = np.require(floats(u, "u"), FLOAT64, ("C", "A"))
        if values.shape[: len(batch)] != batch or size not in (None, values.shape[len(batch) :]):
            wanted = f"start with the batch's, {batch}" if size is None else f"be {batch + size}"
            raise ValueError(f"u has shape {values.shape}; it must {wanted}")
        if values.size:
            checked_u(float(values.min()))
            checked_u(float(values.max()))

    def put_back(self) -> None:
        if self._state is not None:
            self._bits.state = self._state


class Stream:
    """A sampler's uniform numbers, one a step."""

    __slots__ = ("__weakref__", "_state", "ahead", "generator", "shared")

    def __init__(self, rng: Seed) -> None:
        self.generator = _generator(rng)
        self.shared = _is_stateful(rng)
        # Numbers drawn early from a generator that nobody else can see, the next one last.
        self.ahead: list[float] = []
        if rng is None:
            _unseeded_streams.add(self)

    def take(self) -> float:
        if self.shared:
            self._state = self.generator.bit_generator.state
            return self.generator.random()
        if not self.ahead:
            self.ahead = self.generator.random(32)[::-1].tolist()
        return self.ahead.pop()

    def put_back(self, u: float) -> None:
        if self.shared:
            self.generator.bit_generator.state = self._state
        else:
            self.ahead.append(u)

    def save(self) -> dict[str, Any]:
        if self.shared:
            return {"generator": self.generator}
        return {
            "pcg64": self.generator.bit_generator.state,
            "ahead": list(self.ahead),
            "seeded": self not in _unseeded_streams,
        }

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Stream:
        if "generator" in saved:
            return cls(saved["generator"])
        stream = cls(0 if saved["seeded"] else None)
        stream.generator = np.random.Generator(np.random.PCG64())
        stream.generator.bit_generator.state = saved["pcg64"]
        stream.ahead = list(saved["ahead"])
        return stream
