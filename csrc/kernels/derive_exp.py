"""Derive the polynomials in exp.h: ``python csrc/kernels/derive_exp.py`` prints their lines.

exp(r) is approximated by 1 + r * (c1 + c2 * r + ...) on |r| <= ln(2) / 2, so that exp(0) is exactly
1, with the least worst-case relative error.
"""

import math

import numpy as np
from numpy.typing import NDArray

HALF_WIDTH = math.log(2) / 2 * 1.0001  # rounding in the range reduction overshoots a little
DEGREES = [("float64", 11), ("float32", 5), ("float32", 3)]  # in the order of exp.h


def fit(degree: int) -> tuple[NDArray[np.float64], float]:
    """Return c1 to c<degree>, and their worst relative error before rounding."""
    nodes = np.cos(np.linspace(0, np.pi, 2000))
    r = HALF_WIDTH * nodes
    powers = np.arange(1, degree + 1)
    # Fitting only what Taylor's polynomial leaves over keeps float64 precise enough for itself.
    leftover = sum(r**n / math.factorial(n) for n in range(degree + 20, degree, -1)) / np.exp(r)
    basis = nodes[:, None] ** powers / np.exp(r)[:, None]

    # Lawson's iteration: least squares, reweighted by the error, tends to the minimax fit.
    weights = np.ones_like(r)
    for _ in range(500):
        root = np.sqrt(weights)
        correction = np.linalg.lstsq(basis * root[:, None], leftover * root, rcond=None)[0]
        error = np.abs(basis @ correction - leftover)
        weights *= error / (weights @ error)

    taylor = np.array([1 / math.factorial(n) for n in powers])
    return taylor + correction / HALF_WIDTH**powers, float(error.max())


if __name__ == "__main__":
    for dtype, degree in DEGREES:
        coefficients, worst = fit(degree)
        print(f"/* {dtype}: the fit is within {worst:.1e} */")
        print(", ".join(str(c) for c in coefficients.astype(dtype)))
