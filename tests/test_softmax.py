import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import pysoftmax as ps

import reference
from helpers import (
    assert_same_bits,
    before_unreadable_page,
    layouts,
    linux_only,
    normal,
    real_logits,
    seeded_rngs,
)

pytestmark = pytest.mark.usefixtures("isa")
f32 = np.float32
LENGTHS = [3, 8, 17, 32, 33, 64, 65, 100, 360, 361, 4096, 4097, 5000, 8192]


def assert_within_bounds(x, axis=-1, temperature=1.0, where=None):
    options = {"temperature": temperature, "where": where}
    shown = True if where is None else where
    d, top = reference.shifted(x, axis, temperature, shown)
    unit = 2.0**-24 if x.dtype == f32 else 2.0**-51  # the reference errs too
    relative = 1e-5 if x.dtype == f32 else 1e-12

    p, expected = ps.softmax(x, axis, **options), reference.softmax(x, axis, temperature, shown)
    large = expected >= 1e-30
    bound = (16 + (1 if temperature == 1 else 4) * abs(d[large])) * unit
    assert p.dtype == x.dtype
    assert (abs(p[large] / expected[large] - 1) <= bound).all()
    assert ((p >= 0) & (p <= np.where(large, 1, 1.01e-30))).all()
    assert not p[d == -inf].any()
    assert_allclose(p.sum(axis, np.float64), expected.sum(axis), rtol=0, atol=5e-7)

    with np.errstate(over="ignore"):
        expected = reference.log_softmax(x, axis, temperature, shown).astype(x.dtype)
    assert_allclose(ps.log_softmax(x, axis, **options), expected, rtol=relative, atol=1e-35)

    lse, expected = ps.logsumexp(x, axis, where=where), reference.logsumexp(x, axis, shown)
    finite, top = np.isfinite(expected), top.squeeze(axis)
    bound = np.where(top == 0, relative, relative / 10) * np.maximum(abs(expected), abs(top))
    assert_array_equal(lse[~finite], expected[~finite])
    assert (abs(lse[finite] - expected[finite]) <= bound[finite] + 1e-35).all()

    expected = reference.entropy(x, axis, temperature)
    assert_allclose(ps.entropy(x, axis, temperature=temperature), expected, relative, 1e-30)


def test_textbook_values():
    results = [ps.softmax(f32(x)) for x in ([1, 2, 3], [0, 1, 2], [1001, 1002, 1003])]
    assert_allclose(results[0], [0.0900, 0.2447, 0.6652], atol=5e-5)
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])
    assert_allclose(ps.softmax(f32([-100, -98, -97])), [0.0351, 0.2595, 0.7054], atol=5e-5)


@st.composite
def problems(draw):
    rng = draw(seeded_rngs)
    shape = [draw(st.integers(1, 70) | st.sampled_from(LENGTHS))]
    shape += draw(st.lists(st.sampled_from([1, 2, 3, 7, 19, 40]), max_size=3))
    while np.prod(shape) > 100_000:
        shape.pop()
    shape = tuple(draw(st.permutations(shape)))
    axes = st.integers(0, len(shape) - 1)
    axis = draw(st.none() | axes | st.lists(axes, unique=True).map(tuple))
    x = rng.standard_normal(shape) * draw(st.sampled_from([0, 0.01, 1, 5, 30, 1e4]))
    x += draw(st.sampled_from([0, -50, 1e3]))
    x[rng.random(shape) < draw(st.sampled_from([0, 0, 0.3, 0.99]))] = -inf
    where = None
    if draw(st.booleans()):
        where = draw(layouts)(rng.random([n if rng.random() < 0.7 else 1 for n in shape]) < 0.6)
    temperature = draw(st.just(1.0) | st.floats(0.01, 100))
    return x.astype(draw(st.sampled_from([f32, np.float64]))), axis, temperature, where


@given(problems(), layouts)
def test_matches_float64(problem, layout):
    x, *rest = problem
    assert_within_bounds(layout(x), *rest)


@given(problems(), layouts, layouts, st.sampled_from([ps.softmax, ps.log_softmax]))
def test_layout_does_not_change_the_bits(problem, layout, out_layout, function):
    x, axis, temperature, where = problem
    options = {"temperature": temperature, "where": where}
    expected, out = function(x, axis, **options), out_layout(np.zeros_like(x))
    assert function(layout(x), axis, out=out, **options) is out
    assert_same_bits(out, expected)
    in_place = layout(x.copy())
    assert_same_bits(function(in_place, axis, out=in_place, **options), expected)


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("function", [ps.softmax, ps.log_softmax, ps.logsumexp, ps.entropy])
def test_a_row_has_the_same_bits_alone(rng, n, function):
    x = normal(rng, 37, n) * 4
    x[5, 1] = inf  # takes its neighbours through another variant of the kernel
    alone = np.array([function(row) for row in x])
    assert_same_bits(function(x), alone)
    assert_same_bits(function(x.T.copy(), 0), alone.T)


