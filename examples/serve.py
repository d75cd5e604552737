"""Continuous batching of SmolLM2, without the network. Needs the `examples` extra.

All requests share one system prompt's pages. Each step is one pass of the model, over a chunk of a
new prompt and the latest token, with a guess at the next ones, of every other request. A bad
request gets an error for its answer, and the others go on. A request waits until the memory budget
has room for it, and a chat may outlive its window.

python examples/serve.py [--no-speculation] [--chunk N] [--window N] [--megabytes N] [--saved FILE]
"""

import argparse
import json
import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from smollm2 import Array, Cache, SmolLM2

import pysoftmax as ps

SYSTEM = "<|im_start|>system\nYou are a helpful assistant. Answer briefly.<|im_end|>\n"
BEFORE_TURN, END_OF_TURN = "<|im_start|>", "<|im_end|>\n"
AFTER_TURN = END_OF_TURN + BEFORE_TURN + "assistant\n"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "coastal": {"type": "boolean"}},
    "required": ["city", "coastal"],
    "additionalProperties": False,
}
PLANETS = ["Mercury", "Venus", "Mars", "Jupiter"]


@dataclass
class Request:
    text: str
    settings: dict[str, Any]  # a Sampler's, as they came in JSON
    max_tokens: int = 40
    schema: dict[str, Any] | None = None
    chat: str | None = None  # Requests that name the same chat are its turns.


REQUESTS = [
    Request("Repeat twice: the quick brown fox jumps over the lazy dog.", {"temperature": 0}),
    Request("Write a line about the sea.", {"rng": 1, "top_p": 0.9, "top_k": -1, "min_tokens": 12}),
    Request("Name a city in France, as JSON.", {"rng": 2, "temperature": 0.5}, 60, CITY),
    Request("Why is the sky blue?", {"rng": 3, "mirostat_tau": 2, "logit_bias": {"198": -100}}),
    *(Request(f"Tell me about {planet}.", {"rng": 4}, 60, chat="planets") for planet in PLANETS),
]
Reply = tuple[Request, str | Exception]


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, and then the answer
    prompt_length: int
    cache: Cache
    sampler: ps.Sampler
    stop_ids: list[int]
    grammar: Any
    most_bytes: int  # that its cache will add
    draft: list[int] = field(default_factory=list)

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def room(self) -> int:
        return self.request.max_tokens - len(self.answer)

    def look_up_draft(self, most: int) -> list[int]:
        """Guess that what followed the last two tokens before will follow them again."""
        for start in range(len(self.tokens) - 3, -1, -1):
            if self.tokens[start : start + 2] == self.tokens[-2:]:
                return self.tokens[start + 2 : start + 2 + most]
        return []

    def allowed(self) -> Array | None:
        if not self.grammar:
            return None
        bitmask = self.grammar.compute_bitmask()
        if self.grammar.is_error():  # llguidance does not raise
            raise ValueError(f"the schema can't be followed: {self.grammar.get_error()}")
        return np.frombuffer(bitmask, np.int32)

    def advance(self, logits: Array) -> bool:
        """Choose tokens from the last token's logits and the draft's. Return whether it is done."""
        chosen = self.sampler.verify(logits, self.draft, allowed=self.allowed())
        for layer in self.cache:
            layer.rewind(len(logits) - len(chosen))
        for token in chosen[: self.room]:
            if token in self.stop_ids:
                return True
            self.tokens.append(token)
            if self.grammar:
                self.grammar.consume_token(token)
        return self.room == 0


