"""`sample(replace=False)`."""

import itertools

import numpy as np
import pytest
from numpy import inf

import pysoftmax as ps

import reference
from helpers import assert_follows, normal


def orders_of(logits, count, **options):
    """For 20,000 rows, each order of drawing as one number."""
    ids = ps.sample(np.tile(logits, (20_000, 1)), size=count, replace=False, rng=0, **options)
    return np.ravel_multi_index(ids.T, [len(logits)] * count)


def chances_of_orders(p, count):
    chances = np.zeros([len(p)] * count)
    for order in itertools.permutations(np.flatnonzero(p), count):
        drawn = p[list(order)]
        chances[order] = np.prod(drawn / (1 - np.cumsum(drawn) + drawn))
    return chances.ravel()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6, "top_k": 4}, {"temperature": 3, "top_p": 0.8}]
)
def test_each_order_has_its_chance(rng, dtype, options):
    logits = normal(rng, 6).astype(dtype)
    expected = chances_of_orders(reference.sampling_probs(logits, **options), 3)
    assert_follows(orders_of(logits, 3, **options), expected)


@pytest.mark.parametrize(
    ("logits", "temperature"),
    [
        (np.float32([0, -2000, -2001, -2001]), 1),
        ([0, -1e12, -1e12 - 1, -1e12 - 1], 1),
        ([1e-290, 0, -1e-300, -1e-300], 1e-300),
        ([0, -1e305, -1.0001e305, -1.0001e305], 1e301),
    ],
)
def test_tokens_whose_probabilities_underflow_keep_their_proportions(logits, temperature):
    assert_follows(
        orders_of(logits, 2, temperature=temperature),
        reference.softmax(np.array([-inf, 0, -1, -1])),
    )


@pytest.mark.parametrize(("n", "size"), [(200, 3), (200, 40), (20, 3)])
def test_the_first_and_the_last_draws_of_long_rows(rng, n, size):
    logits = np.r_[normal(rng, n - 2), -np.inf, -np.inf].astype(np.float32)
    ids = ps.sample(np.tile(logits, (5000, 1)), size=size, replace=False, rng=0)
    assert (np.diff(np.sort(ids)) > 0).all()
    assert_follows(ids[:, 0], reference.softmax(logits))
    last = np.argsort(-(logits + rng.gumbel(size=(40_000, n))))[:, size - 1]
    assert logits[ids[:, -1]].mean() == pytest.approx(logits[last].mean(), abs=0.06)
    assert (ps.sample(logits, size=size, replace=False, rng=0) == ids[0]).all()


def test_ties_far_below_are_drawn_alike():
    assert_follows(orders_of(np.float32([0, -1e30, -1e30]), 2), [0, 0.5, 0.5])


def test_shapes_seeds_and_whole_rows(rng):
    x = normal(rng, 2, 3, 5000)
    ids = ps.sample(x, size=(50, 100), replace=False, rng=1)
    assert ids.shape == (2, 3, 50, 100)
    assert (np.sort(ids.reshape(6, -1)) == np.arange(5000)).all()
    assert (ps.sample(x[0, 0], size=47, replace=False, rng=1) == ids[0, 0, 0, :47]).all()
    assert type(ps.sample(x[0, 0], replace=False)) is int


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 2**40}, "too few candidates"),
        ({"size": 4}, "row 1 has too few candidates for 4 draws"),
        ({"size": 3, "top_k": 2}, "row 0 has too few"),
        ({"size": 2, "temperature": 0}, "too few"),
        ({"u": [0.5, 0.5]}, "neither u nor"),
        ({"return_logprob": True}, "nor return_logprob"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        ps.sample([[1, 2, 3, 4], [1, 2, 3, -inf]], replace=False, **options)
