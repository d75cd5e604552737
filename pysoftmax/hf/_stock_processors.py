"""transformers' own logits processors, on our kernels and with their scores.

Each function here gives what one class of processor does, or None if it can't be sure to.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers as tf
from transformers.generation.continuous_batching import cb_logits_processors as batching

import pysoftmax as ps
from pysoftmax._types import Array
from pysoftmax.hf._override import Override
from pysoftmax.torch import _kernel
from pysoftmax.torch._threads import on_torch_threads

# Stock's min-p compares float32 probabilities, whose logs are within this of ours.
_MIN_P_ROUNDING = 2e-5


def _banned(scores: Array, ids: Any, applies: bool = True) -> Array | None:
    if type(ids) is not torch.Tensor or not ids.is_cpu or ids.is_floating_point():
        return None
    result = scores.copy()
    if applies:
        ids = ids.numpy()
        result[:, ids[(ids >= 0) & (ids < scores.shape[1])]] = -np.inf
    return result


def _can_cut(stock: Any, scores: Array) -> bool:
    return bool(stock.filter_value == -math.inf and np.isfinite(scores.max(1)).all())


def _kept(scores: Array, keeps: Array) -> Array:
    result = np.full(scores.shape, -np.inf, np.float32)
    np.copyto(result, scores, where=keeps)  # It skips what is cut, which `np.where` does not.
    return result


def _top_k(stock: Any, scores: Array, counts: Any) -> Array | None:
    counts = np.minimum(counts, scores.shape[1]).reshape(-1, 1)
    if not _can_cut(stock, scores) or counts.min() < 1:
        return None
    best = ps.top_logprobs(scores, int(counts.max()))[1]
    least = np.take_along_axis(scores, np.take_along_axis(best, counts - 1, 1), 1)
    return _kept(scores, scores >= least)


def _top_p(stock: Any, scores: Array, mass: Any) -> Array | None:
    least = min(stock.min_tokens_to_keep, scores.shape[1])
    if not _can_cut(stock, scores) or not np.all((mass >= 0) & (mass <= 1)):
        return None
    # Of tokens that tie at the edge, we keep the first, and a stable sort would keep the last.
    backwards = torch.from_numpy(scores).flip(1).numpy()
    keeps = ps.sampling_probs(backwards, top_p=mass) > 0
    if least > 1:
        np.put_along_axis(keeps, ps.top_logprobs(backwards, least)[1], True, 1)
    return _kept(scores, torch.from_numpy(keeps).flip(1).numpy())


def _min_p(stock: Any, scores: Array) -> Array | None:
    if not _can_cut(stock, scores) or stock.min_p < 1e-20:
        return None
    gaps, edge = scores - scores.max(1, keepdims=True), math.log(stock.min_p)
    keeps = gaps > edge + _MIN_P_ROUNDING
    counts = np.array([np.count_nonzero(row) for row in keeps])
    is_clear = counts.sum() == np.count_nonzero(gaps > edge - _MIN_P_ROUNDING)
    return _kept(scores, keeps) if is_clear and counts.min() >= stock.min_tokens_to_keep else None


# Each takes the processor, the scores, and the ids so far or a setting for each request.
_OURS: dict[type, Callable[[Any, Array, Any], Array | None]] = {
    tf.TopKLogitsWarper: lambda stock, scores, _: _top_k(
        stock, scores, min(stock.top_k, scores.shape[1])
    ),
    tf.TopPLogitsWarper: lambda stock, scores, _: _top_p(stock, scores, stock.top_p),
    tf.MinPLogitsWarper: lambda stock, scores, _: _min_p(stock, scores),
    tf.SuppressTokensLogitsProcessor: lambda stock, scores, _: _banned(
        scores, stock.suppress_tokens
    ),
    tf.SuppressTokensAtBeginLogitsProcessor: lambda stock, scores, ids: _banned(
        scores, stock.begin_suppress_tokens, ids.shape[-1] == stock.begin_index
    ),
    tf.MinLengthLogitsProcessor: lambda stock, scores, ids: _banned(
        scores, stock.eos_token_id, ids.shape[-1] < stock.min_length
    ),
    tf.MinNewTokensLengthLogitsProcessor: lambda stock, scores, ids: _banned(
        scores,
        stock.eos_token_id,
        ids.shape[-1] - stock.prompt_length_to_skip < stock.min_new_tokens,
    ),
    batching.ContinuousBatchingTopKLogitsWarper: lambda stock, scores, words: _top_k(
        stock, scores, words.numpy()[: len(scores)]
    ),
    batching.ContinuousBatchingTopPLogitsWarper: lambda stock, scores, words: _top_p(
        stock, scores, words.numpy()[: len(scores)].view(np.float32)
    ),
}


def _is_unpatched(kind: Any) -> bool:
    """`functools.wraps` copies a function's module, but not its globals."""
    return bool(getattr(kind.__call__, "__globals__", {}).get("__name__") == kind.__module__)


def _processed(stock: Any, scores: Any, argument: Any) -> Any:
    """Return the processed scores, or None if they are for the processor itself to find."""
    if type(stock) not in _OURS or not _is_unpatched(type(stock)):
        return None
    if _kernel.why_unsupported(scores) or _kernel.needs_operator() or scores.requires_grad:
        return None
    if scores.dtype != torch.float32 or scores.ndim != 2 or not scores.numel():
        return None
    result = on_torch_threads(
        "logits_processor", _OURS[type(stock)], stock, scores.numpy(), argument
    )
    return None if result is None else torch.from_numpy(result)


class Processors(tf.LogitsProcessorList):  # type: ignore[misc]
    """It holds transformers' own objects, so code that looks for one by its class finds it."""

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        for stock in self:
            ours = _processed(stock, scores, input_ids)
            if ours is None:
                ours = tf.LogitsProcessorList([stock])(input_ids, scores, **kwargs)
            scores = ours
        return scores


class _BatchingProcessors(batching.ContinuousBatchingLogitsProcessorList):  # type: ignore[misc]
    def __call__(self, input_ids: Any, scores: Any, logits_processor_args: Any) -> Any:
        settings = iter(logits_processor_args)
        for stock in self.logits_processor:
            per_request = isinstance(stock, batching.ContinuousBatchingLogitsProcessor)
            argument = next(settings) if per_request else input_ids
            ours = _processed(stock, scores, argument)
            if ours is None:
                ours = stock(scores, argument) if per_request else stock(argument, scores)
            scores = ours
        return scores


class _MakingProcessors(Override):
    method = "_get_logits_processor"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        made = self.stock(*args, **kwargs)
        return Processors(made) if type(made) is tf.LogitsProcessorList else made


class StartingBatches(Override):
    """Continuous batching moves the processors to a list of its own."""

    method = "init_continuous_batching"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        manager = self.stock(*args, **kwargs)
        if type(manager.logit_processor) is batching.ContinuousBatchingLogitsProcessorList:
            manager.logit_processor.__class__ = _BatchingProcessors
        return manager


def install(module: Any) -> None:
    if isinstance(module, tf.GenerationMixin):
        _MakingProcessors.install(module)
        StartingBatches.install(module)


def uninstall(module: Any) -> None:
    _MakingProcessors.uninstall(module)
    StartingBatches.uninstall(module)
    manager = vars(module).get("_cached_continuous_batching_manager")
    if manager is not None and type(manager.logit_processor) is _BatchingProcessors:
        manager.logit_processor.__class__ = batching.ContinuousBatchingLogitsProcessorList
