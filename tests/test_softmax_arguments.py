"""Segments, factors, masks and large k."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import pysoftmax as ps

import reference
from helpers import assert_same_bits, layouts, normal, seeded_rngs

pytestmark = pytest.mark.usefixtures("isa")
dtypes = st.sampled_from("effd")


@given(
    seeded_rngs,
    st.lists(st.integers(0, 9) | st.sampled_from([64, 65, 100, 360, 361, 4200]), max_size=12),
    st.sampled_from([(), (3,), (2, 20)]),
    dtypes,
    layouts,
    st.sampled_from(["softmax", "log_softmax", "logsumexp"]),
)
def test_a_segment_has_the_bits_of_a_row_of_its_own(rng, lengths, others, dtype, layout, name):
    axis, function = rng.integers(len(others) + 1), getattr(ps, name)
    x = 4 * normal(rng, *others[:axis], sum(lengths), *others[axis:]).astype(dtype)
    x[rng.random(x.shape) < 0.001] = rng.choice([nan, inf, -inf])
    arrays = {"x": x, "where": rng.random(x.shape) < 0.8, "b": normal(rng, *x.shape).astype(dtype)}
    arrays = {
        n: arrays[n] for n in ["x", "where", "b"][: rng.integers(1, 3 + (name == "logsumexp"))]
    }
    options = {"keepdims": True} if name == "logsumexp" else {"temperature": rng.choice([1, 0.7])}
    result = function(
        axis=axis, lengths=lengths, **{n: layout(a) for n, a in arrays.items()}, **options
    )
    parts = [
        function(
            axis=axis,
            **{n: a.take(range(end - size, end), axis) for n, a in arrays.items()},
            **options,
        )
        for size, end in zip(lengths, np.cumsum(lengths), strict=True)
    ]
    assert_same_bits(result, np.concatenate(parts, axis) if parts else x)


@pytest.mark.parametrize("mean", [6, 64, 235])
def test_many_segments_in_place(rng, mean):
    lengths = rng.poisson(mean, 240_000 // mean)
    x, ids = normal(rng, lengths.sum()), np.repeat(np.arange(len(lengths)), lengths)
    weights = np.exp(x.astype(float))
    assert_allclose(
        np.exp(ps.logsumexp(x, lengths=lengths)), np.bincount(ids, weights, len(lengths)), 2e-6
    )
    ps.softmax(x, lengths=lengths, out=x)
    assert_allclose(x, weights / np.bincount(ids, weights)[ids], 2e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [1, 1]}, r"size, 3, but \[1, 1\] add up to 2"),
        ({"lengths": [4, -1]}, "0 or more"),
        ({"lengths": []}, "add up to 0"),
        ({"lengths": [6], "axis": None}, "one axis"),
        ({"b": [1, 1]}, "b has shape"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        ps.logsumexp(np.ones((2, 3)), **options)


@given(
    seeded_rngs, st.sampled_from([1, 5, 100, 5000]), dtypes, layouts, st.sampled_from([0, 1, None])
)
def test_factors_and_signs(rng, n, dtype, layout, axis):
    x, b = (rng.standard_normal((2, 3, n)) * [[[5]], [[1]]]).astype(dtype)
    b[rng.random(b.shape) < 0.2] = 0
    terms = b * np.exp(x.astype(float))
    x[b == 0] = nan
    out = np.empty(terms.sum(axis).shape, dtype)
    result, sign = ps.logsumexp(layout(x), axis, b=layout(b), return_sign=True, out=out)
    assert result is out
    assert_array_equal(sign, np.sign(terms.sum(axis)))
    with np.errstate(divide="ignore"):
        assert_allclose(result, np.log(abs(terms.sum(axis))), np.finfo(dtype).eps, 1e-11)
    assert_same_bits(ps.logsumexp(x, axis, b=b), np.where(sign < 0, nan, result).astype(dtype))


def test_factors_keep_a_result_near_zero_precise():
    assert ps.logsumexp([0, -40], b=[1, -2]) == pytest.approx(-2 * np.exp(-40), 1e-12, 0)


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
def test_against_scipy(rng, dtype, axis):
    special = pytest.importorskip("scipy.special")
    x = (5 * rng.standard_normal((4, 30, 70))).astype(dtype)
    error = {"rtol": 2e-5, "atol": 2e-6} if dtype == "f" else {"rtol": 1e-11, "atol": 1e-14}
    for name in ("softmax", "log_softmax"):
        assert_allclose(getattr(ps, name)(x, axis), getattr(special, name)(x, axis), **error)
    for b in (None, 2.0, rng.random(70).astype(dtype), rng.standard_normal((2, 1, 30, 70))):
        for flags in ({}, {"keepdims": True}, {"return_sign": True}):
            ours, theirs = (f(x, axis, b=b, **flags) for f in (ps.logsumexp, special.logsumexp))
            assert np.asarray(ours).dtype == np.asarray(theirs).dtype
            assert np.shape(ours) == np.shape(theirs)
            assert_allclose(ours, theirs, **error)
    for row, b in [
        ([1, 1], [1, -1]),
        ([-inf, -inf], [1, 1]),
        ([inf, 0], [-1, 1]),
        ([inf, 0], [0, 1]),
        (3.0, 2.0),
    ]:
        ours, theirs = (f(row, b=b, return_sign=True) for f in (ps.logsumexp, special.logsumexp))
        assert_allclose(ours, theirs)


@given(seeded_rngs, st.sampled_from([2, 9, 64, 100, 700, 9000]), dtypes, layouts, st.floats(0, 1))
def test_masks_temperatures_and_any_k(rng, n, dtype, layout, share):
    x = (rng.standard_normal((9, n)) * 3).round(rng.choice([0, 2, 12])).astype(dtype)
    x[0].sort()
    x[1] = 1 + 1e-12 * x[1]
    where, k = rng.random(x.shape) < rng.choice([0.5, 1]), int(n**share)
    expected = reference.log_softmax(x, -1, 0.7, where)
    order = np.argsort(-np.where(where, x, -inf), -1, kind="stable")[:, :k]
    entropy = reference.entropy(np.where(where, x, -inf), -1, 0.7)
    x, options = layout(np.where(where, x, nan)), {"temperature": 0.7, "where": layout(where)}
    logprobs, ids = ps.top_logprobs(x, k, **options)
    assert_array_equal(ids, order)
    assert_allclose(logprobs, np.take_along_axis(expected, order, -1), 1e-5, 1e-30)
    assert_allclose(ps.token_logprobs(x, np.ones(9, int), **options), expected[:, 1], 1e-5, 1e-30)
    assert_allclose(ps.entropy(x, **options), entropy, 1e-5, 1e-30)


def test_fortran_order_is_kept(rng):
    x = np.asfortranarray(normal(rng, 5, 6, 7))
    for given_x in (x, x.view(np.recarray)):
        assert ps.softmax(given_x).flags.f_contiguous
        assert_same_bits(ps.softmax(given_x, None), ps.softmax(x.copy("C"), None))
