"""How far the integer types move a real model's predictions. Run it with -s to see the figures."""

import os
from pydoc_data.topics import topics

import pytest

import pysoftmax as ps

pytestmark = pytest.mark.models

# The most mean KL divergence with int16 and with int8.
BOUNDS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (2e-7, 3.5e-4),
    "EleutherAI/pythia-160m": (1e-4, 1e-2),
    "openai-community/gpt2": (2e-7, 5e-4),
    "EleutherAI/pythia-410m": (1e-4, 6e-3),
}
NAMES = os.environ.get("KL_MODELS", "SmolLM2,pythia-160m").split(",")
TOKENS = int(os.environ.get("KL_TOKENS", "768"))


def cached(dtype):
    return lambda q, k, v, **options: ps.KVCache(dtype).attend(q, k, v, **options)


def on_arrays(precision):
    return lambda q, k, v, **options: ps.attention(q, k, v, precision=precision, **options)


def in_float16(q, k, v, **options):
    return ps.attention(q, k.half(), v.half(), **options)


@pytest.mark.parametrize("name", [name for name in BOUNDS if any(word in name for word in NAMES)])
def test_the_divergence_is_within_its_bound(name):
    import torch
    import transformers

    text = " ".join((topics["execmodel"] + topics["types"]).split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.no_grad()
    def logits(attend=None):
        def layer(module, q, k, v, mask, scaling=None, **_):
            return torch.from_numpy(attend(q, k, v, causal=True, scale=scaling)).transpose(
                1, 2
            ), None

        transformers.AttentionInterface.register("measured", layer)
        model.set_attn_implementation("measured" if attend else "sdpa")
        return model(ids[:, :TOKENS], use_cache=False).logits[0]

    def divergence(label, attend):
        mean = ps.kl_divergence(exact, logits(attend)).mean()
        print(f"{name}, {TOKENS} tokens, {label}: {mean:.1e}")
        return mean

    exact, (int16, int8) = logits(), BOUNDS[name]
    float16 = divergence("float16 cache", in_float16)
    assert 0 < divergence("int16 cache", cached("int16")) < min(int16, float16)
    assert 0 < divergence("int16 arrays", on_arrays("int16")) < int16
    assert 0 < divergence("int8 cache", cached("int8")) < int8
    assert 0 < divergence("int8 arrays", on_arrays("int8")) < int8
    # The portable kernels round queries and weights to 8 bits, as those with VNNI or sdot do.
    ps.set_isa("portable")
    assert 0 < divergence("int8 cache, multiplying bytes", cached("int8")) < int8
