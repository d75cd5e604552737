"""Uniform numbers. A call that fails leaves the caller's generator as it was."""

from __future__ import annotations  # so that numpy.random is imported only when it is needed

import copy
import functools
import os
import pickle
from typing import Any

import numpy as np

from pysoftmax._arrays import FLOAT64, as_doubles, floats
from pysoftmax._checks import count, real
from pysoftmax._core import lib
from pysoftmax._types import Array, Shape


@functools.cache
def _unseeded_generator() -> np.random.Generator:
    return np.random.default_rng()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unseeded_generator.cache_clear)


def generator_of(rng: Any) -> np.random.Generator:
    if type(rng) is np.random.Generator:
        return rng
    if isinstance(rng, np.random.RandomState):  # NumPy 1 can't wrap it
        return np.random.Generator(rng._bit_generator)
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"rng must be a seed or a NumPy generator, not {rng!r}: {error}"
        ) from None


def is_stateful(rng: Any) -> bool:
    return isinstance(rng, np.random.Generator | np.random.BitGenerator | np.random.RandomState)


def bookmark(generator: np.random.Generator) -> Any:
    """What `put_back` will need. PCG64 needs nothing, since it can step backwards."""
    bits = generator.bit_generator
    return None if type(bits) is np.random.PCG64 else bits.state


def put_back(generator: np.random.Generator, numbers: Array | int, mark: Any) -> None:
    """Undo the drawing of some numbers, unless another thread's would then be repeated.

    With a state as the mark, it is enough to say how many they were.
    """
    bits: Any = generator.bit_generator
    replay, drawn = copy.deepcopy(bits), numbers if isinstance(numbers, int) else numbers.size
    with bits.lock:
        replay.state = now = bits.state
        if mark is None:
            mark = now | {"state": replay.advance(-drawn % 2**128).state["state"]}
        replay.state = mark
        again = np.random.Generator(replay).random(drawn)
        ours = isinstance(numbers, int) or np.array_equal(again, numbers.reshape(-1))
        if ours and pickle.dumps(replay.state) == pickle.dumps(now):
            bits.state = mark


def draws_shape(size: Any) -> Shape | None:
    if size is None:
        return None
    return tuple(count(n, "size") for n in (size if np.iterable(size) else (size,)))


def checked_u(u: Any) -> float:
    number = real(u, "u")
    if not 0 <= number <= 1:
        raise ValueError(f"u must be from 0 to 1, not {number}")
    return number


class Uniforms:
    """The uniform numbers of one call: the caller's `u`, or else fresh ones from `rng`.

    Use it as a context, which puts the numbers back if the call fails.
    """

    __slots__ = ("_generator", "_mark", "_values")

    def __init__(self, rng: Any, u: Any, batch: Shape, size: Shape | None = None) -> None:
        self._generator = None
        if u is None:
            generator = _unseeded_generator() if rng is None else generator_of(rng)
            if generator is rng or (rng is not None and is_stateful(rng)):
                self._generator, self._mark = generator, bookmark(generator)
            self._values: Array = generator.random(batch + size if size else batch)
            return
        values = floats(u, "u")
        if values.dtype is not FLOAT64 or not values.flags.carray:
            values = as_doubles(values)
        self._values = values
        if values.shape[: len(batch)] != batch or size not in (None, values.shape[len(batch) :]):
            wanted = f"start with the batch's, {batch}" if size is None else f"be {batch + size}"
            raise ValueError(f"u has shape {values.shape}; it must {wanted}")
        if not lib.py_all_fractions(id(values)):
            checked_u(float(values.min()))
            checked_u(float(values.max()))

    def __enter__(self) -> Array:
        return self._values

    def __exit__(self, failure: object, error: object, traceback: object) -> None:
        if failure and self._generator:
            put_back(self._generator, self._values, self._mark)
