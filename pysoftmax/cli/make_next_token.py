"""Regenerate next_token.npz, the demo's row of real logits. Needs the `hf` extra.

The model is SmolLM2-135M-Instruct, by Hugging Face, under the Apache 2.0 licence.
"""

from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "She opened the old wooden box and found a"
NAMED_TOKENS = 50


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    logits = model(**tokenizer(PROMPT, return_tensors="pt")).logits[0, -1].detach().numpy()
    ids = np.argsort(-logits)[:NAMED_TOKENS]
    np.savez_compressed(
        Path(__file__).with_name("next_token.npz"),
        logits=logits,
        ids=ids,
        texts=[tokenizer.decode([token]) for token in ids],
        model=MODEL,
        prompt=PROMPT,
    )


if __name__ == "__main__":
    main()
