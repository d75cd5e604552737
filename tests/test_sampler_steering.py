"""Mirostat, adaptive-p and the dynamic temperature."""

import pickle

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose

import pysoftmax as ps

import reference
from helpers import normal


def steered(x, mu, temperature, spread, exponent):
    """Top-k, dynamic temperature and mirostat, in float64."""
    z = np.where(x >= np.sort(x)[-40], x.astype(float), -inf)
    low, high = max(0, temperature - spread), temperature + spread
    p = reference.softmax(
        z / (low + (high - low) * (reference.entropy(z) / np.log(40)) ** exponent)
    )
    p = np.where((p >= 2.0**-mu) | (p == p.max()), p, 0)
    return p / p.sum()


@pytest.mark.parametrize(
    ("temperature", "spread", "exponent"), [(1, 0.5, 1), (0.2, 1, 2), (1, 0, 1)]
)
@pytest.mark.parametrize("tau", [0.4, 3])
def test_mirostat_and_dynamic_temperature_follow_the_reference(
    isa, rng, temperature, spread, exponent, tau
):
    settings = {"temperature": temperature, "dynatemp_range": spread, "dynatemp_exponent": exponent}
    sampler = ps.Sampler(
        rng=0, order="llama.cpp", top_k=40, mirostat_tau=tau, mirostat_eta=0.3, **settings
    )
    mus = [2 * tau]
    for action in rng.integers(12, size=150):
        x = 2 * normal(rng, 300)
        if action == 0:
            sampler = pickle.loads(pickle.dumps(sampler))
        elif action == 1:
            sampler = sampler.fork(1)
        elif action == 2:
            sampler.rewind(n := len(mus) // 3)
            del mus[len(mus) - n :]
        elif action == 3:
            sampler.accept(5)
            mus.append(mus[-1])
        elif action == 4:
            with pytest.raises(ValueError, match="NaN"):
                ps.sample_batch([sampler, ps.Sampler()], [x, x * nan])
        elif action == 5 and len(mus) > 20:
            sampler.reset([1])
            del mus[1:]
        expected = steered(x, mus[-1], temperature, spread, exponent)
        assert_allclose(sampler.probs(x), expected, rtol=2e-5, atol=1e-9)
        mus.append(mus[-1] - 0.3 * (-np.log2(expected[sampler.sample(x)]) - tau))


def test_dynamic_temperature_counts_no_banned_token():
    sampler = ps.Sampler(dynatemp_range=0.5)
    assert_allclose(sampler.probs([1, 2, -inf, -inf])[:2], sampler.probs([1, 2]), 1e-6)
    assert sampler.sample([-inf, 1]) == 1


@pytest.mark.parametrize(("target", "decay"), [(0.1, 0.9), (0.55, 0.99), (1, 0)])
@pytest.mark.parametrize("others", [{}, {"min_p": 0.02}, {"xtc_probability": 1, "top_k": 30}])
def test_adaptive_p_follows_the_reference(isa, rng, target, decay, others):
    sampler = ps.Sampler(rng=0, adaptive_target=target, adaptive_decay=decay, **others)
    averages = [target]
    for action in rng.integers(10, size=60):
        x = 3 * normal(rng, 200)
        if action == 0:
            sampler = pickle.loads(pickle.dumps(sampler))
        elif action == 1:
            sampler = sampler.fork(1)
        elif action == 2:
            sampler.rewind(n := len(averages) // 3)
            del averages[len(averages) - n :]
        elif action == 3:
            sampler.accept(5)
            averages.append(averages[-1])
        elif action == 4 and len(averages) > 12:
            sampler.reset([1])
            del averages[1:]
        p = reference.sampling_probs(x, **others)
        expected = reference.adaptive_p(p, np.clip(2 * target - averages[-1], 0, 1))
        assert_allclose(sampler.probs(x), expected, rtol=1e-4)
        averages.append(decay * averages[-1] + (1 - decay) * p[sampler.sample(x)])


@pytest.mark.parametrize("ban", [-inf, -1e9, -100])
def test_adaptive_p_brings_back_no_banned_token(ban):
    probs = ps.Sampler(adaptive_target=0.01, logit_bias={1: ban}).probs([3, 4, 2, 1])
    assert (probs > 0).tolist() == [True, False, True, True]


def test_each_stage_keeps_its_own_state_and_only_one_may_be_on(rng):
    x, sampler = normal(rng, 50), ps.Sampler(rng=0, mirostat_tau=2)
    with pytest.raises(ValueError, match="mirostat_tau and adaptive_target"):
        sampler.adaptive_target = 0.5
    sampler.sample(x)
    steered_probs = sampler.probs(x)
    sampler.mirostat_tau, sampler.adaptive_target = 0, 0.5
    assert_allclose(sampler.probs(x), ps.Sampler(adaptive_target=0.5).probs(x), 0)
    sampler.sample(x)
    sampler.adaptive_target, sampler.mirostat_tau = 0, 2
    assert_allclose(sampler.probs(x), steered_probs, 0)
