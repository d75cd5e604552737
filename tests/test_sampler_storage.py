"""A `Sampler` that was pickled in format 2."""

import pickle
from pathlib import Path

import numpy as np

import pysoftmax as ps

from helpers import SAMPLER_KINDS


def stored_sampler():
    sampler = ps.Sampler(rng=2, **SAMPLER_KINDS[6] | SAMPLER_KINDS[7] | SAMPLER_KINDS[8])
    sampler.reset([9, -200])
    for _ in range(5):
        sampler.sample(np.linspace(0, 3, 50))
    return sampler


def test_a_version_2_pickle_still_loads():
    stored = pickle.loads((Path(__file__).parent / "data/sampler_v2.pickle").read_bytes())
    x, fresh = np.linspace(0, 3, 50), stored_sampler()
    assert [stored.sample(x) for _ in range(60)] == [fresh.sample(x) for _ in range(60)]
