"""`pysoftmax demo`: the three jobs, the last on real logits."""

import timeit
from collections.abc import Callable
from importlib import resources

import numpy as np

import pysoftmax as ps
from pysoftmax._types import Array
from pysoftmax.cli import plain_numpy

DRAWS, TEMPERATURE, TOP_P = 20_000, 0.8, 0.95


def next_token_row() -> dict[str, Array]:
    """What make_next_token.py stored."""
    with (resources.files(__package__) / "next_token.npz").open("rb") as file:
        return dict(np.load(file))


def _compare(job: str, ours: Callable[[], object], numpy: Callable[[], object]) -> None:
    our_time, their_time = (min(timeit.repeat(f, number=1, repeat=10)) * 1e6 for f in (ours, numpy))
    print(f"  {job:34} {our_time:9.0f} {their_time:9.0f} {their_time / our_time:7.1f}x")


def run() -> None:
    rng = np.random.default_rng(0)
    probs = ps.softmax(np.array([1001, 1002, 1003], np.float32))
    print(f"softmax([1001, 1002, 1003]) = [{', '.join(f'{p:.4f}' for p in probs)}]")

    print("\nCausal attention: each query weighs the keys up to its own")
    q, k = rng.standard_normal((2, 4, 64), np.float32)
    values = np.array([[10], [20], [30], [40]])
    outputs = ps.attention(q, k, values, causal=True)
    for weights, output in zip(ps.attention_weights(q, k, causal=True), outputs, strict=True):
        print(f"  [{' '.join(f'{w:.2f}' for w in weights)}] . {values.ravel()} = {output[0]:.2f}")

    row = next_token_row()
    logits = row["logits"]
    probs = ps.sampling_probs(logits, temperature=TEMPERATURE, top_p=TOP_P)
    draws = ps.categorical(probs, DRAWS, rng=rng)
    print(f'\nThe next token of "{row["prompt"]}", by {row["model"]}')
    kept = np.count_nonzero(probs)
    print(f"  temperature {TEMPERATURE}, top-p {TOP_P}: {kept} of {len(probs):,} tokens kept")
    print(f"  {'token':16} {'probability':>11}   frequency in {DRAWS:,} draws")
    for token, text in zip(row["ids"][:8], row["texts"].tolist(), strict=False):
        print(f"  {text!r:16} {probs[token]:11.4f}   {np.mean(draws == token):.4f}")

    print(f"\n{f'Microseconds ({ps.get_isa()})':36} {'pysoftmax':>9} {'NumPy':>9}")
    _compare(
        "softmax of those logits", lambda: ps.softmax(logits), lambda: plain_numpy.softmax(logits)
    )
    sampler = ps.Sampler(rng=0, temperature=TEMPERATURE, top_p=TOP_P)
    _compare(
        "one top-p draw from them",
        lambda: sampler.sample(logits),
        lambda: plain_numpy.draw(*plain_numpy.candidates(logits, TEMPERATURE, top_p=TOP_P), rng),
    )
    q, k, v = rng.standard_normal((3, 4, 256, 64), np.float32)
    _compare(
        "causal attention, 4 x 256 x 64",
        lambda: ps.attention(q, k, v, causal=True),
        lambda: plain_numpy.attention(q, k, v),
    )
