import mmap
import os
import platform
import sys

import numpy as np
import pytest

import pysoftmax as ps

from helpers import assert_same_bits, linux_only, native_only, normal, run_python

pytestmark = linux_only

# After limit(n), the process can map only n more megabytes.
LIMITED = """
import resource, numpy as np, pysoftmax as ps
ps.set_num_threads(2)
def limit(megabytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), hard))
"""


@native_only
def test_a_failed_allocation_leaves_the_library_usable():
    run_python(
        LIMITED
        + """
x, sampler, errors = np.ones(20_000_000, np.float32), ps.Sampler(rng=0), []
wide = x[None, :2_000_000]
limit(40)
for call in (ps.sample, ps.categorical, sampler.sample, lambda _: ps.attention(wide, wide, wide)):
    try:
        call(x)
    except MemoryError as error:
        errors.append(str(error))
assert errors == ["pysoftmax could not allocate its scratch memory"] * 4, errors
limit(4000)
assert sampler.sample(x) == ps.Sampler(rng=0).sample(x)
"""
    )


@native_only
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs stacks of megabytes")
def test_a_thread_that_cannot_start_is_done_without():
    run_python(
        LIMITED
        + """
import os
x = np.zeros(1 << 22, np.float32)
threads = os.listdir("/proc/self/task")
limit(1)  # less than a stack
ps.softmax(x, out=x)
assert os.listdir("/proc/self/task") == threads and x.min() == x.max() == 2.0**-22
"""
    )


@native_only
@pytest.mark.parametrize("threads", [1, 2, 56])
@pytest.mark.parametrize("path", ["prefill", "integer_array", "amx"])
def test_working_memory_is_bounded_and_given_back(path, threads):
    """Every page of keys is packed, though the rows see few. Then the mask hides nearly all."""
    run_python(
        f"""
        import numpy as np, pysoftmax as ps
        from pysoftmax._runtime.settings import KERNEL_ROWS, lib
        from helpers import force_path
        def megabytes(name):
            return int(open("/proc/self/status").read().split(name)[1].split()[1]) >> 10
        def attend(mask):
            open("/proc/self/clear_refs", "w").write("5")  # resets the peak
            before = megabytes("VmRSS")
            assert np.allclose(ps.attention(q, k, k, mask=mask, precision="int16"), 1)
            return megabytes("VmHWM") - before, megabytes("VmRSS") - before
        if "{path}" == "amx" and "amx" not in KERNEL_ROWS:
            lib.ps_set_isa(KERNEL_ROWS.index("portable+twin"))
        force_path("{path}")
        ps.set_num_threads({threads})
        q, k = (np.broadcast_to(np.ones(256, "f4"), (n, 256)) for n in (160, 200_000))
        keys = np.arange(len(k))
        assert attend(keys < 10)[0] < 4 + 2 * {threads}
        mask = np.zeros((len(q), len(k)), bool)
        mask[:, 0] = mask[-1, ::128] = True
        peak, kept = attend(mask)
        assert peak < 128 + 4 * {threads} and kept < 32 + 2 * {threads}, (peak, kept)
        """,
        PYTHONPATH=os.pathsep.join(sys.path),
    )


@native_only
def test_long_causal_attention_needs_little_scratch():
    run_python(
        LIMITED
        + """
x, out = np.ones((2, 32_768, 64), np.float32)
ps.softmax(np.ones(1 << 20))  # starts the worker, whose stack is not scratch
limit(128 + 2 * 4 if ps.get_isa() == "amx" else 2)  # AMX packs the keys.
assert abs(ps.attention(x, x, x, causal=True, out=out).mean() - 1) < 1e-5
"""
    )


