"""The integer types on awkward keys, in a cache and through `precision`."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import nan

import pysoftmax as ps

import reference
from helpers import (
    BOUNDS,
    assert_same_bits,
    force_path,
    layouts,
    normal,
    relative_error,
    seeded_rngs,
)

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.integer]
integer_types = pytest.mark.parametrize("dtype", ["int16", "int8"])
few_examples = settings(max_examples=settings().max_examples // 10)


def in_cache(dtype, q, k, v, **options):
    return ps.KVCache(dtype).attend(q, k, v, **options)


def on_arrays(dtype, q, k, v, **options):
    force_path("integer_array")
    return ps.attention(q, k, v, causal=True, precision=dtype, **options)


both_ways = pytest.mark.parametrize("attend", [in_cache, on_arrays])


def with_rope(x):
    half = x.shape[-1] // 2
    turns = np.exp(1j * np.arange(x.shape[1])[:, None] * 1e6 ** (-np.arange(half) / half))
    turned = (x[..., :half] + 1j * x[..., half:]) * turns
    x[:] = np.concatenate([turned.real, turned.imag], -1)


# Each of these changes q and k in place.


def offset(q, k):
    k[..., :4] += 400
    q[..., :4] /= 400


def offsets_in_both(q, k):
    k[..., 4:8] += 100
    q[..., 4:8] /= 100
    q[..., 8:12] += 100
    k[..., 8:12] /= 100


def gain(q, k):
    k[..., 12:16] *= 50
    q[..., 12:16] /= 50


def drift(q, k):
    k[..., 16:20] += np.linspace(0, 200, k.shape[1])[:, None]
    q[..., 16:20] /= 100


def slowly_turning_bias(q, k):
    k[..., 60:64] += 150
    with_rope(q)
    with_rope(k)


def sink(q, k):
    k[:, 0] *= 30


def repeated_start(q, k):
    k[:, :200] = k[:, :1]


def start_with_constant_channels(q, k):
    k[:, :200, 5:69] = k[:, :1, 5:69]


def start_with_zero_channels(q, k):
    k[:, :200, 5:69] = 0


def start_with_quiet_channels(q, k):
    k[:, :200, 5:69] /= 1000


def channels_that_wake(q, k):
    k[:, :300, 20:27] /= 1e5


def channels_that_grow_loud(q, k):
    k[:, 300:, 28:31] *= 1000
    q[..., 28:31] /= 1000


def channel_that_dies(q, k):
    k[:, :300, 31] *= 1000
    q[..., 31] /= 1000


def channels_that_flicker(q, k):
    k[:, np.arange(k.shape[1]) % 90 < 30, 32:34] *= 300
    q[..., 32:34] /= 300


CHANGES = [channels_that_wake, channels_that_grow_loud, channel_that_dies, channels_that_flicker]
OUTLIERS = [offset, offsets_in_both, gain, drift, sink, *CHANGES]
DULL_STARTS = [
    repeated_start,
    start_with_constant_channels,
    start_with_zero_channels,
    start_with_quiet_channels,
]


def outlier_bound(dtype, expected, q, k, v, **options):
    if dtype == "int8":
        return 4e-2
    with np.errstate(over="ignore"):
        halves = k.astype(np.float16), v.astype(np.float16)
    return 2 * relative_error(reference.attention(q, *halves, causal=True, **options)[0], expected)


@both_ways
@integer_types
@pytest.mark.parametrize("change", [*OUTLIERS, slowly_turning_bias, *DULL_STARTS])
def test_awkward_keys(rng, attend, dtype, change):
    q, k, v = normal(rng, 3, 2, 512, 128)
    change(q, k)
    expected = reference.attention(q, k, v, causal=True)[0]
    error = relative_error(attend(dtype, q, k, v), expected)
    assert error < outlier_bound(dtype, expected, q, k, v)


@both_ways
@integer_types
@few_examples
@given(
    seeded_rngs,
    st.lists(st.sampled_from(OUTLIERS), unique=True),
    st.sampled_from([64, 96, 160]),
    st.integers(0, 200),
    st.sampled_from([0, 1, 1e4, nan, "noise", "loud noise", "repeated"]),
)
def test_any_mix_of_outliers_after_hidden_padding(attend, dtype, rng, changes, dim, pads, filling):
    q, k, v = normal(rng, 3, 1, 900, dim)
    for change in changes:
        change(q, k)
    mask = np.arange(900) >= pads
    expected = reference.attention(q, k, v, causal=True, mask=mask)[0]
    bound = outlier_bound(dtype, expected, q, k, v, mask=mask) * (2 if pads else 1)
    noise = normal(rng, 1, 200, dim)
    fillings = {
        "noise": noise[:, :pads],
        "loud noise": 1e3 * noise[:, :pads],
        "repeated": noise[:, :1],
    }
    k[:, :pads] = fillings.get(filling, filling)
    assert relative_error(attend(dtype, q, k, v, mask=mask), expected) < bound


@integer_types
@few_examples
@given(seeded_rngs, st.lists(st.sampled_from(OUTLIERS + DULL_STARTS), unique=True, min_size=1))
def test_rewinds_of_any_depth_change_no_bit(dtype, rng, changes):
    q, k, v = normal(rng, 3, 2, 520, 72)
    for change in changes:
        change(q, k)
    whole, cache = in_cache(dtype, q, k, v), ps.KVCache(dtype)
    for _ in range(6):
        cache.append(*(9 * normal(rng, 2, 2, wrong := rng.integers(200), 72) + 5))
        cache.rewind(wrong + rng.integers(len(cache) - wrong + 1) // 2)
        part = np.s_[:, len(cache) : len(cache) + rng.integers(1, 250)]
        assert_same_bits(cache.attend(q[part], k[part], v[part]), whole[part])


@both_ways
@integer_types
@pytest.mark.parametrize("gain", [100, 1e3, 1e6])
@pytest.mark.parametrize("pads", [32, 140])
def test_padding_with_a_loud_channel(rng, attend, dtype, gain, pads):
    q, k, v = normal(rng, 3, 2, 700, 64)
    k[:, :pads, 0] *= gain
    mask = np.arange(700) >= pads
    expected = reference.attention(q, k, v, causal=True, mask=mask)[0]
    assert relative_error(attend(dtype, q, k, v, mask=mask), expected) < BOUNDS[dtype]


@integer_types
def test_later_keys_with_a_loud_channel_leave_earlier_queries_alone(rng, dtype):
    q, k, v = normal(rng, 3, 2, 700, 64)
    k[:, 40:, 0] *= 1000
    expected = reference.attention(q[:, :40], k[:, :40], v[:, :40], causal=True)[0]
    assert relative_error(on_arrays(dtype, q, k, v)[:, :40], expected) < BOUNDS[dtype]


@both_ways
@integer_types
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("gain", [1e-3, 1e-2, 100, 1e3])
@pytest.mark.parametrize(("copies", "dim"), [(40, 64), (110, 80), (150, 128)])
def test_gains_after_a_repeated_start(rng, attend, dtype, masked, gain, copies, dim):
    q, k, v = normal(rng, 3, 2, 600, dim)
    repeated = k[:, :1] * np.where(np.arange(dim) < 4, 1 if masked else min(gain, 1), 1)
    k[..., :4] *= gain
    q[..., :4] /= gain
    k[:, :copies] = repeated
    mask = np.arange(600) >= copies * masked
    expected = reference.attention(q, k, v, causal=True, mask=mask)[0]
    bound = 2 * outlier_bound(dtype, expected, q, k, v, mask=mask)
    assert relative_error(attend(dtype, q, k, v, mask=mask), expected) < bound


@both_ways
@integer_types
@pytest.mark.parametrize(("channels", "gain"), [(1, 100), (4, 100), (6, 1000), (32, 10), (60, 1e4)])
def test_channels_that_fade_while_their_queries_grow(rng, attend, dtype, channels, gain):
    q, k, v = normal(rng, 3, 2, 900, 64)
    k[:, 190:, :channels] /= gain
    q[..., :channels] *= gain
    mask = np.arange(900) >= 190
    expected = reference.attention(q, k, v, causal=True, mask=mask)[0]
    bound = 2 * outlier_bound(dtype, expected, q, k, v, mask=mask)
    assert relative_error(attend(dtype, q, k, v, mask=mask), expected) < bound


@integer_types
def test_only_keys_that_do_not_fit_take_more_memory(rng, dtype):
    def nbytes(k):
        cache = ps.KVCache(dtype)
        cache.append(k, k)
        return cache.nbytes

    k = normal(rng, 4, 2048, 64)
    least = nbytes(np.zeros_like(k))
    assert nbytes(k) < 1.005 * least
    k[:, 1000:, :4] *= 1000
    assert 4 * 24 * 256 <= nbytes(k) - least < 4 * 256 * 256


def one_hot(rng, shape, noise):
    x = noise * normal(rng, *shape)
    np.put_along_axis(x, rng.integers(shape[-1], size=(*shape[:-1], 1)), 4, -1)
    return x


STEADY = {
    "cubed": lambda rng, shape: normal(rng, *shape) ** 3,
    "heavy tails": lambda rng, shape: rng.standard_t(2, shape).astype(np.float32) / 2,
    "one-hot": lambda rng, shape: one_hot(rng, shape, 0),
    "nearly one-hot": lambda rng, shape: one_hot(rng, shape, 0.01),
    "sparse": lambda rng, shape: normal(rng, *shape) * (rng.random(shape) < 0.1),
    "very sparse": lambda rng, shape: normal(rng, *shape) * (rng.random(shape) < 0.03),
    "half zeros": lambda rng, shape: normal(rng, *shape).clip(0),
}


@integer_types
@pytest.mark.parametrize("kind", STEADY)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("side", [0, 1], ids=["keys", "values"])
def test_steady_but_peaked_streams_are_learnt(rng, dtype, kind, dim, side):
    q, tokens, cache = normal(rng, 1, 64, dim), normal(rng, 2, 1, 4096, dim), ps.KVCache(dtype)
    tokens[side] = STEADY[kind](rng, tokens[side].shape)
    expected = reference.attention(q, *tokens, causal=True)[0]
    error = relative_error(cache.attend(q, *tokens), expected)
    assert error < outlier_bound(dtype, expected, q, *tokens)
    assert cache.nbytes / tokens.size < np.dtype(dtype).itemsize + 0.6


LOUD_TOKENS = {
    "all": np.s_[:],
    "later": np.s_[333:],
    "earlier": np.s_[:200],
    "scattered": np.s_[::7],
}


@both_ways
@integer_types
@pytest.mark.parametrize("when", LOUD_TOKENS)
@pytest.mark.parametrize(("channels", "gain"), [(1, 30), (1, 1e4), (4, 300), (2, 1e6)])
@pytest.mark.parametrize(("tokens", "dim", "pads"), [(600, 64, 0), (643, 80, 50), (700, 160, 130)])
def test_loud_channels_of_values_leave_the_others_alone(
    rng, attend, dtype, when, channels, gain, tokens, dim, pads
):
    q, k, v = normal(rng, 3, 1, tokens, dim)
    v[:, pads:][:, LOUD_TOKENS[when], :channels] *= gain
    mask = np.arange(tokens) >= pads
    expected = reference.attention(q, k, v, causal=True, mask=mask)[0]
    output = attend(dtype, q, k, v, mask=mask)
    # A moderate gain is not worth float32 for the page or two in which it is learnt.
    bound = BOUNDS[dtype] * (2 if gain < 100 else 1)
    for part in np.s_[..., :channels], np.s_[..., channels:]:
        assert relative_error(output[part], expected[part]) < bound


@both_ways
@integer_types
@pytest.mark.parametrize("channels", [4, 16, 40])
def test_quiet_channels_of_values_keep_their_own_accuracy(rng, attend, dtype, channels):
    q, k, v = normal(rng, 3, 2, 600, 64)
    v[..., :channels] /= 1e4
    expected = reference.attention(q, k, v, causal=True)[0][..., :channels]
    assert relative_error(attend(dtype, q, k, v)[..., :channels], expected) < 2 * BOUNDS[dtype]


@both_ways
@integer_types
@pytest.mark.parametrize("gain", [20, 100, 1e6])
def test_hidden_values_with_a_loud_channel(rng, attend, dtype, gain):
    q, k, v = normal(rng, 3, 2, 600, 64)
    v[:, :140, 0] *= gain
    mask = np.arange(600) >= 140
    expected = reference.attention(q, k, v, causal=True, mask=mask)[0]
    assert relative_error(attend(dtype, q, k, v, mask=mask), expected) < BOUNDS[dtype]


@integer_types
def test_changing_values_keep_their_bits_in_any_chunks_and_forks(rng, dtype):
    q, k, v = normal(rng, 3, 1, 2500, 48)
    v[:, 200:900, 0] *= 1e4
    v[:, 1300::50, 5:7] *= 300
    v[:, 1700:, 9] *= 1e3
    whole, cache = in_cache(dtype, q, k, v), ps.KVCache(dtype)
    while len(cache) < 2400:
        part = np.s_[:, len(cache) : len(cache) + rng.integers(1, 100)]
        assert_same_bits(cache.attend(q[part], k[part], v[part]), whole[part])
        step = np.s_[None, :, len(cache) : len(cache) + 1]
        forks = [cache.fork(), cache.fork(), pickle.loads(pickle.dumps(cache))]
        outputs = ps.attend_batch(forks, *(x[step].repeat(3, 0) for x in (q, k, v)))
        assert_same_bits(outputs, whole[step].repeat(3, 0))


@integer_types
def test_later_values_with_a_loud_channel_leave_earlier_queries_alone(rng, dtype):
    q, k, v = normal(rng, 3, 2, 700, 64)
    v[:, 40:, 0] *= 1000
    expected = reference.attention(q[:, :40], k[:, :40], v[:, :40], causal=True)[0]
    assert relative_error(on_arrays(dtype, q, k, v)[:, :40], expected) < BOUNDS[dtype]


def test_every_machine_can_test_the_rounding_to_bytes(rng):
    """With a scale of 0, only the weights are rounded, beside the values that `read` shows."""
    ps.set_isa("portable")
    cache, (q, k, v) = ps.KVCache("int8"), normal(rng, 3, 1, 128, 64)
    output = cache.attend(q, k, v, scale=0, causal=False)
    assert 5e-4 < relative_error(output[0, 0], cache.read()[1][0].mean(0)) < 1e-2


OPTIONS = {
    "causal": True,
    "window": (450, 30),
    "softcap": 5,
    "sinks": np.arange(4.0),
    "alibi_slopes": np.arange(4) / 500,
    "q_offset": 500,
    "scale": 0.1,
    "kv_lengths": 777,
}


@integer_types
@few_examples
@given(
    seeded_rngs,
    st.sets(st.sampled_from([*OPTIONS, "mask"])),
    st.sampled_from([(64, 64), (40, 130), (150, 33)]),
    st.sampled_from([np.float32, np.float16]),
    layouts,
)
def test_precision_with_any_options(dtype, rng, names, dims, given_type, layout):
    shapes = (4, 300, dims[0]), (2, 900, dims[0]), (2, 900, dims[1])
    q, k, v = (normal(rng, *shape).astype(given_type) for shape in shapes)
    q = q.astype(np.float32)
    options = {name: (OPTIONS | {"mask": rng.random((300, 900)) < 0.7})[name] for name in names}
    expected, expected_lse = reference.attention(q, k, v, **options)[:2]
    force_path("integer_array")
    ps.set_num_threads(1)
    output, lse = ps.attention(q, k, v, precision=dtype, return_lse=True, **options)
    assert BOUNDS[dtype] / 50 < relative_error(output, expected) < BOUNDS[dtype]
    assert abs(lse - expected_lse).max() < BOUNDS[dtype]
    ps.set_num_threads(3)
    assert_same_bits(ps.attention(*map(layout, (q, k, v)), precision=dtype, **options), output)


@integer_types
def test_packed_and_paged_sequences_have_the_bits_that_they_have_alone(rng, dtype):
    lengths, (q, k, v) = [600, 3, 0, 517], normal(rng, 3, 2, 1120, 64)
    parts = zip(*(np.split(x, np.cumsum(lengths)[:-1], 1) for x in (q, k, v)), strict=True)
    alone = np.concatenate([ps.attention(*part, precision=dtype) for part in parts], 1)
    assert_same_bits(ps.attention(q, k, v, q_lengths=lengths, precision=dtype), alone)

    order = rng.permutation(112)
    pools = [x.reshape(2, 112, 10, 64).swapaxes(0, 1)[order] for x in (k, v)]
    paged = ps.attention(
        q[None], *pools, block_table=[np.argsort(order)], kv_lengths=1120, precision=dtype
    )
    assert_same_bits(paged[0], ps.attention(q, k, v, precision=dtype))


@integer_types
@pytest.mark.parametrize(("queries", "keys"), [(1, 2000), (2000, 12)])
def test_small_jobs_stay_in_float32(rng, dtype, queries, keys):
    q, (k, v) = normal(rng, 4, queries, 64), normal(rng, 2, 2, keys, 64)
    assert_same_bits(ps.attention(q, k, v, precision=dtype), ps.attention(q, k, v))


@pytest.mark.parametrize(("precision", "error"), [("int4", ValueError), (8, TypeError)])
def test_an_unknown_precision_is_refused(precision, error):
    with pytest.raises(error, match="precision"):
        ps.attention(*np.ones((3, 2, 4)), precision=precision)


@pytest.mark.amx
@pytest.mark.parametrize("change", [*OUTLIERS, slowly_turning_bias, *DULL_STARTS])
def test_awkward_keys_on_the_path_that_each_cpu_takes(rng, change):
    q, k, v = normal(rng, 3, 1, 512, 64)
    change(q, k)
    expected = reference.attention(q, k, v, causal=True)[0]
    error = relative_error(ps.attention(q, k, v, causal=True, precision="int16"), expected)
    assert error < outlier_bound("int16", expected, q, k, v)
