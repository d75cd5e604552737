"""`pysoftmax bench`: checks and times each case."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track
from threadpoolctl import threadpool_limits

import pysoftmax as ps
from pysoftmax.cli import cases, report
from pysoftmax.cli.logits_file import load_logits
from pysoftmax.cli.race import OURS, Call, Entries, Race

TURN_SECONDS, CASE_SECONDS, LEAST_ROUNDS = 0.01, 1.0, 3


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


@contextmanager
def _noting_failure(contender: str, failures: dict[str, str]) -> Iterator[None]:
    """Whatever goes wrong with a peer costs only that peer its place."""
    try:
        yield
    except NotImplementedError:
        pass  # It is not meant for this CPU.
    except Exception as error:
        if contender == OURS:
            raise
        failures[contender] = " ".join(f"{type(error).__name__}: {error}".split())


def _best_times(calls: dict[str, Call], failures: dict[str, str]) -> dict[str, float]:
    """Contenders take turns and keep their best, so that a noisy machine costs them alike."""
    best, rounds = dict.fromkeys(calls, np.inf), 0
    deadline = time.perf_counter() + CASE_SECONDS
    while rounds < LEAST_ROUNDS or time.perf_counter() < deadline:
        for name in best:
            with _noting_failure(name, failures):
                best[name] = min(best[name], _take_turn(calls[name]))
        best = {name: seconds for name, seconds in best.items() if name not in failures}
        rounds += 1
    return best


def _measure(name: str, race: Race) -> report.Row:
    errors: dict[str, float] = {}
    failures: dict[str, str] = {}

    def checked_calls(entries: Entries) -> dict[str, Call]:
        calls = {}
        for contender, entry in entries.items():
            with _noting_failure(contender, failures):
                call, result = entry()
                if not (error := race.error(result)) < race.tolerance:
                    raise ValueError(f"{name}: the result of {contender} is off by {error:.2g}")
                calls[contender], errors[contender] = call, error
        return calls

    calls = checked_calls(race.entries)
    if calls.keys() == {OURS}:
        calls |= checked_calls(race.stand_ins)
    seconds = _best_times({**calls, "limit": race.limit}, failures)
    seconds = {contender: time / race.layers for contender, time in seconds.items()}
    limit = seconds.pop("limit") * race.limit_repeats / ps.get_num_threads()
    peer = min(seconds.keys() - {OURS}, key=seconds.__getitem__, default=None)
    return {
        "name": name,
        "seconds": seconds,
        "errors": errors,
        "failures": failures,
        "fastest_peer": peer,
        "ratio": seconds[peer] / seconds[OURS] if peer else None,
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
    if logits and dtype in cases.NARROW_PRECISIONS:
        raise ValueError(f"{dtype} is a type of KVCache, and not of logits")
    table = cases.shape_cases(shape, axis, dtype) if shape else {}
    table |= cases.logits_cases(load_logits(logits, axis, dtype), axis) if logits else {}
    table = table or cases.standard_cases()
    names = [name for name in table if any(word in name for word in words or [""])]
    if not names:
        raise ValueError(f"no row names any of {words}. The rows are:\n  " + "\n  ".join(table))

    for path in filter(None, (json, plot)):
        _check_output(path, list(table))
    if plot:
        report.check_can_plot(plot)

    # NumPy and SciPy make NaN of a row of -inf, which no check looks at.
    with threadpool_limits(threads), np.errstate(invalid="ignore", divide="ignore"):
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
