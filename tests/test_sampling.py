import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import pysoftmax as ps

import reference
from helpers import assert_follows, assert_same_bits, layouts, normal, real_logits, seeded_rngs

pytestmark = pytest.mark.usefixtures("isa")
f32 = np.float32

ROWS = {
    "normal": lambda rng, n: normal(rng, n) * 3,
    "equal": lambda rng, n: np.full(n, -7, f32),
    "rising": lambda rng, n: np.sort(normal(rng, n)),
    "falling": lambda rng, n: -np.sort(normal(rng, n)),
    "ties": lambda rng, n: (normal(rng, n) + 9).astype(ml_dtypes.bfloat16).astype(f32),
    "few values": lambda rng, n: normal(rng, n).round(),
    "banned": lambda rng, n: np.where(rng.permutation(n) <= n // 50, normal(rng, n), f32(-inf)),
}
SETTINGS = {
    "temperature": lambda rng: rng.choice([0, 0.6, 1.3, 50], p=[0.05, 0.4, 0.4, 0.15]),
    "top_k": lambda rng: int(rng.choice([1, 2, 40, 300, 5000])),
    "top_p": lambda rng: rng.uniform(0.01, 0.999),
    "min_p": lambda rng: rng.random() ** 4,
    "typical_p": lambda rng: rng.uniform(0.01, 0.999),
    "epsilon_cutoff": lambda rng: 10 ** rng.uniform(-5, -1),
    "eta_cutoff": lambda rng: 10 ** rng.uniform(-5, -1),
    "top_n_sigma": lambda rng: rng.uniform(0.1, 4),
    "xtc_probability": lambda rng: rng.choice([0.3, 1]),
    "xtc_threshold": lambda rng: 10 ** rng.uniform(-3, -0.5),
}


def kept(logits, **settings):
    return set(np.flatnonzero(ps.Sampler(**settings).probs(f32(logits))))


def assert_inverts(draw, probs, uniforms):
    cdf = np.append(0, np.cumsum(probs, dtype=np.float64))
    for u in uniforms:
        token = draw(u)
        assert probs[token] > 0
        assert cdf[token] - 2e-7 <= u <= cdf[token + 1] + 2e-7
    assert (draw(0.0), draw(1.0)) == tuple(np.flatnonzero(probs)[[0, -1]])


def test_known_kept_sets():
    assert kept([0, 0, 0, 0], top_p=0.5) == {0, 1}
    assert [kept([0, -20], top_p=p) for p in (0, 1e-30, 1)] == [{0}, {0}, {0, 1}]
    assert kept([1, 2, 3], top_k=4) == kept([1, 2, 3], top_k=2**40) == {0, 1, 2}
    assert [kept([1, 4, 4, 4], top_k=k) for k in (1, 2)] == [{1}, {1, 2}]
    assert kept(np.log([0.4, 0.3, 0.2, 0.1]), top_k=2, top_p=0.5) == {0}
    z = np.log([0.5, 0.3, 0.2])
    assert kept(z, temperature=0.5, top_p=0.6) == {0}
    assert kept(z, temperature=0.5, top_p=0.6, order="llama.cpp") == {0, 1}
    assert kept(z, min_p=0.5, top_p=0.6) == {0, 1}
    assert kept(z, min_p=0.5, top_p=0.6, order="vllm") == {0}
    assert kept(z, xtc_probability=1, xtc_threshold=0.25) == {1, 2}
    assert kept([-3e38] * 3, xtc_probability=1, xtc_threshold=0.4) == {0, 1, 2}
    assert kept([1, 1, 0], min_p=1) == {0, 1}
    assert kept([0, 1, 1], epsilon_cutoff=0.9) == {1}


@given(
    seeded_rngs,
    st.sampled_from(sorted(ROWS)),
    st.integers(1, 200) | st.sampled_from([1025, 4097, 20_011]),
    st.sets(st.sampled_from(sorted(SETTINGS)), max_size=5),
    st.sampled_from(sorted(reference.ORDERS)) | st.permutations(reference.ORDERS["vllm"]),
)
def test_matches_the_sorting_reference(rng, kind, n, names, order):
    x = ROWS[kind](rng, n)
    settings = {name: SETTINGS[name](rng) for name in sorted(names)} | {"order": order}
    sampler, before = ps.Sampler(**settings), x.copy()
    probs, expected = sampler.probs(x), reference.sampling_probs(x, **settings)
    assert_array_equal(probs > 0, expected > 0)
    assert_allclose(probs, expected, rtol=1e-5)
    assert_inverts(lambda u: sampler.sample(x, u=u), probs, rng.random(5))
    assert_same_bits(x, before)


@pytest.mark.parametrize("name", sorted(SETTINGS))
@pytest.mark.parametrize("temperature", [0.8, 1.5])
def test_real_logits(rng, name, temperature):
    x, settings = real_logits(), {"temperature": temperature, name: SETTINGS[name](rng)}
    probs, expected = ps.Sampler(**settings).probs(x), reference.sampling_probs(x, **settings)
    assert_array_equal(probs > 0, expected > 0)
    assert_allclose(probs, expected, rtol=1e-5)


@given(seeded_rngs, st.integers(1, 3000), layouts, st.sampled_from("efd"), st.booleans())
def test_each_row_has_its_own_settings_and_grammar(rng, n, layout, dtype, packed):
    x, u = (normal(rng, 2, 3, n) * 2).astype(dtype), rng.random((2, 3))
    settings = {
        name: np.reshape([SETTINGS[name](rng) for _ in range(np.prod(shape))], shape)
        for name, shape in [("temperature", (2, 3)), ("top_k", (3,)), ("top_p", (2, 1))]
    }
    flags = allowed = rng.random((3, n)) < 0.5
    flags[:, 0] = True
    if packed:
        words = max(-(-n // 32) - rng.integers(2), 1)  # a tokenizer may know fewer tokens
        flags[:, 32 * words :] = False
        bits = np.pad(flags, [(0, 0), (0, 64)], constant_values=True)[:, : 32 * words]
        allowed = np.packbits(bits, -1, "little").view("<i4")
    hidden = layout(np.where(flags, x, nan).astype(dtype))
    probs = ps.sampling_probs(hidden, allowed=layout(allowed), min_p=0.01, **settings)
    ids = ps.sample(hidden, allowed=allowed, min_p=0.01, u=u, **settings)
    for i in np.ndindex(2, 3):
        own = {name: np.broadcast_to(value, (2, 3))[i] for name, value in settings.items()}
        row = np.where(flags[i[1]], x[i], -inf)
        assert_allclose(probs[i], reference.sampling_probs(row, min_p=0.01, **own), rtol=1e-5)
        assert_same_bits(probs[i], ps.sampling_probs(row, min_p=0.01, **own))
        assert ids[i] == ps.sample(row, min_p=0.01, u=u[i], **own)


def test_a_greedy_row_beside_a_random_one():
    x = f32([[-inf, 1, 2]] * 2)
    draws = {tuple(ps.sample(x, temperature=[0, 1], top_k=[0, 2], rng=s)) for s in range(50)}
    assert draws == {(2, 1), (2, 2)}


def test_a_seed_means_the_generators_numbers(rng):
    x = normal(rng, 4, 100)
    assert_same_bits(ps.sample(x, rng=5), ps.sample(x, u=np.random.default_rng(5).random(4)))


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9, "temperature": 1.4}, {"top_k": 50}])
def test_frequencies(rng, settings):
    x = real_logits()
    draws = ps.sample(x, u=rng.random(50_000), **settings)
    assert_follows(draws, reference.sampling_probs(x, **settings))


