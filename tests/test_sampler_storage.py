"""A `Sampler` that was pickled in format 2."""

import pickle
from pathlib import Path

import numpy as np

import pysoftmax as ps

KINDS = [
    {},
    {"temperature": 0},
    {"top_k": 4, "top_p": 0.9, "min_p": 0.05, "order": "llama.cpp"},
    {"typical_p": 0.8, "top_n_sigma": 2, "eta_cutoff": 0.01, "xtc_probability": 0.5},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.1, "penalty_window": 9},
    {"dry_multiplier": 1, "dry_window": 20, "no_repeat_ngram_size": 4, "logit_bias": {2: 1}},
    {"min_tokens": 30, "stop_ids": [0, 1], "banned_sequences": [[2, 3], [4]]},
    {"mirostat_tau": 1.5, "dynatemp_range": 0.5},
    {"draw": "gumbel", "top_p": 0.95},
]


def stored_sampler():
    sampler = ps.Sampler(rng=2, **KINDS[6] | KINDS[7] | KINDS[8])
    sampler.reset([9, -200])
    for _ in range(5):
        sampler.sample(np.linspace(0, 3, 50))
    return sampler


def test_a_version_2_pickle_still_loads():
    stored = pickle.loads((Path(__file__).parent / "data/sampler_v2.pickle").read_bytes())
    x, fresh = np.linspace(0, 3, 50), stored_sampler()
    assert [stored.sample(x) for _ in range(60)] == [fresh.sample(x) for _ in range(60)]
