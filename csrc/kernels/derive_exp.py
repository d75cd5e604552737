"""Derive the polynomials of exp.h and amx/weights.h: run this file to print their lines.

exp(r) is approximated by 1 + r * (c1 + c2 * r + ...) on |r| <= ln(2) / 2, so that exp(0) is exactly
1, with the least worst-case relative error. 2^f is approximated on 0 <= f <= 1 likewise.
"""

import math

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]
HALF_WIDTH = math.log(2) / 2 * 1.0001  # rounding in the range reduction overshoots a little
DEGREES = [("float64", 11), ("float32", 5), ("float32", 3)]  # in the order of exp.h


def minimax(basis: Reals, target: Reals) -> tuple[Reals, float]:
    """Lawson's iteration: least squares, reweighted by the error, tends to the minimax fit."""
    weights = np.ones_like(target)
    for _ in range(500):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        error = np.abs(basis @ solution - target)
        weights *= error / (weights @ error)
    return solution.astype(np.float64), float(error.max())


def fit_exp2(degree: int) -> tuple[Reals, float]:
    """Return c0 to c<degree>, and their worst relative error before rounding."""
    f = (1 + np.cos(np.linspace(0, np.pi, 2000))) / 2
    return minimax(f[:, None] ** np.arange(degree + 1) / 2 ** f[:, None], np.ones_like(f))


def fit(degree: int) -> tuple[Reals, float]:
    """Return c1 to c<degree>, and their worst relative error before rounding."""
    nodes = np.cos(np.linspace(0, np.pi, 2000))
    r = HALF_WIDTH * nodes
    powers = np.arange(1, degree + 1)
    # Fitting only what Taylor's polynomial leaves over keeps float64 precise enough for itself.
    leftover = sum(r**n / math.factorial(n) for n in range(degree + 20, degree, -1)) / np.exp(r)
    basis = nodes[:, None] ** powers / np.exp(r)[:, None]

    correction, worst = minimax(basis, leftover)
    taylor = np.array([1 / math.factorial(n) for n in powers])
    return taylor + correction / HALF_WIDTH**powers, worst


if __name__ == "__main__":
    fits = [(dtype, *fit(degree)) for dtype, degree in DEGREES]
    for dtype, coefficients, worst in fits + [("float32", *fit_exp2(n)) for n in (3, 4, 5)]:
        print(f"/* {dtype}: the fit is within {worst:.1e} */")
        print(", ".join(str(c) for c in coefficients.astype(dtype)))
