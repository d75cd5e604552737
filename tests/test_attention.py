import ml_dtypes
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
    force_path,
    layouts,
    linux_only,
    normal,
    seeded_rngs,
)

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.amx]
f32 = np.float32
# Counts for the path for few queries, and for one panel and several of the path for many.
each_path = pytest.mark.parametrize("queries", [1, 50, 100])


def mean_of_visible(values, queries=1, **options):
    v = f32(values)[:, None]
    return ps.attention(np.zeros((queries, 8), f32), np.zeros((len(v), 8), f32), v, **options)


def test_known_answers():
    force_path(None)  # AMX weighs the best key by a hair less than 1.
    output, lse = mean_of_visible([1, 3], mask=[False, False], return_lse=True)
    assert (output, lse) == (0, -inf)
    assert mean_of_visible([3, 6, 9], causal=True) == pytest.approx(6)
    assert mean_of_visible([3, 6, 9], causal=True, q_offset=0) == 3
    assert mean_of_visible([1, 2, 4, 8], window=(1, 0)) == 6
    assert mean_of_visible([4], sinks=[0]) == 2
    assert ps.attention(f32([[0]]), f32([[0], [nan]]), f32([[5], [nan]]), mask=[True, False]) == 5
    grouped = ps.attention(np.zeros((4, 1, 2)), np.zeros((2, 1, 2)), [[[10]], [[20]]])
    assert_array_equal(grouped.ravel(), [10, 10, 20, 20])


def random_mask(draw, rng, shape):
    shape = [n if rng.random() < 0.6 else 1 for n in shape[:-1]] + [shape[-1]]
    kind, keys = draw(st.sampled_from(["holes", "band", "flags"])), np.arange(shape[-1])
    if kind == "band":
        first, end = np.sort(rng.integers(shape[-1] + 1, size=(2, *shape[:-1], 1)), 0)
        seen = (keys >= first) & (keys < end)
    else:
        seen = rng.random(shape if kind == "holes" else [*shape[:-1], 1]) < rng.random()
    dtype = draw(st.sampled_from("??efd"))
    bias = rng.standard_normal(seen.shape) * draw(st.sampled_from([0, 1]))
    return draw(layouts)(seen if dtype == "?" else np.where(seen, bias, -inf).astype(dtype))


@st.composite
def problems(draw):
    rng = draw(seeded_rngs)
    batch, kv_heads, group = (draw(st.sampled_from([1, 1, 2, 3])) for _ in range(3))
    queries = draw(st.integers(1, 9) | st.integers(1, 40) | st.sampled_from([100, 270]))
    keys = draw(st.integers(1, 40) | st.integers(1, 300) | st.just(2300 if queries < 20 else 97))
    dim, value_dim = (
        draw(st.integers(1, 20) | st.sampled_from([32, 40, 64, 72, 80, 100])) for _ in "kv"
    )
    heads = kv_heads * group
    cache = draw(st.sampled_from([f32, f32, np.float16, ml_dtypes.bfloat16, np.float64]))
    q = normal(rng, batch, heads, queries, dim)
    k = normal(rng, draw(st.sampled_from([1, batch])), kv_heads, keys, dim).astype(cache)
    v = normal(rng, len(k), kv_heads, keys, value_dim).astype(cache)
    side = st.none() | st.integers(0, keys)
    choices = {
        "scale": lambda: rng.uniform(-1, 1) / np.sqrt(dim),
        "causal": lambda: True,
        "mask": lambda: random_mask(draw, rng, (batch, heads, queries, keys)),
        "q_offset": lambda: rng.integers(-queries, keys + 20, size=batch),
        "kv_lengths": lambda: rng.integers(keys + 1, size=batch),
        "window": lambda: (draw(side), draw(side)),
        "softcap": lambda: draw(st.sampled_from([0.5, 2, 50])),
        "alibi_slopes": lambda: 2.0 ** -rng.uniform(1, 8, heads),
        "sinks": lambda: normal(rng, heads),
    }
    options = {name: make() for name, make in choices.items() if draw(st.integers(0, 2)) == 0}
    return q, k, v, options


def poison_hidden_keys(q, k, v, options):
    visibility = {name: value for name, value in options.items() if name != "sinks"}
    visible = reference.visible_scores(q, k, **visibility)[1]
    seen = visible.reshape(len(q), k.shape[1], -1, k.shape[2]).any(2)
    hidden = ~(seen if len(k) == len(q) else seen.any(0, keepdims=True))
    k, v = k.copy(), v.copy()
    k[hidden], v[hidden] = nan, np.resize([nan, inf, -inf], v.shape[-1])
    return k, v


