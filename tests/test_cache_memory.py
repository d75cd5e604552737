"""What caches hold, as they report it and as the process sees it."""

import pickle

import numpy as np
import pytest

import pysoftmax as ps

from helpers import BOUNDS, linux_only, native_only, normal, run_python

all_types = pytest.mark.parametrize("dtype", BOUNDS)
RESIDENT = """
import pickle, resource, numpy as np, pysoftmax as ps
def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() / 1e6
"""


@pytest.mark.parametrize(
    ("dtype", "size"), [("int16", 2), ("int8", 1), ("float32", 4), ("bfloat16", 2), ("float16", 2)]
)
def test_bytes_for_each_number(rng, dtype, size):
    k, v = normal(rng, 2, 2, 1024, 128)
    cache, windowed = ps.KVCache(dtype), ps.KVCache(dtype, window=200)
    cache.append(k, v)
    assert size <= cache.nbytes / (2 * k.size) <= size + 0.2
    for _ in range(100):
        windowed.append(k[:, :50], v[:, :50])
        assert windowed.nbytes <= cache.nbytes * 0.55  # 4 pages of 8, but the first is larger
    for refused in (lambda: windowed.rewind(400), lambda: windowed.attend(k)):
        with pytest.raises(ValueError, match="window has freed"):
            refused()
    cache.rewind(1024)
    assert (len(windowed), cache.nbytes) == (5000, 0)


@all_types
def test_a_short_cache_is_small(rng, dtype):
    cache, token = ps.KVCache(dtype), normal(rng, 8, 1, 128)
    for length in range(1, 200):
        cache.append(token, token)
        assert cache.nbytes < max(100_000, 2 * length * 2 * token.nbytes)


@all_types
def test_shared_pages_count_once(rng, dtype):
    trunk, other, x = ps.KVCache(dtype), ps.KVCache(dtype), normal(rng, 2, 128, 16)
    other.append(x, x)
    for _ in range(3):
        before = trunk.nbytes
        trunk.append(x, x)
    forks = [trunk.fork() for _ in range(20)]
    assert ps.nbytes(iter([trunk, *forks, trunk])) == trunk.nbytes
    for fork in forks:
        fork.append(x[:, :1], x[:, :1])
    page = trunk.nbytes - before
    assert ps.nbytes([*forks, other]) == trunk.nbytes + 20 * page + other.nbytes
    assert ps.nbytes([]) == 0


@all_types
@pytest.mark.parametrize("keep_first", [0, 4])
def test_a_long_append_holds_no_more_than_the_next(rng, dtype, keep_first):
    cache, x = ps.KVCache(dtype, window=128, keep_first=keep_first), normal(rng, 1, 8200, 8)
    cache.append(x, x)
    held = cache.nbytes
    cache.append(x[:, :1], x[:, :1])
    assert held == cache.nbytes
    cache.rewind(128)
    assert np.isfinite(cache.attend(x[:, :1])).all()


@linux_only
@native_only
def test_freed_pages_go_back_to_the_system():
    run_python(
        RESIDENT
        + """
x = np.ones((2, 128, 64), np.float32)
start, caches = megabytes(), [ps.KVCache() for _ in range(8)]
for _ in range(500):
    for cache in caches:
        cache.append(x, x)
full = megabytes() - start
del caches[1:], cache
assert full > 250 and megabytes() - start < full / 8 + 60, (full, megabytes() - start)
"""
    )


@linux_only
@native_only
@pytest.mark.parametrize("protocol", [4, 5])
def test_loading_makes_no_second_copy(tmp_path, protocol):
    path = str(tmp_path / "cache")
    run_python(f"""
        import pickle, numpy as np, pysoftmax as ps
        cache, x = ps.KVCache(), np.broadcast_to(np.float32(1), (8, 12_000, 128))
        cache.append(x, x)
        pickle.dump(cache, open({path!r}, "wb"), {protocol})
        """)
    run_python(
        RESIDENT
        + f"""
start, cache = megabytes(), pickle.load(open({path!r}, "rb"))
peak = [line for line in open("/proc/self/status") if "VmHWM" in line][0].split()[1]
assert int(peak) * 1024 - start * 1e6 < 1.1 * cache.nbytes
"""
    )


def test_a_loaded_cache_counts_the_bytes_that_it_holds_on_to(rng):
    cache, x = ps.KVCache(), normal(rng, 4, 2048, 64)
    cache.append(x, x)
    loaded = pickle.loads(pickle.dumps(cache))
    assert loaded.nbytes == ps.nbytes([loaded, loaded.fork()]) == cache.nbytes
    loaded.rewind(2000)
    assert loaded.nbytes == cache.nbytes
