"""What transformers knows about a generation loop, and does not show to a logits processor."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Loop:
    prompt_mask: Any  # zero at the prompts' padding; None if they have none
    end_ids: list[int]

    @classmethod
    def of(cls, model: Any, config: Any, model_kwargs: dict[str, Any]) -> "Loop":
        mask = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
        ends = getattr(config, "_eos_token_tensor", None)
        return cls(model_kwargs.get(mask), [] if ends is None else ends.flatten().tolist())

    def without_padding(self, prompt: Any, row: int, rows: int) -> Any:
        mask = self.prompt_mask
        if mask is None or mask.shape[1:] != prompt.shape or rows % len(mask):
            return prompt
        return prompt[mask[row * len(mask) // rows].bool().numpy()]
