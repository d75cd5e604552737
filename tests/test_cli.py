import json
import re
import subprocess
import sys

import numpy as np
import pytest

import pysoftmax as ps
from pysoftmax.cli import main, peers, plain_numpy
from pysoftmax.cli.logits_file import load_logits
from pysoftmax.cli.race import Contender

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
    for fact in (ps.__version__, f"available: {ps.available_isas()[0]}", "threads: 3"):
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
        "(1, 2, 3,)",
        "[1; 2; 3]",
        "[tensor(1., device='cuda:0'), tensor(2., grad_fn=<Add0>), tensor(3.)]",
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
        ("1 --temperature -1", "temperature"),
        ("1 --u 2", "u must be from 0 to 1"),
    ],
)
def test_explain_names_the_cause(refusal, words, cause):
    assert cause in refusal("explain", *words.split())


@pytest.mark.parametrize(
    "rows",
    [
        "(1,2),(3,4)",
        "(1,2) (3,4)",
        "[1 2; 3 4]",
        "[1, 2; 3, 4]",
        "[1,2;3,4]",
        "1 2\n3 4",
        "[1, 2], 3",
        "array([1, 2], dtype=int8), array([3, 4], dtype=int8)",
    ],
)
def test_explain_refuses_several_rows(refusal, rows):
    assert "one row" in refusal("explain", rows)


@pytest.mark.parametrize("row", ["1\n2\n3\n", "[1. 2.\n 3.]", "array([1, 2,\n 3], shape=(3,))"])
def test_explain_takes_one_row_on_several_lines(run, row):
    assert "sum to 1.5032" in run("explain", row)


def test_explain_shows_close_numbers_apart(run):
    text = run("explain", "-123456.1", "-123456.4", "--u", "0.99999999")
    assert all(number in text for number in ("-123456.1 ", "-123456.4 ", "u = 0.99999999"))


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


@pytest.mark.parametrize(
    "shape", ["(4, 100)", "[4,100]", "torch.Size([4, 100])", "4 100", "4 X 100", "4*100"]
)
def test_bench_takes_a_shape_as_people_write_it(bench, run, shape):
    assert "logsumexp 4 x 100 " in run("bench", "logsumexp", "--shape", shape)


@pytest.mark.parametrize("shape", ["1,024", "4x2x1x8,192", "4x0", "4x", "4x-1", "2.5", "()"])
def test_bench_refuses_a_doubtful_shape(refusal, shape):
    assert "sizes above 0" in refusal("bench", "--shape", shape)


@pytest.fixture
def bench_rows(bench, run, tmp_path):
    def bench_rows(logits, *words):
        np.save(tmp_path / "x.npy", logits)
        return json.loads(run("bench", *words, "--logits", tmp_path / "x.npy", "--json"))["rows"]

    return bench_rows


@pytest.mark.parametrize("shape", [(500,), (4, 500)])
@pytest.mark.parametrize("levels", [1, 3])
def test_bench_takes_tied_logits(bench_rows, rng, shape, levels):
    rows = bench_rows(rng.integers(levels, size=shape), "sample")
    assert len(rows) == 5
    assert all("NumPy" in row["seconds"] for row in rows)


@pytest.mark.parametrize("settings", [{"top_k": 50}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.61}])
def test_the_baseline_cuts_ties_as_pysoftmax_does(rng, settings):
    logits = rng.integers(3, size=(4, 500)).astype(float)
    weights = plain_numpy.batch_weights(logits, **settings)
    expected = ps.sampling_probs(logits, **settings)
    np.testing.assert_allclose(weights / weights.sum(-1, keepdims=True), expected, rtol=1e-5)


