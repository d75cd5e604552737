"""Small random models for the plug-in's tests."""

import contextlib
import copy
import inspect
from collections import Counter
from unittest import mock

import numpy as np
import torch
import transformers

from pysoftmax import hf
from pysoftmax._boundary import native

# What the installed transformers calls the argument.
CACHE = next(
    name
    for name in ("cache", "past_key_values")
    if name in inspect.signature(transformers.LlamaModel.forward).parameters
)
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
CLOSE, EXACT = {"atol": 1e-4, "rtol": 1e-4}, {"atol": 0, "rtol": 0}
SMALL = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": DECODER,
    "gpt2": SMALL,
    "mistral": DECODER | {"sliding_window": 5},
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": DECODER | {"sliding_window": 5, "num_local_experts": 4},  # has sinks
    "bert": SMALL,
    "modernbert": SMALL | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "bart": SMALL | {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.3},
}
DECODERS = list(CONFIGS)[:5]


@contextlib.contextmanager
def counted_calls():
    """Counts the calls that C has served, so that a test can't pass on stock attention."""
    calls = Counter()

    def counting(kind, function):
        def call(**arguments):
            result = function(**arguments)
            calls[kind] += 1
            return result

        return call

    on_arrays = counting("arrays", native.attention)
    on_cache = counting("cache", native.attend_batch)
    with mock.patch.multiple(native, attention=on_arrays, attend_batch=on_cache):
        yield calls


def tiny(name, attention="eager", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    kind = "ForCausalLM" if name in DECODERS else "ForSeq2SeqLM" if name == "bart" else ""
    model = getattr(transformers, f"AutoModel{kind}").from_config(
        config, attn_implementation=attention
    )
    return model.eval()


def batch(*lengths):
    ids = torch.asarray(np.random.default_rng(0).integers(3, 97, (len(lengths), max(lengths))))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def whisper():
    """With two languages, and segments of 40 frames."""
    torch.manual_seed(0)
    sizes = {"d_model": 32, "vocab_size": 97, "num_mel_bins": 8, "init_std": 0.3}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 32}
    ids = {"pad_token_id": 60, "bos_token_id": 60, "eos_token_id": 60, "decoder_start_token_id": 61}
    config = transformers.WhisperConfig(
        **sizes, **ids, max_source_positions=20, max_target_positions=64, begin_suppress_tokens=None
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **ids,
        **WHISPER_TOKENS,
        suppress_tokens=[*range(61, 69), *range(90, 97)],
        max_length=64,
    )
    return model


WHISPER_TOKENS = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 62, "<|fr|>": 63},
    "task_to_id": {"transcribe": 64, "translate": 65},
    "prev_sot_token_id": 66,
    "no_timestamps_token_id": 68,
}


def recordings(*frames):
    features = np.random.default_rng(0).standard_normal((len(frames), 8, max(frames)), np.float32)
    mask = torch.arange(max(frames)) < torch.tensor(frames)[:, None]
    return {"input_features": torch.asarray(features), "attention_mask": mask.long()}


def twins(stock, precision="float32"):
    return stock, hf.accelerate(copy.deepcopy(stock), precision)


def default(name, **changes):
    """With the attention that transformers chooses. SDPA has no softcap."""
    return tiny(name, "eager" if name == "gemma2" else None, **changes)


def tokens(result):
    return (result if isinstance(result, torch.Tensor) else result["sequences"]).tolist()


def as_custom_generate(model, *args, **options):
    return model.generate(*args, custom_generate=hf.generate, **options)
