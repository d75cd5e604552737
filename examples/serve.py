"""Continuous batching of SmolLM2, without the network. Needs the `examples` extra.

All requests share one system prompt's pages. Each step is one pass of the model, over a chunk of a
new prompt and the latest token, with a guess at the next ones, of every other request. A bad
request gets an error for its answer, and the others go on.

python examples/serve.py [--no-speculation] [--chunk N]
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from smollm2 import Array, Cache, SmolLM2

import pysoftmax as ps

SYSTEM = "<|im_start|>system\nYou are a helpful assistant. Answer briefly.<|im_end|>\n"
BEFORE_TURN, AFTER_TURN = "<|im_start|>", "<|im_end|>\n<|im_start|>assistant\n"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "coastal": {"type": "boolean"}},
    "required": ["city", "coastal"],
    "additionalProperties": False,
}


@dataclass
class Request:
    text: str
    settings: dict[str, Any]  # a Sampler's, as they came in JSON
    max_tokens: int = 40
    schema: dict[str, Any] | None = None


REQUESTS = [
    Request("Repeat twice: the quick brown fox jumps over the lazy dog.", {"temperature": 0}),
    Request("Write a line about the sea.", {"rng": 1, "top_p": 0.9, "top_k": -1, "min_tokens": 12}),
    Request("Name a city in France, as JSON.", {"rng": 2, "temperature": 0.5}, 60, CITY),
    Request("Why is the sky blue?", {"rng": 3, "mirostat_tau": 2, "logit_bias": {"198": -100}}),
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
    def __init__(self, model: SmolLM2, chunk: int = 16, draft_length: int = 4) -> None:
        self.model, self.chunk, self.draft_length = model, chunk, draft_length
        self.system, self.system_cache = model.encode(SYSTEM), model.new_cache()
        model.logits([self.system], [self.system_cache])
        # It knows no special tokens, so a user who writes <|im_end|> does not end the turn.
        without_markup = json.loads(model.tokenizer_json) | {"added_tokens": []}
        self.text_tokenizer = LLTokenizer(json.dumps(without_markup), eos_token=model.end_token)
        self.running: list[Sequence] = []

    def prompt(self, text: str) -> list[int]:
        turn: list[int] = self.text_tokenizer.tokenize_str("user\n" + text)
        return self.system + self.model.encode(BEFORE_TURN) + turn + self.model.encode(AFTER_TURN)

    def admit(self, request: Request) -> None:
        tokens = self.prompt(request.text)
        if type(request.max_tokens) is not int or request.max_tokens < 0:
            raise ValueError(f"max_tokens must be an integer from 0, not {request.max_tokens!r}")
        if len(tokens) + request.max_tokens > self.model.context:
            raise ValueError(f"the prompt and max_tokens exceed {self.model.context} tokens")
        sampler = ps.Sampler(**{"draw": "gumbel", **request.settings})
        sampler.stop_ids = stop_ids = [self.model.end_token, *(sampler.stop_ids or ())]
        sampler.reset(tokens)
        grammar = None
        if request.schema is not None:
            rules = LLMatcher.grammar_from_json_schema(
                json.dumps(request.schema), defaults={"whitespace_flexible": False}
            )
            grammar = LLMatcher(self.model.tokenizer, rules, log_level=0)
        cache = [layer.fork() for layer in self.system_cache]
        self.running.append(
            Sequence(request, tokens, len(tokens), cache, sampler, stop_ids, grammar)
        )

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
            except Exception as error:
                answer = error
            self.running.remove(sequence)
            yield sequence.request, answer

    def serve(self, requests: list[Request]) -> Iterator[Reply]:
        """One request arrives at each step."""
        for request in requests:
            try:
                self.admit(request)
            except Exception as error:
                yield request, error
            else:
                yield from self.step()
        while self.running:
            yield from self.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a few requests in one batch.")
    parser.add_argument("--no-speculation", action="store_true")
    parser.add_argument("--chunk", type=int, choices=range(1, 513), default=16, metavar="N")
    options = parser.parse_args()
    server = Server(SmolLM2(), options.chunk, 0 if options.no_speculation else 4)
    for request, answer in server.serve(REQUESTS):
        print(f"> {request.text}\n{'error: ' if isinstance(answer, Exception) else ''}{answer}\n")
