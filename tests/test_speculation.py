"""Speculative decoding: `Sampler.verify` and `verify_draft`."""

import numpy as np
import pytest
from numpy import nan

import pysoftmax as ps

from helpers import SAMPLER_KINDS, assert_follows, normal


@pytest.mark.parametrize("settings", SAMPLER_KINDS)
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
