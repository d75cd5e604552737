"""Continuous batching of SmolLM2, without the network. Needs the `examples` extra.

All requests share one system prompt's pages. Each step is one pass of the model, over a chunk of a
new prompt and the latest token, with a guess at the next ones, of every other request.

python examples/serve.py [--no-speculation] [--chunk N]
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import llguidance
import numpy as np
from smollm2 import Array, Cache, SmolLM2

import pysoftmax as ps

SYSTEM = "<|im_start|>system\nYou are a helpful assistant. Answer briefly.<|im_end|>\n"
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "coastal": {"type": "boolean"}},
    "required": ["city", "coastal"],
    "additionalProperties": False,
}


@dataclass
class Request:
    text: str
    settings: dict[str, Any]  # as they came in JSON
    max_tokens: int = 40
    schema: dict[str, Any] | None = None


REQUESTS = [
    Request("Repeat twice: the quick brown fox jumps over the lazy dog.", {"temperature": 0}),
    Request("Write a line about the sea.", {"rng": 1, "top_p": 0.9, "top_k": -1, "min_tokens": 12}),
    Request("Name a city in France, as JSON.", {"rng": 2, "temperature": 0.5}, 60, CITY),
    Request("Why is the sky blue?", {"rng": 3, "mirostat_tau": 2, "logit_bias": {"198": -100}}),
]


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, and then the answer
    prompt_length: int
    cache: Cache
    sampler: ps.Sampler
    grammar: Any
    draft: list[int] = field(default_factory=list)

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def look_up_draft(self, most: int) -> list[int]:
        """Guess that what followed the last two tokens before will follow them again."""
        for start in range(len(self.tokens) - 3, -1, -1):
            if self.tokens[start : start + 2] == self.tokens[-2:]:
                return self.tokens[start + 2 : start + 2 + most]
        return []

    def allowed(self) -> Array | None:
        return np.frombuffer(self.grammar.compute_bitmask(), np.int32) if self.grammar else None


class Server:
    def __init__(self, model: SmolLM2, chunk: int = 16, draft_length: int = 4) -> None:
        self.model, self.chunk, self.draft_length = model, chunk, draft_length
        self.system, self.system_cache = model.tokenizer.encode(SYSTEM).ids, model.new_cache()
        model.logits([self.system], [self.system_cache])
        self.vocabulary = llguidance.LLTokenizer(
            model.tokenizer.to_str(), eos_token=model.end_token
        )
        self.running: list[Sequence] = []

    def admit(self, request: Request) -> None:
        tokens = self.system + self.model.tokenizer.encode(TURN.format(request.text)).ids
        sampler = ps.Sampler(draw="gumbel", stop_ids=[self.model.end_token], **request.settings)
        sampler.reset(tokens)
        grammar = None
        if request.schema:
            schema = json.dumps(request.schema | {"x-guidance": {"whitespace_flexible": False}})
            grammar = llguidance.LLMatcher(
                self.vocabulary, llguidance.grammar_from("json_schema", schema)
            )
        cache = [layer.fork() for layer in self.system_cache]
        self.running.append(Sequence(request, tokens, len(tokens), cache, sampler, grammar))

    def next_chunk(self, sequence: Sequence) -> list[int]:
        waiting = sequence.tokens[len(sequence.cache[0]) :]
        guesses = len(waiting) == 1 and not sequence.grammar
        sequence.draft = sequence.look_up_draft(self.draft_length) if guesses else []
        return waiting[: self.chunk] + sequence.draft

    def advance(self, sequence: Sequence, logits: Array) -> bool:
        """Choose tokens from the last token's logits and the draft's. Return whether it is done."""
        chosen = sequence.sampler.verify(logits, sequence.draft, allowed=sequence.allowed())
        for layer in sequence.cache:
            layer.rewind(len(logits) - len(chosen))
        for token in chosen:
            if token == self.model.end_token:
                return True
            sequence.tokens.append(token)
            if sequence.grammar:
                sequence.grammar.consume_token(token)
            if len(sequence.answer) == sequence.request.max_tokens:
                return True
        return False

    def step(self) -> Iterator[Sequence]:
        """Run the model once, and give the sequences that end."""
        batch = list(self.running)
        chunks = [self.next_chunk(sequence) for sequence in batch]
        rows = {
            sequence: range(end - len(sequence.draft) - 1, end)
            for sequence, chunk, end in zip(
                batch, chunks, np.cumsum(list(map(len, chunks))), strict=True
            )
            if len(sequence.cache[0]) + len(chunk)
            >= len(sequence.tokens)  # else still in its prompt
        }
        wanted = [row for own in rows.values() for row in own]
        logits = self.model.logits(chunks, [sequence.cache for sequence in batch], wanted)
        for sequence, own in rows.items():
            if self.advance(sequence, logits[: len(own)]):
                self.running.remove(sequence)
                yield sequence
            logits = logits[len(own) :]

    def serve(self, requests: list[Request]) -> Iterator[tuple[Request, str]]:
        """One request arrives at each step."""
        waiting = list(requests)
        while waiting or self.running:
            if waiting:
                self.admit(waiting.pop(0))
            for sequence in self.step():
                yield sequence.request, self.model.tokenizer.decode(sequence.answer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a few requests in one batch.")
    parser.add_argument("--no-speculation", action="store_true")
    parser.add_argument("--chunk", type=int, choices=range(1, 513), default=16, metavar="N")
    options = parser.parse_args()
    server = Server(SmolLM2(), options.chunk, 0 if options.no_speculation else 4)
    for request, answer in server.serve(REQUESTS):
        print(f"> {request.text}\n{answer}\n")
