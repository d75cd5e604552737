"""What one call of `generate` asks for, and how it takes over the sampling of a loop.

Only transformers knows what a call's settings come to: a model may override `generate`, change them
and run many loops. So a request travels among the logits processors, and acts where transformers
builds the processors for one loop. There it takes over the sampling stages, and nothing earlier.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import pysoftmax as ps
from pysoftmax.hf._loop import Loop
from pysoftmax.hf._processor import log_probs, pick
from pysoftmax.hf._randomness import Randomness
from pysoftmax.hf._rows import Rows

_REFUSED = (
    "assistant_early_exit",
    "assistant_model",
    "constraints",
    "custom_generate",
    "dola_layers",
    "force_words_ids",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "top_h",
    "use_mtp",
    "watermarking_config",
)
_KEYWORDS = tuple(inspect.signature(ps.Sampler).parameters)
_PENALTIES = _KEYWORDS[_KEYWORDS.index("logit_bias") : _KEYWORDS.index("temperature")]
_SHARED = tuple(name for name in _KEYWORDS if hasattr(transformers.GenerationConfig(), name))
OWN_KEYWORDS = tuple(name for name in _KEYWORDS if name not in _SHARED)
# transformers ignores these settings at any other value, where a Sampler would refuse some.
_IS_ON: dict[str, Callable[[Any], bool]] = {
    "top_p": lambda value: value < 1,
    "typical_p": lambda value: value < 1,
    "epsilon_cutoff": lambda value: 0 < value < 1,
    "eta_cutoff": lambda value: 0 < value < 1,
    "no_repeat_ngram_size": lambda value: value > 0,
}


def refuse_unsupported(setting: Callable[[str], Any]) -> None:
    for name in _REFUSED:
        if setting(name):
            raise ValueError(f"pysoftmax.hf.generate does not support {name}")
    if setting("cache_implementation") == "paged":
        raise ValueError('pysoftmax.hf.generate does not support cache_implementation="paged"')


def _sampler_settings(config: Any, own: dict[str, Any], sampling: bool) -> dict[str, Any]:
    """The settings that a Sampler applies. The others stay with transformers, in its order."""
    given = {name: own.get(name, getattr(config, name, None)) for name in _KEYWORDS}
    settings = {name: value for name, value in given.items() if value is not None}
    if not sampling:
        settings = {name: value for name, value in settings.items() if name in _PENALTIES}
    if "penalty_window" not in settings:
        settings.pop("no_repeat_ngram_size", None)
        if "logit_bias" not in settings:  # which comes before this penalty
            settings.pop("repetition_penalty", None)
    if not settings.keys() & set(OWN_KEYWORDS) - {"rng"}:
        settings.pop("top_k", None)  # transformers' keeps ties, and nothing has to come before it
    return {
        name: value for name, value in settings.items() if name not in _IS_ON or _IS_ON[name](value)
    }


class Request:
    """One call of `generate`: a marker among the processors, and also a stopping criterion."""

    def __init__(self, own: dict[str, Any]) -> None:
        self.own, self.loops = own, 0
        self._randomness: Randomness | None = None  # which goes on from one loop to the next
        self._shown: tuple[Any, Any] | None = None
        self._made_greedy: list[Any] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        raise ValueError("pysoftmax.hf.generate does not support this model's own generation loop")

    def processors(self, config: Any, loop: Loop, build: Callable[[Any], Any]) -> Any:
        """Return one loop's processors. `build` makes transformers' own from a config."""
        refuse_unsupported(lambda name: getattr(config, name, None))
        if (config.num_beams or 1) > 1:
            raise ValueError("pysoftmax.hf.generate does not support beam search; pass num_beams=1")
        self.loops += 1
        sampling = config.do_sample or any(config is made for made in self._made_greedy)
        settings = _sampler_settings(config, self.own, sampling)
        rest = copy.copy(config)
        vars(rest).update({name: None for name in _SHARED if name in settings}, do_sample=sampling)
        if rest.repetition_penalty is not None:
            rest.repetition_penalty = float(rest.repetition_penalty)
        if sampling and rest.top_k is not None:
            ps.Sampler(top_k=rest.top_k)  # checks it
            rest.top_k = max(int(rest.top_k), 0)
        processors = build(rest)
        if not sampling and not settings:
            return processors

        ps.Sampler(**settings)  # Refuse a bad setting before the model runs.
        self._randomness = self._randomness or Randomness(settings.get("rng"))
        rows = Rows(settings, self._randomness)
        if sampling:
            # Its greedy loop is the cheaper way to take the one token that is left.
            config.do_sample = False
            self._made_greedy.append(config)
            processors.append(lambda ids, scores: self._draw(rows, loop, ids, scores, config))
        else:
            processors.append(lambda ids, scores: log_probs(rows.follow(ids, loop), scores))
        return processors

    def _draw(self, rows: Rows, loop: Loop, input_ids: Any, scores: Any, config: Any) -> Any:
        self._reveal_scores()
        samplers = rows.follow(input_ids, loop)
        distribution = log_probs(samplers, scores) if config.output_scores else None
        picked = pick(rows, samplers, scores)
        if (empty := np.flatnonzero(picked.float().numpy().max(-1) == -np.inf)).size:
            raise ValueError(f"the logits processors have banned every token of row {empty[0]}")
        self._shown = None if distribution is None else (picked, distribution)
        return picked

    def _reveal_scores(self) -> None:
        """transformers stores the tensor that it picks from. Whisper judges a segment by those."""
        if self._shown:
            self._shown[0].copy_(self._shown[1])
        self._shown = None

    def never_stop(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self._reveal_scores()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def __enter__(self) -> "Request":
        return self

    def __exit__(self, *_: object) -> None:
        self._reveal_scores()
        for config in self._made_greedy:
            config.do_sample = True
