import ctypes
import ctypes.util
import os
import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pysoftmax as ps
from pysoftmax._runtime.cpus import usable_cpus

from helpers import assert_same_bits, linux_only, native_only, normal, run_python


def appended(cache, kv):
    cache.append(*kv)
    return cache


@pytest.fixture(scope="module")
def large_jobs():
    rng = np.random.default_rng(0)
    x, q, kv = normal(rng, 1 << 21), normal(rng, 4, 300, 32), normal(rng, 2, 1, 20_000, 32)
    logits = x.reshape(64, -1)
    return [
        lambda: ps.softmax(x),
        lambda: ps.log_softmax(x.reshape(-1, 8)),
        lambda: ps.softmax(logits, 0),
        lambda: ps.entropy(x.reshape(2, -1)),
        lambda: ps.top_logprobs(logits, 5)[0],
        lambda: ps.attention(q, q, q, causal=True),
        lambda: ps.attention(q[:, :1], *kv),
        lambda: ps.attention_weights(q, q),
        lambda: ps.sample(logits, top_p=0.9, rng=0),
        lambda: ps.sample_batch([ps.Sampler(rng=i, top_k=9) for i in range(64)], logits),
        lambda: ps.categorical(abs(logits), 3, rng=0),
        lambda: ps.categorical(abs(x[:999]), 100_000, rng=0),
        lambda: ps.sample(x[:999], size=100_000, top_k=500, rng=0),
        lambda: ps.log_softmax(x.reshape(-1, 128)[:, :100], 0),
        lambda: ps.kl_divergence(*x.reshape(2, -1)),
        lambda: appended(ps.KVCache("bfloat16"), kv).read(),
    ]


def test_the_same_bits_on_any_number_of_threads(isa, large_jobs):
    for job in large_jobs:
        ps.set_num_threads(1)
        expected = job()
        for threads in (2, 7, 96):
            ps.set_num_threads(threads)
            assert_same_bits(job(), expected)


def test_many_callers_while_the_pool_is_resized(large_jobs):
    expected = [job() for job in large_jobs]

    def call(turn):
        ps.set_num_threads([1, 2, 3, 5, 64][turn % 5])
        assert_same_bits(large_jobs[turn % len(expected)](), expected[turn % len(expected)])

    with ThreadPoolExecutor(6) as callers:
        list(callers.map(call, range(3 * len(expected))))


def test_one_sampler_on_many_threads_loses_no_token(rng):
    sampler, logits = ps.Sampler(top_p=0.9, dry_multiplier=1), normal(rng, 5000)

    def steps(size):
        for _ in range(200):
            sampler.sample(logits)
            sampler.probs(np.resize(logits, size))
            sampler.accept(1)
            sampler.rewind(1)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(steps, [5000, 6000, 7000, 8000]))
    sampler.rewind(800)
    with pytest.raises(ValueError, match="the 0 tokens"):
        sampler.rewind(1)


def test_the_gil_is_released(rng):
    """Another thread sees `out` half written, which it could not if it had to wait its turn."""
    ps.set_num_threads(1)
    x, seen_midway = normal(rng, 2, 1024, 64), False
    for _ in range(50):
        out = np.full_like(x, np.nan)
        caller = threading.Thread(target=ps.attention, args=(x, x, x), kwargs={"out": out})
        caller.start()
        while caller.is_alive() and not seen_midway:
            seen_midway = np.isnan(out[:, 0, 0]).tolist() == [False, True]
        caller.join()
        if seen_midway:
            break
    assert seen_midway


@linux_only
@native_only
def test_threads_start_only_for_large_jobs_and_then_sleep():
    run_python(
        """
        import glob, os, time, numpy as np
        threads = lambda: set(glob.glob("/proc/self/task/*"))
        before = threads()
        import pysoftmax as ps
        ps.softmax(np.ones(10_000))
        assert threads() == before
        ps.softmax(np.ones(4_000_000))
        workers = threads() - before
        assert len(workers) == 2
        report = lambda: [open(f"{w}/status").read() for w in workers]
        for _ in range(100):
            first = report()
            time.sleep(0.1)
            switches = [[text.partition("voluntary")[2] for text in r] for r in (first, report())]
            if all("sleeping" in text for text in first) and switches[0] == switches[1]:
                break
        else:
            raise AssertionError("the workers never rest")
        """,
        PYSOFTMAX_NUM_THREADS="3",
    )


@linux_only
@native_only
def test_fork_while_another_thread_works():
    run_python("""
        import os, signal, threading, numpy as np, pysoftmax as ps
        ps.set_num_threads(3)
        x = np.random.default_rng(0).standard_normal(2_000_000, np.float32)
        expected = ps.softmax(x)
        def work():
            while True:
                ps.softmax(x)
        threading.Thread(target=work, daemon=True).start()
        for _ in range(20):
            if not os.fork():
                signal.alarm(60)
                os._exit(0 if (ps.softmax(x) == expected).all() else 1)
            assert os.wait()[1] == 0
        """)


