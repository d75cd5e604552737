import json
import subprocess
import sys

import numpy as np
import pytest

import pysoftmax as ps
from pysoftmax.cli import main

from helpers import normal


@pytest.fixture
def run(capsys):
    def run(*words):
        main([str(word) for word in words])
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(run, capsys):
    def refusal(*words):
        with pytest.raises(SystemExit, match="2"):
            run(*words)
        return capsys.readouterr().err

    return refusal


@pytest.fixture
def bench(monkeypatch):
    for name in ("rich", "threadpoolctl", "matplotlib"):
        pytest.importorskip(name)
    monkeypatch.setattr("pysoftmax.cli.bench.CASE_SECONDS", 0)
    monkeypatch.setattr("pysoftmax.cli.bench.TURN_SECONDS", 0)


def test_info_as_a_module(monkeypatch):
    monkeypatch.setenv("PYSOFTMAX_NUM_THREADS", "3")
    text = subprocess.check_output([sys.executable, "-m", "pysoftmax", "info"], text=True)
    for fact in (ps.__version__, f"set: {ps.get_isa()}", "threads: 3"):
        assert fact in text


def test_demo(run):
    text = run("demo")
    assert "[0.0900, 0.2447, 0.6652]" in text
    tokens = [line.split()[-2:] for line in text.splitlines() if line.startswith("  '")]
    probabilities, frequencies = np.array(tokens, float).T
    assert len(tokens) >= 5
    np.testing.assert_allclose(frequencies, probabilities, atol=0.01)


@pytest.mark.parametrize(
    "logits",
    [
        "1 2 3",
        "[1, 2, 3]",
        "-3 -2 -1",
        "-1e0 0 1",
        "[-3, -2, -1]",
        "2 4 6 --temperature 2",
        "array([1., 2., 3.], dtype=float32)",
        "tensor([[1., 2., 3.]], grad_fn=<Add0>)",
        "1;2;3",
        "1,2,3",
        "[np.float64(1.0), np.float64(2.0), np.float64(3.0)]",
    ],
)
def test_explain(run, logits):
    text = run("explain", *logits.split(), "--u", 0.2)
    for step in ("sum to 1.5032", "0.3679", "[0.0900, 0.3348)", "Greedy: token 2", " token 1, "):
        assert step in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("1 two", "'two' is not a number"),
        ("nan", "NaN"),
        ("[[1, 2], [3, 4]]", "several rows"),
        ("1,000 2,000", "comma"),
        ("1,5;2,5", "comma"),
        ("[]", "must hold a number"),
        ("1 --temperature 0", "temperature"),
        ("1 --u 2", "u must be from 0 to 1"),
    ],
)
def test_explain_names_the_cause(refusal, words, cause):
    assert cause in refusal("explain", *words.split())


def test_bench_writes_a_table_json_and_a_chart(bench, run, tmp_path):
    text = run(
        "bench", "softmax 1 x 32", "9/3", "--json", tmp_path / "j", "--plot", tmp_path / "p.png"
    )
    rows = json.loads((tmp_path / "j").read_text())["rows"]
    assert [row["name"] for row in rows] == ["softmax 1 x 32", "decode 9/3 x 512 x 64"]
    for row in rows:
        assert f"{row['ratio']:.2f}x" in text
        assert row["errors"]["pysoftmax"] < 1e-5
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("shape", "rows"), [("3x100", 8), ("1", 8), ("4x2x3x50x7", 1)])
def test_bench_takes_a_shape(bench, run, shape, rows):
    assert len(json.loads(run("bench", "--shape", shape, "--json"))["rows"]) == rows


def test_bench_takes_logits(bench, run, rng, tmp_path):
    logits = normal(rng, 2, 3, 500).astype(np.float16)
    logits[..., ::7] = -np.inf
    logits[0, 0] = -60_000
    np.save(tmp_path / "x.npy", logits)
    assert "log_softmax 2 x 3 x 500, float16 " in run("bench", "--logits", tmp_path / "x.npy")


def test_bench_times_the_array_as_it_is(bench, run, rng, tmp_path, monkeypatch):
    x, seen, sample = np.asfortranarray(normal(rng, 90, 40)).astype("e"), [], ps.sample
    np.savez(tmp_path / "x.npz", anything=x)
    monkeypatch.setattr(ps, "sample", lambda x, **k: seen.append(x) or sample(x, **k))
    text = run("bench", "--logits", tmp_path / "x.npz", "--axis", "-2")
    assert "sample 90 x 40, float16, Fortran order, axis -2 top-k 50" in text
    assert {(a.dtype.name, a.shape, a.strides) for a in seen} == {
        ("float16", (40, 90), x.T.strides)
    }
    assert "softmax 9 x 5, float64" in run(
        "bench", "--shape", "9,5", "--dtype", "float64", "softmax"
    )


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_bench_times_a_cache(bench, run, dtype):
    (row,) = json.loads(run("bench", "--shape", "4x2x1x90x32", "--dtype", dtype, "--json"))["rows"]
    assert row["name"] == f"KVCache {dtype} 4/2 x 1 x 90 x 32, 256 layers"
    assert 1e-5 < row["errors"]["pysoftmax"] < 0.03


def test_a_closed_pipe_and_a_bad_variable_give_no_traceback(monkeypatch):
    command = [sys.executable, "-m", "pysoftmax", "explain", *map(str, range(3000))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert sys.platform == "win32" or process.stderr.read() == b""
    monkeypatch.setenv("PYSOFTMAX_ISA", "mmx")
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode
    assert refused.stderr.startswith("pysoftmax: error: PYSOFTMAX_ISA must be")


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (None, "No such file"),
        (b"1,2,3", "not a .npy file"),
        (np.array(["a"]), "must hold real numbers"),
        (np.zeros((3, 0)), "has shape (3, 0)"),
        (np.array([[0], [np.nan]]), "row 1"),
        (np.array([1e300, 1]), "not a finite float32"),
    ],
)
def test_bench_names_the_cause_for_a_bad_file(bench, refusal, tmp_path, stored, cause):
    path = tmp_path / "x.npy"
    if isinstance(stored, bytes):
        path.write_bytes(stored)
    elif stored is not None:
        np.save(path, stored)
    assert cause in refusal("bench", "--logits", path)


@pytest.mark.parametrize(
    ("words", "cause"),
    [("--json decode", "put words before"), ("--json .", "a file"), ("--plot a.txt", "suffix")],
)
def test_bench_checks_its_outputs_first(bench, refusal, words, cause):
    assert cause in refusal("bench", *words.split())


def test_bench_refuses_to_time_a_wrong_result(bench, refusal, monkeypatch):
    monkeypatch.setattr(ps, "softmax", ps.log_softmax)
    assert "result of pysoftmax is off" in refusal("bench", "1 x 32")


def test_bench_lists_the_rows_if_none_matches(bench, refusal):
    assert "softmax 1 x 32" in refusal("bench", "nothing")
