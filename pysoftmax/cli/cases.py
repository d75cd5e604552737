"""The table of benchmark cases, for `pysoftmax bench` and for tests/benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import pysoftmax as ps
from pysoftmax._core import lib
from pysoftmax._types import Array
from pysoftmax.cli import peers, plain_numpy
from pysoftmax.cli.demo import next_token_row
from pysoftmax.cli.peers import Call

OURS = "pysoftmax"


@dataclass
class Race:
    contenders: dict[str, Call]
    exact: Array
    # The work that can't be avoided takes as long as `limit_repeats` calls of `limit`.
    limit_name: str
    limit: Call
    limit_repeats: float = 1
    # What to compare with `exact`, for contenders whose own result is random.
    results: dict[str, Call] = field(default_factory=dict)

    def error(self, contender: str) -> float:
        """The largest difference from float64, relative to the largest value."""
        result = np.asarray(self.results.get(contender, self.contenders[contender])())
        finite = np.isfinite(self.exact)
        exact = self.exact[finite]
        difference = result.reshape(self.exact.shape)[finite] - exact
        return float(abs(difference).max() / (abs(exact).max() or 1))


Cases: TypeAlias = dict[str, Callable[[], Race]]


def _normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _buffer_like(x: Array) -> Array:
    """Half a page out of step with x. Some CPUs copy many times slower between pages in step."""
    spare = np.empty(x.nbytes + 4096, np.uint8)
    start = (x.ctypes.data + 2048 - spare.ctypes.data) % 4096
    return spare[start : start + x.nbytes].view(x.dtype).reshape(x.shape)


def _softmax(make_input: Callable[[], Array], name: str = "softmax", axis: int = -1) -> Race:
    x = make_input()
    # A large fresh array costs more in page faults than its softmax does, so it is reused.
    reuse = x.size > 1 << 20 and name != "logsumexp"
    buffer = _buffer_like(x)
    ours = partial(getattr(ps, name), x, axis, **({"out": buffer} if reuse else {}))
    contenders: dict[str, Call] = {OURS: ours, **peers.softmax_family(name, x, axis, reuse)}
    exact = getattr(plain_numpy, name)(x.astype(np.float64), axis)
    if name == "logsumexp":
        return Race(contenders, exact, "one read", x.argmax)
    return Race(contenders, exact, "a copy", partial(np.copyto, buffer, x))


def _attention(
    heads: int,
    kv_heads: int,
    queries: int,
    keys: int,
    dim: int,
    causal: bool = True,
    cache: str = "float32",
) -> Race:
    q, kv = _normal(heads, queries, dim), _normal(2, kv_heads, keys, dim, seed=1).astype(cache)
    ours = partial(ps.attention, q, *kv, causal=causal)
    contenders: dict[str, Call] = {OURS: ours, **peers.attention(q, kv[0], kv[1], causal)}
    k, v = kv.astype(np.float64)
    exact = plain_numpy.attention(q.astype(np.float64), k, v, causal)
    if queries * heads <= 8 * kv_heads:
        words = kv.ravel()[: kv.size // 2 * 2].view(np.float32)
        return Race(contenders, exact, "one read", words.argmax)
    visible = queries * keys - causal * queries * (queries - 1) // 2
    peak = partial(lib.ps_peak_flops, 100_000)
    return Race(contenders, exact, "FMA peak", peak, 4 * heads * visible * dim / peak())


def _sampling(x: Array, **settings: Any) -> Race:
    rng, sampler = np.random.default_rng(0), ps.Sampler(rng=0, **settings)

    def candidates(logits: Array) -> tuple["Array | None", Array]:
        return plain_numpy.candidates(logits, **settings)

    def mass_of_the_best(weights: Array) -> Array:
        """Of the best n tokens, for each n. Rounding at a cut barely moves it."""
        mass = np.cumsum(np.sort(np.pad(weights, (0, len(x) - len(weights))))[::-1], dtype=float)
        shares: Array = mass / mass[-1]
        return shares

    contenders: dict[str, Call] = {
        OURS: partial(sampler.sample, x),
        "NumPy": lambda: plain_numpy.draw(*candidates(x), rng),
    }
    results: dict[str, Call] = {
        OURS: lambda: mass_of_the_best(sampler.probs(x)),
        "NumPy": lambda: mass_of_the_best(candidates(x)[1]),
    }
    exact = mass_of_the_best(candidates(x.astype(np.float64))[1])
    return Race(contenders, exact, "one read", x.argmax, results=results)


def _sampling_cases(row: Array) -> Cases:
    race, name = partial(partial, _sampling, row), f"sample {len(row)}"
    return {
        f"{name} temperature": race(temperature=0.8),
        f"{name} top-k 50": race(temperature=0.8, top_k=50),
        f"{name} top-p 0.95": race(top_p=0.95),
        f"{name} top-p 0.95, hot": race(temperature=1.5, top_p=0.95),
        f"{name} min-p 0.05": race(temperature=0.8, min_p=0.05),
    }


def logits_cases(logits: Array) -> Cases:
    """The softmax family on (rows, V) logits, and sampling on their last row."""
    size = f"{len(logits)} x {logits.shape[1]}"
    names = ("softmax", "log_softmax", "logsumexp")
    family: Cases = {f"{name} {size}": partial(_softmax, lambda: logits, name) for name in names}
    return family | _sampling_cases(logits[-1].astype(np.float32))


def shape_cases(shape: tuple[int, ...]) -> Cases:
    if len(shape) < 5:
        return logits_cases(_normal(*shape).reshape(-1, shape[-1]))
    heads, kv_heads, queries, keys, dim = shape
    if heads % kv_heads or queries > keys:
        raise ValueError("HEADS must be a multiple of KV_HEADS, and QUERIES at most KEYS")
    name = f"attention {heads}/{kv_heads} x {queries} x {keys} x {dim}, causal"
    return {name: partial(_attention, heads, kv_heads, queries, keys, dim)}


def standard_cases() -> Cases:
    row = next_token_row()["logits"]
    softmax, attention = partial(partial, _softmax), partial(partial, _attention)
    return {
        "softmax 1 x 32": softmax(lambda: _normal(1, 32)),
        "softmax 1 x 49152, float64": softmax(lambda: row[None].astype(np.float64)),
        "softmax 1 x 250002": softmax(lambda: np.resize(row, (1, 250_002))),
        "softmax 8192 x 1024": softmax(lambda: _normal(8192, 1024)),
        "softmax 262144 x 10": softmax(lambda: _normal(262_144, 10)),
        "softmax 1024 x 4096, axis 0": softmax(lambda: _normal(1024, 4096), axis=0),
        **logits_cases(row[None]),
        "prefill 12 x 128 x 64, causal": attention(12, 12, 128, 128, 64),
        "prefill 12 x 1024 x 64, causal": attention(12, 12, 1024, 1024, 64),
        "prefill 16/4 x 1024 x 128, causal": attention(16, 4, 1024, 1024, 128),
        "prefill 12 x 512 x 64": attention(12, 12, 512, 512, 64, causal=False),
        "decode 12 x 1024 x 64": attention(12, 12, 1, 1024, 64),
        "decode 9/3 x 512 x 64": attention(9, 3, 1, 512, 64),
        "decode 32/8 x 4096 x 128": attention(32, 8, 1, 4096, 128),
        "decode 32/8 x 4096 x 128, float16": attention(32, 8, 1, 4096, 128, cache="float16"),
    }