@linux_only
@given(
    seeded_rngs,
    st.sampled_from([(1, 1), (2, 3), (3, 30)]),
    st.integers(1, 9) | st.integers(60, 361),
    st.integers(2, 70) | st.just(300),
    st.sampled_from("fd"),
    st.sampled_from([ps.softmax, ps.log_softmax, ps.logsumexp, ps.entropy]),
)
def test_runs_of_rows_along_a_middle_axis(rng, outer, n, run, dtype, function):
    whole = before_unreadable_page(4 * normal(rng, outer[0], outer[1] + 1, n, run).astype(dtype))
    x = whole[:, 1:]  # so that the outer axes don't join
    x[0, 0, 0, 0] = rng.choice([0, inf, -inf, nan])
    expected = function(x.swapaxes(2, 3).copy())
    expected = expected.swapaxes(2, 3) if expected.ndim == 4 else expected
    assert_same_bits(function(x, 2), expected)
    if expected.ndim == 4:
        beside = whole[:, 0].copy()
        assert_same_bits(function(x, 2, out=x), expected)
        assert_same_bits(whole[:, 0], beside)


@pytest.mark.parametrize(
    ("n", "dtype", "temperature"), [(361, f32, 1.0), (2051, np.float64, 1.0), (50_001, f32, 0.7)]
)
@pytest.mark.parametrize("threads", [1, 3])
def test_an_output_beyond_the_cache_has_the_same_bits(rng, n, dtype, temperature, threads):
    ps.set_num_threads(threads)
    x = normal(rng, 9_000_000 // (n * dtype().itemsize) | 1, n).astype(dtype)
    x[1], x[2, -1], x[3, 0] = -inf, inf, nan
    parts = [ps.softmax(part, temperature=temperature) for part in np.array_split(x, 8)]
    out = np.zeros((len(x), n + 3), dtype)
    ps.softmax(x, temperature=temperature, out=out[:, :n])
    assert_same_bits(out[:, :n], np.concatenate(parts))
    assert not out[:, n:].any()


@pytest.mark.parametrize("temperature", [1.0, 0.7, 3.0])
def test_real_and_very_long_rows(rng, temperature):
    assert_within_bounds(real_logits(), temperature=temperature)
    assert_within_bounds(normal(rng, 2_000_001), temperature=temperature)
    assert_within_bounds(np.linspace(-200, 0, 100_000, dtype=f32), temperature=temperature)
    assert_within_bounds(f32([0] + [-17] * 300_000), temperature=temperature)


@pytest.mark.parametrize("n", [2, 40, 200, 3000])
def test_logs_are_precise_near_zero(rng, n):
    x = np.full((2000, n), -inf, f32)
    x[:, 0], x[:, -1] = rng.uniform(0, 1, 2000), rng.uniform(-68, -60, 2000)
    assert_within_bounds(x)
    assert_within_bounds(x * f32(0.9173), temperature=0.9173)
    x[:2, 0], x[:2, -1] = [20, 0], [0, -25]
    assert_allclose(ps.log_softmax(x)[0, 0], -2.0611536e-9, rtol=1e-6)
    assert_allclose(ps.logsumexp(x)[1], 1.3887944e-11, rtol=1e-6)


@pytest.mark.parametrize("temperature", [5e-324, 1e-45, 1e-30, 1e-10, 7.0, 1e20, 1e38, 1e308])
@pytest.mark.parametrize("copies", [1, 500])
def test_no_temperature_overflows(temperature, copies):
    x = f32([[3e38, -3e38, 0, 1e38, -inf], [1e-45, 0, 3e-45, -1e-38, -inf]])
    assert_within_bounds(np.repeat(x, copies, -1), temperature=temperature)


def test_float64_extremes():
    p = ps.softmax([1.7e308, -1.7e308], temperature=1.7e308)
    assert_allclose(p, reference.softmax([1, -1]), rtol=1e-15)


@pytest.mark.parametrize("dtype", [f32, np.float64, np.float16])
@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_special_values(rng, dtype, n, temperature):
    for place in {0, n // 2, n - 2}:
        x = normal(rng, 8, n).astype(dtype)
        x[1], x[2, place], x[3, [place, -1]], x[4, place] = -inf, inf, inf, nan
        x[5:7], x[5:7, place], x[6, -1], x[7, place] = -inf, nan, inf, -inf
        close = {"rtol": 2e-3 if dtype == np.float16 else 1e-5, "atol": 1e-7}
        for name in ("softmax", "log_softmax", "entropy"):
            expected = getattr(reference, name)(x, temperature=temperature)
            assert np.isnan(expected[4:7]).all()
            assert_allclose(getattr(ps, name)(x, temperature=temperature), expected, **close)
        assert_array_equal(ps.logsumexp(x)[1:7], [-inf, inf, inf, nan, nan, nan])


def test_exact_answers():
    assert_array_equal(ps.softmax(f32([2, inf, -1])), [0, 1, 0])
    assert_array_equal(ps.softmax(f32([inf, 0, inf])), [0.5, 0, 0.5])
    assert_array_equal(ps.softmax(f32([0, 0, -1e30, -inf])), [0.5, 0.5, 0, 0])
    assert_array_equal(ps.softmax(f32([nan, 1, inf]), where=[False, True, False]), [0, 1, 0])


def test_empty_and_scalar_arrays():
    empty = np.zeros((2, 0), f32)
    assert ps.softmax(empty).shape == ps.log_softmax(empty, 0).shape == (2, 0)
    assert_array_equal(ps.logsumexp(empty), [-inf, -inf])
    assert_array_equal(ps.entropy(empty), [0, 0])
    assert ps.logsumexp(np.zeros((3, 0, 2)), (0, 1), keepdims=True).shape == (1, 1, 2)
    assert ps.logsumexp(empty, 0).shape == ps.token_logprobs(empty.T, []).shape == (0,)
    assert ps.softmax(3.0, None) == 1
    assert isinstance(ps.logsumexp(f32([1, 2])), f32)


@given(seeded_rngs, st.sampled_from([1, *LENGTHS]), layouts, st.sampled_from("efd"))
def test_chosen_logprobs(rng, n, layout, dtype):
    x = layout((normal(rng, 3, 5, n) * 3).round(1).astype(dtype))
    x[0, 0, rng.random(n) < 0.9] = -inf
    expected = reference.log_softmax(x)

    targets = np.where(rng.random((3, 5)) < 0.3, -100, rng.integers(n, size=(3, 5)))
    chosen = ps.token_logprobs(x, layout(targets), ignore_index=-100)
    picked = np.take_along_axis(expected, np.maximum(targets, 0)[..., None], -1)[..., 0]
    assert chosen.dtype == np.promote_types(dtype, f32)
    assert_allclose(chosen, np.where(targets < 0, 0, picked), rtol=1e-5)

    k = rng.choice([0, 1, min(n, 20), n])
    logprobs, ids = ps.top_logprobs(x, k)
    assert_same_bits(ids, np.argsort(-x, kind="stable")[..., :k])
    assert_allclose(logprobs, np.take_along_axis(expected, ids, -1), rtol=1e-5)


@given(
    seeded_rngs,
    st.integers(1, 700),
    st.sampled_from([1e-42, 1, 1e37]),
    st.sampled_from([0, -1e9, -inf, inf, 1e30]),
    st.sampled_from("fd"),
)
def test_top_ids_for_any_spread_of_logits(rng, n, spread, outlier, dtype):
    x = (rng.standard_normal((3, n)) * spread).astype(dtype)
    x[rng.random(x.shape) < [[0], [0.01], [0.7]]] = outlier
    k = rng.integers(1, n + 1)
    assert_same_bits(ps.top_logprobs(x, k)[1], np.argsort(-x, kind="stable")[:, :k])


def test_an_ignored_row_may_hold_anything():
    assert_array_equal(ps.token_logprobs([[nan, 0], [0, -inf]], [1, 0], ignore_index=1), [0, 0])
    assert np.isnan(ps.top_logprobs([[0, nan, 1]], 2)[0]).all()


CANCELLING = [
    ([0, 0, -720], [1, -1, 1]),
    ([0, -1, -50, -1, 0], [1, 1, -1, -1, -1]),
    ([1e10, 1e10, 1e10, -3000, -3000, 0.1 - 1e4], [1, 2, -3, 0.1, -0.1, 5]),
    ([2, 2, 2], [1e20, 1, -1e20]),
    ([0, -1e-20], [1, -1]),
    ([0, -800], [1e-300, 1e300]),
    ([0, 0, -1], [1e308, 1e308, 1e308]),
    ([0, -1], [5e-324, 5e-324]),
    ([3, 1, 3, 1], [1, 2, -1, -2]),
]


@pytest.mark.parametrize(("x", "b"), CANCELLING)
@pytest.mark.parametrize("n", [8, 100, 9000])
def test_terms_that_cancel_or_leave_the_range_lose_nothing(rng, x, b, n):
    expected = reference.weighted_logsumexp(x, b)
    assert_allclose(ps.logsumexp(x, b=b, return_sign=True), expected, rtol=1e-14)
    rows, factors = np.full((2, 11, n), nan)
    for row, own in zip(rows, factors, strict=True):
        places = rng.choice(n, len(x), replace=False)
        row[places], own[places] = x, b
    shown = ~np.isnan(rows)
    for options in ({"b": np.where(shown, factors, 0)}, {"b": factors, "where": shown}):
        logs, signs = ps.logsumexp(rows, return_sign=True, **options)
        assert_allclose(logs, expected[0], rtol=1e-14)
        assert_array_equal(signs, expected[1])


def test_chunks_that_cancel_keep_what_lies_far_below(rng):
    x, b = rng.standard_normal((2, 7000)) * 30
    assert ps.logsumexp(np.r_[x, -720, x], b=np.r_[b, 1, -b]) == -720


@pytest.mark.parametrize("n", [1, 3, 8, 33, 64, 65, 360, 4100])
def test_factors_give_the_same_bits_in_any_batch_or_layout(rng, n):
    x, b = rng.standard_normal((2, 139, n)) * [[[5]], [[1]]]
    logs, signs = together = np.array(ps.logsumexp(x, b=b, return_sign=True))
    assert_allclose((logs[0], signs[0]), reference.weighted_logsumexp(x[0], b[0]), rtol=1e-13)
    for other in [
        np.transpose([ps.logsumexp(x[i], b=b[i], return_sign=True) for i in range(139)]),
        ps.logsumexp(x.T.copy(), 0, b=b.T.copy(), return_sign=True),
        ps.logsumexp(x.ravel(), b=b.ravel(), lengths=[n] * 139, return_sign=True),
    ]:
        assert_same_bits(np.array(other), together)


@pytest.mark.parametrize("rows", [1, 20])
def test_factors_with_special_values(rows):
    for x, b, expected in [
        ([inf, inf], [1, -1], (nan, nan)),
        ([inf, inf], [1, -2], (inf, -1)),
        ([0, -800], [1, inf], (inf, 1)),
        ([nan, -inf], [1, 1], (nan, nan)),
        ([0, 1], [nan, 1], (nan, nan)),
        ([-inf, 0], [inf, 1], (0, 1)),
        ([-inf, nan], [1, 0], (-inf, 0)),
    ]:
        result = ps.logsumexp([x] * rows, b=b, return_sign=True)
        assert_array_equal(np.transpose(result), [expected] * rows)


@pytest.mark.parametrize("n", [8, 100, 9000])
@pytest.mark.parametrize("dtype", "fd")
def test_a_finite_ban_leaves_the_entropy_alone(rng, n, dtype):
    x, banned = normal(rng, 9, n).astype(dtype), np.arange(n) < 0.6 * n
    for ban in (-1e4, np.finfo(dtype).min):
        assert_allclose(
            ps.entropy(np.where(banned, ban, x)), reference.entropy(x[:, ~banned]), 1e-5
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [65, 96, 111, 360, 513, 1040, 4096, 4097])
@pytest.mark.parametrize("temperature", [1, 0.7])
def test_rows_in_flight_have_the_bits_of_a_row_alone(rng, dtype, n, temperature):
    x = rng.normal(0, 5, (150, n)).astype(dtype)
    x[[30, 31, 70], [0, n - 1, 5]], x[50], x[90, 7], x[110, ::2] = np.inf, -np.inf, np.nan, -np.inf
    for function in (ps.softmax, ps.log_softmax, ps.logsumexp, ps.entropy):
        alone = np.array([function(row, temperature=temperature) for row in x])
        np.testing.assert_array_equal(function(x, temperature=temperature), alone)
        if alone.ndim == 2:
            in_place = x.copy()
            _, lse = function(in_place, temperature=temperature, return_lse=True, out=in_place)
            np.testing.assert_array_equal(in_place, alone)
            np.testing.assert_allclose(lse, ps.logsumexp(x, temperature=temperature), rtol=1e-6)
