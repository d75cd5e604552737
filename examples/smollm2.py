"""SmolLM2-135M in NumPy and pysoftmax, without torch. Needs the `examples` extra.

python examples/smollm2.py "Once upon a time"
python examples/smollm2.py --perplexity "The quick brown fox jumps over the lazy dog."
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that the weights are stored in)
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import pysoftmax as ps

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Array = NDArray[Any]


class SmolLM2:
    """A Llama-style decoder for one sequence, with room for `capacity` tokens."""

    def __init__(self, source: str = MODEL, capacity: int = 2048) -> None:
        def find(name: str) -> Path:
            return (
                Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))
            )

        config = json.loads(find("config.json").read_text())
        stored = load_file(find("model.safetensors"))
        self.tokenizer = Tokenizer.from_file(str(find("tokenizer.json")))
        self.end_token, self.epsilon = config["eos_token_id"], config["rms_norm_eps"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.dim = config["hidden_size"] // self.heads

        def weight(*names: str, prefix: str = "model.") -> Array:
            return np.concatenate([stored[f"{prefix}{n}.weight"] for n in names]).astype(np.float32)

        self.embedding, self.final_norm = weight("embed_tokens"), weight("norm")
        self.layers = []
        for i in range(config["num_hidden_layers"]):
            own = partial(weight, prefix=f"model.layers.{i}.")
            self.layers.append(
                {
                    "attention_norm": own("input_layernorm"),
                    "qkv": own("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                    "output": own("self_attn.o_proj"),
                    "mlp_norm": own("post_attention_layernorm"),
                    "gate": own("mlp.gate_proj"),
                    "up": own("mlp.up_proj"),
                    "down": own("mlp.down_proj"),
                }
            )

        theta = config.get("rope_parameters", config)["rope_theta"]
        angles = np.outer(np.arange(capacity), theta ** (-np.arange(0, self.dim, 2) / self.dim))
        self.cos = np.hstack([np.cos(angles), np.cos(angles)]).astype(np.float32)[:, None]
        self.sin = np.hstack([-np.sin(angles), np.sin(angles)]).astype(np.float32)[:, None]
        self.cache = np.zeros((len(self.layers), 2, self.kv_heads, capacity, self.dim), np.float32)
        self.length = 0
        self.attention: Callable[..., Array] = partial(ps.attention, causal=True)

    def normalise(self, x: Array, gain: Array) -> Array:
        mean_square = np.einsum("ij,ij->i", x, x)[:, None] / x.shape[1]
        result: Array = x * (mean_square + self.epsilon) ** -0.5
        result *= gain
        return result

    def attend(self, x: Array, layer: dict[str, Array], cache: Array) -> Array:
        new = slice(self.length, self.length + len(x))
        qkv = (x @ layer["qkv"].T).reshape(len(x), -1, self.dim)
        qk = qkv[:, : self.heads + self.kv_heads]
        turned = np.roll(qk, self.dim // 2, -1) * self.sin[new]
        qk *= self.cos[new]
        qk += turned
        by_head = qkv.swapaxes(0, 1)
        cache[:, :, new] = by_head[self.heads :].reshape(2, self.kv_heads, len(x), self.dim)
        keys, values = cache[:, :, : new.stop]
        mixed = np.empty((len(x), self.heads, self.dim), np.float32)
        # All four are strided views, which pysoftmax uses in place.
        self.attention(by_head[: self.heads], keys, values, out=mixed.swapaxes(0, 1))
        result: Array = mixed.reshape(len(x), -1) @ layer["output"].T
        return result

    def feed_forward(self, x: Array, layer: dict[str, Array]) -> Array:
        half_gate = (x / 2) @ layer["gate"].T
        hidden = np.tanh(half_gate)  # silu(g) = g / 2 * (1 + tanh(g / 2))
        hidden += 1
        hidden *= half_gate
        hidden *= x @ layer["up"].T
        result: Array = hidden @ layer["down"].T
        return result

    def logits(self, tokens: Sequence[int], last_only: bool = True) -> Array:
        """Add tokens to the cache, and predict what follows the last one, or each."""
        if not 0 < len(tokens) <= (room := len(self.cos) - self.length):
            raise ValueError(f"need from 1 to {room} tokens, but got {len(tokens)}")
        x = self.embedding[list(tokens)]
        for layer, cache in zip(self.layers, self.cache, strict=True):
            x += self.attend(self.normalise(x, layer["attention_norm"]), layer, cache)
            x += self.feed_forward(self.normalise(x, layer["mlp_norm"]), layer)
        self.length += len(tokens)
        result: Array = (
            self.normalise(x[-1:] if last_only else x, self.final_norm) @ self.embedding.T
        )
        return result

    def generate(self, prompt: Sequence[int], sampler: ps.Sampler, limit: int) -> Iterator[int]:
        self.length, tokens = 0, prompt
        sampler.reset(prompt)
        for _ in range(limit):
            tokens = [sampler.sample(self.logits(tokens))]
            if tokens == [self.end_token]:
                return
            yield tokens[0]

    def perplexity(self, tokens: Sequence[int]) -> float:
        if len(tokens) < 2:
            raise ValueError("perplexity needs a text of at least two tokens")
        self.length = 0
        logprobs = ps.token_logprobs(self.logits(tokens[:-1], last_only=False), tokens[1:])
        return float(np.exp(-logprobs.mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text, or score it, with SmolLM2.")
    parser.add_argument("text")
    parser.add_argument(
        "--model", default=MODEL, help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument("--perplexity", action="store_true", help="score the text instead")
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy")
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()

    try:
        sampler = ps.Sampler(rng=arguments.seed, temperature=arguments.temperature, top_p=0.95)
        model = SmolLM2(arguments.model, len(arguments.text.encode()) + arguments.tokens)
        tokens = model.tokenizer.encode(arguments.text).ids
        if arguments.perplexity:
            print(f"perplexity {model.perplexity(tokens):.2f} over {len(tokens) - 1} tokens")
            return
        print(arguments.text, end="")
        stream = DecodeStream(skip_special_tokens=True)
        for token in model.generate(tokens, sampler, arguments.tokens):
            print(stream.step(model.tokenizer, token) or "", end="", flush=True)
        print()
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
