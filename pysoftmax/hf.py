"""Attention and sampling for transformers models. Needs the `hf` extra."""

from typing import Any

import numpy as np

try:
    import torch
    import transformers
    from transformers.masking_utils import sdpa_mask
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"pysoftmax.hf needs {error.name}: pip install 'pysoftmax[hf]'", name=error.name
    ) from None

import pysoftmax as ps

__all__ = ["generate", "register"]

_UNSUPPORTED_ATTENTION = ("block_indices", "cache", "head_mask", "indices")
_UNSUPPORTED_GENERATION = (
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
# Settings that mean the same in a generation config and in a Sampler.
_SHARED_STAGES = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
)
_SHARED_PENALTIES = ("repetition_penalty", "no_repeat_ngram_size")
_OWN_STAGES = ("order", "top_n_sigma", "xtc_probability", "xtc_threshold")
_SAMPLER_KEYWORDS = tuple(ps.Sampler.__init__.__kwdefaults__ or ())
_TRANSFORMERS_DEFAULTS = {"top_k": 50}


def register() -> None:
    """Make "pysoftmax" available to ``model.set_attn_implementation``.

    Examples
    --------
    >>> pysoftmax.hf.register()
    >>> model.set_attn_implementation("pysoftmax")
    """
    transformers.AttentionInterface.register("pysoftmax", _attention)
    # Without a mask function of the same name, transformers silently drops padding.
    transformers.AttentionMaskInterface.register("pysoftmax", sdpa_mask)


def _detached(tensor: Any) -> Any:
    if tensor is None:
        return None
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            "pysoftmax attention has no gradients, so it can't be used for training; "
            "run the model under torch.no_grad() or torch.inference_mode()"
        )
    return tensor.detach()


def _with_bias(mask: Any, bias: Any) -> Any:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **extra: Any,
) -> tuple[Any, Any]:
    if dropout:
        raise ValueError(
            f"pysoftmax attention has no dropout, but got {dropout}; call model.eval()"
        )
    for name in _UNSUPPORTED_ATTENTION:
        if extra.get(name) is not None:
            raise ValueError(f"pysoftmax attention does not support this model's {name}")
    q, k, v = _detached(query), _detached(key), _detached(value)
    mask = _with_bias(_detached(attention_mask), _detached(extra.get("position_bias")))
    options = {
        "scale": scaling,
        "mask": None if mask is None else mask[..., : k.shape[2]],
        "softcap": extra.get("softcap") or None,
        "sinks": _detached(extra.get("s_aux", extra.get("sinks"))),
    }
    # A mask holds causality and the window. Without one, a lone query is the newest token, and
    # several begin at key 0, since a static cache passes its unused end too.
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options |= {"causal": bool(causal), "q_offset": 0 if q.shape[2] > 1 else None}
        if window := extra.get("sliding_window"):
            options["window"] = (window - 1, window - 1)

    dtype = torch.float32 if q.dtype == torch.float64 else q.dtype
    shape = (max(len(q), len(k)), q.shape[2], q.shape[1], v.shape[3])
    output = torch.empty(shape, dtype=dtype)
    ps.attention(q, k, v, out=output.transpose(1, 2), **options)
    weights = None
    if extra.get("output_attentions"):
        weights = torch.from_numpy(ps.attention_weights(q, k, **options)).to(q.dtype)
    return output.to(q.dtype), weights


