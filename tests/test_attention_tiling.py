"""Attention has the same bits however its work is cut into tasks and rounds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pysoftmax as ps

import reference
from helpers import (
    BOUNDS,
    assert_same_bits,
    force_path,
    normal,
    relative_error,
    seeded_rngs,
    traces_of,
)

pytestmark = pytest.mark.amx
f32 = np.float32


def on_any_threads(call):
    """Return the result, and what the calls on several threads did that the one on one did not."""
    results, traces = [], []
    for threads in (1, 2, 7, 96):
        ps.set_num_threads(threads)
        traces.append(traces_of(lambda: results.append(call())))
    for result in results[1:]:
        assert_same_bits(result, results[0])
    return results[0], set().union(*traces[1:]) - traces[0]


def use_packer(request):
    if not ("amx" in request.node.name or "twin" in request.node.name):
        force_path("integer_array")


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("precision", ["float32", "int16"])
@settings(max_examples=settings().max_examples // 25)
@given(
    seeded_rngs,
    st.sampled_from([(1, 9000), (5, 5000), (40, 3100), (290, 2200), (600, 600)]),
    st.sets(st.sampled_from(["causal", "window", "mask", "softcap", "alibi_slopes", "sinks"])),
    st.booleans(),
)
def test_any_options(precision, rng, sizes, names, spoilt):
    queries, keys = sizes
    q, (k, v) = normal(rng, 2, queries, 24), normal(rng, 2, 1, keys, 24)
    shown = np.arange(keys) // 150 % 5 != rng.integers(
        5, size=(queries, 1) if rng.random() < 0.5 else 1
    )
    every = {
        "causal": True,
        "window": (keys // 2, 30),
        "mask": np.where(shown, 0, rng.choice([-np.inf, -1e9])).astype(f32),
        "softcap": 9,
        "alibi_slopes": [1e-3, 2e-3],
        "sinks": [0, 1],
    }
    options = {name: every[name] for name in names}
    if spoilt:
        v[0, -1, 0], v[0, keys // 2, 1] = np.nan, np.inf
    output, _ = on_any_threads(lambda: ps.attention(q, k, v, precision=precision, **options))
    expected = reference.attention(q, k, v, **options)[0]
    assert spoilt or relative_error(output, expected) < 2 * BOUNDS[precision]


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", ["int16", "bfloat16", "float32"])
@pytest.mark.parametrize("options", [{}, {"window": 2500, "keep_first": 140}])
def test_a_later_turn_is_split_and_its_panels_shrink(rng, dtype, options):
    cache, (k, v) = ps.KVCache(dtype, **options), normal(rng, 2, 1, 4200, 32)
    q = normal(rng, 4, 70, 32)
    cache.append(k[:, :-70], v[:, :-70])
    output, traces = on_any_threads(lambda: cache.fork().attend(q, k[:, -70:], v[:, -70:]))
    assert {"split_keys", "smaller_panels"} <= traces
    position, key = np.arange(4130, 4200)[:, None], np.arange(4200)
    near = (key >= position - options.get("window", np.inf)) | (key < options.get("keep_first", 0))
    expected = reference.attention(q, k, v, mask=near & (key <= position))[0]
    assert relative_error(output, expected) < BOUNDS[dtype]


def test_a_decode_is_split_from_a_thousand_keys(rng):
    q, (k, v) = normal(rng, 28, 1, 128), normal(rng, 2, 4, 1000, 128)
    assert "split_keys" in on_any_threads(lambda: ps.attention(q, k, v))[1]


@pytest.mark.usefixtures("isa")
def test_a_head_is_packed_once_for_all_its_tasks(rng, request):
    q, k, v = normal(rng, 3, 1, 600, 32)
    use_packer(request)
    assert "shared_packing" in on_any_threads(lambda: ps.attention(q, k, v, precision="int16"))[1]


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("queries", "window"), [(300, None), (17_000, (0, 0))])
def test_long_keys_and_many_rows_take_several_rounds(rng, request, queries, window):
    """Pages and states of heads this wide fill a round soon, and few keys are seen."""
    keys, last = 18_000, np.s_[:, -100:]
    q, (k, v) = normal(rng, 1, queries, 256), normal(rng, 2, 1, keys, 256)
    mask = None if window else np.arange(keys) % 5000 < 40
    use_packer(request)
    options = {"mask": mask, "window": window, "precision": "int16"}
    ps.set_num_threads(2)
    results = []
    assert "several_rounds" in traces_of(lambda: results.append(ps.attention(q, k, v, **options)))
    ps.set_num_threads(96)
    assert_same_bits(ps.attention(q, k, v, **options), results[0])
    expected = v[:, -queries:] if window else reference.attention(q[last], k, v, mask=mask)[0]
    assert relative_error(results[0][:, -expected.shape[1] :], expected) < BOUNDS["int16"]