@linux_only
@native_only
def test_unseeded_draws_differ_between_threads_and_children():
    result = run_python("""
        import os, threading, numpy as np, pysoftmax as ps
        x, sampler = np.ones(1000), ps.Sampler()
        def draw():
            for step in (ps.categorical, ps.sample, sampler.sample):
                print([step(x) for _ in range(64)], flush=True)
        sampler.sample(x), ps.sample(x)
        for _ in range(2):
            if not os.fork():
                draw()
                os._exit(0)
            os.wait()
        thread = threading.Thread(target=draw)
        thread.start()
        """)
    assert len(set(result.stdout.splitlines())) == 9


@native_only
def test_exit_while_a_daemon_thread_works():
    result = run_python("""
        import threading, numpy as np, pysoftmax as ps
        ps.set_num_threads(3)
        x, started = np.ones(2_000_000), threading.Event()
        def work():
            while True:
                ps.softmax(x)
                started.set()
        threading.Thread(target=work, daemon=True).start()
        started.wait()
        """)
    assert not result.stderr


@linux_only
def test_the_callers_floating_point_mode_is_kept_and_ignored(isa, large_jobs):
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    toward_zero = {"x86_64": 0xC00, "aarch64": 0xC00000}[platform.machine()]
    one, tiny = np.float32(1), np.float32(2e-38)
    ps.set_num_threads(3)
    for job in large_jobs[:5]:
        expected = job()
        assert libm.fesetround(toward_zero) == 0
        try:
            result, third, subnormal = job(), one / np.float32(3), tiny / np.float32(4)
        finally:
            libm.fesetround(0)
        assert_same_bits(result, expected)
        assert third < one / np.float32(3)
        assert subnormal > 0


@pytest.mark.parametrize(
    ("own", "openmp", "expected"), [("5", "3", 5), ("", "3,2", 3), ("", "many", usable_cpus())]
)
def test_the_environment_sets_the_defaults(own, openmp, expected):
    code = "import pysoftmax as ps; print(ps.get_num_threads(), ps.get_isa())"
    result = run_python(
        code, PYSOFTMAX_NUM_THREADS=own, OMP_NUM_THREADS=openmp, PYSOFTMAX_ISA="portable"
    )
    assert result.stdout.split() == [str(expected), "portable"]


@pytest.mark.parametrize("name", ["PYSOFTMAX_NUM_THREADS", "PYSOFTMAX_ISA"])
def test_a_bad_variable_is_an_exception_whatever_the_program_is_called(name):
    code = "import sys; sys.argv = ['pysoftmax']; import pysoftmax"
    assert f"ValueError: {name}" in run_python(code, check=False, **{name: "x"}).stderr


def test_threadpoolctl_sees_and_limits_the_pool():
    pytest.importorskip("threadpoolctl")
    code = """
        import threadpoolctl, pysoftmax
        pools = [p for p in threadpoolctl.threadpool_info() if p["user_api"] == "pysoftmax"]
        with threadpoolctl.threadpool_limits(1):
            print(pysoftmax.get_num_threads())
        print(pysoftmax.get_num_threads(), *(pool["num_threads"] for pool in pools))
        """
    assert run_python(code, PYSOFTMAX_NUM_THREADS="3").stdout.split() == ["1", "3", "3"]


@linux_only
@native_only
def test_the_plug_in_follows_torchs_thread_count():
    pytest.importorskip("transformers")
    code = """
        import os, torch, transformers, pysoftmax.hf
        torch.set_num_threads(1)
        pysoftmax.hf.register()
        attend, x = transformers.AttentionInterface()["pysoftmax"], torch.ones(1, 4, 500, 64)
        before = os.listdir("/proc/self/task")
        attend(torch.nn.Module(), x, x, x, None)
        assert os.listdir("/proc/self/task") == before
        pysoftmax.attention(x, x, x)
        assert os.listdir("/proc/self/task") != before
        """
    run_python(code, PYSOFTMAX_NUM_THREADS="3")


@linux_only
@native_only
@pytest.mark.parametrize("threads", [1, 3])
def test_work_runs_on_an_openmp_team_that_the_caller_brings(threads):
    if not ctypes.util.find_library("gomp"):
        pytest.skip("needs libgomp")
    run_python(f"""
        import ctypes, os, numpy as np, pysoftmax as ps
        from pysoftmax._core import lib
        x = np.random.default_rng(0).standard_normal((4, 500, 64), np.float32)
        ps.set_num_threads(1)
        expected, before = ps.attention(x, x, x), len(os.listdir("/proc/self/task"))
        parallel = ctypes.cast(ctypes.CDLL("libgomp.so.1").GOMP_parallel, ctypes.c_void_p)
        lib.ps_borrow_threads({threads}, parallel.value)
        assert (ps.attention(x, x, x) == expected).all()
        assert len(os.listdir("/proc/self/task")) == before + {threads} - 1
        """)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 4),
        ("0::/", {"cpu.max": "190000 100000"}, 2),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 8),
        ("2:cpu:/x", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        (
            "2:cpuacct,cpu:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "3", "cpu,cpuacct/cpu.cfs_period_us": "1"},
            3,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_affinity_and_a_containers_quota(monkeypatch, tmp_path, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(str(tmp_path)) == expected


def test_workers_take_the_floating_point_mode_of_each_job():
    ps.set_num_threads(2)
    x = np.zeros((256, 20_000), np.float32)
    x[:, 7] = 1e-42
    for _ in range(5):
        ps.softmax(x)  # flushes subnormal numbers to zero
        assert (ps.greedy(x) == 7).all()
