"""The table of benchmark cases, for `pysoftmax bench` and for tests/benchmarks."""

import string
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import pysoftmax as ps
from pysoftmax._core import lib
from pysoftmax._types import Array
from pysoftmax.cli import peers, plain_numpy
from pysoftmax.cli.demo import next_token_row
from pysoftmax.cli.race import OURS, Call, Contender, Entries, Race, by_own_result, in_turn

# Each precision, and the products of bfloat16 parts that it takes for two numbers on AMX.
PRECISIONS = {"float32": 6, "int16": 3, "int8": 3, "bfloat16": 1}
CACHE_TYPES = (*PRECISIONS, "float16")
NARROW_PRECISIONS = tuple(PRECISIONS)[1:]  # which no array of NumPy's has
NARROW_TOLERANCE = 0.05  # for the 8-bit types, ours and the peers'
Cases: TypeAlias = dict[str, Callable[[], Race]]


def _normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _buffer_like(x: Array) -> Array:
    """Half a page out of step with x. Some CPUs copy many times slower between pages in step."""
    spare = np.empty(x.nbytes + 4096, np.uint8)
    start = (x.ctypes.data + 2048 - spare.ctypes.data) % 4096
    return np.ndarray(x.shape, x.dtype, spare, start, order="F" if x.flags.fnc else "C")


def _softmax(make_input: Callable[[], Array], name: str = "softmax", axis: int = -1) -> Race:
    x = make_input()
    # A large fresh array costs more in page faults than its softmax does, so it is reused.
    reuse = x.size > 1 << 20 and name != "logsumexp"
    buffer = _buffer_like(x)
    ours = partial(getattr(ps, name), x, axis, **({"out": buffer} if reuse else {}))
    entries: Entries = {OURS: partial(by_own_result, ours)}
    entries |= peers.softmax_family(name, x, axis, reuse)
    exact = getattr(plain_numpy, name)(x.astype(np.float64), axis)
    if name == "logsumexp":
        return Race(entries, exact, "one read", x.ravel("K").argmax)
    return Race(entries, exact, "a copy", partial(np.copyto, buffer, x))


def _entropy(name: str, *shape: int) -> Race:
    """`entropy` of some logits, or their `kl_divergence` from others."""
    arrays = [_normal(*shape, seed=seed) for seed in range(1 if name == "entropy" else 2)]
    entries: Entries = {OURS: partial(by_own_result, partial(getattr(ps, name), *arrays))}
    exact = getattr(plain_numpy, name)(*(x.astype(np.float64) for x in arrays))
    return Race(entries | peers.entropies(name, arrays), exact, "one read", np.stack(arrays).argmax)


def _categorical(n: int, size: int, replace: bool) -> Race:
    weights, rng = np.exp(_normal(n).astype(np.float64)), np.random.default_rng(0)
    weights /= weights.sum()

    def by_mean_weight(draw: Call) -> Contender:
        return Contender(draw, np.atleast_1d(np.log(weights[draw()]).mean()))

    draws: dict[str, Call] = {
        OURS: partial(ps.categorical, weights, size, replace=replace, rng=rng),
        "NumPy": partial(rng.choice, n, size, replace, weights),
    }
    if not replace:
        draws["NumPy, by sorted keys"] = lambda: np.argsort(rng.exponential(size=n) / weights)[
            :size
        ]
    entries: Entries = {name: partial(by_mean_weight, draw) for name, draw in draws.items()}
    return Race(entries, entries["NumPy"]().result, "one read", weights.argmax, tolerance=0.01)


