"""The error that csrc/kernels/exp.h states. Below -38, softmax([0, x])[1] is exp(x) itself."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import pysoftmax as ps

KERNELS = Path(__file__).parents[1] / "csrc/kernels"


def library_exp(x):
    return ps.softmax(np.stack([np.zeros_like(x), x]), 0)[1]


def test_float32_error(isa):
    first, last = np.float32([-38, -87.33]).view(np.uint32)
    x = np.arange(first, last, 3, dtype=np.uint32).view(np.float32)
    error = abs(library_exp(x) / np.exp(x.astype(np.float64)) - 1)
    assert (error < (4 + abs(x) / 16) * 2.0**-24).all()


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs a type wider than float64")
def test_float64_error(isa, rng):
    x = rng.uniform(-708.39, -38, 300_000)
    assert abs(library_exp(x) / np.exp(x.astype(np.longdouble)) - 1).max() < 4 * 2.0**-53


@pytest.mark.skipif(not KERNELS.exists(), reason="needs the source tree")
def test_the_script_derives_the_coefficients():
    script = runpy.run_path(str(KERNELS / "derive_exp.py"))
    tables = re.findall(r"_coefficients\[\] = \{(.*?)\}", (KERNELS / "exp.h").read_text(), re.S)
    for (dtype, degree), table in zip(script["DEGREES"], tables, strict=True):
        written = np.array(table.replace("f", "").split(","), dtype)
        derived = script["fit"](degree)[0]
        np.testing.assert_allclose(written, derived, rtol=1e-7 if dtype == "float32" else 1e-11)
