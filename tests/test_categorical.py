import bisect
import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import pysoftmax as ps

from helpers import assert_follows, assert_same_bits, layouts, seeded_rngs

pytestmark = pytest.mark.usefixtures("isa")


def test_known_answers():
    assert_allclose(ps.cdf([0.0900, 0.2447, 0.6652]), [0.0900, 0.3347, 1], atol=5e-5)
    assert ps.categorical([0.0900, 0.2447, 0.6652], u=0.2) == 1
    weights = np.float32([0.1, 0.6, 0.3])
    assert [ps.categorical(weights, u=u) for u in (0.08, 0.85)] == [0, 2]
    assert ps.greedy(weights) == ps.sample(np.log(weights), temperature=0) == 1
    assert_array_equal(ps.categorical([0, 1, 0, 1, 0], u=[0, 0.5, 1 - 2**-53, 1]), [1, 3, 3, 3])


@given(
    seeded_rngs,
    st.integers(1, 3000),
    st.sampled_from([1, 7, 5000]),
    layouts,
    st.sampled_from("efd"),
)
def test_draws_invert_the_cdf(rng, n, draws, layout, dtype):
    weights = rng.random((2, n)) ** rng.choice([1, 30]) * (rng.random((2, n)) < rng.random())
    weights[:, rng.integers(n)] = 1
    weights = layout(weights.astype(dtype))
    expected = np.cumsum(weights, -1, np.float64)
    expected /= expected[:, -1:]
    assert_same_bits(ps.cdf(weights), expected)

    u = np.where(
        rng.random((2, draws)) < 0.3, rng.choice(expected[0], (2, draws)), rng.random((2, draws))
    )
    ids = ps.categorical(weights, u=layout(u))
    for row in range(2):
        last = np.flatnonzero(weights[row])[-1]
        assert_array_equal(
            ids[row], np.minimum(np.searchsorted(expected[row], u[row], "right"), last)
        )
        assert weights[row, ids[row]].all()


@pytest.mark.parametrize("unit", [5e-324, 1e-300, 8e307])
def test_weights_of_any_size(unit):
    assert_array_equal(ps.cdf(np.array([1, 2, 0, 1]) * unit), [0.25, 0.75, 0.75, 1])


def test_shapes_types_and_the_generator():
    weights = np.arange(1, 25).reshape(2, 3, 4)
    ids = ps.categorical(weights, (5, 6), rng=3)
    assert_same_bits(ids, ps.categorical(weights, u=np.random.default_rng(3).random((2, 3, 5, 6))))
    assert ids.dtype == np.int64
    assert type(ps.categorical([1, 2])) is type(ps.greedy([1, 2])) is type(ps.sample([1, 2])) is int
    assert ps.categorical(weights, 0).shape == (2, 3, 0)
    assert ps.categorical(np.ones((0, 4))).shape == ps.sample(np.ones((0, 4))).shape == (0,)


def test_frequencies(rng):
    thirds = np.full(3, 1 / 3, np.float32).astype(np.float64)
    for p in (thirds, rng.dirichlet(np.full(500, 0.3))):
        assert_follows(ps.categorical(p, 200_000, rng=rng), p / p.sum())


@pytest.mark.parametrize("row", [[1, -1e-300], [nan, 1], [inf, 1], [0, 0], [inf, -inf]])
@pytest.mark.parametrize("function", [ps.cdf, ps.categorical])
def test_bad_weights_name_the_row(row, function):
    with pytest.raises(ValueError, match="weights row 2"):
        function([[1, 1], [1, 1], row, row])


@given(seeded_rngs, st.integers(1, 7000), layouts, st.sampled_from("efd"))
def test_greedy_takes_the_first_best(rng, n, layout, dtype):
    x = rng.standard_normal((3, n)).round(rng.integers(2)).astype(dtype)
    x[2, rng.integers(n, size=2)] = inf
    assert_same_bits(ps.greedy(layout(x)), x.argmax(-1))


@pytest.mark.parametrize("n", [3, 64, 65, 160, 161])
@pytest.mark.parametrize("dtype", ["e", "f", "d"])
def test_greedy_takes_the_first_best_of_each_of_many_rows(rng, n, dtype):
    x = rng.standard_normal((300, n)).round().astype(dtype)
    allowed = (rng.random(x.shape) < 0.5) | (np.arange(n) == n - 1)
    assert_same_bits(ps.greedy(x), x.argmax(-1))
    assert_same_bits(ps.greedy(x, allowed=allowed), np.where(allowed, x, -inf).argmax(-1))


@pytest.mark.parametrize("certain", [False, True])
def test_verified_drafts_follow_the_target(rng, certain):
    trials, vocabulary = 60_000, 5
    p, q = rng.dirichlet(np.full(vocabulary, 3), 3), rng.dirichlet(np.ones(vocabulary), 2)
    tokens = np.tile([3, 1], (trials, 1)) if certain else ps.categorical(q, trials, rng=rng).T
    draft = None if certain else np.broadcast_to(q, (trials, *q.shape))
    result = ps.verify_draft(np.broadcast_to(p, (trials, *p.shape)), tokens, draft, rng=rng)
    for step in range(3):
        assert_follows(result[result[:, step] >= 0, step], p[step])
    accepted = result[:, 1:] >= 0
    assert_array_equal(result[:, :2][accepted], tokens[accepted])
    assert not (accepted[:, 1] & ~accepted[:, 0]).any()
    rate = p[0, 3] if certain else np.minimum(p[0], q[0]).sum()
    assert accepted[:, 0].mean() == pytest.approx(rate, abs=0.01)


