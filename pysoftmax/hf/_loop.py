"""What transformers knows about a generation loop, and does not show to a logits processor."""

import inspect
from dataclasses import dataclass
from typing import Any

import transformers

_GENERATE = inspect.unwrap(transformers.GenerationMixin.generate).__code__


@dataclass(frozen=True, eq=False)
class Loop:
    prompt_mask: Any  # zero at the prompts' padding; None if they have none
    end_ids: list[int]
    arguments: dict[str, Any]  # those of `generate` that it keeps from a custom loop

    def without_padding(self, prompt: Any, row: int, rows: int) -> Any:
        mask = self.prompt_mask
        if mask is None or mask.shape[1:] != prompt.shape or rows % len(mask):
            return prompt
        return prompt[mask[row * len(mask) // rows].bool().numpy()]


def running_loop() -> Loop | None:
    """The innermost call of transformers' `generate` that has led here, read from its frame."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _GENERATE:
        frame = frame.f_back
    if frame is None or "model_kwargs" not in (known := frame.f_locals):
        return None
    mask = "decoder_attention_mask" if known["self"].config.is_encoder_decoder else "attention_mask"
    ends = getattr(known["generation_config"], "_eos_token_tensor", None)
    return Loop(
        known["model_kwargs"].get(mask),
        [] if ends is None else ends.flatten().tolist(),
        {name: known[name] for name in ("streamer", "assistant_model", "logits_processor")},
    )