@pytest.mark.parametrize(("masked", "count"), [(1, 8), (2, 8), (3, 3)])
def test_bench_takes_rows_of_minus_infinity(bench_rows, rng, masked, count):
    logits = normal(rng, 3, 100)
    logits[:masked] = -np.inf
    rows = bench_rows(logits)
    assert len(rows) == count
    assert all(row["errors"]["pysoftmax"] < 1e-5 and not row["failures"] for row in rows)
    assert all(f"without {masked} row(s)" in row["name"] for row in rows[3:])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", b"1,2.5\n-inf,4\n"),
        ("X.CSV", b'\xef\xbb\xbf"1", 2.5\r\n\r\n-Inf,4e0'),
        ("x.tsv", b"1\t2.5\n-inf\t4\n"),
        ("x.txt", b"1  2.5\n-inf 4\n"),
        ("x.csv", b",0,1\n0,1.0,2.5\n1,-inf,4.0\n"),
        ("x.csv", b'"","V1","V2"\n"7",1,2.5\n"3",-Inf,4\n'),
        ("x.txt", b'"V1" "V2"\n"a" 1 2.5\n"b" -Inf 4\n'),
        ("x.csv", b"My logits\n\ncat,dog\n1,2.5\n-inf,4\n"),
        ("x.csv", b"1;2.5;\n   \n-inf;4;\n;;\n"),
        ("x.txt", b"# step 7 of 9\n1.0e+00 2.5e+00\n-inf 4.0e+00\n"),
        ("x.csv", b",2019,2022\n0,1.0,2.5\n1,-inf,4.0\n"),
        ("x.csv", b",0.5,0.25\nfirst,1.0,2.5\nsecond,-inf,4.0\n"),
        ("x.txt", b"# logits\n#\n#step 7\n1.0 2.5\n##\n-inf 4.0\n"),
        ("x.tsv", "a\tb\r\n1\t2.5\r\n-inf\t4\r\n".encode("utf-16")),
        ("x.csv", "caf\xe9,th\xe9\n1,2.5\n-inf,4\n".encode("latin-1")),
        ("x.json", b"[[1, 2.5], [-Infinity, 4]]"),
        ("x.json", '{"logits": [[1, 2.5], [-Infinity, 4]]}'.encode("utf-16")),
    ],
)
def test_logits_are_read_from_text(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    expected = np.array([[1, 2.5], [-np.inf, 4]], np.float32)
    np.testing.assert_array_equal(load_logits(tmp_path / name, -1, None), expected, strict=True)


@pytest.mark.parametrize("header", ["", "1,2,3,4\n", "id,a,b,c\n"])
def test_labels_that_count_are_no_logits(tmp_path, header):
    (tmp_path / "x.csv").write_text(header + "".join(f"{i},.5,1.5,2.5\n" for i in range(3)))
    assert load_logits(tmp_path / "x.csv", -1, None).tolist() == [[0.5, 1.5, 2.5]] * 3


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.csv", "1,5;2,5", "decimal points"),
        ("x.csv", "1,5\n-2,25", "decimal commas"),
        ("x.csv", "1,2.5\n3", "differ in length"),
        ("x.csv", "0,1\n.5,3", "first row"),
        ("x.csv", "1,2,3\n5,3,1", "first row"),
        ("x.txt", '"V1" "V2"\n"1" 1 2.5\n"2" 3 4', "first column"),
        ("x.csv", ",2.5\n3,4", "''"),
        ("x.csv", "id,a,b\n17,.5,1.5\n4,2.5,3.5\n9,1.5,.5", "first column"),
        ("x.csv", "a,b,label\n.5,1.5,1\n2.5,3.5,0\n1.5,.5,1", "last column"),
        ("x.csv", "2019,2020,2021\n.5,1.5,2.5", "first row"),
        ("x.csv", "#N/A,2.5\n3,4", "'#N/A'"),
        ("x.json", "[1.5, true]", "must hold real numbers"),
        ("x.csv", "", "must hold logits"),
        ("x.json", "[1, 2]\n[3, 4]", "not one JSON value"),
        ("x.json", "[[1, 2], [3]]", "differ in length"),
        ("x.json", "[1, null]", "must hold real numbers"),
        ("x.json", '{"a": [1], "b": [2]}', "one array, but holds ['a', 'b']"),
        ("x.dat", "1,2", "text needs the suffix .csv"),
    ],
)
def test_bench_names_the_cause_for_bad_text(bench, refusal, tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    message = refusal("bench", "--logits", tmp_path / name).replace(str(tmp_path), "")
    assert cause in message
    assert "pickle" not in message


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


def test_a_closed_pipe_gives_no_traceback():
    command = [sys.executable, "-m", "pysoftmax", "explain", *map(str, range(3000))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert sys.platform == "win32" or process.stderr.read() == b""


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


def fail_to_load(*_, **__):
    raise OSError("no such\nlibrary")


def fail_when_timed(_, inputs, **__):
    return Contender(fail_to_load, ps.softmax(inputs[0]))


def give_zeros(_, inputs, **__):
    return Contender(list, np.zeros_like(inputs[0]))


@pytest.mark.parametrize(
    ("peer", "reason"),
    [
        (fail_to_load, "OSError: no such library"),
        (fail_when_timed, "OSError: no such library"),
        (give_zeros, "is off by 1"),
    ],
)
def test_a_failing_peer_is_one_line(bench, run, monkeypatch, peer, reason):
    monkeypatch.setattr(peers, "_has_onnx", lambda: True)
    monkeypatch.setattr(peers, "_onnx", peer)
    lines = run("bench", "softmax", "--shape", "3x9").splitlines()
    (line,) = [line for line in lines if "ONNX Runtime" in line]
    assert line.startswith("ONNX Runtime is left out of 2 row(s).")
    assert line.endswith(reason)


def test_array_libraries_stand_in_for_an_engine_that_fails_to_import(bench, run, monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda name: name == "openvino")
    monkeypatch.setitem(sys.modules, "pysoftmax.cli.engines.openvino", None)
    words = "KVCache --shape 2x1x20x40x16 --dtype int8 --json"
    (row,) = json.loads(run("bench", *words.split()))["rows"]
    assert row["failures"]["OpenVINO u8"].startswith("ModuleNotFoundError")
    assert row["fastest_peer"] == "NumPy float32"


def test_bench_reports_a_row_without_peers(bench, run, monkeypatch, tmp_path):
    monkeypatch.setattr(plain_numpy, "batch_draw", fail_to_load)
    text = run("bench", "top-k", "--shape", "3x9", "--plot", tmp_path / "p.png")
    assert " none " in text
    assert "NumPy is left out of 1 row(s)" in text


def needs_engine(package):
    import pysoftmax.cli.engines  # noqa: F401  (turns OpenVINO's telemetry off)

    pytest.importorskip(package)


@pytest.mark.parametrize(
    ("package", "words", "peer", "tolerance"),
    [
        ("ai_edge_litert", "softmax --shape 4x300", "XNNPACK", 1e-5),
        ("openvino", "KVCache --shape 4x2x1x90x32 --dtype float32", "OpenVINO f32", 1e-5),
        ("openvino", "--shape 4x4x40x40x32 --dtype int16", "OpenVINO f16", 2e-3),
        ("openvino", "--shape 4x2x20x90x32 --dtype int8", "OpenVINO u8", 0.03),
        ("llama_cpp", "--shape 4x2x20x90x32 --dtype int8", "llama.cpp flash q8_0", 0.03),
        ("llama_cpp", "top-k --shape 300", "llama.cpp", 1e-5),
    ],
)
def test_engine_runs(bench, run, monkeypatch, package, words, peer, tolerance):
    needs_engine(package)
    monkeypatch.setattr("pysoftmax.cli.cases._cache_layers", lambda *_: 2)
    row = json.loads(run("bench", *words.split(), "--json"))["rows"][0]
    assert row["failures"] == {}
    assert peer in row["seconds"]
    assert row["errors"][peer] < tolerance


def test_engine_openvino_loads_no_telemetry(tmp_path):
    needs_engine("openvino")
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was loaded')")
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import pysoftmax.cli.engines.openvino"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_bench_times_precision_beside_bfloat16(bench, run):
    pytest.importorskip("torch")
    words = "precision --shape 2x2x600x600x64 --dtype int8 --json"
    (row,) = json.loads(run("bench", *words.split()))["rows"]
    assert 2e-6 < row["errors"]["pysoftmax"] < 0.05
    assert 1e-4 < row["errors"]["PyTorch bfloat16"] < 0.05


def test_bench_lists_the_rows_if_none_matches(bench, refusal):
    assert "softmax 1 x 32" in refusal("bench", "nothing")


@pytest.mark.parametrize(
    ("options", "kept", "drawn"),
    [
        ("--top-k 2", ["0.0000", "0.2689", "0.7311"], 1),
        ("--top-k 2 --top-p 0.7", ["0.0000", "0.0000", "1.0000"], 2),
        ("--top-p 0.7", ["0.0000", "0.2689", "0.7311"], 1),
        ("--temperature 0", ["0.0000", "0.0000", "1.0000"], 2),
    ],
)
def test_explain_shows_what_the_stages_keep(run, options, kept, drawn):
    text = run("explain", "1", "2", "3", "--u", "0.05", *options.split())
    assert re.findall(r"(\S+)  \[\d", text) == kept
    assert f"Drawn:  token {drawn}," in text
