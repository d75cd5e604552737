"""What a server needs of a Sampler: speculation, Gumbel draws, and the settings of requests."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose

import pysoftmax as ps

import reference
from helpers import assert_follows, assert_same_bits, normal, real_logits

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


@pytest.mark.parametrize("settings", KINDS)
def test_logprobs_are_those_of_probs(rng, settings):
    x, sampler = normal(rng, 2000), ps.Sampler(rng=0, **settings)
    probs, twin = sampler.probs(x), sampler.fork(0)
    token, logprob = sampler.sample(x, return_logprob=True)
    assert logprob == pytest.approx(np.log(probs[token]), abs=1e-6)
    assert ps.sample_batch([twin], [x], return_logprob=True) == ([token], [logprob])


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
