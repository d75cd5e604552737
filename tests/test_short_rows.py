"""Short rows share the lanes of a vector, and still have the results that they have alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan

import pysoftmax as ps
from pysoftmax.capi import ffi, lib

from helpers import assert_same_bits, normal, seeded_rngs

pytestmark = pytest.mark.usefixtures("isa")
lengths, floats = (
    st.sampled_from([1, 2, 3, 5, 17, 33, 64, 100]),
    st.sampled_from([np.float32, np.float64]),
)
some_examples = settings(max_examples=settings().max_examples // 3)
CHOICES = {
    "temperature": [0, 1e-30, 1e-3, 0.7, 1, 2.5],
    "top_k": [0, 1, 2, 4, 70],
    "top_p": [0, 0.3, 0.5, 0.9, 1],
    "min_p": [0, 0.1, 0.5, 1],
}


def awkward_rows(rng, rows, n, dtype):
    """With ties, infinities, and in float64 differences that no float holds."""
    x = np.where(
        rng.random((rows, 1)) < 0.5, normal(rng, rows, n) * 2, rng.integers(3, size=(rows, n))
    )
    x = x + 1e-12 * rng.integers(2, size=x.shape)
    x[:, 1:][rng.random((rows, n - 1)) < 0.1] = -inf
    x[rng.random(x.shape) < 0.01] = inf
    return x.astype(dtype)


@some_examples
@given(seeded_rngs, lengths, floats, st.dictionaries(st.sampled_from(list(CHOICES)), st.booleans()))
def test_sampling_with_any_settings(rng, n, dtype, differs_by_row):
    x, u = awkward_rows(rng, 150, n, dtype), rng.random((150, 3))
    options = {
        name: rng.choice(CHOICES[name], 150 if own else None)
        for name, own in differs_by_row.items()
    }
    if rng.random() < 0.3:
        options["allowed"] = rng.integers(-(2**31), 2**31, (150, -(-n // 32)), np.int32) | 1
    probs, (ids, logprobs) = (
        ps.sampling_probs(x, **options),
        ps.sample(x, u=u, return_logprob=True, **options),
    )
    for row in range(0, 150, 3):
        own = {name: value[row] if np.ndim(value) else value for name, value in options.items()}
        np.testing.assert_allclose(probs[row], ps.sampling_probs(x[row], **own), rtol=1e-15)
        alone = ps.sample(x[row], u=u[row], return_logprob=True, **own)
        assert_same_bits(ids[row], alone[0])
        np.testing.assert_allclose(logprobs[row], alone[1], atol=1e-15)


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_p": 0.1}, {"min_p": 0.9}, {"temperature": 0}]
)
@pytest.mark.parametrize("place", range(3))
def test_a_nan_is_never_cut_away(options, place):
    x = np.tile([1.0, 2, 3], (40, 1))
    x[17, place] = nan
    with pytest.raises(ValueError, match="row 17 holds a NaN"):
        ps.sample(x, **options)


@some_examples
@given(seeded_rngs, lengths, floats, st.sampled_from("CF"), st.sampled_from([1e-3, 1e-30]))
def test_a_temperature_for_each_row(rng, n, dtype, order, coldest):
    x, each = (
        awkward_rows(rng, 140, n, dtype).copy(order),
        rng.choice([coldest, 0.5, 1, 3, 1e30], 140),
    )
    calls = [ps.softmax, ps.log_softmax, ps.logsumexp, ps.entropy]
    calls += [
        lambda x, **t: ps.token_logprobs(x, 0, **t),
        lambda x, **t: ps.top_logprobs(x, 1, **t)[0],
    ]
    for call in calls:
        alone = [call(x[row], temperature=float(each[row])) for row in range(0, 140, 7)]
        assert_same_bits(call(x, temperature=each)[::7], alone)


@some_examples
@given(seeded_rngs, st.sampled_from([1, 2, 4, 7, 33, 128, 129, 2048, 2049]), floats)
def test_one_draw_from_c_is_that_of_python(rng, n, dtype):
    kind, bits = ("float[]", 32) if dtype == np.float32 else ("double[]", 64)
    for x in awkward_rows(rng, 5, n, dtype):
        weights, temperature = (
            np.r_[np.nan_to_num(abs(x[1:]), posinf=0), 1].astype(dtype),
            rng.choice([1, 0.7]),
        )
        edges = ps.cdf(weights)[:3], np.cumsum(ps.sampling_probs(x, temperature=temperature))[:3]
        for u in np.concatenate([[0, 1], rng.random(3), *edges]).clip(0, 1):
            drawn = getattr(lib, f"ps_categorical_f{bits}")(ffi.from_buffer(kind, weights), n, u)
            assert drawn == ps.categorical(weights, u=u)
            drawn = getattr(lib, f"ps_sample_f{bits}")(
                ffi.from_buffer(kind, x), n, temperature, 0, 1, 0, u
            )
            assert drawn == ps.sample(x, temperature=temperature, u=u)
