"""The public functions inside numba, against the same calls outside it."""

import numpy as np
import pytest

import pysoftmax as ps

from helpers import run_python

numba = pytest.importorskip("numba")


def views(rng, dtype):
    x = rng.random((3, 4, 70)).astype(dtype)
    frozen = x[1, 1].copy()
    frozen.flags.writeable = False
    return x[0, 0, :4], x[0, :, 3], frozen, x, x.T[::-2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_results_are_those_outside(rng, dtype):
    def everything(x, u):
        drawn = ps.sample(x, u=u), ps.sample(x, temperature=0.1, top_k=3, top_p=0.9, min_p=0, u=u)
        return ps.softmax(x), ps.log_softmax(x, -1), ps.logsumexp(x), ps.categorical(x, u=u), drawn

    compiled = numba.njit(everything)
    for x in views(rng, dtype):
        u = rng.random(x.shape[:-1]) if x.ndim > 1 else 0.7
        for inside, outside in zip(compiled(x, u), everything(x, u), strict=True):
            np.testing.assert_array_equal(inside, outside)
    assert compiled(x, u)[0].dtype == dtype


def test_out_is_filled(rng):
    x = rng.random((3, 5))
    expected = ps.softmax(x)
    assert numba.njit(lambda x: ps.softmax(x, out=x))(x) is x
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: ps.sample(x * np.nan, u=0.5), "NaN"),
        (lambda x: ps.sample(x, top_p=2, u=0.5), "range"),
        (lambda x: ps.categorical(-x, u=0.5), "not negative"),
        (lambda x: ps.softmax(x, 1), "axis"),
        (lambda x: ps.softmax(x, out=np.empty(2)), "shape"),
    ],
)
def test_bad_values_raise_as_they_do_outside(function, words):
    with pytest.raises(ValueError, match=words):
        numba.njit(function)(np.ones(3))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: ps.softmax(x > 0), "float32 or float64"),
        (lambda x: ps.sample(x), "pass u"),
        (lambda x: ps.sample(x, top_k=1.5, u=0.5), "top_k must be an integer"),
    ],
)
def test_what_it_cannot_take_is_named(function, words):
    with pytest.raises(numba.TypingError, match=words):
        numba.njit(function)(np.ones(3))


def test_a_cached_function_runs_in_a_new_process(tmp_path):
    (tmp_path / "loop.py").write_text(
        "import numba, pysoftmax as ps\n"
        "@numba.njit(cache=True)\ndef total(x):\n    return ps.logsumexp(x)\n"
    )
    code = f"""
        import sys; sys.path.insert(0, {str(tmp_path)!r})
        import numpy as np, loop
        print(loop.total(np.zeros(1)), sum(loop.total.stats.cache_hits.values()))
        """
    assert [run_python(code).stdout.split() for _ in range(2)] == [["0.0", "0"], ["0.0", "1"]]