@given(problems(), layouts, layouts)
def test_matches_float64(problem, layout, out_layout):
    q, k, v, options = problem
    expected, expected_lse, expected_weights = reference.attention(q, k, v, **options)
    clean = ps.attention(q, k, v, **options)
    q, k, v = map(layout, (q, *poison_hidden_keys(q, k, v, options)))
    out = out_layout(np.full(expected.shape, nan, f32))
    output, lse = ps.attention(q, k, v, return_lse=True, out=out, **options)
    assert output is out
    assert_allclose(output, expected, rtol=0, atol=3e-6)
    assert_same_bits(output, clean)
    assert_allclose(lse, expected_lse, rtol=1e-6, atol=3e-6)
    assert_allclose(ps.attention_weights(q, k, **options), expected_weights, rtol=0, atol=1e-6)


@given(problems())
def test_a_sequence_has_the_same_bits_alone(problem):
    q, k, v, options = problem
    last = {
        name: value[-1] if name in ("mask", "q_offset", "kv_lengths") else value
        for name, value in options.items()
    }
    length = last.pop("kv_lengths", None)
    if "mask" in last and last["mask"].shape[-1] > 1:
        last["mask"] = last["mask"][..., :length]
    alone = ps.attention(q[-1], k[-1, :, :length], v[-1, :, :length], **last)
    assert_same_bits(ps.attention(q, k, v, **options)[-1], alone)


