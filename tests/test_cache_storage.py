"""Pickled caches: those of every release, and damaged ones."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pysoftmax as ps
from pysoftmax._attention.cache import _checksum

import reference
from helpers import BOUNDS, assert_same_bits, normal, relative_error


def stored(name):
    return pickle.loads((Path(__file__).parent / "data" / name).read_bytes())


def stored_tokens():
    t = np.arange(2 * 300 * 20).reshape(2, 300, 20)
    return np.sin(t * 0.7), np.cos(t * 1.3)[..., :17]


def test_version_1_pickles_still_load(isa):
    caches = stored("kvcache_v1.pickle")
    k, v = stored_tokens()
    expected = reference.attention(k[:, -9:], k, v, causal=True, window=(30, None))[0]
    for dtype, cache in caches.items():
        assert len(cache) == 300
        assert_allclose(cache.read()[0], k[:, 256:], atol=2 * BOUNDS[dtype])
        assert_allclose(cache.attend(k[:, -9:]), expected, atol=2 * BOUNDS[dtype])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(f"kvcache_v{version}.pickle", dtype) for version in (3, 4) for dtype in BOUNDS]
    + [
        (f"kvcache_{old}.pickle", t)
        for old in ("v1_whole", "v2")
        for t in ("int16", "int8", "float32")
    ],
)
def test_a_stored_cache_keeps_its_numbers_and_can_go_on(isa, rng, name, dtype):
    cache, *as_read_then = stored(name)[dtype]
    k, v = (np.frombuffer(x, "<f4").reshape(1, 150, -1) for x in as_read_then)
    for now, then in zip(cache.read(), (k, v), strict=True):
        assert_allclose(now, then, rtol=0, atol=1e-6 * abs(then).max())
    for kept in (150, 100, 20, 0):
        fork = pickle.loads(pickle.dumps(cache))
        assert_same_bits(fork.read()[0], cache.read()[0])
        fork.rewind(150 - kept)
        q, new_k, new_v = (normal(rng, 1, 200, x.shape[-1]) for x in (k, k, v))
        both = (np.concatenate([old[:, :kept], new], 1) for old, new in ((k, new_k), (v, new_v)))
        expected = reference.attention(q, *both, causal=True)[0]
        assert relative_error(fork.attend(q, new_k, new_v), expected) < BOUNDS[dtype]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_stored_caches_of_real_head_sizes_keep_their_numbers(isa, version):
    """Keys, and from version 4 on values, have an offset and channels that die and wake."""
    for (_, dim, _), (cache, *then) in stored(f"kvcache_v{version}_real_heads.pickle").items():
        for each in cache, pickle.loads(pickle.dumps(cache)):
            for x, probed in zip(each.read(), then, strict=True):
                error = abs(x[0] @ np.cos(np.arange(dim)) - probed)
                assert (error < 2e-6 * np.linalg.norm(x[0], axis=-1)).all()
        k, v = cache.read()
        q, calm = np.sin(np.arange(9 * dim)).reshape(1, 9, dim) / 4, abs(np.arange(150) - 80) < 20
        expected = reference.attention(q, k, v, mask=calm)[0]
        assert relative_error(cache.attend(q, mask=calm), expected) < BOUNDS[cache.dtype]


@pytest.mark.parametrize("dtype", BOUNDS)
def test_rewound_tokens_leave_no_trace_in_a_pickle(rng, dtype):
    k, v = normal(rng, 2, 2, 300, 20)
    k[:, 200:] += 50
    v[:, 100:, 0] *= 1000
    for kept in (0, 7, 32, 33, 128, 199, 201):
        rewound, direct = ps.KVCache(dtype), ps.KVCache(dtype)
        rewound.append(k, v)
        rewound.rewind(300 - kept)
        direct.append(k[:, :kept], v[:, :kept])
        assert pickle.dumps(rewound) == pickle.dumps(direct)


def test_a_damaged_pickle_is_refused(rng):
    cache = ps.KVCache()
    cache.append(*normal(rng, 2, 2, 9, 16))
    state = cache.__getstate__()
    records = state["records"]
    damaged = [state | {"records": r} for r in (records[:-1], records[::-1], None)]
    damaged += [state | {name: value} for name in list(state)[1:-3] for value in (7, -1, "x")]
    damaged += [{name: state[name] for name in state if name != lost} for lost in list(state)[:-1]]
    for each in [*damaged, None]:
        with pytest.raises(ValueError, match="damaged"):
            cache.__setstate__(each)
    with pytest.raises(ValueError, match="version 99"):
        cache.__setstate__({"version": 99})
    assert cache.__getstate__() == state


@pytest.mark.parametrize("size", ["kv_heads", "key_dim", "length"])
def test_a_stored_cache_past_the_limits_is_refused(size):
    cache = ps.KVCache("float32")
    cache.append(*np.zeros((2, 1, 1, 0)))
    state = cache.__getstate__() | {size: 2**40}
    with pytest.raises(ValueError, match="past the limit"):
        cache.__setstate__(state | {"crc": _checksum(state)})


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("holder", [bytes, bytearray, memoryview])
def test_pages_travel_out_of_band_and_are_never_written(rng, dtype, holder):
    q, k, v = normal(rng, 3, 4, 2000, 64)
    k[:, 1850:, 0] *= 100  # so that some keys and values are outliers
    v[:, 1700:, 0] *= 1000
    cache, buffers = ps.KVCache(dtype, window=1500, keep_first=4), []
    cache.append(k, v)
    header = pickle.dumps(cache, 5, buffer_callback=buffers.append)
    assert len(header) < 1000
    given, before = [holder(buffer) for buffer in buffers], bytes(buffers[0])
    loaded = pickle.loads(header, buffers=given).fork()
    if holder is bytearray:
        given[0][:] = bytes(len(before))
    for each in (cache, loaded):
        each.rewind(100)
        each.append(v[:, :300], k[:, :300])
    assert holder is bytearray or bytes(given[0]) == before
    del given, buffers
    assert_same_bits(loaded.attend(q[:, :5]), cache.attend(q[:, :5]))
    assert (loaded.window, loaded.keep_first) == (1500, 4)
