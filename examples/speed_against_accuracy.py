"""Draw attention's speed against its error, for each of our types and the peers'. Needs matplotlib.

pysoftmax bench --json times.json
python examples/speed_against_accuracy.py times.json chart.png
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

# Each panel's title, and the names of the benchmark's rows that it shows.
PANELS = {
    "prefill into a cache, 32/8 x 1024 x 128": r"KVCache (\w+) prefill 32/8",
    "decode from a cache, 32/8 x 4096 x 128": r"KVCache (\w+) decode 32/8",
    "plain arrays, 12 x 512 x 64": r"(?:precision (\w+)|prefill) 12 x 512 x 64",
}


def points(rows: list[dict[str, Any]], pattern: str) -> dict[str, tuple[float, float]]:
    """Each contender's error and its time in ms."""
    found = {}
    for row in rows:
        if match := re.match(pattern, row["name"]):
            for name, seconds in row["seconds"].items():
                label = f"pysoftmax {match[1] or 'float32'}" if name == "pysoftmax" else name
                found[label] = row["errors"][name], seconds * 1e3
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw attention's speed against its error.")
    parser.add_argument("times", type=Path, help="what pysoftmax bench --json wrote")
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    report = json.loads(options.times.read_text())

    figure = Figure(figsize=(14, 4.8), layout="constrained")
    figure.suptitle(
        f"Ours are red; the lower left is best ({report['isa']}, {report['threads']} thread)"
    )
    for axes, (title, pattern) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
        for label, (error, time) in points(report["rows"], pattern).items():
            colour = "tab:red" if label.startswith("pysoftmax") else "dimgrey"
            axes.plot(error, time, "o", color=colour)
            axes.annotate(
                label.removeprefix("pysoftmax "),
                (error, time),
                (5, 2),
                textcoords="offset points",
                size=8,
                rotation=20,
                color=colour,
            )
        axes.set(title=title, xlabel="largest error, relative to the largest value", ylabel="ms")
        axes.set(xscale="log", yscale="log", xlim=(5e-8, 1))
        axes.margins(y=0.12)
        lowest, highest = axes.get_ylim()
        axes.set_ylim(top=max(highest, 4 * lowest))  # so that small gaps look small
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (f"{x:e}"[0] in "235"))
    figure.savefig(options.chart, dpi=100)


if __name__ == "__main__":
    main()
