"""`pysoftmax bench`: checks and times each case."""

import time
from pathlib import Path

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
WRONG = 0.01  # far above any contender's rounding


def _load_logits(path: str) -> Array:
    try:
        with open(path, "rb") as file:
            stored = np.lib.format.read_array(file)  # type: ignore[no-untyped-call, unused-ignore]
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a .npy file of numbers: {error}") from None
    logits = floats(stored, path)
    if not logits.ndim or not logits.size:
        raise ValueError(f"{path} has shape {logits.shape}; it must hold logits, (..., V)")
    logits = np.ascontiguousarray(logits, np.promote_types(logits.dtype, np.float32))
    logits = logits.reshape(-1, logits.shape[-1])
    if (bad := np.flatnonzero(~(abs(logits.max(-1)) <= np.finfo(np.float32).max))).size:
        raise ValueError(
            f"row {bad[0]} of {path} holds NaN, or its maximum is not a finite float32"
        )
    return logits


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
        if not error < WRONG:
            raise ValueError(f"{name}: the result of {contender} is off by {error:.2g}")
    seconds = _best_times({**race.contenders, "limit": race.limit})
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
    threads: int,
    json: str | None,
    plot: str | None,
) -> None:
    ps.set_num_threads(threads)

    table = cases.shape_cases(shape) if shape else {}
    table |= cases.logits_cases(_load_logits(logits)) if logits else {}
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
