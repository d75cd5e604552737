"""Speculative decoding: `Sampler.verify` and `verify_draft`."""

import numpy as np
import pytest
from numpy import nan

import pysoftmax as ps

from helpers import assert_follows, normal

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


@pytest.mark.parametrize("settings", KINDS)
@pytest.mark.parametrize("make_rng", [int, np.random.default_rng])
def test_speculation_never_changes_the_text(isa, rng, settings, make_rng):
    x, allowed = 2 * normal(rng, 90, 12), rng.random((90, 12)) < 0.9
    plain, sampler = (ps.Sampler(rng=make_rng(3), **settings) for _ in "ab")
    text, tokens = [plain.sample(x[i], allowed=allowed[i]) for i in range(90)], []
    while (done := len(tokens)) < 80:
        n = rng.integers(6)
        draft, rows = np.array(text[done : done + n], int), slice(done, done + n + 1)
        with pytest.raises(ValueError, match="NaN") as caught:
            sampler.verify([*x[rows][:-1], x[0] * nan], draft, allowed=allowed[rows])
        assert caught.value.row == (n,)
        wrong = rng.integers(n + 1)
        draft[wrong:] += 1
        tokens += sampler.verify(x[rows], draft, allowed=allowed[rows])
        assert len(tokens) == done + wrong + 1
    assert tokens == text[: len(tokens)]


def test_drafts_of_any_length_and_a_smaller_vocabulary(rng):
    target = np.eye(3)[[[1, 0, 2], [1, 2, 2], [2, 0, 0]]]
    target[2, 1:] = nan
    result = ps.verify_draft(target, [[1, 0], [1, -1], [-1, 9]], np.ones((3, 2, 2)))
    assert result.tolist() == [[1, 0, 2], [1, 2, -1], [2, -1, -1]]
    p, tokens = np.array([0.2, 0.3, 0.5]), rng.integers(2, size=(20_000, 1))
    result = ps.verify_draft(np.tile(p, (20_000, 2, 1)), tokens, np.ones((20_000, 1, 2)), rng=rng)
    assert_follows(result[:, 0], p)


@pytest.mark.parametrize("make_rng", [int, np.random.default_rng])
def test_a_draft_may_be_drawn_with_the_seed_that_verifies_it(make_rng):
    p, q = [0.2, 0.3, 0.5], [0.6, 0.3, 0.1]
    drafts = [ps.categorical(q, rng=make_rng(seed)) for seed in range(5000)]
    tokens = [ps.verify_draft([p, p], [d], [q], rng=make_rng(s))[0] for s, d in enumerate(drafts)]
    assert_follows(tokens, p)