@given(problems(), st.sampled_from([1, 5, 16, 128]), seeded_rngs)
def test_paged_has_the_bits_of_contiguous(problem, page_size, rng):
    q, k, v, options = problem
    options.pop("mask", None)
    batch, keys = len(q), k.shape[2]
    lengths = options.setdefault("kv_lengths", np.full(batch, keys))
    pages = -(-keys // page_size)
    table = rng.permutation(batch * pages + 2)[:-2].reshape(batch, pages).astype(np.int32)
    pools = [
        np.full((table.size + 2, x.shape[1], page_size, x.shape[3]), nan, x.dtype) for x in (k, v)
    ]
    for b, length in enumerate(lengths):
        j = np.arange(length)
        for pool, x in zip(pools, (k, v), strict=True):
            pool[table[b, j // page_size], :, j % page_size] = x[b % len(x), :, :length].swapaxes(
                0, 1
            )
        table[b, -(-length // page_size) :] = -(2**31)
    paged = ps.attention(q, *pools, block_table=table, **options)
    assert_same_bits(paged, ps.attention(q, k, v, **options))


@pytest.mark.parametrize(
    ("queries", "keys", "dim"),
    [(1, 100_000, 64), (40, 50_000, 16), (300, 300, 128), (2000, 3, 256), (2000, 8, 576)],
)
def test_error_on_large_inputs(rng, queries, keys, dim):
    q, k, v = normal(rng, 2, queries, dim), normal(rng, 1, keys, dim), normal(rng, 1, keys, dim)
    assert_allclose(ps.attention(q, k, v), reference.attention(q, k, v)[0], rtol=0, atol=3e-6)


@pytest.mark.parametrize("queries", [3, 50])
@pytest.mark.parametrize("bad", [nan, inf])
def test_a_bad_key_spoils_only_the_queries_that_see_it(rng, queries, bad):
    force_path(None)  # On AMX, such a value's other channels also round differently.
    q, k, v = abs(normal(rng, queries, 16)), normal(rng, 200, 16), normal(rng, 200, 16)
    clean = ps.attention(q, k, v, causal=True)
    v[-2, 3] = bad
    output = ps.attention(q, k, v, causal=True)
    assert_array_equal(output[-2:, 3], bad)
    output[-2:, 3] = clean[-2:, 3]
    assert_same_bits(output, clean)

    k[-2] = bad
    output, lse = ps.attention(q, k, v, causal=True, return_lse=True)
    weights = ps.attention_weights(q, k, causal=True)
    assert_same_bits(output[:-2], clean[:-2])
    for result in (output, lse, weights):
        assert np.isnan(result[-2:]).all()
        assert np.isfinite(result[:-2]).all()


@each_path
def test_extreme_scores_and_settings(rng, queries):
    q, k, v = normal(rng, 1, queries, 16), normal(rng, 1, 150, 16), normal(rng, 1, 150, 16)
    lowest = np.where(rng.random(150) < 0.8, np.finfo(f32).min, f32(0))
    for options in (
        {"scale": 1e6},
        {"scale": 0.0},
        {"softcap": 1e300},
        {"softcap": 1e-300},
        {"mask": lowest},
        {"q_offset": 10**6, "alibi_slopes": [0.5]},
        {"sinks": [200.0]},
        {"sinks": [-inf]},
        {"window": (2**60, 2**60)},
    ):
        expected = reference.attention(q, k, v, **options)[0]
        assert_allclose(ps.attention(q, k, v, **options), expected, rtol=0, atol=3e-6)
    assert_same_bits(ps.attention(q, k, v, causal=True, q_offset=2**70), ps.attention(q, k, v))
    assert not ps.attention(q, k, v, causal=True, q_offset=-(2**70)).any()


@each_path
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_results_are_rounded_once(rng, queries, dtype):
    q, k, v = (normal(rng, 2, n, 40).astype(dtype) for n in (queries, 70, 70))
    wide = ps.attention(*(x.astype(f32) for x in (q, k, v)))
    assert_same_bits(ps.attention(q, k, v), wide.astype(dtype))
    assert_same_bits(ps.attention(q, k, v, out=np.empty_like(wide)), wide)
    assert ps.attention_weights(q, k).dtype == dtype


def test_batches_broadcast(rng):
    q, k, v = normal(rng, 3, 1, 4, 5, 8), normal(rng, 2, 2, 6, 8), normal(rng, 2, 6, 3)
    lengths = np.array([[6], [2], [0]], np.uint8)
    expected = reference.attention(q, k, v, kv_lengths=lengths)[0]
    assert_allclose(ps.attention(q, k, v, kv_lengths=lengths), expected, atol=3e-6)
    assert ps.attention(q[0, 0], k[0, 0], v[0]).shape == (4, 5, 3)


@pytest.mark.parametrize("queries", [1, 40, 70])
def test_rounding_does_not_pile_up_over_repeated_keys(rng, queries):
    q, k = normal(rng, 50, queries, 36) * 4, normal(rng, 50, 16, 36)
    v = rng.uniform(-2, 2, k.shape).astype(np.float32)
    repeated = ps.attention(q, np.tile(k, (116, 1)), np.tile(v, (116, 1)))
    once = (np.tile(x, (4 if queries == 70 else 1, 1)) for x in (k, v))  # on the same path
    assert_allclose(repeated, ps.attention(q, *once), rtol=0, atol=3e-6)


@pytest.mark.parametrize("empty", range(6))
def test_empty_sizes(empty):
    batch, heads, queries, keys, dim, value_dim = (0 if i == empty else 20 for i in range(6))
    q, k = np.ones((batch, heads, queries, dim)), np.ones((batch, heads, keys, dim))
    output, lse = ps.attention(q, k, np.ones((batch, heads, keys, value_dim)), return_lse=True)
    assert_allclose(output, np.full((batch, heads, queries, value_dim), min(keys, 1)), rtol=1e-6)
    assert_allclose(lse, np.log(keys) + np.sqrt(dim) if keys else -inf, rtol=1e-6)
    assert ps.attention_weights(q, k).shape == (batch, heads, queries, keys)


@each_path
def test_merged_parts_equal_the_whole(rng, queries):
    q, k, v = normal(rng, 2, 4, queries, 16), normal(rng, 2, 2, 60, 16), normal(rng, 2, 2, 60, 9)
    offset = np.array([10, -1])
    parts = [
        ps.attention(
            q, k[:, :, a:b], v[:, :, a:b], causal=True, q_offset=offset - a, return_lse=True
        )
        for a, b in [(0, 7), (7, 7), (7, 40), (40, 60)]
    ]
    outputs, lses = zip(*parts, strict=True)
    outputs[1][...] = nan
    expected, expected_lse, _ = reference.attention(q, k, v, causal=True, q_offset=offset)
    for arguments in ((outputs, lses), (np.asfortranarray(outputs), np.array(lses))):
        output, lse = ps.merge_attention(*arguments)
        assert_allclose(output, expected, rtol=0, atol=3e-6)
        assert_allclose(lse, expected_lse, rtol=0, atol=3e-6)


def test_why_the_scale_is_one_over_root_d(rng):
    def entropy(dim, scale):
        weights = ps.attention_weights(normal(rng, 200, dim), normal(rng, 64, dim), scale=scale)
        return ps.entropy(np.log(np.maximum(weights, 1e-30))).mean()

    for dim, spread in ((64, 8), (128, 11.3)):
        q, k = normal(rng, 300, dim), normal(rng, 300, dim)
        assert (q @ k.T).std() == pytest.approx(spread, rel=0.03)
        assert np.log(ps.attention_weights(q, k)).std(-1).mean() == pytest.approx(1, rel=0.03)
    assert entropy(1024, 1) < 0.2 < 2 < entropy(4, 1)
    assert entropy(1024, 1 / 1024) == pytest.approx(np.log(64), abs=0.01)
    assert entropy(1024, None) == pytest.approx(entropy(4, None), abs=0.15)


def test_each_sequence_is_split_by_its_own_length(rng):
    q, (k, v) = normal(rng, 3, 2, 1, 16), normal(rng, 2, 3, 1, 4096, 16)
    expected = reference.attention(q, k, v, kv_lengths=[2100, 4096, 5])[0]
    assert_allclose(ps.attention(q, k, v, kv_lengths=[2100, 4096, 5]), expected, atol=3e-6)


@each_path
@pytest.mark.parametrize("hidden", [-inf, -1e9])
def test_alibi_is_precise_across_a_masked_hole(rng, queries, hidden):
    q, (k, v) = normal(rng, 1, queries, 16), normal(rng, 2, 1, 4400, 16)
    mask = f32(np.where(abs(np.arange(4400) - 2200) > 2000, 0, hidden))
    options = {"mask": mask, "q_offset": 2180, "alibi_slopes": f32([0.7])}
    expected, expected_lse, _ = reference.attention(q, k, v, **options)
    output, lse = ps.attention(q, k, v, return_lse=True, **options)
    assert_allclose(output, expected, rtol=0, atol=3e-6)
    assert_allclose(lse, expected_lse, rtol=1e-6)


def test_many_queries_on_a_million_repeating_keys(rng):
    q, (k, v) = normal(rng, 1, 300, 2), normal(rng, 2, 1, 4, 2)
    output = ps.attention(q, *(np.tile(x, (1, 250_000, 1)) for x in (k, v)))
    assert_allclose(output, reference.attention(q, k, v)[0], rtol=0, atol=3e-6)


@pytest.mark.parametrize("dtype", "?efd")
@linux_only
def test_a_mask_is_not_read_past_its_end(rng, dtype):
    for keys in (8, 64, 200):
        q, k = normal(rng, 1, 4), normal(rng, keys, 4)
        mask = before_unreadable_page(np.full(keys, dtype == "?", dtype))
        assert_same_bits(ps.attention(q, k, k, mask=mask), ps.attention(q, k, k))


@each_path
def test_the_soft_cap_is_precise_on_both_sides_of_its_switch(queries):
    force_path(None)
    scores = np.linspace(-3, 3, 50 * 40, dtype=f32).reshape(-1, queries, 1)
    _, lse = ps.attention(scores, [[[1]]], [[[1]]], softcap=1, return_lse=True)
    assert_allclose(lse, np.tanh(scores[..., 0].astype(float)), rtol=3e-7)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("mask", "expected"),
    [([np.finfo(float).min] * 3, 6), ([-1e300, -1e200, -inf], 6), ([-1e300, 0, 1e39], 9)],
)
def test_a_float64_mask_beyond_float32_stays_finite(isa, queries, order, mask, expected):
    q, k, v = np.zeros((queries, 4)), np.zeros((3, 4)), [[3], [6], [9]]
    mask = np.tile(mask, (queries, 1)).copy(order)
    assert_allclose(ps.attention(q, k, v, mask=mask), expected, 1e-6)
    assert_allclose(ps.attention_weights(q, k, mask=mask) @ v, expected, 1e-6)
    assert_allclose(ps.KVCache().attend(q, k, v, mask=mask, causal=False), expected, 1e-3)


@pytest.mark.parametrize("rows", [1, 700])
@pytest.mark.parametrize("causal", [False, True])
def test_alibi_stays_precise_far_from_the_visible_keys(rng, rows, causal):
    q, k, v = normal(rng, 3, 1, 700, 8)
    mask = np.zeros((rows, 700), bool)
    mask[:, :5] = mask[:, 333:336] = mask[::2, 600] = True
    options = {"mask": mask, "alibi_slopes": [1.0], "causal": causal}
    assert_allclose(
        ps.attention(q, k, v, **options), reference.attention(q, k, v, **options)[0], atol=3e-6
    )
