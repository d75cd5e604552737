"""Time whole SmolLM2 loops: the NumPy model with pysoftmax and without, or transformers likewise.

python examples/loop_benchmark.py [--transformers]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from smollm2 import MODEL, SmolLM2

import pysoftmax as ps
from pysoftmax.cli import plain_numpy

PREFILL, CONTEXT, STEPS, ROUNDS = 1000, 2000, 16, 5
NAMES = ("pysoftmax", "baseline")
TOKENS = np.random.default_rng(0).integers(49_152, size=CONTEXT).tolist()


def race(job: str, per: int, **contenders: Callable[[], object]) -> None:
    best = dict.fromkeys(contenders, np.inf)
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], (time.perf_counter() - start) / per)
    times = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in best.items())
    print(f"{job}: {times}: {best['baseline'] / best['pysoftmax']:.2f}x", flush=True)


def numpy_loops() -> None:
    model, rng = SmolLM2(capacity=CONTEXT + STEPS), np.random.default_rng(0)
    ours = model.attention, ps.Sampler(rng=0, top_p=0.95).sample

    def run(use_ours: bool, start: int, tokens: list[int], steps: int) -> None:
        model.length, model.attention = start, ours[0] if use_ours else plain_numpy.attention
        for _ in range(steps):
            logits = model.logits(tokens)[0]
            if use_ours:
                tokens = [ours[1](logits)]
            else:
                tokens = [plain_numpy.draw(*plain_numpy.candidates(logits, top_p=0.95), rng)]

    def both(start: int, tokens: list[int], steps: int) -> dict[str, Callable[[], object]]:
        return {name: partial(run, name == "pysoftmax", start, tokens, steps) for name in NAMES}

    race(f"prefill of {PREFILL} tokens", 1, **both(0, TOKENS[:PREFILL], 1))
    run(True, 0, TOKENS, 1)
    race(f"decode step at {CONTEXT} tokens", STEPS, **both(CONTEXT, [0], STEPS))


def transformers_loops() -> None:
    import torch
    from transformers import AutoModelForCausalLM

    import pysoftmax.hf

    pysoftmax.hf.register()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def run(use_ours: bool, length: int, steps: int, cached: bool = False) -> None:
        model.set_attn_implementation("pysoftmax" if use_ours else "sdpa")
        generate = partial(pysoftmax.hf.generate, model) if use_ours else model.generate
        ids = torch.tensor([TOKENS[:length]])
        generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=cache if cached else None,
            do_sample=True,
            top_p=0.95,
            top_k=0,
            min_new_tokens=steps,
            max_new_tokens=steps,
        )
        if cached:
            cache.crop(-steps)

    def both(length: int, steps: int, cached: bool) -> dict[str, Callable[[], object]]:
        return {name: partial(run, name == "pysoftmax", length, steps, cached) for name in NAMES}

    race(f"prefill of {PREFILL} tokens", 1, **both(PREFILL, 1, False))
    with torch.no_grad():
        cache = model(torch.tensor([TOKENS[:-1]]), logits_to_keep=1).past_key_values
    race(f"decode step at {CONTEXT} tokens", STEPS, **both(CONTEXT, STEPS, True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time whole SmolLM2 loops.")
    parser.add_argument("--transformers", action="store_true", help="time the plug-in instead")
    transformers_loops() if parser.parse_args().transformers else numpy_loops()
