"""pysoftmax.hf.Cache, against transformers' own cache and attention."""

import copy

import pytest

import pysoftmax as ps

from helpers import run_docstring

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("pysoftmax.hf")
hf.register()

from tiny_models import DECODERS, batch, tiny  # noqa: E402


def test_docstring():
    import pysoftmax

    run_docstring(hf.Cache, pysoftmax=pysoftmax, torch=torch, model=tiny("llama"))


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((150, 3, 11), {}),
        ((12, 7), {"num_beams": 3}),
        ((30,), {"prompt_lookup_num_tokens": 3}),
        ((9,), {"assistant_model": "gpt2"}),
    ],
    ids=["padded", "beams", "lookup", "assistant"],
)
def test_generation_equals_eager(name, dtype, lengths, options):
    model, options = tiny(name), options | batch(*lengths) | {"max_new_tokens": 12}
    if "assistant_model" in options:
        options["assistant_model"] = tiny(options["assistant_model"])
    expected, cache = model.generate(**options), hf.Cache(dtype)
    model.set_attn_implementation("pysoftmax")
    assert torch.equal(model.generate(**options, past_key_values=cache), expected)
    assert cache.get_seq_length() == expected.shape[1] - 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@torch.no_grad()
def test_a_copied_cache_goes_on_with_a_chunk(dtype):
    model, ids, cache = tiny("llama").to(dtype), batch(20)["input_ids"], hf.Cache()
    expected = model(ids, output_attentions=True)
    model.set_attn_implementation("pysoftmax")
    model(ids[:, :15], past_key_values=cache)
    ours = model(ids[:, 15:], past_key_values=copy.deepcopy(cache), output_attentions=True)
    error = {"atol": 0.2 if dtype == torch.bfloat16 else 5e-3, "rtol": 0}
    torch.testing.assert_close(ours.logits, expected.logits[:, 15:], **error)
    torch.testing.assert_close(ours.attentions[1], expected.attentions[1][:, :, 15:], **error)
    assert cache.get_seq_length() == 15


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_another_attention_is_named(name, attention):
    model = tiny(name)
    model.set_attn_implementation(attention)
    with pytest.raises(ValueError, match='only by the "pysoftmax" attention'):
        model.generate(**batch(5), past_key_values=hf.Cache(), max_new_tokens=2)


def test_an_encoder_decoder_takes_it_for_self_attention_only():
    model, options = tiny("bart"), batch(9, 4) | {"max_new_tokens": 8}
    expected = model.generate(**options)
    model.set_attn_implementation("pysoftmax")
    both = transformers.EncoderDecoderCache(hf.Cache(), transformers.DynamicCache())
    assert torch.equal(model.generate(**options, past_key_values=both), expected)
    with pytest.raises(ValueError, match="cross-attention"):
        model.generate(**options, past_key_values=hf.Cache())


TEXT = """The printing press reached Venice in 1469, and within thirty years the city had more
shops than any other in Europe. Its printers made books small enough to carry, cut the first italic
type, and sold music by the sheet. A merchant could now own what only a monastery had owned before.
Prices fell, errors were copied by the hundred, and a trade of correctors grew up to catch them. """


@pytest.mark.models
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
@torch.no_grad()
def test_the_divergence_on_real_models(name):
    text = TEXT + ps.attention.__doc__
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact = model(ids[:, :768]).logits.double().log_softmax(-1)
    model.set_attn_implementation("pysoftmax")
    for dtype, bound in (("int16", 2e-7), ("int8", 2.5e-4)):
        ours = model(ids[:, :768], past_key_values=hf.Cache(dtype)).logits.double().log_softmax(-1)
        divergence = (exact.exp() * (exact - ours)).sum(-1).mean()
        print(f"{name}, {dtype}: {divergence:.2g}")
        assert 0 < divergence < bound
