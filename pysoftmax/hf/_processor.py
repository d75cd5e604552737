"""`Sampler` as a logits processor."""

from typing import Any

import numpy as np
import torch
import transformers

import pysoftmax as ps
from pysoftmax._boundary import native
from pysoftmax.hf._loop import running_loop
from pysoftmax.hf._randomness import Randomness
from pysoftmax.hf._rows import Rows
from pysoftmax.torch._threads import on_torch_threads


def _is_decided(scores: Any) -> bool:
    """Whether an earlier processor has forced a token, or has banned all for a finished row."""
    return bool((scores != -torch.inf).sum() <= 1)


def log_probs(samplers: list[ps.Sampler], scores: Any) -> Any:
    """C finds them from the logits, since a probability below 1e-38 would round to 0."""
    result = scores.clone()
    for sampler, row in zip(samplers, result, strict=True):
        if not _is_decided(row):
            row[:] = torch.from_numpy(native.sampler_probs(self=sampler, logits=row, log=True))
    return result


def pick(rows: Rows, samplers: list[ps.Sampler], scores: Any) -> Any:
    """A processor can't return a token, so it leaves only that one standing."""
    rows.randomness.begin_step()
    try:
        tokens = dict(
            enumerate(on_torch_threads("sample", ps.sample_batch, samplers, scores).tolist())
        )
    except ValueError:
        undecided = [i for i, row in enumerate(scores) if not _is_decided(row)]
        if len(undecided) == len(scores):
            raise
        tokens = {i: samplers[i].sample(scores[i]) for i in undecided}
    result = np.full(scores.shape, -np.inf, np.float32)
    for index in range(len(result)):
        if index in tokens:
            rows.drew(index, tokens[index])
            result[index, tokens[index]] = 0
        else:
            result[index] = scores[index].float().numpy()
    return torch.from_numpy(result).to(scores.dtype)


class SamplerProcessor(transformers.LogitsProcessor):  # type: ignore[misc]
    """A logits processor that draws each row's token with a `Sampler`, and bans all others.

    Its history is the `input_ids` that it is given, so it may be reused, and follows a restart, a
    shrinking batch or a rejected draft. Ids that don't continue a row by one token are a new
    prompt. A token that an earlier processor has forced stays forced. Inside a model's `generate`,
    padding is no part of the history, and `stop_ids` defaults to the model's end tokens.

    Parameters
    ----------
    **settings
        Any keyword of `Sampler`. `rng` is as for `generate`.

    Examples
    --------
    >>> processor = pysoftmax.hf.SamplerProcessor(rng=0, top_p=0.9, dry_multiplier=0.8)
    >>> ids = torch.tensor([[1, 2, 3]])
    >>> model.generate(ids, logits_processor=[processor], max_new_tokens=5).shape
    torch.Size([1, 8])
    """

    def __init__(self, **settings: Any) -> None:
        ps.Sampler(**settings)  # Refuse a bad setting before the model runs.
        self._rows = Rows(settings, Randomness(settings.get("rng")))

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if input_ids.ndim != 2 or scores.ndim != 2 or len(input_ids) != len(scores):
            raise ValueError(
                f"input_ids has shape {tuple(input_ids.shape)} and scores {tuple(scores.shape)}; "
                "they must be (batch, length) and (batch, vocabulary)"
            )
        return pick(self._rows, self._rows.follow(input_ids, running_loop()), scores.detach())
