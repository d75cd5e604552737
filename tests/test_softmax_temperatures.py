"""`temperature`, `dtype` and broadcast targets, across the softmax family."""

import tracemalloc

import numpy as np
import pytest

import pysoftmax as ps


def log_probs(z):
    z = z - z.max(-1, keepdims=True)
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def other(x):
    return np.ascontiguousarray(x[..., ::-1])


# Each function on x, and the same in NumPy on z = x / temperature.
FAMILY = {
    "softmax": (ps.softmax, lambda z: np.exp(log_probs(z))),
    "log_softmax": (ps.log_softmax, log_probs),
    "logsumexp": (ps.logsumexp, lambda z: (z - log_probs(z))[..., 0]),
    "return_lse": (
        lambda x, **o: ps.softmax(x, return_lse=True, **o)[1],
        lambda z: (z - log_probs(z))[..., 0],
    ),
    "b": (lambda x, **o: ps.logsumexp(x, b=2, **o), lambda z: np.log(2 * np.exp(z).sum(-1))),
    "entropy": (ps.entropy, lambda z: -(np.exp(log_probs(z)) * log_probs(z)).sum(-1)),
    "kl_divergence": (
        lambda x, **o: ps.kl_divergence(x, other(x), **o),
        lambda z: (np.exp(log_probs(z)) * (log_probs(z) - log_probs(other(z)))).sum(-1),
    ),
    "token_logprobs": (lambda x, **o: ps.token_logprobs(x, 1, **o), lambda z: log_probs(z)[..., 1]),
    "top_logprobs": (
        lambda x, **o: ps.top_logprobs(x, 2, **o)[0],
        lambda z: np.sort(log_probs(z))[..., :-3:-1],
    ),
}


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("n", [3, 100, 5000])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_temperatures_and_float64(isa, rng, name, n, layout):
    (function, exact), x = FAMILY[name], layout(rng.standard_normal((3, 20, n), np.float32))
    for t in (0.7, rng.uniform(0.3, 3, 20), rng.uniform(0.3, 3, (3, 1)).astype(np.float32)):
        expected = exact(x.astype(np.float64) / np.asarray(t)[..., None])
        single, double = (function(x, temperature=t, dtype=dtype) for dtype in (None, np.float64))
        assert (single.dtype, double.dtype) == (np.float32, np.float64)
        np.testing.assert_allclose(single, expected, rtol=4e-6, atol=1e-6)
        np.testing.assert_allclose(double, expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("n", [3, 100, 5000])
def test_a_row_has_the_bits_that_its_temperature_gives_it_alone(isa, rng, name, n):
    t = [1, 0.5, 1e-30, 1, 7, 1e30] * 4
    function, x = FAMILY[name][0], rng.normal(0, 30, (24, n)).astype(np.float32)
    where = rng.random(n) < 0.9
    for options in ({}, {"where": where}):
        alone = [function(row, temperature=own, **options) for row, own in zip(x, t, strict=True)]
        np.testing.assert_array_equal(function(x, temperature=t, **options), alone)
        np.testing.assert_array_equal(function(x, temperature=0.5, **options)[1], alone[1])


def test_temperatures_follow_the_rows_along_any_axes(rng):
    x, t = rng.standard_normal((4, 5, 6)), rng.uniform(0.5, 2, 5)
    z = x / t[:, None]
    np.testing.assert_allclose(ps.softmax(x, (0, 2), temperature=t), ps.softmax(z, (0, 2)))
    ours = ps.logsumexp(x, 0, temperature=t[:, None], keepdims=True)
    np.testing.assert_allclose(ours, ps.logsumexp(z, 0, keepdims=True))
    lengths = [2, 0, 1, 1, 2]
    for function in (ps.softmax, ps.entropy):
        expected = function(x / t.repeat(lengths), lengths=lengths)
        np.testing.assert_allclose(function(x, temperature=t, lengths=lengths), expected)


def test_one_element_counts_as_a_scalar():
    x = np.float32([1, 2, 3])
    assert np.array_equal(
        ps.softmax(x, temperature=np.array([[2.0]])), ps.softmax(x, temperature=2)
    )


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"temperature": [1, 0]}, ValueError, "temperature must be a finite number above 0"),
        ({"temperature": [1, np.nan]}, ValueError, "not nan"),
        ({"temperature": [1, 2, 3]}, ValueError, r"temperature has shape \(3,\)"),
        ({"temperature": [True, True]}, TypeError, "temperature"),
        ({"dtype": np.int64}, TypeError, "dtype must be float64"),
        ({"dtype": "nonsense"}, TypeError, "dtype must be float64"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    for function, _ in FAMILY.values():
        with pytest.raises(error, match=words):
            function(np.zeros((2, 3)), **options)


def test_float64_makes_no_converted_copy():
    x = np.zeros((1000, 1000), np.float16)
    tracemalloc.start()
    ps.logsumexp(x, dtype=np.float64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


@pytest.mark.parametrize("n", [7, 500])
@pytest.mark.parametrize(
    ("rows", "targets"),
    [
        ((9, 1), (9, 4)),
        ((9,), (4, 9)),
        ((), (2, 3)),
        ((1, 9, 1), (2, 1, 3)),
        ((9, 4), (4,)),
        ((9, 1), (0,)),
    ],
)
def test_targets_broadcast_with_the_rows(rng, rows, targets, n):
    x, ids, t = (
        rng.standard_normal((*rows, n)),
        rng.integers(-1, n, targets),
        rng.uniform(1, 2, rows),
    )
    both = np.broadcast_shapes(rows, targets)
    every = np.broadcast_to(log_probs(x / t[..., None]), (*both, n))
    expected = np.take_along_axis(every, np.broadcast_to(ids, both)[..., None], -1)[..., 0]
    ours = ps.token_logprobs(x, ids, temperature=t, ignore_index=-1)
    np.testing.assert_allclose(ours, expected * (ids >= 0), rtol=1e-12, strict=True)


def test_an_optimiser_finds_scipys_temperature(rng):
    scipy = pytest.importorskip("scipy")
    z = rng.normal(0, 5, (2000, 10)).astype(np.float32)
    y = ps.sample(z, temperature=2.5, rng=rng)
    losses = (
        lambda t: -ps.token_logprobs(z, y, temperature=t, dtype=np.float64).mean(),
        lambda t: -scipy.special.log_softmax(z / t, -1)[np.arange(2000), y].mean(),
    )
    ours, theirs = (scipy.optimize.minimize(f, [1.0], bounds=[(0.1, 10)]).x for f in losses)
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours == pytest.approx(2.5, rel=0.1)
