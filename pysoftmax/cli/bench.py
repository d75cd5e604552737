"""`pysoftmax bench`: checks and times each case."""

import time
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from rich.console import Console
from rich.progress import track
from threadpoolctl import threadpool_limits

import pysoftmax as ps
from pysoftmax._arrays import floats
from pysoftmax._types import Array
from pysoftmax.cli import cases, report
from pysoftmax.cli.cases import OURS, Race
from pysoftmax.cli.peers import Call

TURN_SECONDS, CASE_SECONDS, LEAST_ROUNDS = 0.01, 1.0, 3


def _read_array(path: str) -> Array:
    try:
        stored: Any = np.load(path)
        arrays = [stored] if isinstance(stored, np.ndarray) else list(stored.values())
    except (ValueError, EOFError, BadZipFile) as error:
        raise ValueError(f"{path} is not a .npy file of numbers, or an .npz: {error}") from None
    if len(arrays) != 1:
        raise ValueError(f"{path} must hold one array, but holds {list(stored)}")
    return floats(arrays[0], path)


def _load_logits(path: str, axis: int, dtype: str | None) -> Array:
    if dtype in cases.CACHE_TYPES[1:]:
        raise ValueError(f"{dtype} is a type of KVCache, and not of logits")
    logits = _read_array(path)
    if not logits.ndim or not logits.size:
        raise ValueError(f"{path} has shape {logits.shape}; it must hold logits, (..., V)")
    with np.errstate(over="ignore"):
        logits = logits.astype(dtype or logits.dtype, copy=False)
    limit = np.finfo(np.float16 if logits.itemsize == 2 else np.float32)
    if (bad := np.flatnonzero(~(abs(logits.max(axis)) <= limit.max))).size:
        raise ValueError(
            f"row {bad[0]} of {path} holds NaN, or its maximum is not a finite {limit.dtype}"
        )
    return logits if logits.ndim > 1 or axis == 0 else logits[None]


def _check_output(path: str, row_names: list[str]) -> None:
    if Path(path).is_dir() or not Path(path).parent.is_dir():
        raise ValueError(f"can't write {path}: it must be a file in a folder that exists")
    if any(path in name.split() for name in row_names):
        raise ValueError(f"{path} was taken for a file name; put words before --json and --plot")


def _take_turn(call: Call) -> float:
    if ps.get_num_threads() > 1:
        time.sleep(0.1)  # The last contender's workers may still be spinning.
    start = time.perf_counter()
    call()
    calls = range(int(TURN_SECONDS / (time.perf_counter() - start + 1e-7)) + 1)
    start = time.perf_counter()
    for _ in calls:
        call()
    return (time.perf_counter() - start) / len(calls)


def _best_times(calls: dict[str, Call]) -> dict[str, float]:
    """Contenders take turns and keep their best, so that a noisy machine costs them alike."""
    rounds: list[dict[str, float]] = []
    deadline = time.perf_counter() + CASE_SECONDS
    while len(rounds) < LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds.append({name: _take_turn(call) for name, call in calls.items()})
    return {name: min(times[name] for times in rounds) for name in calls}


def _measure(name: str, race: Race) -> report.Row:
    errors = {contender: race.error(contender) for contender in race.contenders}
    for contender, error in errors.items():
        if not error < race.tolerance:
            raise ValueError(f"{name}: the result of {contender} is off by {error:.2g}")
    seconds = _best_times({**race.contenders, "limit": race.limit})
    seconds = {contender: time / race.layers for contender, time in seconds.items()}
    limit = seconds.pop("limit") * race.limit_repeats / ps.get_num_threads()
    peer = min(seconds.keys() - {OURS}, key=seconds.__getitem__)
    return {
        "name": name,
        "seconds": seconds,
        "errors": errors,
        "fastest_peer": peer,
        "ratio": seconds[peer] / seconds[OURS],
        "limit": race.limit_name,
        "share_of_limit": limit / seconds[OURS],
    }


def run(
    words: list[str],
    shape: tuple[int, ...] | None,
    logits: str | None,
    axis: int,
    dtype: str | None,
    threads: int,
    json: str | None,
    plot: str | None,
) -> None:
    ps.set_num_threads(threads)

    if not shape and not logits and (dtype or axis != -1):
        raise ValueError("--axis and --dtype need --shape or --logits")
    table = cases.shape_cases(shape, axis, dtype) if shape else {}
    table |= cases.logits_cases(_load_logits(logits, axis, dtype), axis) if logits else {}
    table = table or cases.standard_cases()
    names = [name for name in table if any(word in name for word in words or [""])]
    if not names:
        raise ValueError(f"no row names any of {words}. The rows are:\n  " + "\n  ".join(table))

    for path in filter(None, (json, plot)):
        _check_output(path, list(table))
    if plot:
        report.check_can_plot(plot)

    with threadpool_limits(threads):
        progress = track(
            names, "Timing", console=Console(stderr=True), transient=True, auto_refresh=False
        )
        rows = [_measure(name, table[name]()) for name in progress]
    if json:
        report.write_json(rows, json)
    if json != "-":
        report.print_table(rows)
    if plot:
        report.plot(rows, plot)
