"""`generate`, which leaves transformers in charge and sends a request along."""

import inspect
from typing import Any

import transformers

import pysoftmax as ps
from pysoftmax.hf._request import OWN_KEYWORDS, Request, refuse_unsupported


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
        For beam search, assisted decoding, watermarks and other things that it can't do.

    Examples
    --------
    >>> ids = torch.tensor([[1, 2, 3]])
    >>> pysoftmax.hf.generate(model, ids, do_sample=True, top_p=0.9, rng=0, max_new_tokens=5).shape
    torch.Size([1, 8])
    """
    if _is_prepared_loop(generation_config, kwargs):
        raise ValueError(
            "pass pysoftmax.hf.generate itself, or a functools.partial of it, as custom_generate; "
            "transformers keeps the streamer and other arguments from a function that wraps it"
        )
    refuse_unsupported(kwargs.get)
    given = {name: kwargs.pop(name) for name in OWN_KEYWORDS if name in kwargs}
    own = {name: value for name, value in given.items() if value is not None}
    ps.Sampler(**own)  # checks them, also those that a greedy loop won't use
    with Request(given) as request:
        criteria = [request.never_stop, *(kwargs.get("stopping_criteria") or ())]
        kwargs["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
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


def _is_prepared_loop(config: Any, kwargs: dict[str, Any]) -> bool:
    """Whether transformers has already built the processors, and calls us as its bare loop."""
    return {"stopping_criteria", "use_cache"} <= kwargs.keys() and hasattr(
        config, "_eos_token_tensor"
    )