def test_draft_corners():
    p = np.float32([[0.5, 0.5, 0], [0, 0, 1]])
    assert all(ps.verify_draft(p, [1], p[:1], rng=s).tolist() == [1, 2] for s in range(20))
    assert all(
        ps.verify_draft(p, [2], p[:1], rng=s).tolist() in ([0, -1], [1, -1]) for s in range(20)
    )
    assert ps.verify_draft(p[1:], []).tolist() == [2]
    with pytest.raises(ValueError, match="target_probs row 1"):
        ps.verify_draft([[1, 0], [nan, 1]], [1])
    with pytest.raises(ValueError, match=r"draft_probs row \(0, 0\)"):
        ps.verify_draft([[[1, 0], [0, 1]]], [[1]], [[[-1, 2]]])


def test_draft_weights_need_not_sum_to_one(rng):
    n, p, q = 40_000, np.array([5, 3, 2, 0.0]), np.array([0.1, 0.1, 0.1, 0.2])
    tokens = ps.categorical(q, (n, 1), rng=rng)
    result = ps.verify_draft(
        np.broadcast_to(p, (n, 2, 4)), tokens, np.broadcast_to(q, (n, 1, 4)), rng=rng
    )
    assert_follows(result[:, 0], p / 10)


@given(seeded_rngs, st.sampled_from([1, 2, 5, 64, 300]), layouts)
def test_draws_without_replacement_are_exact_for_any_span_of_weights(rng, n, layout):
    weights = 10.0 ** rng.uniform(-80, 0, (2, n)) * (rng.random((2, n)) < 0.8)
    weights[:, 0] = 1e-80
    u = rng.random((2, (weights > 0).sum(1).min()))
    u[rng.random(u.shape) < 0.1] = rng.choice([0, 1])
    ids = ps.categorical(layout(weights), replace=False, u=u)
    for row, numbers, drawn in zip(weights, u, ids, strict=True):
        left = {i: Fraction(weight) for i, weight in enumerate(row) if weight}
        for number, token in list(zip(numbers, drawn, strict=True))[:40]:
            sums = list(itertools.accumulate(left.values()))
            place = bisect.bisect_right(sums, Fraction(number) * sums[-1])
            assert token == list(left)[min(place, len(left) - 1)]
            del left[token]
        assert len(set(drawn)) == len(drawn)


def test_frequencies_without_replacement(rng):
    p = np.array([0.4, 0.3, 0, 0.2, 0.1])
    pairs = ps.categorical(np.tile(p, (50_000, 1)), 2, replace=False, rng=rng)
    expected = p[:, None] * p / (1 - p[:, None]) * (1 - np.eye(5))
    assert_follows(pairs @ [5, 1], expected.ravel())
    with pytest.raises(ValueError, match="row 1 has too few above 0 for 5 draws"):
        ps.categorical([p + 1, p], 5, replace=False)


@given(seeded_rngs, st.sampled_from([1, 3, 64, 65, 3000]), st.sampled_from("efd"), layouts)
def test_batches_and_many_draws_give_what_single_calls_do(rng, n, dtype, layout):
    x, allowed = rng.standard_normal((2, 9, n)).astype(dtype), rng.random((2, 9, n)) < 0.7
    x[0, 0, -2:], allowed[..., -1] = inf, True
    options, u = (
        {"temperature": rng.choice([1, 0.7]), "allowed": layout(allowed)},
        rng.random((2, 9, 30)),
    )
    u[..., 0, 0], u[..., 1, 0] = 0, 1
    many, logprobs = ps.sample(layout(x), u=u, return_logprob=True, **options)
    probs = np.take_along_axis(ps.sampling_probs(x, **options), many, -1)
    assert_allclose(logprobs, np.log(probs), atol=1e-6)
    first, first_logprobs = ps.sample(layout(x), u=u[..., 0], return_logprob=True, **options)
    assert_array_equal(first, many[..., 0])
    assert_allclose(first_logprobs, logprobs[..., 0], atol=1e-6)
    for i in range(3):
        assert (
            ps.sample(x[0, i], u=u[0, i, 1], **options | {"allowed": allowed[0, i]})
            == many[0, i, 1]
        )
    assert_array_equal(ps.greedy(layout(x), allowed=allowed), np.where(allowed, x, -inf).argmax(-1))
    assert ps.sample(x, size=(4, 5)).shape == (2, 9, 4, 5)


@pytest.mark.parametrize("function", [ps.sample, ps.greedy])
@pytest.mark.parametrize(
    ("bad", "message"), [([0, nan], "NaN"), ([nan, inf], "NaN"), ([-inf, -inf], "no cand")]
)
def test_a_bad_row_among_many_short_ones(function, bad, message):
    x = np.zeros((300, 2), np.float32)
    x[170] = bad
    with pytest.raises(ValueError, match=message) as caught:
        function(x)
    assert caught.value.row == (170,)


@pytest.mark.parametrize("spread", [0, 1, 8, 200])
def test_many_draws_without_replacement_have_the_distribution_of_draws_in_turn(rng, spread):
    weights = np.exp(np.linspace(-spread, spread, 600)) * (np.arange(600) % 50 > 0)
    rows = np.broadcast_to(weights, (2000, 600))
    at_once = ps.categorical(rows, 500, replace=False, rng=rng)
    in_turn = ps.categorical(rows, replace=False, u=rng.random((2000, 500)))
    assert (np.diff(np.sort(at_once)) > 0).all()
    assert weights[at_once].all()
    error = 5 * np.sqrt((at_once.var(0) + in_turn.var(0)) / 2000)  # of the mean id at each turn
    assert (abs(at_once.mean(0) - in_turn.mean(0)) <= error).all()
    with pytest.raises(ValueError, match="too few"):
        ps.categorical(weights, 589, replace=False, rng=rng)
