import ctypes
import doctest
import mmap
import os
import subprocess
import sys
import textwrap
from importlib import resources

import numpy as np
import pytest
from hypothesis import strategies as st

from pysoftmax._core import ffi, lib

# The most relative error of attention on unit normals, for each precision.
BOUNDS = {"int16": 3e-4, "int8": 2.5e-2, "float32": 1e-6, "bfloat16": 5e-3, "float16": 6e-4}
seeded_rngs = st.integers(0, 2**32).map(np.random.default_rng)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's interfaces")
native_only = pytest.mark.skipif(
    "san" in os.environ.get("LD_PRELOAD", "") or "QEMU_CPU" in os.environ,
    reason="a sanitizer or an emulator changes memory and threads",
)


TRACES = ffi.string(lib.ps_trace_names()).decode().lower().split()


def force_path(name):
    """Make attention take this path wherever it can, or with None the one that it would choose."""
    lib.ps_force_path(TRACES.index(f"{name}_path") if name else -1)


def traces_of(call, *arguments, **options):
    """The names of the paths and shortcuts that attention takes during a call."""
    lib.ps_take_traces()
    call(*arguments, **options)
    bits = lib.ps_take_traces()
    return {name for i, name in enumerate(TRACES) if bits >> i & 1}


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def real_logits():
    with (resources.files("pysoftmax.cli") / "next_token.npz").open("rb") as file:
        return np.load(file)["logits"]


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))
    zeros = expected == 0  # a NaN's sign means nothing
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def misaligned(x):
    copy = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), offset=1)
    copy[...] = x
    return copy


def spread_out(x):
    copy = np.zeros([2 * n + 1 for n in x.shape], x.dtype)[(slice(1, None, 2),) * x.ndim]
    copy[...] = x
    return copy


def padded(x):
    copy = np.zeros([n + 3 for n in x.shape], x.dtype)[tuple(map(slice, x.shape))]
    copy[...] = x
    return copy


# The same values, as users might hold them.
LAYOUTS = {
    "plain": np.ascontiguousarray,
    "fortran": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "spread out": spread_out,
    "padded": padded,
    "misaligned": misaligned,
}
layouts = st.sampled_from(sorted(LAYOUTS)).map(LAYOUTS.get)


def before_unreadable_page(x):
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(whole.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = whole[size - x.nbytes : size].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def run_python(code, *, check=True, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0 or not check, result.stderr
    return result


def run_docstring(function, **names):
    test = doctest.DocTestParser().get_doctest(function.__doc__, names, function.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed


def assert_follows(draws, probs):
    """Pearson's chi-square test, which a correct sampler fails for one seed in 30,000."""
    probs = np.asarray(probs, np.float64)
    counts, expected = np.bincount(draws, minlength=len(probs)), probs * len(draws)
    assert not counts[probs == 0].any()
    rare = expected < 10
    counts = np.append(counts[~rare], counts[rare].sum())
    expected = np.append(expected[~rare], expected[rare].sum())
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = len(counts) - 1
    # Wilson and Hilferty: the cube root of the statistic is nearly normal.
    limit = freedom * (1 - 2 / (9 * freedom) + 4 * np.sqrt(2 / (9 * freedom))) ** 3
    assert ((counts - expected) ** 2 / expected).sum() < limit


# Settings that between them use each feature of a Sampler.
SAMPLER_KINDS = [
    {},
    {"temperature": 0},
    {"top_k": 4, "top_p": 0.9, "min_p": 0.05, "order": "llama.cpp"},
    {"typical_p": 0.8, "top_n_sigma": 2, "eta_cutoff": 0.01, "xtc_probability": 0.5},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.1, "penalty_window": 9},
    {"dry_multiplier": 1, "dry_window": 20, "no_repeat_ngram_size": 4, "logit_bias": {2: 1}},
    {"min_tokens": 30, "stop_ids": [0, 1], "banned_sequences": [[2, 3], [4]]},
    {"mirostat_tau": 1.5, "dynatemp_range": 0.5},
    {"draw": "gumbel", "top_p": 0.95},
    {"adaptive_target": 0.3, "top_h": 0.9, "presence_penalty": 1, "penalty_exempt": [1, 10**6]},
]
