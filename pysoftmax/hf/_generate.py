"""`generate`, which leaves transformers in charge.

Only transformers knows what a call's settings come to: a model may override `generate`, change them
and run many loops. So a request travels among the logits processors, and acts where transformers
builds the processors for one loop. There it takes over the sampling stages, and nothing earlier.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from transformers import generation

import pysoftmax as ps
from pysoftmax.hf._processor import log_probs, pick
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
_OWN = tuple(name for name in _KEYWORDS if name not in _SHARED)
_STAGE_WARPERS = (
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
    generation.TypicalLogitsWarper,
    generation.EpsilonLogitsWarper,
    generation.EtaLogitsWarper,
)


def _refuse(setting: Callable[[str], Any]) -> None:
    for name in _REFUSED:
        if setting(name):
            raise ValueError(f"pysoftmax.hf.generate does not support {name}")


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
    if not settings.keys() & set(_OWN) - {"rng"}:
        settings.pop("top_k", None)  # transformers' keeps ties, and nothing has to come before it
    for name in ("epsilon_cutoff", "eta_cutoff"):
        if settings.get(name) == 1:  # which is off in transformers
            del settings[name]
    return settings


class _Request:
    """One call of `generate`: a marker among the processors, and also a stopping criterion."""

    def __init__(self, own: dict[str, Any]) -> None:
        self.own, self.loops = own, 0
        self._generator: Any = None
        self._shown: tuple[Any, Any] | None = None
        self._made_greedy: list[Any] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        raise ValueError("pysoftmax.hf.generate does not support this model's own generation loop")

    def processors(self, config: Any, inputs: Any, build: Callable[[Any], Any]) -> Any:
        """Return one loop's processors. `build` makes transformers' own from a config."""
        _refuse(lambda name: getattr(config, name, None))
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

        self._generator = self._generator or np.random.default_rng(settings.get("rng"))
        rows = Rows(settings | {"rng": self._generator}, inputs)
        if sampling:
            # Its greedy loop is the cheaper way to take the one token that is left.
            config.do_sample = False
            self._made_greedy.append(config)
            processors.append(lambda ids, scores: self._draw(rows, ids, scores, config))
        else:
            processors.append(lambda ids, scores: log_probs(rows.follow(ids), scores))
        return processors

    def _draw(self, rows: Rows, input_ids: Any, scores: Any, config: Any) -> Any:
        self._reveal_scores()
        samplers = rows.follow(input_ids)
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

    def __enter__(self) -> "_Request":
        return self

    def __exit__(self, *_: object) -> None:
        self._reveal_scores()
        for config in self._made_greedy:
            config.do_sample = True


def _prompt_mask(model: Any, model_kwargs: dict[str, Any] | None) -> Any:
    name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    return (model_kwargs or {}).get(name)


@functools.cache
def _watch_loops() -> None:
    """Let a request act on each loop. A call that holds none is not affected."""
    stock = transformers.GenerationMixin._get_logits_processor
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def get_processors(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        others = list(given.get("logits_processor") or ())
        request = next((p for p in others if isinstance(p, _Request)), None)
        if request is None:
            return stock(*args, **kwargs)
        others.remove(request)
        given["logits_processor"] = transformers.LogitsProcessorList(others)
        return request.processors(
            given["generation_config"],
            _prompt_mask(given["self"], given.get("model_kwargs")),
            lambda config: stock(**given | {"generation_config": config}),
        )

    transformers.GenerationMixin._get_logits_processor = get_processors


def _run_prepared_loop(
    model: Any, ids: Any, config: Any, processors: Any, request: _Request, kwargs: dict[str, Any]
) -> Any:
    """As `custom_generate`, we are handed processors that already hold the stages."""

    def without_ours(rest: Any) -> Any:
        taken: tuple[Any, ...] = _STAGE_WARPERS if rest.do_sample else ()
        taken = tuple(w for w in taken if w is not generation.TopKLogitsWarper or not rest.top_k)
        if rest.repetition_penalty is None and config.repetition_penalty is not None:
            taken += (generation.RepetitionPenaltyLogitsProcessor,)
        if rest.no_repeat_ngram_size is None and config.no_repeat_ngram_size is not None:
            taken += (generation.NoRepeatNGramLogitsProcessor,)
        return transformers.LogitsProcessorList(p for p in processors if type(p) not in taken)

    own = request.processors(config, _prompt_mask(model, kwargs), without_ours)
    return model._sample(ids, logits_processor=own, generation_config=config, **kwargs)


def generate(
    model: Any,
    inputs: Any = None,
    generation_config: Any = None,
    logits_processor: Any = None,
    **kwargs: Any,
) -> Any:
    """Run ``model.generate``, with each sampled token drawn by a `Sampler` for its sequence.

    Without sampling the result is exactly ``model.generate``'s. With it, tokens come from the same
    distribution. This function may also be passed to ``model.generate`` as `custom_generate`.

    Parameters
    ----------
    model : transformers.PreTrainedModel
        Or anything that wraps one.
    inputs, generation_config, logits_processor, **kwargs
        What ``model.generate`` takes, and any keyword of `Sampler`. `rng` seeds the draws;
        ``torch.manual_seed`` does not. As in transformers, the stages need ``do_sample=True``, and
        `top_k` is 50 unless the generation config or the caller says otherwise.

    Returns
    -------
    Tensor or ModelOutput
        What ``model.generate`` returns. With sampling, its `scores` are the log-probabilities that
        were drawn from.

    Raises
    ------
    ValueError
        For beam search, assisted decoding, watermarks and other things that it can't do.

    Examples
    --------
    >>> ids = torch.tensor([[1, 2, 3]])
    >>> pysoftmax.hf.generate(model, ids, do_sample=True, top_p=0.9, rng=0, max_new_tokens=5).shape
    torch.Size([1, 8])
    """
    _refuse(kwargs.get)
    own = {name: kwargs.pop(name) for name in _OWN if name in kwargs}
    ps.Sampler(**{name: value for name, value in own.items() if value is not None})  # checks them
    with _Request(own) as request:
        criteria = [request.never_stop, *(kwargs.get("stopping_criteria") or ())]
        prepared = "stopping_criteria" in kwargs and hasattr(generation_config, "_eos_token_tensor")
        kwargs["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
        if prepared:
            return _run_prepared_loop(
                model, inputs, generation_config, logits_processor, request, kwargs
            )

        _watch_loops()
        if generation_config is not None:
            kwargs["generation_config"] = generation_config
        processors = transformers.LogitsProcessorList([*(logits_processor or ()), request])
        if inputs is not None and _takes_only_keywords(model.generate):
            kwargs["inputs"], inputs = inputs, None
        positional = () if inputs is None else (inputs,)
        result = model.generate(*positional, logits_processor=processors, **kwargs)
    if own and not request.loops:
        raise ValueError(
            f"{type(model).__name__}.generate ignores logits processors, so it can't honour "
            f"{', '.join(own)}"
        )
    return result


def _takes_only_keywords(function: Any) -> bool:
    return all(p.kind >= p.KEYWORD_ONLY for p in inspect.signature(function).parameters.values())


def _declare_own_keywords(function: Any) -> None:
    """transformers hands a `custom_generate` only the keywords that its signature names."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    own = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _OWN]
    function.__signature__ = signature.replace(parameters=[*named, *own, rest])


_declare_own_keywords(generate)
