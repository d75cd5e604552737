"""Samplers that were pickled in formats 2 and 3."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import pysoftmax as ps

from helpers import SAMPLER_KINDS


def stored_sampler(version):
    kinds = {2: SAMPLER_KINDS[6] | SAMPLER_KINDS[7] | SAMPLER_KINDS[8], 3: SAMPLER_KINDS[9]}
    sampler = ps.Sampler(rng=2, **kinds[version])
    sampler.reset([9, -200])
    for _ in range(5):
        sampler.sample(np.linspace(0, 3, 50))
    return sampler


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_sampler_goes_on_with_the_same_tokens(version):
    stored = pickle.loads((Path(__file__).parent / f"data/sampler_v{version}.pickle").read_bytes())
    x, fresh = np.linspace(0, 3, 50), stored_sampler(version)
    assert [stored.sample(x) for _ in range(60)] == [fresh.sample(x) for _ in range(60)]
