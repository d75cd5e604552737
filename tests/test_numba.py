"""The public functions inside numba, against the same calls outside it."""

import inspect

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


# For each parameter, values that would change a result. `room` is an array for the results.
ARGUMENTS = {
    "axis": ["0", "-1", "None"],
    "temperature": ["0.5", "True"],
    "size": ["1", "None"],
    "where": ["x > 0.3"],
    "allowed": ["x > 0.3"],
    "b": ["x"],
    "lengths": ["np.array([2, 3])"],
    "dtype": ["np.float32"],
    "out": ["room", "None", "room if x[0] > 0 else None", "x", "shifted"],
    "top_k": ["1"],
    "top_p": ["0.1"],
    "min_p": ["0.99"],
    "replace": ["False"],
    "rng": ["0"],
    "u": ["0.1", "0", "True"],
}


def calls_of(function):
    first, *others = inspect.signature(function).parameters
    draws = "u" in others
    yield f"{first}=x" + ", u=0.7" * draws
    for place, name in enumerate(others):
        number = ", u=0.7" * (draws and name != "u")
        for value in ARGUMENTS.get(name, ["True"]):
            yield f"x, {name}={value}{number}"
            if place < 2:  # Beyond the last positional parameter, one more is enough.
                yield f"x, {'-1, ' * place}{value}"
                yield from [f"x, {'-1, ' * place}{value}{number}"] * bool(number)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "categorical", "sample"])
def test_a_call_means_what_it_does_outside_or_does_not_compile(name):
    def run(function):
        memory, room = np.array([0.2, 0.9, 0.4, 0.1, 0.6, 0]), np.zeros(5)
        return function(memory[:5], room, memory[1:]), memory, room

    compiled = 0
    for call in calls_of(getattr(ps, name)):
        outside = eval(f"lambda x, room, shifted: ps.{name}({call})", {"np": np, "ps": ps})
        try:
            inside = run(numba.njit(outside))
        except numba.TypingError:
            continue
        compiled += 1
        for mine, expected in zip(inside, run(outside), strict=True):
            np.testing.assert_array_equal(mine, expected, call, strict=True)
    assert compiled >= 4


def test_defaults_of_a_compiled_function_are_passed_on():
    def draw(x, top_k=1, out=None):
        return ps.sample(ps.softmax(x, out=out), top_k=top_k, u=0.01)

    assert numba.njit(draw)(np.arange(4.0)) == 3


@pytest.mark.filterwarnings("error")
def test_a_gufunc_sees_no_floating_point_error(isa):
    @numba.guvectorize("f8[:], f8[:]", "(n)->()")
    def logsumexp(x, out):
        out[0] = ps.logsumexp(x)

    for x in np.arange(3.0), np.array([0, -1000, -np.inf]):
        with np.errstate(all="raise"):
            assert logsumexp(x) == ps.logsumexp(x)


def test_a_parallel_loop_writes_through_the_result_to_out():
    @numba.njit(parallel=True)
    def doubled(x, room):
        p = ps.softmax(x, out=room)
        for i in numba.prange(len(p)):
            p[i] = 2 * p[i]

    doubled(np.zeros(4), room := np.empty(4))
    assert room.tolist() == [0.5] * 4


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


@pytest.mark.parametrize(("batch", "draws"), [((), (50,)), ((3,), (4, 2)), ((2, 3), (0,))])
def test_many_draws_from_each_row(rng, batch, draws):
    draw = numba.njit(lambda weights, u: ps.categorical(weights, u=u))
    weights, u = rng.random((*batch, 14), np.float32)[..., ::2], rng.random(batch + draws)
    np.testing.assert_array_equal(draw(weights, u), ps.categorical(weights, u=u), strict=True)
    if u.size:
        with pytest.raises(ValueError, match="out of its range"):
            draw(weights, u + 1)


@pytest.mark.parametrize("function", [ps.softmax, ps.log_softmax, ps.logsumexp])
def test_the_softmax_family_takes_a_temperature(rng, function):
    tempered, x = (
        numba.njit(lambda x, t: function(x, temperature=t)),
        rng.random((3, 7), np.float32),
    )
    np.testing.assert_array_equal(tempered(x, 0.3), function(x, temperature=0.3), strict=True)
    with pytest.raises(ValueError, match="out of its range"):
        tempered(x, 0.0)
