"""`kl_divergence`."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose

import pysoftmax as ps

import reference
from helpers import assert_same_bits, layouts, normal, real_logits, seeded_rngs

pytestmark = pytest.mark.usefixtures("isa")
LENGTHS = [0, 1, 2, 9, 64, 65, 130, 360, 361, 5000]
shapes = st.tuples(st.sampled_from([1, 3, 40, 150]), st.sampled_from(LENGTHS))
float_types = st.sampled_from([np.float32, np.float64, np.float16])


@given(seeded_rngs, shapes, float_types, layouts, st.sampled_from([1, 1e-3]), st.booleans())
def test_the_divergence_equals_the_reference(rng, shape, dtype, layout, noise, hides):
    x = (6 * normal(rng, *shape)).astype(dtype)
    y = (x + 20 + noise * normal(rng, *shape)).astype(dtype)
    where = rng.random(shape) < 0.8 if hides else None
    result = ps.kl_divergence(layout(x), layout(y), where=where)
    assert result.dtype == (np.float64 if dtype == np.float64 else np.float32)
    expected = reference.kl_divergence(x, y, where=where if hides else True)
    assert_allclose(result, expected, rtol=1e-6, atol=1e-13)
    assert_same_bits(ps.kl_divergence(x[0], y[0], where=where[0] if hides else None), result[0])


@pytest.mark.parametrize("noise", [0, 1e-4, 1e-3, 1e-2])
def test_real_logits_that_nearly_agree(rng, noise):
    x = real_logits().astype(np.float32)
    y = x + np.float32(noise) * normal(rng, 5, len(x))
    expected = reference.kl_divergence(np.broadcast_to(x, y.shape), y)
    assert_allclose(ps.kl_divergence(x, y), expected, rtol=1e-3, atol=1e-13)


@pytest.mark.parametrize("gap", [0, 100, 5000])
@pytest.mark.parametrize("filling", [-inf, 0])
def test_the_divergence_of_special_values(gap, filling):
    values = [0, 3, -2000, -inf, inf, nan]
    corners = np.float32(list(itertools.product(values, repeat=4)))[:: 1 + gap // 1000]
    x, y = np.full((2, len(corners), gap + 2), filling, np.float32)
    x[:, 0], x[:, -1], y[:, 0], y[:, -1] = corners.T
    expected = reference.kl_divergence(x, y)
    expected[np.isnan(corners).any(1)] = nan
    assert_allclose(ps.kl_divergence(x, y), expected, rtol=1e-6, atol=1e-13)


def test_logits_that_do_not_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"other has shape \(4,\).*\(2, 3\)"):
        ps.kl_divergence(np.zeros((2, 3)), np.zeros(4))