class Server:
    def __init__(
        self,
        model: SmolLM2,
        chunk: int = 16,
        draft_length: int = 4,
        window: int = 128,
        budget: float = 40e6,
        saved: Path | None = None,
    ) -> None:
        self.model, self.chunk, self.draft_length = model, chunk, draft_length
        self.window, self.budget = window, budget
        self.system = model.encode(SYSTEM)
        self.system_cache = self.cache_for_system(saved)
        self.chats: dict[str | None, tuple[list[int], Cache]] = {}
        # It knows no special tokens, so a user who writes <|im_end|> does not end the turn.
        without_markup = json.loads(model.tokenizer_json) | {"added_tokens": []}
        self.text_tokenizer = LLTokenizer(json.dumps(without_markup), eos_token=model.end_token)
        self.running: list[Sequence] = []

    def cache_for_system(self, saved: Path | None) -> Cache:
        """Every request sees the system prompt, also once that has left its window."""
        purpose = self.system, self.window
        if saved and saved.exists():
            with saved.open("rb") as file:  # As with any pickle, it must be a file that you trust.
                saved_for, cache = pickle.load(file)
            if saved_for == purpose:
                return list(cache)
        cache = self.model.new_cache(window=self.window, keep_first=len(self.system))
        self.model.logits([self.system], [cache])
        if saved:
            saved.write_bytes(pickle.dumps((purpose, cache), protocol=5))
        return cache

    def turn(self, text: str) -> list[int]:
        words: list[int] = self.text_tokenizer.tokenize_str("user\n" + text)
        return self.model.encode(BEFORE_TURN) + words + self.model.encode(AFTER_TURN)

    def most_bytes(self, cache: Cache, length: int) -> int:
        """What a fork of the cache adds at most on its way to this length. One layer tries it."""
        trial, most = cache[0].fork(), 0
        token = np.zeros((self.model.kv_heads, 1, self.model.dim), np.float32)
        while len(trial) < length + self.draft_length:
            trial.append(token, token)
            most = max(most, ps.nbytes([trial, cache[0]]) - cache[0].nbytes)
        return most * len(cache)

    def free_bytes(self) -> float:
        idle = [self.system_cache, *(cache for _, cache in self.chats.values())]
        held = ps.nbytes(layer for cache in idle for layer in cache)
        return self.budget - held - sum(sequence.most_bytes for sequence in self.running)

    def admit(self, request: Request) -> bool:
        """Return False if the request has to wait, for memory or for its chat's last turn."""
        if request.chat and any(other.request.chat == request.chat for other in self.running):
            return False
        before, cache = self.chats.get(request.chat, (self.system, self.system_cache))
        tokens = before + self.turn(request.text)
        if type(request.max_tokens) is not int or request.max_tokens < 0:
            raise ValueError(f"max_tokens must be an integer from 0, not {request.max_tokens!r}")
        if len(tokens) + request.max_tokens > self.model.context:
            raise ValueError(f"the prompt and max_tokens exceed {self.model.context} tokens")
        needed = self.most_bytes(cache, len(tokens) + request.max_tokens)
        if needed > self.free_bytes():
            if self.running:
                return False
            raise MemoryError(f"the request needs {needed:,} bytes, which the budget can't give")
        sampler = ps.Sampler(**{"draw": "gumbel", **request.settings})
        sampler.stop_ids = stop_ids = [self.model.end_token, *(sampler.stop_ids or ())]
        sampler.reset(tokens)
        grammar = None
        if request.schema is not None:
            rules = LLMatcher.grammar_from_json_schema(
                json.dumps(request.schema), defaults={"whitespace_flexible": False}
            )
            grammar = LLMatcher(self.model.tokenizer, rules, log_level=0)
        cache = [layer.fork() for layer in cache]
        self.running.append(
            Sequence(request, tokens, len(tokens), cache, sampler, stop_ids, grammar, needed)
        )
        return True

    def remember_turn(self, sequence: Sequence) -> None:
        for layer in sequence.cache:  # It may hold guesses from beyond the answer's end.
            layer.rewind(max(len(layer) - len(sequence.tokens), 0))
        tokens = sequence.tokens + self.model.encode(END_OF_TURN)
        self.chats[sequence.request.chat] = tokens, sequence.cache

    def next_chunk(self, sequence: Sequence) -> list[int]:
        waiting = sequence.tokens[len(sequence.cache[0]) :]
        guesses = len(waiting) == 1 and not sequence.grammar
        sequence.draft = sequence.look_up_draft(self.draft_length) if guesses else []
        return waiting[: self.chunk] + sequence.draft

    def run_model(self) -> dict[Sequence, Array]:
        """Take a chunk of every sequence. Return the logits of those whose prompt is all in."""
        chunks = [self.next_chunk(sequence) for sequence in self.running]
        rows, end = {}, 0
        for sequence, chunk in zip(self.running, chunks, strict=True):
            end += len(chunk)
            if len(sequence.cache[0]) + len(chunk) >= len(sequence.tokens):
                rows[sequence] = range(end - len(sequence.draft) - 1, end)
        wanted = [row for own in rows.values() for row in own]
        logits = self.model.logits(chunks, [sequence.cache for sequence in self.running], wanted)
        ends = np.cumsum([len(own) for own in rows.values()], dtype=int)
        return dict(zip(rows, np.split(logits, ends)[:-1], strict=True))

    def step(self) -> Iterator[Reply]:
        """Run the model once, and reply to the requests that end or fail."""
        for sequence, logits in self.run_model().items():
            answer: str | Exception
            try:
                if not sequence.advance(logits):
                    continue
                answer = "".join(self.model.decode(sequence.answer))
                if sequence.request.chat:
                    self.remember_turn(sequence)
            except Exception as error:
                answer = error
            self.running.remove(sequence)
            yield sequence.request, answer

    def serve(self, requests: list[Request]) -> Iterator[Reply]:
        """At each step, the request that has waited longest may join."""
        waiting = deque(requests)
        while waiting or self.running:
            try:
                if waiting and self.admit(waiting[0]):
                    waiting.popleft()
            except Exception as error:
                yield waiting.popleft(), error
            if self.running:
                yield from self.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a few requests in one batch.")
    parser.add_argument("--no-speculation", action="store_true")
    parser.add_argument("--chunk", type=int, choices=range(1, 513), default=16, metavar="N")
    parser.add_argument(
        "--window", type=int, default=128, help="the tokens that a query looks back"
    )
    parser.add_argument("--megabytes", type=float, default=40, help="the budget for all caches")
    parser.add_argument("--saved", type=Path, help="a file for the system prompt's cache")
    options = parser.parse_args()
    draft_length, budget = 0 if options.no_speculation else 4, options.megabytes * 1e6
    server = Server(SmolLM2(), options.chunk, draft_length, options.window, budget, options.saved)
    for request, answer in server.serve(REQUESTS):
        print(f"> {request.text}\n{'error: ' if isinstance(answer, Exception) else ''}{answer}\n")
