"""Draws by Gumbel noise."""

import numpy as np
import pytest

import pysoftmax as ps

from helpers import assert_follows, normal, real_logits


@pytest.mark.parametrize("settings", [{}, {"top_k": 300}])
@pytest.mark.parametrize("source", ["seed", "grid"])
def test_gumbel_draws_follow_the_distribution(rng, settings, source):
    x, sampler = 2 * normal(rng, 1500), ps.Sampler(rng=0, draw="gumbel", **settings)
    numbers = np.linspace(0, 1, 40_000) if source == "grid" else [None] * 40_000
    assert_follows([sampler.sample(x, u=u) for u in numbers], sampler.probs(x))


def test_gumbel_noise_is_the_same_everywhere(isa):
    """The winner of any set of tokens also wins in every subset that holds it."""
    x, sampler = np.sin(np.arange(5000)), ps.Sampler(draw="gumbel")
    winners = [sampler.sample(x, u=u) for u in (0, 0.25, 0.5, 1)]
    assert winners == [3238, 2461, 1003, 4445]  # seeded texts depend on these
    for u in np.linspace(0, 1, 50):
        winner = sampler.sample(x, u=u)
        assert sampler.sample(x, u=u, allowed=np.arange(5000) % 7 == winner % 7) == winner
        assert sampler.fork().sample(x[: winner + 1], u=u) == winner


def test_gumbel_draws_barely_move_under_noise(rng):
    x = real_logits().astype(np.float32) / 2
    noisy, u = x + 0.002 * normal(rng, len(x)), rng.random(1500)
    flips = {}
    for draw in ("cdf", "gumbel"):
        sampler = ps.Sampler(draw=draw)
        flips[draw] = sum(sampler.sample(x, u=n) != sampler.sample(noisy, u=n) for n in u)
    assert flips["gumbel"] <= 8 < flips["cdf"] / 4