def far_apart(x, axis):
    """A copy whose slices along an axis lie over 2^32 elements apart, in untouched memory."""
    strides = list(x.strides)
    strides[axis] = (x.itemsize << 32) + x.nbytes
    no_reserve = 0x4000
    try:
        memory = mmap.mmap(-1, strides[axis] * x.shape[axis], mmap.MAP_PRIVATE | no_reserve)
    except OSError:
        pytest.skip("this system does not overcommit memory")
    copy = np.ndarray(x.shape, x.dtype, memory, strides=strides)
    copy[...] = x
    return copy


@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_32_bits(isa, rng, axis):
    shape = [2, 2, 14, 40]
    shape[axis] = 3
    x = normal(rng, *shape)
    far, out = far_apart(x, axis), far_apart(x, axis)
    for along in (0, 2, 3, None):
        assert_same_bits(ps.softmax(far, along, out=out), ps.softmax(x, along))
    assert_same_bits(ps.attention(far, far, far, out=out), ps.attention(x, x, x))
    paged = {"block_table": [[1, 0]], "kv_lengths": shape[2] + 1}
    assert_same_bits(ps.attention(far, far, far, **paged), ps.attention(x, x, x, **paged))
    assert_same_bits(ps.sample(far, top_k=2, rng=0), ps.sample(x, top_k=2, rng=0))
    assert_same_bits(ps.cdf(far_apart(abs(x), axis)), ps.cdf(abs(x)))


@native_only
def test_a_row_of_over_2_to_the_32_elements():
    n = 2**32 + 5
    row = np.broadcast_to(np.zeros(4099, np.float32), (n // 4099 + 1, 4099))
    np.testing.assert_allclose(ps.logsumexp(row, None), np.log(row.size), rtol=1e-7)


@native_only
def test_scratch_follows_the_work():
    run_python(
        LIMITED
        + """
q, pool = np.ones((4097, 32, 1, 128), np.float32), np.ones((1, 8, 16, 128), np.float32)
table, lengths = np.broadcast_to(0, (4097, 2048)), np.r_[np.full(4096, 16), 32768]
out = np.empty_like(q)
ps.softmax(np.ones(1 << 20))
limit(4)
assert (ps.attention(q, pool, pool, block_table=table, kv_lengths=lengths, out=out) is out)
limit(4000)
assert abs(out - 1).max() < 1e-5
"""
    )


@native_only
def test_a_sampler_keeps_no_scratch():
    run_python(
        LIMITED
        + """
x = np.random.default_rng(0).standard_normal(151_936, np.float32) * 4
limit(100)
samplers = [ps.Sampler(rng=i, top_p=0.9) for i in range(5000)]
assert len({sampler.sample(x) for sampler in samplers}) > 100
"""
    )


@native_only
@pytest.mark.parametrize(
    ("threads", "shape"), [(1, (8, 151_936)), (2, (8, 151_936)), (4, (8, 151_936)), (1, 2_500_000)]
)
def test_a_warm_sample_takes_no_page_faults(threads, shape):
    run_python(f"""
        import resource, numpy as np, pysoftmax as ps
        ps.set_num_threads({threads})
        x = np.random.default_rng(0).standard_normal({shape}, np.float32)
        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            ps.sample(x, top_p=0.9)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        counts = [faults() for _ in range(30)]
        assert sum(counts[10:]) < 20, counts  # a worker may yet touch its stack
    """)


@native_only
def test_forks_share_pages_and_a_failed_allocation_changes_no_cache():
    run_python(
        LIMITED
        + """
x, cache = np.broadcast_to(np.float32(1), (8, 100_000, 128)), ps.KVCache()
cache.append(x[:, :5000], x[:, :5000])
limit(50)
forks = [cache.fork() for _ in range(1000)]
try:
    cache.attend(x[:, :1], x, x)
except MemoryError:
    assert (len(cache), cache.nbytes) == (5000, forks[0].nbytes)
    for _ in range(50):  # each is freed with its last holder
        cache.fork().append(x[:, :5000], x[:, :5000])
else:
    raise SystemExit("400 MB fitted")
"""
    )
