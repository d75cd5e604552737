"""The results for each row: `return_lse`, and their shapes with `lengths` and `keepdims`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose

import pysoftmax as ps

import reference
from helpers import assert_same_bits, layouts, normal, seeded_rngs

pytestmark = pytest.mark.usefixtures("isa")
both = pytest.mark.parametrize("function", [ps.softmax, ps.log_softmax])
LENGTHS = [0, 1, 2, 9, 64, 65, 130, 360, 361, 5000]
shapes = st.tuples(st.sampled_from([1, 3, 40, 150]), st.sampled_from(LENGTHS))
float_types = st.sampled_from([np.float32, np.float64, np.float16])


@both
@given(seeded_rngs, shapes, float_types, layouts, st.sampled_from([1, 0.3]), st.booleans())
def test_the_lse_comes_with_the_same_probabilities(function, rng, shape, dtype, layout, t, hides):
    x = (4 * normal(rng, *shape)).astype(dtype)
    options = {"temperature": t, "where": rng.random(shape) < 0.8 if hides else None}
    result, lse = function(layout(x), return_lse=True, **options)
    assert_same_bits(result, function(x, **options))
    where = options["where"] if hides else True
    expected = reference.logsumexp(x.astype(float) / t, where=where)
    assert lse.dtype == dtype
    assert_allclose(lse, expected, rtol=1e-3 if dtype == np.float16 else 1e-6, atol=1e-6)
    first = {"temperature": t, "where": where[0] if hides else None}
    assert_same_bits(function(x[0], return_lse=True, **first)[1], lse[0])


@both
@pytest.mark.parametrize("n", [*LENGTHS[2:], 300_000])
@pytest.mark.parametrize("order", "CF")
def test_the_lse_keeps_tiny_terms_and_special_values_in_place(function, n, order):
    ps.set_num_threads(3)
    x = np.full((20 if n < 9999 else 4, n), -30, np.float32, order=order)
    x[:, 0], x[1], x[2, 1], x[3, 1] = 0, -inf, inf, nan
    lse = function(x, out=x, return_lse=True)[1]
    assert_allclose(lse[:4], [(n - 1) * np.exp(-30), -inf, inf, nan], rtol=1e-5)


@both
@pytest.mark.parametrize("axis", [0, 1, (0, 2), None])
def test_the_lse_along_other_axes(rng, function, axis):
    x = normal(rng, 5, 70, 33)
    assert_allclose(function(x, axis, return_lse=True)[1], ps.logsumexp(x, axis), rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, **options: ps.softmax(x, temperature=2, return_lse=True, **options)[1],
        lambda x, y, **options: ps.log_softmax(x, return_lse=True, **options)[1],
        lambda x, y, **options: ps.entropy(x, temperature=2, **options),
        ps.kl_divergence,
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_a_segment_has_the_bits_of_a_row(rng, function, order):
    x, y = (np.array(normal(rng, 3, sum(LENGTHS)), order=order) for _ in "xy")
    parts = zip(*(np.split(a, np.cumsum(LENGTHS)[:-1], 1) for a in (x, y)), strict=True)
    expected = np.stack([function(*part) for part in parts], 1)
    assert_same_bits(function(x, y, lengths=LENGTHS), expected)


@pytest.mark.parametrize(
    "function", [lambda x, y, *a, **k: ps.entropy(x, *a, **k), ps.kl_divergence]
)
def test_keepdims_and_out(rng, function):
    x, y = normal(rng, 2, 4, 5, 6)
    out = np.empty((4, 1, 6), np.float32)
    assert function(x, y, 1, keepdims=True, out=out) is out
    assert_same_bits(out[:, 0], function(x, y, 1))
