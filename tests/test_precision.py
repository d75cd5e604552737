"""The bound of each `precision` and 16-bit cache on every path, and what is hard for AMX's."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan

import pysoftmax as ps

import reference
from helpers import (
    BOUNDS,
    assert_same_bits,
    layouts,
    linux_only,
    normal,
    relative_error,
    run_python,
    seeded_rngs,
)

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.amx]
bf16, f32 = ml_dtypes.bfloat16, np.float32
each_part_count = pytest.mark.parametrize("precision", ["float32", "int16", "bfloat16"])
OPTIONS = {
    "causal": True,
    "window": (150, 30),
    "softcap": 5,
    "sinks": np.arange(4.0),
    "alibi_slopes": np.arange(4) / 500,
    "q_offset": 100,
    "scale": -0.07,
    "kv_lengths": 277,
}


def attend(q, k, v, **options):
    """In float32, whatever the type of q."""
    return ps.attention(q, k, v, out=np.empty((*q.shape[:-1], v.shape[-1]), f32), **options)


@each_part_count
@settings(max_examples=settings().max_examples // 6)
@given(
    seeded_rngs,
    st.sets(st.sampled_from([*OPTIONS, "mask"])),
    st.sampled_from([(64, 64), (40, 80), (130, 17), (32, 48)]),
    st.lists(st.sampled_from([f32, bf16, np.float16]), min_size=3, max_size=3),
    st.sampled_from([40, 64, 150]),
    layouts,
)
def test_any_options_types_and_threads(precision, rng, names, dims, types, queries, layout):
    shapes = (4, queries, dims[0]), (2, 333, dims[0]), (2, 333, dims[1])
    q, k, v = (normal(rng, *shape).astype(t) for shape, t in zip(shapes, types, strict=True))
    mask = np.where(rng.random((queries, 333)) < 0.7, normal(rng, queries, 333), -inf)
    options = {name: (OPTIONS | {"mask": mask})[name] for name in names}
    expected, expected_lse, _ = reference.attention(q, k, v, **options)
    ps.set_num_threads(1)
    output, lse = attend(q, k, v, precision=precision, return_lse=True, **options)
    assert relative_error(output, expected) < BOUNDS[precision]
    assert np.sqrt(np.mean((lse - expected_lse) ** 2)) < BOUNDS[precision]
    ps.set_num_threads(3)
    assert_same_bits(attend(*map(layout, (q, k, v)), precision=precision, **options), output)


@pytest.mark.parametrize(
    ("of_q", "of_k", "of_v"),
    [(1e-30, 1e30, 1e30), (1e30, 1e-30, 1e-30), (1e18, 1e18, 1e19), (1e-18, 1e-18, 1e-19)],
)
def test_float32_at_any_magnitude(rng, of_q, of_k, of_v):
    q, k, v = (normal(rng, 2, 200, 64) * f32(size) for size in (of_q, of_k, of_v))
    options = {"causal": True, "scale": 1 / 8 / of_q / of_k}
    expected = reference.attention(q, k, v, **options)[0]
    assert relative_error(ps.attention(q, k, v, **options), expected) < BOUNDS["float32"]


def test_the_largest_floats_stay_finite(rng):
    q, k, v = normal(rng, 3, 1, 100, 16)
    k[0, 70, 0] = v[0, 80, 1] = np.finfo(f32).max
    q[..., 0] = -abs(q[..., 0]) / 9
    np.testing.assert_allclose(ps.attention(q, k, v), reference.attention(q, k, v)[0], 3e-6, 3e-6)


def test_float32_keeps_its_bound_on_values_with_a_mean(rng):
    q, k, v = (
        normal(rng, 1, 70, 32) / 8,
        normal(rng, 1, 20_000, 32),
        f32(1.2345678) + normal(rng, 1, 20_000, 32) / 999,
    )
    assert (
        relative_error(ps.attention(q, k, v), reference.attention(q, k, v)[0]) < BOUNDS["float32"]
    )


RAMP = np.arange(700.0)


@each_part_count
@pytest.mark.parametrize(
    "bias",
    [
        RAMP,
        RAMP / 7,
        -RAMP,
        RAMP // 150 * 19.5,
        RAMP % 300,
        np.where(RAMP < 290, -1e9, 0),
        np.where(RAMP < 290, -inf, -300),
    ],
)
def test_scores_that_rise_by_hundreds_along_a_row(rng, precision, bias):
    """A score in the hundreds has a rounding error of 1e-5, so these are whole numbers."""
    q, k, v = rng.integers(-1, 2, (3, 1, 700, 16)).astype(f32)
    options = {"mask": np.floor(bias), "scale": 0.5, "causal": True, "q_offset": 300}
    expected, expected_lse, _ = reference.attention(q, k, v, **options)
    output, lse = ps.attention(q, k, v, precision=precision, return_lse=True, **options)
    assert relative_error(output, expected) < 2 * BOUNDS[precision]
    np.testing.assert_allclose(lse, expected_lse, 1e-6, BOUNDS[precision])


@each_part_count
@pytest.mark.parametrize("filling", [nan, inf, 3e38, 1e-30, 1e4])
def test_what_a_key_holds_reaches_no_query_that_cannot_see_it(rng, precision, filling):
    q, k, v = normal(rng, 3, 200, 48)
    clean = ps.attention(q, k, v, causal=True, precision=precision)
    q[150] = k[150] = v[151] = filling
    assert_same_bits(ps.attention(q, k, v, causal=True, precision=precision)[:150], clean[:150])


@pytest.mark.parametrize("sharpness", [1, 4, 30])
def test_bfloat16_input_loses_little_more_than_its_own_rounding(rng, sharpness):
    q, k, v = normal(rng, 3, 2, 600, 64).astype(bf16)
    expected = reference.attention(q, k, v, scale=sharpness / 8)[0]
    output = ps.attention(q, k, v, scale=sharpness / 8, precision="bfloat16")
    floor = relative_error(expected.astype(bf16).astype(f32), expected)
    assert relative_error(output.astype(f32), expected) < 1.5 * floor + BOUNDS["int16"]


def test_a_row_with_one_key_is_that_value_in_bfloat16(rng):
    q, k, v = normal(rng, 3, 100, 64).astype(bf16)
    assert_same_bits(ps.attention(q, k, v, mask=np.eye(100, dtype=bool), precision="bfloat16"), v)


def test_each_precision_takes_the_parts_that_it_should(isa, rng, request):
    q, k, v = normal(rng, 3, 1, 700, 64)
    expected = reference.attention(q, k, v)[0]
    errors = {
        name: relative_error(ps.attention(q, k, v, precision=name), expected)
        for name in ("int16", "int8", "bfloat16")
    }
    if isa == "amx" or "twin" in request.node.name:
        assert errors["int8"] == errors["int16"] < 2e-5 < 1e-3 < errors["bfloat16"]
    else:
        assert errors["bfloat16"] == errors["int16"] < errors["int8"]


@pytest.mark.parametrize("dtype", [bf16, np.float16])
def test_a_16_bit_cache_holds_its_type_exactly(rng, dtype):
    k, v = normal(rng, 2, 2, 300, 40) * f32(10.0 ** rng.integers(-7, 4, 40))
    for given_as in f32, dtype:
        cache = ps.KVCache(dtype)
        cache.append(k.astype(given_as), v.astype(given_as))
        assert_same_bits(cache.read(), np.stack([k, v]).astype(dtype).astype(f32))
        assert cache.nbytes == 3 * 128 * 2 * 80 * 2


def test_a_key_past_float16_is_not_passed_over():
    k = f32([[[1], [-7e4]]])
    assert np.isnan(ps.KVCache("float16").attend(k[:, :1], k, k * 0)).all()


@pytest.mark.parametrize("options", [{}, {"window": 200}, {"window": 200, "keep_first": 130}])
def test_long_turns_of_every_type_in_one_batch(rng, options):
    caches = [ps.KVCache(dtype, **options) for dtype in BOUNDS]
    q, k, v = normal(rng, len(caches), 4, 300, 64), *normal(rng, 2, len(caches), 1, 1200, 64)
    for cache, *tokens in zip(caches, k[:, :, :900], v[:, :, :900], strict=True):
        cache.append(*tokens)
    output = ps.attend_batch(caches, q, k[:, :, 900:], v[:, :, 900:])
    position, key = np.arange(900, 1200)[:, None], np.arange(1200)
    near = (key >= position - options.get("window", inf)) | (key < options.get("keep_first", 0))
    expected = reference.attention(q, k, v, mask=near & (key <= position))[0]
    for dtype, actual, exact in zip(BOUNDS, output, expected, strict=True):
        assert relative_error(actual, exact) < BOUNDS[dtype]


def test_float16_is_only_a_type_of_cache():
    with pytest.raises(ValueError, match="precision must be 'float32', 'bfloat16', 'int16' or"):
        ps.attention(*np.ones((3, 2, 4)), precision="float16")


@linux_only
def test_it_survives_a_stack_for_signals_that_makes_linux_refuse_amx():
    run_python("""
        import ctypes, numpy as np, pysoftmax as ps
        stack = ctypes.create_string_buffer(8192)
        ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, 8192), None)
        x = np.ones((500, 64), np.float32)
        before = ps.get_isa()
        assert np.allclose(ps.attention(x, x, x, precision="bfloat16"), 1)
        assert ps.get_isa() == before.replace("amx", "avx512")
        """)


@pytest.mark.parametrize("precision", ["float32", "int16", "bfloat16"])
@pytest.mark.parametrize("dim", [48, 64, 80, 120, 128])
@pytest.mark.parametrize("bias", [-1e4, -1e6, -1e9, np.finfo(f32).min])
def test_rows_that_a_finite_mask_fills_have_float32s_log_sum_exp(rng, precision, dim, bias):
    """A backward pass takes exp(score + mask - lse), so an ulp of a huge mask would ruin it."""
    q, k, v = normal(rng, 3, 160, dim).astype(bf16).astype(f32)
    q[:40] = 0
    mask = np.where(np.arange(160)[:, None] % 3, 0, np.full(160, bias)).astype(f32)
    scores = (f32(q.astype(float) @ k.T / np.sqrt(dim)) + mask).astype(float)
    top = scores.max(-1)
    expected = f32(top + np.log(np.exp(scores - top[:, None]).sum(-1)))
    lse = ps.attention(q, k, v, mask=mask, precision=precision, return_lse=True)[1]
    if bias <= -1e9:
        assert_same_bits(lse[::3], expected[::3])
    assert (abs(lse - expected) <= BOUNDS[precision] + np.spacing(abs(expected) / 2) * 2).all()
    assert precision == "bfloat16" or np.mean(lse[::3] == expected[::3]) > 0.9


@pytest.mark.parametrize("rows", [1, 20, 200])
@pytest.mark.parametrize("size", [1e19, 1e30, 1e-20, 1e-30])
def test_a_scale_need_not_fit_a_float(rng, rows, size):
    q, (k, v) = normal(rng, 1, rows, 64) * f32(size), normal(rng, 2, 1, 200, 64)
    k *= f32(size)
    scale = 0.1 / size**2
    expected = reference.attention(q, k, v, scale=scale)[0]
    assert relative_error(ps.attention(q, k, v, scale=scale), expected) < 1e-6
    assert relative_error(ps.attention_weights(q, k, scale=scale) @ v, expected) < 1e-6
    cached = ps.KVCache("float32").attend(q, k, v, scale=scale, causal=False)
    assert relative_error(cached, expected) < 1e-6
