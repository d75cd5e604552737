"""A causal language model's loss, without a float32 copy of the logits or their log-softmax."""

from typing import Any

import numpy as np
import torch
import transformers
from transformers.loss import loss_utils

import pysoftmax as ps
from pysoftmax.hf._override import Override
from pysoftmax.torch import _kernel
from pysoftmax.torch._threads import on_torch_threads


class _Loss(Override):
    method = "_loss_function"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's `loss_type` may change at any time."""
        stock = _stock_loss()
        chosen = loss_utils.LOSS_MAPPING.get(getattr(self.model, "loss_type", None), stock)
        return (causal_lm_loss if chosen is stock else chosen)(*args, **kwargs)


def install(module: Any) -> None:
    if isinstance(module, transformers.GenerationMixin) and not hasattr(module, _Loss.method):
        _Loss.install(module)


def uninstall(module: Any) -> None:
    _Loss.uninstall(module)


def _stock_loss() -> Any:
    return loss_utils.LOSS_MAPPING["ForCausalLM"]


def causal_lm_loss(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Any:
    """transformers' `ForCausalLMLoss`, which also takes all that is unusual or wrong."""
    if _is_plain_call(logits, labels if shift_labels is None else shift_labels, vocab_size):
        targets = shift_labels
        if targets is None:
            targets = torch.nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        total = _total_loss(logits, targets.numpy(), ignore_index)
        if total is not None:
            count = num_items_in_batch
            return total / (int((targets != ignore_index).sum()) if count is None else count)
    return _stock_loss()(
        logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
    )


def _is_plain_call(logits: Any, targets: Any, vocab_size: int) -> bool:
    is_replaced = getattr(_stock_loss(), "__globals__", None) is not vars(loss_utils)
    return not (
        _kernel.needs_operator()
        or targets is None
        or _kernel.why_unsupported(logits, targets)
        or is_replaced
        or not targets.is_cpu
        or targets.dtype != torch.int64
        or logits.shape[-1] != vocab_size
        or logits.numel() != targets.numel() * vocab_size
    )


def _total_loss(logits: Any, targets: Any, ignore_index: int) -> Any:
    counted = targets[targets != ignore_index]
    if not counted.size or counted.min() < 0 or counted.max() >= logits.shape[-1]:
        return None
    arguments = logits.detach(), targets.reshape(logits.shape[:-1])
    logprobs = on_torch_threads("loss", ps.token_logprobs, *arguments, ignore_index=ignore_index)
    total = -logprobs.sum(dtype=np.float64)
    return torch.tensor(total, dtype=torch.float32, device="cpu") if np.isfinite(total) else None
