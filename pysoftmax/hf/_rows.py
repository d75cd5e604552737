"""Keeps a `Sampler` in step with each row of the ids that a generation loop shows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

import pysoftmax as ps
from pysoftmax.hf._loop import Loop
from pysoftmax.hf._randomness import Randomness


@dataclass(eq=False)
class _Row:
    sampler: ps.Sampler
    seen: Any = field(default_factory=lambda: np.empty(0, np.int64))
    prompt_length: int = -1  # until it has a sequence
    drawn: int | None = None  # a token that the sampler holds beyond `seen`

    def leads_to(self, ids: Any) -> bool:
        """Whether ids is this sequence one token on, perhaps after a rejected draft."""
        kept = max(len(ids) - 1, self.prompt_length)
        return self.prompt_length >= 0 and (
            kept <= len(self.seen) and np.array_equal(ids[:kept], self.seen[:kept])
        )

    def follow(self, ids: Any) -> None:
        kept = max(len(ids) - 1, self.prompt_length)
        if kept == len(self.seen) < len(ids) and self.drawn == ids[-1]:
            kept += 1
        self.sampler.rewind(len(self.seen) + (self.drawn is not None) - kept)
        self._accept(ids, kept)

    def restart(self, ids: Any, prompt_length: int, real_prompt: Any) -> None:
        self.sampler.reset(real_prompt)
        self.prompt_length = prompt_length
        self._accept(ids, prompt_length)

    def _accept(self, ids: Any, first: int) -> None:
        for token in ids[first:].tolist():
            self.sampler.accept(token)
        self.seen, self.drawn = ids, None


class Rows:
    def __init__(self, settings: dict[str, Any], randomness: Randomness) -> None:
        self._settings, self.randomness = settings, randomness
        self._rows: list[_Row] = []  # those of the last call come first

    def _new_row(self) -> _Row:
        rng = self.randomness.rng_for_row(len(self._rows))
        return _Row(ps.Sampler(**self._settings | {"rng": rng}))

    def _default_to_end_ids(self, loop: Loop | None) -> None:
        """`min_tokens` without `stop_ids` holds back the model's own end tokens."""
        if not self._settings.get("min_tokens") or self._settings.get("stop_ids") is not None:
            return
        if loop is None:
            raise ValueError("min_tokens needs stop_ids, since no model's generate has named them")
        for row in self._rows:
            if list(row.sampler.stop_ids) != loop.end_ids:
                row.sampler.stop_ids = loop.end_ids

    def follow(self, input_ids: Any, loop: Loop | None) -> list[ps.Sampler]:
        """Return a sampler for each row, with that row as its history."""
        batch = input_ids.numpy(force=True).copy()
        while len(self._rows) < len(batch):
            self._rows.append(self._new_row())
        self._default_to_end_ids(loop)
        free, found, orphans = list(self._rows), {}, []
        for index, ids in enumerate(batch):
            if row := next((row for row in free if row.leads_to(ids)), None):
                free.remove(row)
                found[index] = row
            else:  # It is a new sequence, or a second beam from one parent.
                parents = (row.prompt_length for row in self._rows if row.leads_to(ids))
                orphans.append((index, next(parents, len(ids))))
        for index, row in found.items():
            row.follow(batch[index])
        for index, prompt_length in orphans:
            found[index] = free.pop(0)
            prompt = batch[index, :prompt_length]
            if loop:
                prompt = loop.without_padding(prompt, index, len(batch))
            found[index].restart(batch[index], prompt_length, prompt)
        self._rows = [found[index] for index in range(len(batch))] + free
        return [row.sampler for row in self._rows[: len(batch)]]

    def drew(self, index: int, token: int) -> None:
        self._rows[index].drawn = token
