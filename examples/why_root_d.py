"""Plot why attention divides its scores by sqrt(D). Needs matplotlib.

python examples/why_root_d.py [FILE.png]
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import pysoftmax as ps

KEYS, QUERIES = 16, 1000
HEAD_SIZES = [4, 8, 16, 32, 64, 128, 256, 512, 1024]
# The scale is D to this power.
POWERS = {"no scale": 0.0, "1 / sqrt(D)": -0.5, "1 / D": -1.0}


def plot() -> Figure:
    rng = np.random.default_rng(0)
    q = rng.standard_normal((QUERIES, 1, HEAD_SIZES[-1]), np.float32)
    k = rng.standard_normal((QUERIES, KEYS, HEAD_SIZES[-1]), np.float32)
    figure = Figure(figsize=(10, 6), layout="constrained")
    grid = figure.add_gridspec(2)
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    maps, (entropy_axes, slope_axes) = top.subplots(1, 3, sharey=True), bottom.subplots(1, 2)

    for axes, (label, power) in zip(maps, POWERS.items(), strict=True):
        weights = np.array(
            [ps.attention_weights(q[..., :d], k[..., :d], scale=d**power)[:, 0] for d in HEAD_SIZES]
        )
        image = axes.imshow(
            np.sort(weights)[..., ::-1].mean(1), vmin=0, vmax=1, aspect="auto", cmap="magma_r"
        )
        axes.set(title=label, xlabel="keys, by falling weight", xticks=[])
        axes.set_yticks(range(len(HEAD_SIZES)), map(str, HEAD_SIZES))
        with np.errstate(divide="ignore"):
            entropy_axes.plot(HEAD_SIZES, ps.entropy(np.log(weights)).mean(1), "o-", label=label)
        # The slope of a weight against its own score is p (1 - p).
        best = weights.max(-1).astype(np.float64)
        slope_axes.plot(HEAD_SIZES, np.median(best * (1 - best), 1), "o-", label=label)

    maps[0].set_ylabel("head size D")
    top.colorbar(image, ax=maps, label="mean weight")
    entropy_axes.axhline(np.log(KEYS), color="grey", linestyle=":", label="all keys alike")
    entropy_axes.set(title="Entropy of the weights", ylabel="nats")
    slope_axes.set(title="Slope of the largest weight, p (1 - p)", ylabel="median", yscale="log")
    for axes in (entropy_axes, slope_axes):
        axes.set(xscale="log", xlabel="head size D")
        axes.set_xticks(HEAD_SIZES, map(str, HEAD_SIZES))
        axes.minorticks_off()
        axes.legend()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Plot why attention divides by sqrt(D).")
    parser.add_argument("file", nargs="?", default="why_root_d.png")
    plot().savefig(parser.parse_args().file, dpi=90)
