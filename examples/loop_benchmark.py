"""Time whole SmolLM2 loops: the NumPy model with pysoftmax and without, or transformers likewise.

python examples/loop_benchmark.py [--transformers]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from smollm2 import MODEL, SmolLM2

import pysoftmax as ps
from pysoftmax.cli import plain_numpy

STEPS, ROUNDS = 8, 3
NAMES = ("pysoftmax", "baseline")
TOKENS = np.random.default_rng(0).integers(49_152, size=8000).tolist()


def race(job: str, per: int, **contenders: Callable[[], object]) -> None:
    best = dict.fromkeys(contenders, np.inf)
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], (time.perf_counter() - start) / per)
    times = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in best.items())
    print(f"{job}: {times}: {best['baseline'] / best['pysoftmax']:.2f}x", flush=True)


class PlainCache:
    """The baseline's: float32 arrays that are written in place."""

    def __init__(self, model: SmolLM2, capacity: int) -> None:
        self.kv, self.length = np.zeros((2, model.kv_heads, capacity, model.dim), np.float32), 0

    def __len__(self) -> int:
        return self.length

    def rewind(self, n: int) -> None:
        self.length -= n


def plain_attend(caches: list[PlainCache], q: Any, k: Any, v: Any, out: Any, **_: Any) -> Any:
    (cache,) = caches
    cache.length += k.shape[1]
    keys, values = cache.kv[:, :, : cache.length]
    keys[:, -k.shape[1] :], values[:, -k.shape[1] :] = k, v
    return plain_numpy.attention(q, keys, values, out=out)


def numpy_loops() -> None:
    model, rng, sampler = SmolLM2(), np.random.default_rng(0), ps.Sampler(rng=0, top_p=0.95)
    plain = [PlainCache(model, 2000 + STEPS) for _ in model.layers]
    caches: dict[str, Any] = {"pysoftmax": model.new_cache(), "baseline": plain}

    def run(name: str, start: int, tokens: list[int], steps: int) -> None:
        model.attend = ps.attend_batch if name == "pysoftmax" else plain_attend
        for cache in caches[name]:
            cache.rewind(len(cache) - start)
        for _ in range(steps):
            logits = model.logits([tokens], [caches[name]])[0]
            if name == "pysoftmax":
                tokens = [sampler.sample(logits)]
            else:
                tokens = [plain_numpy.draw(*plain_numpy.candidates(logits, top_p=0.95), rng)]

    race("prefill of 2,000", 1, **{n: partial(run, n, 0, TOKENS[:2000], 1) for n in NAMES})
    race("decode step at 2,000", STEPS, **{n: partial(run, n, 2000, [0], STEPS) for n in NAMES})


def transformers_loops() -> None:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    from pysoftmax import hf

    hf.register()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    caches: dict[str, Any] = {}

    def run(name: str, ids: Any, steps: int) -> None:
        """One step is a prefill. More begin with a cache that lacks only the last token."""
        ours = name == "pysoftmax"
        model.set_attn_implementation("pysoftmax" if ours else "sdpa")
        if steps == 1:
            caches[name] = hf.Cache() if ours else DynamicCache()
        (partial(hf.generate, model) if ours else model.generate)(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=caches[name],
            do_sample=True,
            top_p=0.95,
            top_k=0,
            min_new_tokens=steps,
            max_new_tokens=steps,
        )
        caches[name].crop(-steps)

    for rows in (1, 8):
        ids = torch.tensor(TOKENS).reshape(rows, -1)
        size = f"{rows} x {ids.shape[1]:,}"
        race(f"prefill of {size}", 1, **{n: partial(run, n, ids, 1) for n in NAMES})
        race(f"decode step at {size}", STEPS, **{n: partial(run, n, ids, STEPS) for n in NAMES})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time whole SmolLM2 loops.")
    parser.add_argument("--transformers", action="store_true", help="time the plug-in instead")
    transformers_loops() if parser.parse_args().transformers else numpy_loops()
