"""Shows the results of `pysoftmax bench`."""

import json
import platform
from pathlib import Path
from typing import TypedDict

from rich import box
from rich.console import Console
from rich.table import Table

import pysoftmax as ps
from pysoftmax.cli.race import OURS


class Row(TypedDict):
    name: str
    seconds: dict[str, float]
    errors: dict[str, float]
    failures: dict[str, str]  # why each of these peers is left out
    fastest_peer: str | None
    ratio: float | None
    limit: str
    share_of_limit: float


def _setup() -> str:
    return f"pysoftmax {ps.__version__}, {ps.get_isa()}, {ps.get_num_threads()} thread(s)"


def _print_failures(rows: list[Row]) -> None:
    reasons: dict[str, list[str]] = {}
    for row in rows:
        for peer, reason in row["failures"].items():
            reasons.setdefault(peer, []).append(reason)
    for peer, own in reasons.items():
        print(f"{peer} is left out of {len(own)} row(s). {own[0]}")


def print_table(rows: list[Row]) -> None:
    table = Table(title=_setup(), box=box.MARKDOWN)
    table.add_column("case")
    for heading in ("time (us)", "fastest peer", "speed-up", "error", "share of limit"):
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(
            row["name"],
            f"{row['seconds'][OURS] * 1e6:,.1f}",
            row["fastest_peer"] or "none",
            f"{row['ratio']:.2f}x" if row["ratio"] else "",
            f"{row['errors'][OURS]:.0e}",
            f"{row['share_of_limit']:.0%} of {row['limit']}",
        )
    console = Console()
    console.width = console.width if console.is_terminal else 150
    console.print(table)
    _print_failures(rows)


def write_json(rows: list[Row], path: str) -> None:
    setup = {"version": ps.__version__, "isa": ps.get_isa(), "threads": ps.get_num_threads()}
    text = json.dumps({**setup, "platform": platform.platform(), "rows": rows}, indent=2)
    if path == "-":
        print(text)
    else:
        Path(path).write_text(text + "\n")


def check_can_plot(path: str) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    formats = FigureCanvasBase.get_supported_filetypes()
    if Path(path).suffix[1:].lower() not in formats:
        raise ValueError(f"can't draw {path}: its suffix must be one of {', '.join(formats)}")


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 999e-6 else f"{seconds * 1e3:.3g} ms"


def plot(rows: list[Row], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.2 + 0.27 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [row["ratio"] or 1 for row in rows]
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    axes.barh([row["name"] for row in rows], [r - 1 for r in ratios], left=1, color=colours)
    for place, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        label = " no peer ran"
        if peer := row["fastest_peer"]:
            ours, theirs = (_duration(row["seconds"][name]) for name in (OURS, peer))
            label = f" {ratio:.2f}x: {ours}, {peer} {theirs}"
        axes.text(max(ratio, 1), place, label, size=8, va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(title=_setup(), xlabel="speed relative to the fastest peer")
    axes.set(xlim=(min(1, *ratios) / 1.2, max(1, *ratios) * 8), ylim=(len(rows) - 0.4, -0.6))
    figure.savefig(path, dpi=110)
