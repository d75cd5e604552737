"""What a user's type checker makes of us."""

import inspect
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import pysoftmax as ps

SETUP = """\
from typing_extensions import assert_type
import numpy as np
import pysoftmax as ps
Array = np.ndarray[tuple[int, ...], np.dtype[np.float32]]
x: Array = np.zeros((2, 3), np.float32)
sampler = ps.Sampler()
"""
RIGHT = """\
ps.sample(x)[0]
token: int = ps.sample([1.0, 2.0], top_k=np.int64(2), rng=np.random.default_rng())
ps.top_logprobs(x, np.int64(2))[1].shape
ps.softmax([[1, 2], [3, 4]], (0, 1), temperature=np.float32(2), where=x > 0, out=x).sum()
ps.softmax(range(3), np.int32(0))
float(ps.logsumexp(3.0)) + ps.entropy(x)[0]
ps.attention(x, x, x, causal=np.True_, window=(3, None), kv_lengths=[2]).shape
output, lse = ps.attention(x, x, x, return_lse=True)
ps.merge_attention([output], [lse])
ps.categorical(x, (2, 3), rng=np.random.RandomState(0)).shape
ps.Sampler(rng=np.random.SeedSequence(1), order="vllm", logit_bias={1: -1}, dry_breakers={1})
ps.Sampler(rng=np.random.PCG64(), order=["top_k"], top_k=np.int32(1), top_p=None)
assert_type(sampler.sample(x[0], u=np.float32(0)), int)
sampler.temperature = 0
assert_type(sampler.top_k, int)
sampler.accept(np.int64(1))
ps.set_isa(ps.available_isas()[0])
"""
WRONG = """\
ps.softmax("123")
ps.softmax(None)
ps.softmax({1: 2.0})
ps.softmax(x, axis=1.0)
ps.softmax(x, temperature="hot")
ps.softmax(x, out=[0.0])
ps.top_logprobs(x, 2.5)
ps.attention(x, x, x, is_causal=True)
ps.attention(x, x, x, window=3)
ps.attention(x, x, x, return_lse=True).shape
ps.sample(x, rng="seed")
ps.sample(x, rng=0.5)
ps.Sampler(order="vlm")
ps.Sampler(top_k=2.5)
ps.Sampler(temprature=1)
sampler.temperature = "hot"
sampler.sample(x)[0]
ps.sample_batch(sampler, x)
ps.set_isa("sse")
"""


def test_mypy_rejects_the_wrong_lines_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    lines = (SETUP + RIGHT + WRONG).splitlines()
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "user.py"]
    environment = os.environ | {"PYTHONPATH": str(Path(ps.__file__).parents[1])}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    report = run.stdout
    rejected = {lines[int(n) - 1] for n in re.findall(r"user.py:(\d+): error", report)}
    assert rejected == set(WRONG.splitlines()), report


def test_every_annotation_can_be_evaluated():
    public = [getattr(ps, name) for name in ps.__all__]
    for cls in filter(inspect.isclass, public.copy()):
        typing.get_type_hints(cls)
        methods = inspect.getmembers(cls, inspect.isfunction)
        public += [method for name, method in methods if name[0] != "_" or name == "__init__"]
    for function in filter(inspect.isfunction, public):
        named = set(inspect.signature(function).parameters) - {"self"}
        assert named <= typing.get_type_hints(function).keys(), function