def test_xtc_frequencies():
    z, settings = (
        np.log([0.1, 0.4, 0.05, 0.3, 0.15]),
        {"xtc_probability": 0.4, "xtc_threshold": 0.12},
    )
    sampler = ps.Sampler(rng=0, **settings)
    assert_follows(
        [sampler.sample(z) for _ in range(10_000)], reference.sampling_probs(z, **settings)
    )


@pytest.mark.parametrize("temperature", [5e-324, 1e-45, 1e-20, 1e20, 1e38, 1e308])
def test_no_temperature_overflows(temperature):
    x = f32([[3e38, -3e38, 0, -inf], [1e-45, 0, 3e-45, -inf]])
    expected = reference.softmax(x, temperature=temperature)
    assert_allclose(ps.sampling_probs(x, temperature=temperature), expected, rtol=1e-5)
    for name in SETTINGS.keys() - {"temperature"}:
        sampler = ps.Sampler(temperature=temperature, **{name: 2 if name == "top_k" else 0.5})
        assert sampler.probs(x[0]).sum() == pytest.approx(1)


@pytest.mark.parametrize("n", [3, 700, 5000])
def test_infinities_share_everything(n):
    x = np.zeros(n, f32)
    x[[0, -1]], x[1] = inf, -inf
    assert_array_equal(ps.sampling_probs(x, top_p=0.9), np.where(x == inf, 0.5, 0))
    assert (ps.sample(x, u=0.6), ps.sample(x, temperature=0)) == (n - 1, 0)