class _Picker:
    """The last logits processor. It can't return a token, so it leaves only that one standing."""

    def __init__(
        self, settings: dict[str, Any], greedy: bool, prompt_mask: Any, scores: bool
    ) -> None:
        ps.Sampler(**settings)  # Refuse a bad setting before the model runs.
        self.settings, self.greedy, self.prompt_mask = settings, greedy, prompt_mask
        self.scores: list[Any] | None = [] if scores else None
        self.samplers: list[ps.Sampler] = []
        # Greedy samplers put everything on one token, so twins of theirs give the scores.
        self.twins: list[ps.Sampler] = []

    def start(self, prompts: Any) -> None:
        mask = self.prompt_mask
        if mask is not None and mask.shape[1:] == prompts.shape[1:]:
            mask = mask.repeat_interleave(len(prompts) // len(mask), 0).bool()
            prompts = [prompt[real] for prompt, real in zip(prompts, mask, strict=True)]

        def sampler(prompt: Any, **changes: Any) -> ps.Sampler:
            made = ps.Sampler(**self.settings | changes)
            made.reset(prompt)
            return made

        if self.greedy:
            self.samplers = [sampler(prompt, temperature=0, rng=0) for prompt in prompts]
            self.twins = [] if self.scores is None else [sampler(prompt) for prompt in prompts]
        else:
            first = np.random.default_rng(self.settings.get("rng"))
            rngs = [first, *first.spawn(len(prompts) - 1)]
            self.samplers = [sampler(p, rng=rng) for p, rng in zip(prompts, rngs, strict=True)]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if not self.samplers:
            self.start(input_ids)
        if self.scores is not None:
            probs = list(map(ps.Sampler.probs, self.twins or self.samplers, scores))
            self.scores.append(torch.from_numpy(np.stack(probs)).log())
        tokens = torch.from_numpy(ps.sample_batch(self.samplers, scores))
        for twin, token in zip(self.twins, tokens.tolist(), strict=False):
            twin.accept(token)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)


def generate(
    model: Any,
    inputs: Any = None,
    generation_config: Any = None,
    logits_processor: Any = None,
    **kwargs: Any,
) -> Any:
    """Run ``model.generate``, with each token picked by a `Sampler` for its sequence.

    Parameters
    ----------
    model : transformers.PreTrainedModel
    inputs, generation_config, logits_processor, **kwargs
        What ``model.generate`` takes, and any keyword of `Sampler`. `rng` seeds the draws;
        ``torch.manual_seed`` does not. As in transformers, the stages need ``do_sample=True``, and
        `top_k` is 50 unless the generation config or the caller says otherwise.

    Returns
    -------
    Tensor or ModelOutput
        What ``model.generate`` returns. Its `scores` are the log-probabilities drawn from.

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
    if generation_config is not None:
        known = {*vars(transformers.GenerationConfig()), *_SAMPLER_KEYWORDS} - {
            "transformers_version"
        }
        given = {name: getattr(generation_config, name, None) for name in known if name[0] != "_"}
        kwargs = {name: value for name, value in given.items() if value is not None} | kwargs

    def setting(name: str) -> Any:
        stored = getattr(model.generation_config, name, None)
        return kwargs.get(name, _TRANSFORMERS_DEFAULTS.get(name) if stored is None else stored)

    for name in _UNSUPPORTED_GENERATION:
        if setting(name):
            raise ValueError(f"pysoftmax.hf.generate does not support {name}")
    sampling, copies = bool(setting("do_sample")), setting("num_return_sequences") or 1
    if (setting("num_beams") or 1) > 1:
        raise ValueError("pysoftmax.hf.generate does not support beam search; pass num_beams=1")

    settings = {name: setting(name) for name in _SAMPLER_KEYWORDS if setting(name) is not None}
    if not sampling:
        settings = {k: v for k, v in settings.items() if k not in _SHARED_STAGES + _OWN_STAGES}
    passed = {name: value for name, value in kwargs.items() if name not in _SAMPLER_KEYWORDS}
    passed |= dict.fromkeys(_SHARED_STAGES + _SHARED_PENALTIES)
    # transformers penalises before the caller's processors run, and only it can do so.
    if logits_processor and not settings.keys() & {"logit_bias", "penalty_window"}:
        passed["repetition_penalty"] = settings.pop("repetition_penalty", None)
    # Its greedy loop is the cheaper way to take the one token left, but makes no copies.
    passed["do_sample"] = sampling and copies > 1

    mask = kwargs.get(
        "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    )
    wants_scores = bool(setting("output_scores") and setting("return_dict_in_generate"))
    picker = _Picker(settings, not sampling, mask, wants_scores)
    processors = transformers.LogitsProcessorList([*(logits_processor or ()), picker])
    result = model.generate(inputs, logits_processor=processors, **passed)
    if picker.scores is not None:
        result.scores = tuple(picker.scores[: len(result.scores)])
    return result
