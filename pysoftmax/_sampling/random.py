"""Where uniform numbers come from."""

from __future__ import annotations  # so that numpy.random is imported only when it is needed

import functools
import os
from typing import Any

import numpy as np


@functools.cache
def _unseeded_generator() -> np.random.Generator:
    return np.random.default_rng()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unseeded_generator.cache_clear)


def generator_of(rng: Any) -> np.random.Generator:
    if isinstance(rng, np.random.RandomState):  # NumPy 1 can't wrap it
        return np.random.Generator(rng._bit_generator)
    try:
        if isinstance(rng, bool):
            raise TypeError("a flag is no seed")
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"rng must be a seed or a NumPy generator, not {rng!r}: {error}"
        ) from None


def is_shared(rng: Any) -> bool:
    """Whether it is a generator that the caller goes on using, and not only a seed."""
    return isinstance(rng, np.random.Generator | np.random.BitGenerator | np.random.RandomState)


def generator_for(rng: Any, u: Any = None) -> np.random.Generator | None:
    """Where a call takes its numbers from, unless it is given them as `u`."""
    if u is not None:
        return None
    if type(rng) is np.random.Generator:
        return rng
    return _unseeded_generator() if rng is None else generator_of(rng)


def after_drawing(pcg64_state: Any, count: int) -> np.random.Generator:
    """A generator that is so many numbers on from this state, or before it."""
    bits = np.random.PCG64(0)
    bits.state = pcg64_state
    return np.random.Generator(bits.advance(count % 2**128))
