"""A call leaves its thread as it found it, and asks little of it."""

import ctypes
import gc
import platform

import numpy as np
import pytest

import pysoftmax as ps
from pysoftmax._core import lib
from pysoftmax.capi import ffi

from helpers import linux_only, native_only, normal, run_python

pytestmark = [pytest.mark.amx, pytest.mark.integer]


def c_calls(x):
    suffix, kind = ("f32", "float[]") if x.dtype == np.float32 else ("f64", "double[]")
    row, weights, out = (ffi.from_buffer(kind, a) for a in (x, abs(x), np.empty_like(x)))
    for name in ("softmax", "log_softmax", "logsumexp"):
        for rows in (1, 3):
            yield getattr(lib, f"ps_{name}_{suffix}"), row, out, rows, len(x) // rows
    for u in (0.3, np.nan):
        yield getattr(lib, f"ps_categorical_{suffix}"), weights, len(x), u
        yield getattr(lib, f"ps_sample_{suffix}"), row, len(x), 0.7, 2, 0.9, 0.01, u
    if suffix == "f32":
        yield lib.ps_attention_f32, row, row, row, out, 1, 1, len(x) // 3, len(x) // 3, 3, 0.3, 1


@pytest.fixture
def no_collections():
    """Hypothesis times each collection of garbage, and that arithmetic raises flags."""
    gc.disable()
    yield
    gc.enable()


@linux_only
@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [3, 100, 5001])
def test_the_floating_point_flags_stay_as_they_were(isa, rng, dtype, n):
    libm, x = ctypes.CDLL("libm.so.6"), (50 * normal(rng, n)).astype(dtype)
    every_flag = 0x3D if platform.machine() == "x86_64" else 0x1F
    through_python = [(f, x) for f in (ps.softmax, ps.logsumexp, ps.entropy, ps.sampling_probs)]
    for function, *arguments in [*c_calls(x), *through_python, (ps.attention, *[x[None]] * 3)]:
        for flags in (0, every_flag):
            libm.feclearexcept(every_flag)
            libm.feraiseexcept(flags)
            function(*arguments)
            assert libm.fetestexcept(every_flag) == flags, function


@native_only
@pytest.mark.skipif(platform.machine() == "aarch64", reason="glibc's least stack is 128 kB there")
def test_a_stack_of_64_kb_is_enough(isa):
    run_python(f"""
        import concurrent.futures, ctypes, pickle, threading, numpy as np, pysoftmax as ps
        from pysoftmax._core import lib
        lib.ps_set_isa({lib.ps_get_isa()})
        ps.set_num_threads(1)

        def softmaxes(x):
            n, half = x.shape[-1], x > 0.5
            for function in (ps.softmax, ps.log_softmax, ps.logsumexp, ps.entropy):
                function(x, 0), function(x.T, None), function(x, where=half)
                function(x, lengths=[1, n - 1]), function(x, temperature=1 + x[:, 0])
            ps.logsumexp(x, b=x), ps.logsumexp(x, b=x, lengths=[1, n - 1]), ps.kl_divergence(x, x)
            ps.top_logprobs(x, n), ps.token_logprobs(x, np.zeros(len(x), int))
            half[:, 0] = True
            ps.greedy(x, allowed=half), ps.sample(x), ps.sample(x, top_p=0.9, allowed=half)
            ps.categorical(x, n // 2, replace=False), ps.cdf(x), ps.sampling_probs(x, top_k=2)
            ps.Sampler(draw="gumbel", typical_p=0.9, dry_multiplier=1).sample(x[0], allowed=half[0])

        def attentions(x):
            for q in (x[:, :1], x):
                ps.attention_weights(q, x), ps.attention(q, np.asfortranarray(x), x)
                for precision in ("float32", "int16", "int8", "bfloat16"):
                    ps.attention(q, x, x, mask=x[0, :, 0], precision=precision)
                    cache = ps.KVCache(precision)
                    cache.attend(q, x, x), pickle.loads(pickle.dumps(cache)).read()
                    ps.attend_batch([cache, cache.fork()], np.stack([q, q]))

        def everything():
            rng = np.random.default_rng(0)
            for dtype in ("f2", "f4", "f8"):
                for n in (5, 100, 3000, 9000):
                    softmaxes(rng.uniform(0.1, 1, (20, n)).astype(dtype))
            attentions(rng.random((1, 400, 64), "f4"))
            many_axes = np.ones((1,) * 30 + (2, 3))
            assert ps.attention(*[many_axes] * 3, mask=many_axes[..., :2], return_lse=True)[0].all()

        threading.stack_size(65536)
        concurrent.futures.ThreadPoolExecutor(1).submit(everything).result()
        """)


def test_nothing_to_compute_takes_no_time():
    """Each of these would run for hours, or ask for terabytes."""
    assert lib.ps_attention_f32(*[ffi.NULL] * 4, 1 << 22, 1, 1 << 31, 1 << 31, 0, 1.0, 0) == 0
    assert lib.ps_softmax_f32(ffi.NULL, ffi.NULL, 1 << 40, 0) == 0
    nothing = np.empty((1 << 10, 1 << 30, 0), np.float32)
    assert ps.attention(nothing, nothing, nothing).shape == nothing.shape
    for draws in ({"size": 1 << 40}, {"u": np.broadcast_to(0.5, 1 << 40)}):
        with pytest.raises(ValueError, match="too few above 0"):
            ps.categorical(np.ones(5), replace=False, **draws)
