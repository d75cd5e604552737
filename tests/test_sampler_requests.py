"""The settings, masks and log-probabilities that a server's requests ask of a `Sampler`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pysoftmax as ps

import reference
from helpers import SAMPLER_KINDS, assert_same_bits, normal


@pytest.mark.parametrize("settings", SAMPLER_KINDS)
def test_logprobs_are_those_of_probs(rng, settings):
    x, sampler = normal(rng, 2000), ps.Sampler(rng=0, **settings)
    probs, twin = sampler.probs(x), sampler.fork(0)
    token, logprob = sampler.sample(x, return_logprob=True)
    assert logprob == pytest.approx(np.log(probs[token]), abs=1e-6)
    assert ps.sample_batch([twin], [x], return_logprob=True) == ([token], [logprob])


def test_stop_ids_and_banned_sequences():
    sampler = ps.Sampler(
        temperature=0, min_tokens=3, stop_ids={0}, banned_sequences=[[7, 1], [2, 1, 1]]
    )
    sampler.reset([7])
    assert [sampler.sample([3, 2, 1]) for _ in range(4)] == [2, 1, 2, 0]
    sampler.rewind(3)
    assert sampler.sample([3, 2, 1]) == 1
    with pytest.raises(ValueError, match="banned_sequences holds id 1"):
        sampler.sample([0])


@pytest.mark.parametrize(("own", "shared"), [(3, 40), (40, 3), (None, 6), (0, None)])
def test_dry_has_its_own_window(rng, own, shared):
    history, x = [0, 1, 2, 3, 4, 0, 1, 3, 0, 1], normal(rng, 5)
    sampler = ps.Sampler(
        dry_multiplier=1, dry_window=own, penalty_window=shared, repetition_penalty=2
    )
    sampler.reset(history)
    z = reference.adjusted_logits(x, history, [], penalty_window=shared, repetition_penalty=2)
    z = reference.adjusted_logits(
        z, history, [], penalty_window=shared if own is None else own, dry_multiplier=1
    )
    assert_allclose(sampler.probs(x), reference.softmax(z), 1e-6)


def test_settings_as_requests_carry_them(rng):
    x, nothing = normal(rng, 50), dict.fromkeys(ps.Sampler.__init__.__kwdefaults__)
    assert repr(ps.Sampler(**nothing | {"top_k": -1})) == "Sampler()"
    assert ps.Sampler(logit_bias={"7": -100}).logit_bias == {7: -100}
    probs = ps.sampling_probs([x, x], temperature=None, top_k=[-1, 0], top_p=[None, 1], min_p=None)
    assert_same_bits(probs, ps.sampling_probs([x, x]))


def test_a_fork_has_its_own_history_settings_and_generator(rng):
    x, sampler, fresh = (
        normal(rng, 99),
        ps.Sampler(rng=0, presence_penalty=9),
        ps.Sampler(rng=4, presence_penalty=9),
    )
    for _ in range(5):
        fresh.accept(sampler.sample(x))
    before, fork = pickle.dumps(sampler), sampler.fork(4)
    assert [fork.sample(x) for _ in range(20)] == [fresh.sample(x) for _ in range(20)]
    fork.top_k = 1
    assert pickle.dumps(sampler) == before


def test_each_row_has_its_own_kind_of_mask():
    samplers, x = [ps.Sampler(temperature=0) for _ in range(3)], np.tile(np.arange(40.0), (3, 1))
    allowed = [None, np.arange(40) < 35, np.int32([[0b110]])]
    assert ps.sample_batch(samplers, x, allowed=allowed).tolist() == [39, 34, 2]
    with pytest.raises(ValueError, match="no candidate") as caught:
        ps.sample_batch(samplers, x, allowed=[None, None, np.zeros(40, bool)])
    assert caught.value.row == (2,)
    assert ps.sample_batch([], x[:0], allowed=[]).shape == (0,)
    assert samplers[0].verify(x[None], [[0, 0]], allowed=x[None] < 9) == [8]
