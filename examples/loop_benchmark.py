"""Time whole jobs with pysoftmax and without.

python examples/loop_benchmark.py                        # SmolLM2 in NumPy
python examples/loop_benchmark.py MODEL                  # any transformers model, by name or folder
python examples/loop_benchmark.py MODEL --context 8000   # a prefill, and decode steps after it
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from smollm2 import MODEL, SmolLM2

import pysoftmax as ps
from pysoftmax.cli import plain_numpy

STEPS, LEAST_TURNS = 8, 3
NAMES = ("pysoftmax", "baseline")
TOKENS = np.random.default_rng(0).integers(49_152, size=2000).tolist()
Jobs = Iterator[tuple[str, Callable[[Any], object]]]  # a name, and what to do with a model


def race(job: str, run: Callable[[str], object], seconds: float, per: int = 1) -> None:
    """Print a row. The two take turns and medians are shown, since a machine's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in NAMES}
    end, turn = time.perf_counter() + seconds, 0
    while turn < LEAST_TURNS or time.perf_counter() < end:
        for name in NAMES[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            run(name)
            times[name].append((time.perf_counter() - start) * 1e3 / per)
        turn += 1
    ours, theirs = times.values()
    speed_up = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
    medians = " | ".join(f"{statistics.median(each):,.1f} ms" for each in (ours, theirs))
    print(f"| {job} | {medians} | {speed_up:.2f} |", flush=True)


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


def numpy_loops(seconds: float) -> None:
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

    race("prefill of 2,000 tokens", lambda name: run(name, 0, TOKENS, 1), seconds)
    race("a decode step after it", lambda name: run(name, 2000, [0], STEPS), seconds, STEPS)


def random_text(model: Any, lengths: Any) -> dict[str, Any]:
    """A batch of these lengths, padded on the side that the model's users would pad."""
    import torch

    mask = (torch.arange(int(max(lengths))) < torch.as_tensor(lengths)[:, None]).long()
    if model.can_generate() and not model.config.is_encoder_decoder:
        mask = mask.flip(1)
    ids = torch.randint(model.config.get_text_config().vocab_size // 2, mask.shape)
    return {"input_ids": ids, "attention_mask": mask}


def generating(inputs: dict[str, Any], tokens: int, **sampling: float) -> Callable[[Any], Any]:
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": bool(sampling)}
    return lambda model: model.generate(**inputs, **options, **sampling)


def calling(inputs: dict[str, Any]) -> Callable[[Any], Any]:
    return lambda model: model(**inputs)


def text_jobs(model: Any) -> Jobs:
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 512
    if model.can_generate():
        for rows, prompt, new in ((1, 100, 16), (8, 100, 16), (1, 500, 32), (1, 2000, 64)):
            if prompt + new <= longest:
                inputs = random_text(model, [prompt - 5 * row for row in range(rows)])
                yield f"{rows} x {prompt:,} tokens, and {new} new ones", generating(inputs, new)
        for rows in (1, 16):
            inputs = random_text(model, [32] * rows)
            yield f"{rows} x 16 tokens by top-p", generating(inputs, 16, top_p=0.9, top_k=0)
        inputs = random_text(model, [length := min(longest, 1024)])
        yield f"the loss of {length:,} tokens", calling(inputs | {"labels": inputs["input_ids"]})
    else:
        for rows, least, most in ((1, 12, 12), (32, 8, 40), (16, 20, 256)):
            if most <= longest:
                inputs = random_text(model, np.linspace(least, most, rows))
                yield f"{rows} x up to {most} tokens", calling(inputs)


def typical_jobs(model: Any) -> Jobs:
    import torch

    config, takes = model.config, model.main_input_name
    if takes == "input_ids":
        yield from text_jobs(model)
    elif takes == "pixel_values" and isinstance(side := getattr(config, "image_size", 224), int):
        image = torch.randn(1, 3, side, side, dtype=model.dtype)
        yield f"an image of {side} x {side} pixels", calling({takes: image})
    elif takes == "input_values":
        yield "10 s of sound", calling({takes: torch.randn(1, 160_000, dtype=model.dtype)})
    elif config.model_type == "whisper":
        sound = torch.randn(1, config.num_mel_bins, 3000, dtype=model.dtype) / 2
        yield "30 s of sound, and 40 tokens", generating({takes: sound}, 40)
    else:
        raise SystemExit(f"there is no job here for a model that takes {takes}")


def long_context_loops(models: dict[str, Any], context: int, seconds: float) -> None:
    ids, caches = random_text(models["baseline"], [context])["input_ids"], {}

    def prefill(name: str) -> None:
        output = models[name](ids, use_cache=True, logits_to_keep=1)
        caches[name] = {key: value for key, value in output.items() if key != "logits"}

    def decode(name: str) -> None:
        for _ in range(STEPS):
            models[name](ids[:, -1:], **caches[name])

    race(f"prefill of {context:,} tokens", prefill, seconds)
    race("a decode step after it", decode, seconds / 4, STEPS)


def transformers_loops(options: argparse.Namespace) -> None:
    import torch
    import transformers

    from pysoftmax import hf

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    classes = transformers.AutoConfig.from_pretrained(options.model).architectures or [""]
    kind = getattr(transformers, classes[0], transformers.AutoModel)
    stock = kind.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    models = {"pysoftmax": hf.accelerate(ours, options.precision), "baseline": stock}

    def run(job: Callable[[Any], object], name: str) -> None:
        job(models[name])

    if options.context:
        long_context_loops(models, options.context, options.seconds)
    else:
        for title, job in typical_jobs(stock):
            race(title, partial(run, job), options.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole jobs with pysoftmax and without.")
    parser.add_argument("model", nargs="?", help=f"a transformers model, such as {MODEL}")
    parser.add_argument("--precision", choices=["int16", "int8", "float32", "bfloat16"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--context", type=int, help="time a prefill of this length, and a decode")
    parser.add_argument("--seconds", type=float, default=15, help="the least time for each row")
    options = parser.parse_args()
    print("| job | with pysoftmax | without | speed-up |\n| --- | ---: | ---: | ---: |")
    transformers_loops(options) if options.model else numpy_loops(options.seconds)


if __name__ == "__main__":
    main()
