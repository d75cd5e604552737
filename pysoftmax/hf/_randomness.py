"""Where the rows of a batch get their random numbers."""

import copy
from typing import Any

import numpy as np
import torch

from pysoftmax._sampling.random import is_shared


class Randomness:
    """A seed gives each row a stream of its own. A generator, or else torch's, serves all in turn.

    Nothing is drawn from those ahead of a step, so setting their state always repeats a text.
    """

    def __init__(self, rng: Any) -> None:
        self._from_torch = rng is None
        self._rng: Any = rng
        if not is_shared(rng):
            # A seed is copied, since spawning would change the caller's SeedSequence.
            self._rng = np.random.default_rng(copy.deepcopy(rng))
        self._shared = self._from_torch or self._rng is rng

    def rng_for_row(self, index: int) -> Any:
        return self._rng if self._shared or index == 0 else self._rng.spawn(1)[0]

    def begin_step(self) -> None:
        """Ask torch at every step, since we can't tell when it has been seeded again."""
        if self._from_torch:
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
            self._rng.bit_generator.state = np.random.PCG64(seed).state
