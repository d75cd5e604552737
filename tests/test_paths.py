"""Which path and which shortcuts attention takes. No result shows that."""

import csv
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import pysoftmax as ps
from pysoftmax._core import lib
from pysoftmax._runtime.settings import KERNEL_ROWS

import reference
from helpers import BOUNDS, assert_same_bits, force_path, normal, relative_error, traces_of

f32 = np.float32


@pytest.fixture
def on_twin():
    lib.ps_set_isa(KERNEL_ROWS.index("portable+twin"))


@pytest.fixture
def on_vectors():
    lib.ps_set_isa(next(i for i, row in enumerate(KERNEL_ROWS) if row != "amx"))


def paths_of(call, *arguments, **options):
    names = traces_of(call, *arguments, **options)
    return {name.removesuffix("_path") for name in names if name.endswith("_path")}


def path_for(rows, keys, dim, precision="float32", **options):
    """The mask leaves nothing to compute, and the choice does not look at it."""
    q, k = (np.broadcast_to(f32(0), (n, dim)) for n in (rows, keys))
    (path,) = paths_of(ps.attention, q, k, k, mask=False, precision=precision, **options)
    return path


@pytest.mark.usefixtures("on_vectors")
@pytest.mark.parametrize(
    ("rows", "keys", "precision", "path"),
    [
        (1, 2000, "float32", "decode"),
        (4, 2000, "int8", "decode"),
        (64, 2000, "float32", "prefill"),
        (64, 4096, "int16", "prefill"),
        (2000, 12, "int16", "prefill"),
        (2000, 2000, "float32", "prefill"),
        (2000, 2000, "int16", "integer_array"),
        (2000, 2000, "int8", "integer_array"),
        (2000, 2000, "bfloat16", "integer_array"),
    ],
)
def test_the_path_follows_the_sizes(rows, keys, precision, path):
    assert path_for(rows, keys, 128, precision) == path


@pytest.mark.usefixtures("on_vectors")
def test_a_narrow_window_is_not_worth_rounding():
    assert path_for(4000, 4000, 64, "int16", window=(16, 0)) == "prefill"


def test_weights_and_integer_caches_have_paths_of_their_own(rng):
    x = normal(rng, 1, 40, 16)
    assert paths_of(ps.attention_weights, x, x) == {"weights"}
    assert paths_of(ps.KVCache().attend, x, x, x) == {"integer_cache"}


@pytest.mark.usefixtures("on_twin")
def test_amx_is_chosen_where_it_was_measured_to_be_faster():
    """The times are an Emerald Rapids', with its core to itself and with that shared."""
    losses = []
    with (Path(__file__).parent / "data/amx_times.csv").open() as file:
        for row in csv.DictReader(file):
            for precision, column in (row["input"], "tiles_us"), ("int16", "two_parts_us"):
                if not row[column]:
                    continue
                amx, vectors = (
                    np.sqrt(float(row[name]) * float(row[f"busy_{name}"]))
                    for name in (column, "vectors_us")
                )
                path = path_for(*(int(row[name]) for name in ("rows", "keys", "dim")), precision)
                losses.append((amx if path == "amx" else vectors) / min(amx, vectors))
    assert len(losses) == 630
    assert np.mean(np.array(losses) <= 1.05) >= 0.95
    assert max(losses) <= 1.15


@pytest.mark.usefixtures("on_twin")
@pytest.mark.parametrize("path", ["decode", "prefill", "integer_array", "amx"])
def test_a_path_can_be_forced(rng, path):
    q, (k, v) = normal(rng, 2, 5, 24), normal(rng, 2, 1, 300, 24)
    force_path(path)
    assert paths_of(ps.attention, q, k, v, precision="int16") == {path}
    expected = reference.attention(q, k, v)[0]
    assert relative_error(ps.attention(q, k, v, precision="int16"), expected) < BOUNDS["int16"]


@pytest.mark.usefixtures("on_twin")
@pytest.mark.parametrize("path", ["decode", "prefill", "integer_array", "amx"])
@pytest.mark.parametrize("hidden", [False, -np.inf, -1e9, np.finfo(f32).min])
def test_keys_that_a_mask_hides_are_skipped(rng, path, hidden):
    q, (k, v) = normal(rng, 20 if path == "decode" else 300, 16), normal(rng, 2, 700, 16)
    shown = np.arange(700) >= 500
    mask = shown if hidden is False else np.where(shown, 0, hidden).astype(f32)
    force_path(path)
    traces = traces_of(ps.attention, q, k, v, mask=mask, precision="int16")
    assert {f"{path}_path", "skipped_tiles"} <= traces
    assert ("skipped_finite_mask" in traces) == (-np.inf < hidden < 0)
    assert_same_bits(*(ps.attention(q, k, v, mask=m, precision="int16") for m in (mask, shown)))


def test_forks_are_stacked(rng):
    ps.set_num_threads(1)
    trunk, q = ps.KVCache(), normal(rng, 3, 2, 1, 16)
    trunk.append(*normal(rng, 2, 1, 300, 16))
    assert "stacked_forks" in traces_of(ps.attend_batch, [trunk.fork() for _ in q], q)


@pytest.mark.usefixtures("on_vectors")
def test_layouts_are_read_as_they_lie(rng):
    ps.set_num_threads(1)
    q, (k, v) = normal(rng, 4, 64, 32), normal(rng, 2, 4, 200, 32)
    by_token = k.swapaxes(0, 1).copy().swapaxes(0, 1)
    transposed = k.swapaxes(1, 2).copy().swapaxes(1, 2)
    fortran = np.asfortranarray(np.tri(64, 200, dtype=bool))
    assert "prefill_in_place" in traces_of(ps.attention, q, k, v)
    assert "heads_together" in traces_of(ps.attention, q[:, :1], by_token, by_token)
    assert "transposed_in_place" in traces_of(ps.attention, q[:, :1], transposed, v)
    assert "mask_by_columns" in traces_of(ps.attention, q, k, v, mask=fortran)


@pytest.mark.usefixtures("on_twin")
@pytest.mark.parametrize(
    ("dtype", "in_one_pass"), [(f32, True), (ml_dtypes.bfloat16, True), ("f2", False)]
)
def test_amx_packs_usual_types_where_they_lie(rng, dtype, in_one_pass):
    x = normal(rng, 50, 40).astype(dtype)
    force_path("amx")
    assert ("packed_in_one_pass" in traces_of(ps.attention, x, x, x)) == in_one_pass
