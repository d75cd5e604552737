"""The public C API, through cffi and from C."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pysoftmax as ps
from pysoftmax import capi
from pysoftmax.capi import ffi, lib

from helpers import linux_only, native_only, run_docstring

HEADER = Path(capi.get_include(), "pysoftmax.h")
TYPES = {np.float32: "f32", np.float64: "f64"}


def pointer(array):
    return ffi.from_buffer("float[]" if array.dtype == np.float32 else "double[]", array)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_rows_have_pythons_bits(isa, rng, name, dtype):
    for rows, n in [(1, 1), (1, 4), (1, 64), (1, 65), (9, 4), (3, 5000), (0, 3), (2, 0)]:
        for special in (0.5, -95, -np.inf, np.inf, np.nan):
            x = rng.normal(0, 3, (rows, n)).astype(dtype)
            x[:1, :1] = special
            expected = getattr(ps, name)(x)
            out = np.empty_like(expected)
            assert getattr(lib, f"ps_{name}_{TYPES[dtype]}")(pointer(x), pointer(out), rows, n) == 0
            np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("n", [1, 10, 3000])
def test_draws_are_pythons(isa, rng, n, dtype):
    x = rng.random(n).astype(dtype)
    for u in [0, 1, *rng.random(20)]:
        drawn = getattr(lib, f"ps_categorical_{TYPES[dtype]}")(pointer(x), n, u)
        assert drawn == ps.categorical(x, u=u)
        for top_k in (-1, 7):
            drawn = getattr(lib, f"ps_sample_{TYPES[dtype]}")(
                pointer(x), n, 0.2, top_k, 0.9, 0.1, u
            )
            assert drawn == ps.sample(x, temperature=0.2, top_k=top_k, top_p=0.9, min_p=0.1, u=u)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_has_pythons_bits(isa, rng, causal):
    q, (k, v) = rng.standard_normal((4, 70, 24), "f4"), rng.standard_normal((2, 2, 90, 24), "f4")
    out = np.empty_like(q)
    assert lib.ps_attention_f32(*map(pointer, (q, k, v, out)), 4, 2, 70, 90, 24, 0.3, causal) == 0
    np.testing.assert_array_equal(out, ps.attention(q, k, v, scale=0.3, causal=causal))


def test_bad_arguments_give_a_status():
    x, out = (ffi.new("float[]", 8) for _ in range(2))
    nan, banned = ffi.new("float[]", [0, np.nan]), ffi.new("float[]", [-np.inf])
    statuses = {
        lib.PS_BAD_POINTER: [
            lib.ps_softmax_f32(ffi.NULL, out, 1, 8),
            lib.ps_softmax_f32(x, x + 1, 1, 4),
            lib.ps_logsumexp_f32(x, x, 2, 4),
            lib.ps_categorical_f32(ffi.NULL, 2, 0.5),
            lib.ps_attention_f32(x, x, x, x, 1, 1, 1, 1, 8, 1, 0),
        ],
        lib.PS_BAD_SHAPE: [
            lib.ps_log_softmax_f32(x, out, 2**63, 2),
            lib.ps_sample_f32(x, 0, 1, 0, 1, 0, 0.5),
            lib.ps_attention_f32(x, x, x, out, 1, 0, 1, 1, 8, 1, 0),
        ],
        lib.PS_BAD_SETTING: [
            lib.ps_categorical_f32(x, 8, np.nan),
            lib.ps_sample_f32(x, 8, -1, 0, 1, 0, 0.5),
            lib.ps_sample_f32(x, 8, 1, -2, 1, 0, 0.5),
            lib.ps_sample_f32(x, 8, 1, 0, np.nan, 0, 0.5),
            lib.ps_attention_f32(x, x, x, out, 1, 1, 1, 1, 8, np.inf, 0),
        ],
        lib.PS_BAD_WEIGHTS: [lib.ps_categorical_f32(w, 2, 0.5) for w in (x, nan)],
        lib.PS_NAN_LOGITS: [lib.ps_sample_f32(nan, 2, 1, 0, 1, 0, 0.5)],
        lib.PS_NO_CANDIDATE: [lib.ps_sample_f32(banned, 1, 1, 0, 1, 0, 0.5)],
    }
    assert all(set(found) == {status} for status, found in statuses.items()), statuses
    assert len({ffi.string(lib.ps_status_text(status)) for status in [*statuses, 0, -99]}) == 8


@linux_only
@native_only
@pytest.mark.skipif(not shutil.which("nm"), reason="needs binutils")
def test_the_library_exports_just_the_header():
    table = subprocess.check_output(["nm", "-D", "--defined-only", capi.get_library()], text=True)
    exported = {name for name in table.split()[2::3] if not name.startswith(("_", "PyInit"))}
    assert exported == set(re.findall(r"\b(ps_\w+)\(", HEADER.read_text()))


@native_only
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the module needs Python's symbols")
@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-x", "c++"]])
def test_the_example_links_and_runs_without_python(tmp_path, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    source, program = Path(__file__).parents[1] / "examples/next_token.c", tmp_path / "next_token"
    flags = ["-Wall", "-Wextra", "-Werror", "-I", capi.get_include(), "-o", program]
    rpath = f"-Wl,-rpath,{os.path.dirname(capi.get_library())}"
    subprocess.run([*compiler, *flags, source, "-x", "none", capi.get_library(), rpath], check=True)
    assert subprocess.check_output([program], text=True) == "0.09 0.24 0.67, token 1\n"


@pytest.mark.parametrize("function", [capi.get_include, capi.get_library])
def test_docstring(function):
    run_docstring(function, ps=ps)