def _cache_layers(kv_heads: int, queries: int, keys: int, dim: int) -> int:
    """A model's decode step reads more than the CPU's caches hold, so this one does too."""
    return 1 if queries > 16 else min(-(-(64 << 20) // (2 * kv_heads * keys * dim)), 256)


def _cache(heads: int, kv_heads: int, queries: int, keys: int, dim: int, dtype: Any) -> Race:
    q, (k, v) = _normal(heads, queries, dim), _normal(2, kv_heads, keys, dim, seed=1)
    layers, new = _cache_layers(kv_heads, queries, keys, dim), (k[:, -queries:], v[:, -queries:])

    def our_layer() -> Contender:
        cache = ps.KVCache(dtype)
        cache.append(k[:, :-queries], v[:, :-queries])

        def step() -> Array:
            output = cache.attend(q, *new)
            cache.rewind(queries)
            return output

        return by_own_result(step)

    def array_library(name: str) -> Contender:
        return in_turn(
            [peers.attention(q, k.copy(), v.copy(), True, True)[name]() for _ in range(layers)]
        )

    entries: Entries = {OURS: lambda: in_turn([our_layer() for _ in range(layers)])}
    entries |= peers.cache_engines(q, k, v, dtype, layers)
    exact = plain_numpy.attention(q.astype(float), k.astype(float), v.astype(float))
    bits = int(dtype.lstrip(string.ascii_lowercase))
    words = np.ones(2 * layers * k.size * bits // 32, np.float32)
    race = Race(entries, exact, "one read", words.argmax, tolerance=NARROW_TOLERANCE, layers=layers)
    for name in peers.attention(q, k, v, True):
        race.stand_ins[f"{name} float32"] = partial(array_library, name)
    if "float" in dtype and bits == 16 and "PyTorch float32" in race.stand_ins:
        entries["PyTorch bfloat16"] = partial(array_library, "PyTorch bfloat16")
    if queries > 16:
        # An integer cache never runs on AMX. A 16-bit one meets float32 queries at its precision.
        products = 0 if "int" in dtype else PRECISIONS.get(dtype, PRECISIONS["int16"])
        race.limit_name, race.limit, race.limit_repeats = _peak(q, keys, True, products)
    return race


def _peak(q: Array, keys: int, causal: bool, amx_products: int) -> tuple[str, Call, float]:
    """The name of the limit, a call that runs at it, and how many such calls the work takes."""
    heads, queries, dim = q.shape
    operations = 4 * heads * (queries * keys - causal * queries * (queries - 1) // 2) * dim
    on_tiles = partial(lib.ps_peak_amx_flops, 10_000)
    if amx_products and (on_tiles_once := on_tiles()):
        return "AMX peak", on_tiles, amx_products * operations / on_tiles_once
    peak = partial(lib.ps_peak_flops, 100_000)
    return "FMA peak", peak, operations / peak()


def _attention(
    heads: int,
    kv_heads: int,
    queries: int,
    keys: int,
    dim: int,
    causal: bool = True,
    cache: str = "float32",
    precision: Any = "float32",
) -> Race:
    q, kv = _normal(heads, queries, dim), _normal(2, kv_heads, keys, dim, seed=1).astype(cache)
    ours = partial(ps.attention, q, *kv, causal=causal, precision=precision)
    entries: Entries = {OURS: partial(by_own_result, ours)}
    entries |= peers.attention(q, kv[0], kv[1], causal, narrow=precision != "float32")
    k, v = kv.astype(np.float64)
    exact = plain_numpy.attention(q.astype(np.float64), k, v, causal)
    tolerance = Race.tolerance if precision == "float32" else NARROW_TOLERANCE
    if queries * heads <= 8 * kv_heads:
        words = kv.ravel()[: kv.size // 2 * 2].view(np.float32)
        return Race(entries, exact, "one read", words.argmax, tolerance=tolerance)
    return Race(entries, exact, *_peak(q, keys, causal, PRECISIONS[precision]), tolerance=tolerance)


def _at_least_float32(x: Array) -> Array:
    return x.astype(np.promote_types(x.dtype, np.float32), copy=False)


def _batch_sampling(x: Array, **settings: Any) -> Race:
    rng = np.random.default_rng(0)

    def weights(logits: Array) -> Array:
        return plain_numpy.batch_weights(_at_least_float32(logits), **settings)

    def mean_of_the_best(weights: Array) -> Array:
        """The mean probability of a row's likeliest token. A tie at a cut barely moves it."""
        return np.atleast_1d((weights.max(-1) / weights.sum(-1, np.float64)).mean())

    entries: Entries = {
        OURS: lambda: Contender(
            partial(ps.sample, x, rng=rng, **settings),
            mean_of_the_best(ps.sampling_probs(x, **settings)),
        ),
        "NumPy": lambda: Contender(
            lambda: plain_numpy.batch_draw(weights(x), rng), mean_of_the_best(weights(x))
        ),
    }
    exact = mean_of_the_best(weights(x.astype(np.float64)))
    return Race(entries, exact, "one read", x.ravel("K").argmax, tolerance=0.1)


def _sampling(x: Array, **settings: Any) -> Race:
    rng, sampler = np.random.default_rng(0), ps.Sampler(rng=0, **settings)

    def candidates(logits: Array) -> tuple["Array | None", Array]:
        return plain_numpy.candidates(_at_least_float32(logits), **settings)

    def mass_of_the_best(weights: Array) -> Array:
        """Of the best n tokens, for each n. Rounding at a cut barely moves it."""
        mass = np.cumsum(np.sort(np.pad(weights, (0, len(x) - len(weights))))[::-1], dtype=float)
        shares: Array = mass / mass[-1]
        return shares

    def by_mass(entry: Callable[[], Contender]) -> Contender:
        call, weights = entry()
        return Contender(call, mass_of_the_best(weights))

    by_weights: Entries = {
        OURS: lambda: Contender(partial(sampler.sample, x), sampler.probs(x)),
        "NumPy": lambda: Contender(lambda: plain_numpy.draw(*candidates(x), rng), candidates(x)[1]),
        **peers.sampling_engines(x, **settings),
    }
    entries: Entries = {name: partial(by_mass, entry) for name, entry in by_weights.items()}
    exact = mass_of_the_best(candidates(x.astype(np.float64))[1])
    return Race(entries, exact, "one read", x.argmax)


def _sampling_cases(rows: Array, label: str) -> Cases:
    """One row is a `Sampler`'s step, and more are one call of `sample`."""
    race, name = partial(partial, _batch_sampling, rows), f"sample {label}"
    if rows.size == rows.shape[-1]:
        race, name = (
            partial(partial, _sampling, rows.reshape(-1)),
            f"sample {label.removeprefix('1 x ')}",
        )
    return {
        f"{name} temperature": race(temperature=0.8),
        f"{name} top-k 50": race(temperature=0.8, top_k=50),
        f"{name} top-p 0.95": race(top_p=0.95),
        f"{name} top-p 0.95, hot": race(temperature=1.5, top_p=0.95),
        f"{name} min-p 0.05": race(temperature=0.8, min_p=0.05),
    }


def logits_cases(x: Array, axis: int = -1) -> Cases:
    """The softmax family and sampling, on the array as it is."""
    rows = np.moveaxis(x, axis, -1)
    notes = {
        str(x.dtype): x.dtype != np.float32,
        "Fortran order": x.flags.fnc,
        f"axis {axis}": axis % x.ndim != x.ndim - 1,
    }
    label = ", ".join([" x ".join(map(str, x.shape)), *(note for note in notes if notes[note])])
    names = ("softmax", "log_softmax", "logsumexp")
    family: Cases = {f"{name} {label}": partial(_softmax, lambda: x, name, axis) for name in names}
    masked = np.isneginf(rows).all(-1)  # Such a row has a softmax, but no token to draw.
    if masked.all():
        return family
    if masked.any():
        rows, label = rows[~masked], f"{label}, without {masked.sum()} row(s) of -inf,"
    return family | _sampling_cases(rows, label)


def _cache_cases(stage: str, shape: tuple[int, ...], *dtypes: str) -> Cases:
    heads, kv_heads, queries, keys, dim = shape
    layers = _cache_layers(*shape[1:])
    size = f"{heads}/{kv_heads} x {queries} x {keys} x {dim}" + f", {layers} layers" * (layers > 1)
    return {
        f"KVCache {t} {stage}{size}": partial(_cache, heads, kv_heads, queries, keys, dim, t)
        for t in dtypes
    }


def shape_cases(shape: tuple[int, ...], axis: int, dtype: str | None) -> Cases:
    if len(shape) < 5:
        if dtype in NARROW_PRECISIONS:
            raise ValueError(f"{dtype} is a type of KVCache, so it needs a shape of five sizes")
        return logits_cases(np.atleast_2d(_normal(*shape)).astype(dtype or np.float32), axis)
    heads, kv_heads, queries, keys, dim = shape
    if heads % kv_heads or queries > keys:
        raise ValueError("HEADS must be a multiple of KV_HEADS, and QUERIES at most KEYS")
    if axis != -1:
        raise ValueError("attention has no axis to choose")
    cases = _cache_cases("", shape, dtype) if dtype in CACHE_TYPES else {}
    name = f"attention {heads}/{kv_heads} x {queries} x {keys} x {dim}, causal"
    attention = partial(_attention, heads, kv_heads, queries, keys, dim)
    if dtype in NARROW_PRECISIONS:
        if queries > 16:  # A decode on arrays stays in float32.
            cases[f"{name}, precision {dtype}"] = partial(attention, precision=dtype)
    elif dtype:
        cases[f"{name}, {dtype} K and V"] = partial(attention, cache=dtype)
    else:
        cases[name] = attention
    return cases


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
        "softmax 6000 x 100": softmax(lambda: _normal(6000, 100)),
        **{
            f"{name} {rows} x {n}": partial(_entropy, name, rows, n)
            for name in ("entropy", "kl_divergence")
            for rows, n in ((100_000, 8), (64, 49_152))
        },
        "categorical 100000 of 1000": partial(_categorical, 1000, 100_000, True),
        "categorical 50000 of 100000, no repeats": partial(_categorical, 100_000, 50_000, False),
        **logits_cases(row[None]),
        "sample 49152 top-k 40, top-p 0.95, min-p 0.05": partial(
            _sampling, row, temperature=0.8, top_k=40, top_p=0.95, min_p=0.05
        ),
        "prefill 12 x 128 x 64, causal": attention(12, 12, 128, 128, 64),
        "prefill 12 x 1024 x 64, causal": attention(12, 12, 1024, 1024, 64),
        "prefill 16/4 x 1024 x 128, causal": attention(16, 4, 1024, 1024, 128),
        "prefill 12 x 512 x 64": attention(12, 12, 512, 512, 64, causal=False),
        **{
            f"precision {t} {heads} x {n} x 64": attention(
                heads, heads, n, n, 64, False, precision=t
            )
            for t in NARROW_PRECISIONS
            for heads, n in ((12, 512), (6, 1500))
        },
        "decode 12 x 1024 x 64": attention(12, 12, 1, 1024, 64),
        "decode 9/3 x 512 x 64": attention(9, 3, 1, 512, 64),
        "decode 32/8 x 4096 x 128": attention(32, 8, 1, 4096, 128),
        "decode 32/8 x 4096 x 128, float16": attention(32, 8, 1, 4096, 128, cache="float16"),
        **_cache_cases("prefill ", (32, 8, 1024, 1024, 128), *CACHE_TYPES),
        **_cache_cases("decode ", (32, 8, 1, 4096, 128), *CACHE_TYPES),
        **_cache_cases("decode ", (12, 12, 1, 1024, 64), "int16"),
    }
