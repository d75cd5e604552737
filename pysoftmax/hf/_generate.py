"""`generate`, which leaves transformers in charge and joins it as a custom decoding loop.

Only transformers knows what a call's settings come to: a model may override `generate`, change them
and run many loops. So we act where each loop starts, and take over the sampling stages there.
"""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers

import pysoftmax as ps
from pysoftmax.hf import _settings
from pysoftmax.hf._loop import running_loop
from pysoftmax.hf._processor import log_probs, pick
from pysoftmax.hf._randomness import Randomness
from pysoftmax.hf._rows import Rows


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
        What ``model.generate`` takes, and any keyword of `Sampler`. Without `rng`, the draws come
        from torch's generator, which ``transformers.set_seed`` seeds. A seed as `rng` gives each
        row a stream of its own, and a NumPy generator serves the rows in turn. `stop_ids` defaults
        to the model's end tokens. As in transformers, the stages need ``do_sample=True``, and
        `top_k` is 50 unless the generation config or the caller says otherwise.

    Returns
    -------
    Tensor or ModelOutput
        What ``model.generate`` returns. With sampling, its `scores` are the log-probabilities that
        were drawn from.

    Raises
    ------
    ValueError
        For beam search, assisted decoding, watermarks and other things that it can't do, and for a
        stage that only `Sampler` has if there is no sampling.

    Examples
    --------
    >>> ids = torch.tensor([[1, 2, 3]])
    >>> pysoftmax.hf.generate(model, ids, do_sample=True, top_p=0.9, rng=0, max_new_tokens=5).shape
    torch.Size([1, 8])
    """
    own = {name: kwargs.pop(name) for name in _settings.OWN if name in kwargs}
    ps.Sampler(**_settings.given(own))  # checks them, also those that a greedy loop won't use
    if "stopping_criteria" in kwargs and hasattr(generation_config, "_eos_token_tensor"):
        # transformers has prepared a loop, and calls us as its `custom_generate`.
        loop = _Loops(own, may_be_greedy=False)
        return loop(model, inputs, logits_processor, generation_config=generation_config, **kwargs)

    _settings.refuse_unsupported(kwargs.get)
    _settings.fit_to_transformers(kwargs, own)
    _add_stop_strings(kwargs, generation_config, getattr(model, "generation_config", None))
    # Whisper tries one temperature after another, of which the first is greedy.
    loops = _Loops(own, may_be_greedy=isinstance(kwargs.get("temperature"), Sequence))
    kwargs |= _settings.given(
        {"generation_config": generation_config, "logits_processor": logits_processor}
    )
    if inputs is not None and _takes_only_keywords(model.generate):
        kwargs["inputs"], inputs = inputs, None
    result = model.generate(*(() if inputs is None else [inputs]), custom_generate=loops, **kwargs)
    if _settings.given(own) and not loops.count:
        raise ValueError(
            f"{type(model).__name__}.generate has a loop of its own, so it can't honour "
            f"{', '.join(own)}"
        )
    return result


# transformers passes a `custom_generate` only those keywords that its signature names.
*_named, _others = inspect.signature(generate).parameters.values()
_own = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _settings.OWN
]
generate.__signature__ = inspect.Signature([*_named, *_own, _others])  # type: ignore[attr-defined]


def _takes_only_keywords(function: Any) -> bool:
    return all(p.kind >= p.KEYWORD_ONLY for p in inspect.signature(function).parameters.values())


def _add_stop_strings(kwargs: dict[str, Any], *configs: Any) -> None:
    """With a custom loop, transformers drops the tokenizer before it gets to them."""
    found = (getattr(config, "stop_strings", None) for config in configs)
    strings = kwargs.get("stop_strings", next(filter(None, found), None))
    if strings and kwargs.get("tokenizer") is not None:
        criteria = [transformers.StopStringCriteria(kwargs["tokenizer"], strings)]
        criteria += kwargs.get("stopping_criteria") or ()
        kwargs.update(stop_strings=None, stopping_criteria=criteria)


class _Loops:
    """The decoding loops of one call. Their random numbers go on from one loop to the next."""

    def __init__(self, own: dict[str, Any], may_be_greedy: bool) -> None:
        self._own, self._may_be_greedy, self.count = own, may_be_greedy, 0
        self._randomness: Randomness | None = None

    def __call__(
        self,
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        config, loop = copy.copy(generation_config), running_loop()
        arguments = loop.arguments if loop else {}
        _settings.refuse_unsupported(lambda name: arguments.get(name, getattr(config, name, None)))
        if not (config.do_sample or self._may_be_greedy):
            _settings.refuse_stages(self._own)
        self.count += 1
        settings = _settings.for_sampler(config, self._own, arguments.get("logits_processor") or ())
        processors = _settings.without_taken(logits_processor, settings)
        if config.do_sample or settings:
            ps.Sampler(**settings)  # Refuse a bad setting before the model runs.
            self._randomness = self._randomness or Randomness(settings.get("rng"))
            rows = Rows(settings, self._randomness)
            if config.do_sample:
                config.do_sample = False  # The greedy loop takes the one token that is left.
                draw = _Draw(rows, loop, config.output_scores)
                processors.append(draw)
                kwargs["stopping_criteria"].insert(0, draw.show_distribution)
            else:
                processors.append(lambda ids, scores: log_probs(rows.follow(ids, loop), scores))
        kwargs.setdefault("streamer", arguments.get("streamer"))
        return type(model)._sample(model, input_ids, processors, generation_config=config, **kwargs)


class _Draw:
    """The last logits processor of a loop that samples."""

    def __init__(self, rows: Rows, loop: Any, keeps_scores: bool) -> None:
        self._rows, self._loop, self._keeps_scores = rows, loop, keeps_scores

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        samplers = self._rows.follow(input_ids, self._loop)
        self._distribution = log_probs(samplers, scores) if self._keeps_scores else None
        self._picked = pick(self._rows, samplers, scores)
        if (empty := (self._picked.numpy().max(-1) == -torch.inf).nonzero()[0]).size:
            raise ValueError(f"the logits processors have banned every token of row {empty[0]}")
        return self._picked

    def show_distribution(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        """A stopping criterion that stops nothing. The loop keeps the tensor it picks from."""
        if self._keeps_scores:
            self._picked.copy_(self._distribution)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
