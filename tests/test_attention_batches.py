"""Packed batches, and the masks and layouts that have ways of their own."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose

import pysoftmax as ps

import reference
from helpers import (
    assert_same_bits,
    before_unreadable_page,
    layouts,
    linux_only,
    normal,
    seeded_rngs,
)

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.amx]
f32 = np.float32
OPTIONS = ["causal", "mask", "q_offset", "window", "softcap", "alibi_slopes", "sinks", "scale"]


@given(
    seeded_rngs,
    st.lists(st.sampled_from([0, 1, 1, 2, 5, 20, 70]), min_size=1, max_size=5),
    st.sampled_from(["batch", "pages", "end to end", "self"]),
    st.sets(st.sampled_from(OPTIONS)),
    st.sampled_from([30, 300, 2200]),
    layouts,
)
def test_each_packed_sequence_has_the_bits_that_it_has_alone(
    rng, queries, kind, names, keys, layout
):
    batch, total, keys = len(queries), sum(queries), max(keys, 70)
    lengths = np.array(queries) if kind == "self" else rng.integers(keys + 1, size=batch)
    q, kv = (
        normal(rng, 4, total, 16),
        normal(rng, 2, batch, 2, keys, 16).astype(rng.choice(["e", "f"])),
    )
    shared = {
        "causal": True,
        "window": (40, 3),
        "softcap": 5,
        "sinks": normal(rng, 4),
        "scale": 0.3,
    }
    own = {"q_offset": rng.integers(keys, size=batch), "alibi_slopes": rng.random((batch, 4)) / 50}
    mask = rng.random((rng.choice([1, 4]), total, keys)) < 0.7
    options = {name: (shared | own | {"mask": mask})[name] for name in names}

    source, stored = {"kv_lengths": None if kind == "self" else lengths}, kv
    if kind == "pages":
        order = rng.permutation(batch * keys // 10)
        stored = (
            kv.reshape(2, batch, 2, -1, 10, 16).swapaxes(2, 3).reshape(2, -1, 2, 10, 16)[:, order]
        )
        source["block_table"] = np.argsort(order).reshape(batch, -1)
    elif kind != "batch":
        stored = np.concatenate([kv[:, i, :, :n] for i, n in enumerate(lengths)], 2)
    packed = ps.attention(
        layout(q), *map(layout, stored), q_lengths=queries, return_lse=True, **source, **options
    )

    for i, (end, n) in enumerate(zip(np.cumsum(queries), lengths, strict=True)):
        rows = slice(end - queries[i], end)
        mine = (
            shared | {name: value[i] for name, value in own.items()} | {"mask": mask[:, rows, :n]}
        )
        alone = ps.attention(
            q[:, rows], *kv[:, i, :, :n], return_lse=True, **{x: mine[x] for x in names}
        )
        for actual, expected in zip(packed, alone, strict=True):
            assert_same_bits(actual[:, rows], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"q_lengths": [2, 2]}, r"queries, 5, but \[2, 2\] add up to 4"),
        ({"q_lengths": [6, -1]}, r"\[ 6, -1\]"),
        ({"q_lengths": [2, 3]}, r"keys, 7, but \[2, 3\]"),
        ({"q_lengths": [2, 3], "kv_lengths": [4, 4]}, r"kv_lengths .* \[4, 4\] add up to 8"),
        ({"q_lengths": 5}, "one entry for each"),
        ({"q_lengths": [2, 3], "kv_lengths": [4, 3], "mask": np.ones((5, 3), bool)}, "mask"),
    ],
)
def test_lengths_that_do_not_add_up_are_shown(options, message):
    with pytest.raises(ValueError, match=message):
        ps.attention(np.ones((2, 5, 4)), *np.ones((2, 2, 7, 4)), **options)


@given(
    seeded_rngs,
    st.sampled_from([1, 9, 140]),
    st.sampled_from([1, 7, 60, 400]),
    layouts,
    st.booleans(),
)
def test_stretches_that_a_mask_hides(rng, queries, stretch, layout, causal):
    q, (k, v) = normal(rng, 4, queries, 16), normal(rng, 2, rng.choice([1, 4]), 2400, 16)
    keys = np.arange(2400) + rng.integers(3) * np.arange(queries)[:, None]
    seen = (rng.random(3000) < 0.3)[keys // stretch] | (np.arange(2400) == 5)
    output = ps.attention(q, k, v, mask=layout(seen), causal=causal)
    assert_allclose(
        output, reference.attention(q, k, v, mask=seen, causal=causal)[0], rtol=0, atol=3e-6
    )
    for low in (-inf, np.finfo(f32).min, -1e9, -1e4):
        mask = layout(np.where(seen, 0, f32(low)))
        assert_same_bits(ps.attention(q, k, v, mask=mask, causal=causal), output)


@pytest.mark.parametrize("attend", [ps.attention, lambda *a, **k: ps.KVCache().attend(*a, **k)])
def test_a_finite_mask_is_still_only_added(rng, attend):
    q, (k, v) = np.ones((1, 40, 16), f32), normal(rng, 2, 1, 600, 16)
    mask = f32(np.where(np.arange(600) < 100, 0, -2e4))
    for x in (k, v):
        x[0, 400, 3] = nan
        assert np.isnan(attend(q, k, v, mask=mask, causal=False)).any(-1).all()
        x[0, 400, 3] = 0
    only_low = np.where(np.arange(40)[:, None] == 7, f32(-2e4), mask)
    assert_allclose(
        attend(q, k, v, mask=only_low, causal=False)[0, 7], ps.attention(q, k, v)[0, 7], atol=2e-3
    )
    k[0, 400] = 1e4
    assert_allclose(attend(q, k, v, mask=mask, causal=False)[0, 0], v[0, 400], atol=1e-3)


@pytest.mark.parametrize("queries", [1, 4, 16])
@pytest.mark.parametrize(("kv_heads", "dim"), [(3, 64), (8, 128), (20, 17)])
def test_layouts_of_a_cache(rng, queries, kv_heads, dim):
    q, (k, v) = normal(rng, 2, 2 * kv_heads, queries, dim), normal(rng, 2, 2, kv_heads, 2112, dim)
    expected = ps.attention(q, k, v, causal=True)
    by_token = [x.swapaxes(1, 2).copy() for x in (k, v)]
    assert_same_bits(ps.attention(q, *(x.swapaxes(1, 2) for x in by_token), causal=True), expected)
    pools = (x.reshape(-1, 16, kv_heads, dim).swapaxes(1, 2) for x in by_token)
    paged = {"block_table": np.arange(264).reshape(2, -1), "kv_lengths": 2112}
    assert_same_bits(ps.attention(q, *pools, causal=True, **paged), expected)
    assert_same_bits(
        ps.attention(q, k.swapaxes(2, 3).copy().swapaxes(2, 3), v, causal=True), expected
    )


@linux_only
@given(
    seeded_rngs,
    st.integers(1, 9),
    st.integers(1, 250),
    st.integers(1, 70),
    st.sampled_from("ef"),
    st.sampled_from([(None, None), (60, 0)]),
)
def test_a_transposed_k_is_read_in_place(rng, queries, keys, dim, dtype, window):
    q, (k, v) = normal(rng, 2, queries, dim), normal(rng, 2, 2, keys, dim).astype(dtype)
    transposed = before_unreadable_page(k.swapaxes(1, 2)).swapaxes(1, 2)
    output = ps.attention(q, transposed, v, window=window)
    assert_allclose(output, reference.attention(q, k, v, window=window)[0], rtol=0, atol=3e-6)
    assert_same_bits(output, ps.attention(q, k, v, window=window))
    assert_same_bits(ps.attention_weights(q, transposed), ps.attention_weights(q, k))


@given(seeded_rngs, st.sampled_from([2, 5, 40]), st.sampled_from([1, 6, 16, 240]), st.booleans())
def test_heads_that_share_pages_keep_their_own_masks(rng, heads, page, by_token):
    q, k, v = normal(rng, heads, 2, 24), normal(rng, heads, 240, 24), normal(rng, heads, 240, 40)
    seen = np.arange(240) < rng.choice([0, 100, 240, 240], (heads, 1, 1))
    seen = seen & (rng.random((heads, 2, 240)) < rng.choice([0.9, 1]))
    v[rng.integers(heads), rng.integers(240, size=2), 3] = nan
    options = {"mask": seen, "alibi_slopes": rng.random(heads) / 20}
    order = rng.permutation(240 // page)
    pools = [x.reshape(heads, -1, page, x.shape[-1]).swapaxes(0, 1)[order].copy() for x in (k, v)]
    if by_token:
        pools = [x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in pools]
    output = ps.attention(q, *pools, block_table=np.argsort(order), kv_lengths=240, **options)
    assert_same_bits(output, ps.attention(q, k, v, **options))
    expected = reference.attention(q, k, np.nan_to_num(v), **options)[0]
    expected[seen @ np.isnan(v)] = nan
    assert_allclose(output, expected, rtol=0, atol=3e-6)


@linux_only
@given(seeded_rngs, st.integers(4, 140), st.integers(1, 60), st.integers(1, 40), st.booleans())
def test_small_heads_are_not_read_past_their_end(rng, queries, keys, dim, by_token):
    q, k, v = (
        before_unreadable_page(normal(rng, n, 3, dim)).swapaxes(0, 1)
        if by_token
        else before_unreadable_page(normal(rng, 3, n, dim))
        for n in (queries, keys, keys)
    )
    for options in ({}, {"causal": True}, {"window": (int(rng.integers(keys)), None)}):
        expected = reference.attention(q, k, v, **options)[0]
        assert_allclose(ps.attention(q, k, v, **options), expected, rtol=0, atol=3e-6)


def test_alibi_for_each_sequence_and_flash_attns_empty_parts(rng):
    q, slopes = normal(rng, 3, 2, 9, 8), rng.random((3, 2))
    output, lse = ps.attention(q, q, q, alibi_slopes=slopes, return_lse=True)
    assert_allclose(output, reference.attention(q, q, q, alibi_slopes=slopes)[0], atol=3e-6)
    merged = ps.merge_attention([output * nan, output], [lse + inf, lse])
    assert_same_bits(merged[0], output)
    assert_same_bits(merged[1], lse)
