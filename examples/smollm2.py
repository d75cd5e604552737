"""SmolLM2-135M in NumPy and pysoftmax, without torch. Needs the `examples` extra.

python examples/smollm2.py "Once upon a time"
python examples/smollm2.py --perplexity "The quick brown fox jumps over the lazy dog."
"""

import argparse
import codecs
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that the weights are stored in)
import numpy as np
from huggingface_hub import hf_hub_download
from llguidance import LLTokenizer
from numpy.typing import NDArray
from safetensors.numpy import load_file

import pysoftmax as ps

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "output": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate": ["mlp.gate_proj"],
    "up": ["mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
Array = NDArray[Any]
Cache = list[ps.KVCache]  # one sequence's, layer by layer


class SmolLM2:
    """A Llama-style decoder that takes a chunk of tokens from each of several sequences."""

    def __init__(self, source: str = MODEL) -> None:
        def find(name: str) -> Path:
            return (
                Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))
            )

        config = json.loads(find("config.json").read_text())
        stored = load_file(find("model.safetensors"))
        self.end_token, self.epsilon = config["eos_token_id"], config["rms_norm_eps"]
        self.tokenizer_json = find("tokenizer.json").read_text("utf-8")
        self.tokenizer = LLTokenizer(self.tokenizer_json, eos_token=self.end_token)
        self.context = config["max_position_embeddings"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.dim = config["hidden_size"] // self.heads

        def weight(*names: str, prefix: str = "model.") -> Array:
            return np.concatenate([stored[f"{prefix}{n}.weight"] for n in names]).astype(np.float32)

        self.embedding, self.final_norm = weight("embed_tokens"), weight("norm")
        self.layers = [
            {key: weight(*names, prefix=f"model.layers.{i}.") for key, names in PARTS.items()}
            for i in range(config["num_hidden_layers"])
        ]
        theta = config.get("rope_parameters", config)["rope_theta"]
        self.frequencies = theta ** (-np.arange(0, self.dim, 2) / self.dim)
        self.attend: Callable[..., Array] = ps.attend_batch

    def encode(self, text: str) -> list[int]:
        """Markup such as <|im_end|> becomes its special token."""
        return list(self.tokenizer.tokenize_str(text, parse_special=True))

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Give the text as the tokens come. One character may span several of them."""
        ordinary = (token for token in tokens if not self.tokenizer.is_special_token(token))
        pieces = (self.tokenizer.decode_bytes([token]) for token in ordinary)
        return codecs.iterdecode(pieces, "utf-8", "replace")

    def new_cache(self, **options: Any) -> Cache:
        return [ps.KVCache(**options) for _ in self.layers]

    def normalise(self, x: Array, gain: Array) -> Array:
        mean_square = np.einsum("ij,ij->i", x, x)[:, None] / x.shape[1]
        result: Array = x * (mean_square + self.epsilon) ** -0.5
        result *= gain
        return result

    def feed_forward(self, x: Array, layer: dict[str, Array]) -> Array:
        half_gate = (x / 2) @ layer["gate"].T
        hidden = np.tanh(half_gate)  # silu(g) = g / 2 * (1 + tanh(g / 2))
        hidden += 1
        hidden *= half_gate
        hidden *= x @ layer["up"].T
        result: Array = hidden @ layer["down"].T
        return result

    def logits(self, chunks: Sequence[list[int]], caches: Sequence[Cache], rows: Any = -1) -> Array:
        """Add each chunk to its cache, and predict what follows those rows of all the tokens."""
        lengths, x = [len(chunk) for chunk in chunks], self.embedding[np.concatenate(chunks)]
        positions = [len(c[0]) + i for c, n in zip(caches, lengths, strict=True) for i in range(n)]
        angles = np.outer(positions, self.frequencies)[:, None, None]
        cos, sin = (a.astype(np.float32) for a in (np.cos(angles), np.sin(angles) * [[-1], [1]]))
        first_v, mixed = self.heads + self.kv_heads, np.empty_like(x)
        for layer, *own in zip(self.layers, *caches, strict=True):
            qkv = self.normalise(x, layer["attention_norm"]) @ layer["qkv"].T
            qkv, out = qkv.reshape(len(x), -1, self.dim), mixed.reshape(len(x), -1, self.dim)
            halves = qkv[:, :first_v].reshape(len(x), first_v, 2, -1)
            halves[...] = halves * cos + halves[:, :, ::-1] * sin
            heads = qkv.swapaxes(0, 1)  # pysoftmax uses such strided views in place
            q, k, v = heads[: self.heads], heads[self.heads : first_v], heads[first_v:]
            self.attend(own, q, k, v, q_lengths=lengths, out=out.swapaxes(0, 1))
            x += mixed @ layer["output"].T
            x += self.feed_forward(self.normalise(x, layer["mlp_norm"]), layer)
        return np.asarray(
            self.normalise(np.atleast_2d(x[rows]), self.final_norm) @ self.embedding.T
        )

    def generate(self, prompt: list[int], sampler: ps.Sampler, limit: int) -> Iterator[int]:
        cache, tokens = self.new_cache(), prompt
        sampler.reset(prompt)
        for _ in range(limit):
            tokens = [sampler.sample(self.logits([tokens], [cache]))]
            if tokens == [self.end_token]:
                return
            yield tokens[0]

    def perplexity(self, tokens: list[int]) -> float:
        logits = self.logits([tokens[:-1]], [self.new_cache()], slice(None))
        return float(np.exp(-ps.token_logprobs(logits, tokens[1:]).mean()))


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
        model = SmolLM2(arguments.model)
        tokens = model.encode(arguments.text)
        if len(tokens) < 1 + arguments.perplexity:
            raise ValueError("the text is too short")
        if arguments.perplexity:
            print(f"perplexity {model.perplexity(tokens):.2f} over {len(tokens) - 1} tokens")
            return
        print(arguments.text, end="")
        for text in model.decode(model.generate(tokens, sampler, arguments.tokens)):
            print(text, end="", flush=True)
        print()
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