@pytest.mark.parametrize("n", [2, 700, 5000])
@pytest.mark.parametrize("function", [ps.sample, ps.sampling_probs, ps.greedy])
def test_a_bad_row_is_named(rng, n, function):
    for place in {0, n // 2, n - 1}:
        x = normal(rng, 4, n)
        x[2, place] = nan
        with pytest.raises(ValueError, match="row 2 holds a NaN"):
            function(x)
    x[2] = -inf
    with pytest.raises(ValueError, match="row 2 has no candidate"):
        function(x)


STATISTICS = [
    {"top_n_sigma": 1},
    {"top_n_sigma": 1, "temperature": 0.01},
    {"top_n_sigma": 1, "temperature": 100, "order": "llama.cpp"},
    {"top_n_sigma": 1e6, "temperature": 100},
    {"dynatemp_range": 0.5},
    {"typical_p": 0.9},
    {"eta_cutoff": 0.01},
]


@pytest.mark.parametrize("dtype", "efd")
@pytest.mark.parametrize("count", [1, 7, 49_000, 49_997, 49_999])
def test_a_finite_ban_skews_no_statistic(rng, dtype, count):
    x, places = normal(rng, 50_000).astype(dtype), rng.permutation(50_000)[:count]
    lowest = float(np.finfo(dtype).min)
    bans = [x[places] - 1e4, max(-1e9, lowest), lowest, np.geomspace(-1e4, lowest / 2, count)]
    for settings in STATISTICS:
        x[places] = -inf
        expected = ps.Sampler(**settings).probs(x)
        for ban in bans:
            x[places] = ban
            probs = ps.Sampler(**settings).probs(x)
            assert_array_equal(probs > 0, expected > 0)
            assert_allclose(probs, expected, rtol=1e-5)


@pytest.mark.parametrize("temperature", [0.1, 1, 1e6])
@pytest.mark.parametrize("shift", [0, -2e4, 1e4])
def test_top_n_sigma_sees_through_biases_and_penalties(rng, temperature, shift):
    x = (normal(rng, 50_000) * 64).round() / 64 + f32(shift)
    rest = x[3:].astype(float)
    expected = 3 + np.flatnonzero(rest >= rest.max() - rest.std())
    settings = {"top_n_sigma": 1, "temperature": temperature}
    biased = ps.Sampler(logit_bias={0: -100, 1: -1e9, 2: -1e30}, **settings)
    repeating = ps.Sampler(dry_multiplier=0.8, **settings)
    run = list(range(10, 50))
    repeating.reset([*run, 0, *run[10:], 1, *run[20:], 2, *run])
    for sampler in (biased, repeating):
        assert_array_equal(np.flatnonzero(sampler.probs(x)), expected)


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("scale", [1e-20, 30, 1e4, 1e20])
def test_logits_that_are_only_spread_widely_are_not_bans(dtype, scale):
    x = real_logits().astype(float)
    probs = ps.Sampler(top_n_sigma=4, temperature=scale).probs((x * scale).astype(dtype))
    assert_array_equal(probs > 0, x >= x.max() - 4 * x.std())


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("n", [2, 7, 40, 64])
@pytest.mark.parametrize("temperature", [1, 0.3, 1e-12])
def test_a_short_row_draws_the_same_alone_as_in_a_batch(rng, dtype, n, temperature):
    x, u = (rng.standard_normal((150, n)) * 3 * temperature).astype(dtype), rng.random(150)
    x[1] += 1e12 * temperature
    x[2, 0], x[3, :2], x[4, 0], x[5, 0] = -inf, inf, np.finfo(dtype).min, np.finfo(dtype).max
    x[6, 0], x[6, 1] = np.finfo(dtype).max, inf
    allowed = (rng.random(x.shape) < 0.8) | (np.arange(n) == 1)
    options = {"temperature": temperature, "return_logprob": True}
    ids, logprobs = ps.sample(x, u=u, allowed=allowed, **options)
    expected = reference.log_softmax(x, -1, temperature, allowed)
    assert_allclose(logprobs, expected[np.arange(150), ids], atol=2e-6)
    for i in range(150):
        assert ps.sample(x[i], u=u[i], allowed=allowed[i], **options) == (ids[i], logprobs[i])
    for bad, message in [(nan, "NaN"), (-inf, "no ")]:
        x[9] = bad
        with pytest.raises(ValueError, match=message):
            ps.sample(x, u=u, **options)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"top_k": 5, "temperature": 0.3}])
@pytest.mark.parametrize("size", [3, 50, 200_000])
def test_float64_logits_give_probabilities_that_multinomial_accepts(rng, settings, size):
    for z in rng.standard_normal((20, size)):
        for probs in ps.sampling_probs(z, **settings), ps.Sampler(**settings).probs(z):
            assert probs.dtype == np.float64
            assert abs(probs.sum() - 1) < 1e-13
            assert rng.multinomial(5, probs).sum() == 5
    assert ps.sampling_probs(z.astype(np.float32), **settings).dtype == np.float32


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("n", [1, 2, 11, 64])
def test_the_probabilities_of_short_rows_are_the_same_in_a_batch(isa, rng, n, dtype):
    x, allowed = rng.normal(0, 9, (3, 70, n)).astype(dtype), np.arange(n) % 3 < 2
    x[0, 0, 0] = np.inf
    options = {"temperature": 0.7, "allowed": allowed}
    alone = [[ps.sampling_probs(row, **options) for row in rows] for rows in x]
    np.testing.assert_array_equal(ps.sampling_probs(x, **options), alone)
    x[2, 5, 0] = np.nan
    with pytest.raises(ValueError, match=r"row \(2, 5\) holds a NaN"):
        ps.sampling_probs(x)


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.MT19937])
def test_a_failed_draw_leaves_the_generator_as_it_was(kind):
    used, untouched = (np.random.Generator(kind(0)) for _ in range(2))
    for generator in (used, untouched):
        generator.random(dtype=np.float32)  # which leaves 32 bits to spare
    for logits in ([np.nan], [[0], [np.nan]]):
        with pytest.raises(ValueError, match="NaN"):
            ps.sample(logits, rng=used)
    assert np.array_equal(used.random(3, np.float32), untouched.random(3, np.float32))
