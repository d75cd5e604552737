"""The attention of `register`, against transformers' own attention."""

import pytest

import pysoftmax as ps

from helpers import run_docstring

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("pysoftmax.hf")
hf.register()

from transformers.masking_utils import create_causal_mask  # noqa: E402

from tiny_models import CACHE, CONFIGS, DECODERS, SMALL, batch, counted_calls, tiny  # noqa: E402


@pytest.fixture
def model():
    return tiny("llama")


@pytest.fixture
def calls():
    with counted_calls() as counts:
        yield counts


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("lengths", [(20,), (20, 3, 11)])
@torch.no_grad()
def test_outputs_equal_eager(calls, name, lengths):
    model, inputs = tiny(name), batch(*lengths)
    expected = model(**inputs)[0]
    model.set_attn_implementation("pysoftmax")
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(model(**inputs)[0][real], expected[real], atol=1e-4, rtol=1e-4)
    assert calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_halves_are_as_close_to_float32_as_eager(calls, model, dtype):
    exact = model.to(dtype).float()(**batch(20))[0]
    eager = model.to(dtype)(**batch(20))[0]
    model.set_attn_implementation("pysoftmax")
    ours = model(**batch(20))[0]
    assert calls
    assert ours.dtype == dtype
    assert (ours - exact).abs().mean() < 1.2 * (eager - exact).abs().mean()


@pytest.mark.parametrize("name", [*DECODERS, "bart"])
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("lengths", [(9,), (1,), (9, 3)])
def test_greedy_tokens_equal_eager(calls, name, cache, lengths):
    model = tiny(name)
    options = batch(*lengths) | {"max_new_tokens": 12, "cache_implementation": cache}
    expected = model.generate(**options)
    model.set_attn_implementation("pysoftmax")
    assert torch.equal(hf.generate(model, **options), expected)
    assert calls


@pytest.mark.models
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_greedy_tokens_equal_sdpa(calls, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = ["The history of the printing press begins in the fifteenth century, when", "Hi, my"]
    for count, cache in [(1, None), (2, None), (1, "static"), (2, "static")]:
        inputs = tokenizer(prompts[:count], padding=True, return_tensors="pt")
        options = {**inputs, "max_new_tokens": 16, "cache_implementation": cache}
        model.set_attn_implementation("sdpa")
        expected = model.generate(**options, do_sample=False)
        model.set_attn_implementation("pysoftmax")
        calls.clear()
        assert torch.equal(hf.generate(model, **options, do_sample=False), expected)
        assert calls


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "bert"])
@pytest.mark.parametrize("lengths", [(9, 9), (9, 4)])
def test_training_gets_eager_attention(calls, name, lengths):
    def gradients(attention):
        model = tiny(name, attention, attention_dropout=0.1).train()
        model(**batch(*lengths))[0].square().sum().backward()
        return [weight.grad for weight in model.parameters() if weight.grad is not None]

    torch.testing.assert_close(gradients("pysoftmax"), gradients("eager"), atol=0, rtol=0)
    assert not calls


@torch.no_grad()
def test_what_neither_attention_would_apply_is_refused(model):
    layer, x = model.model.layers[0].self_attn, torch.ones(1, 4, 3, 8)
    with pytest.raises(ValueError, match="the block_indices that LlamaAttention passes"):
        transformers.AttentionInterface()["pysoftmax"](layer, x, x, x, None, block_indices=x)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "bert"])
@pytest.mark.parametrize("lengths", [(9, 9), (9, 4)])
@torch.no_grad()
def test_compiled_and_exported_models_equal_eager(calls, name, lengths):
    model, inputs = tiny(name), batch(*lengths) | {"use_cache": False}
    model.set_experts_implementation("batched_mm" if name == "gpt_oss" else "eager")
    expected = model(**inputs)[0]
    model.set_attn_implementation("pysoftmax")
    torch.compiler.reset()
    with torch.enable_grad():
        exported = torch.export.export(model, (), inputs)
    assert "pysoftmax.attention" in str(exported.graph)
    for traced in (torch.compile(model, fullgraph=True, backend="aot_eager"), exported.module()):
        calls.clear()
        torch.testing.assert_close(traced(**inputs)[0], expected, atol=1e-4, rtol=1e-4)
        assert calls


def test_the_operator_is_well_formed():
    q, k = torch.randn(1, 4, 3, 8), torch.randn(2, 2, 5, 8)
    options = torch.rand(3, 5) < 0.8, torch.randn(4), 0.5, None, False
    torch.library.opcheck(torch.ops.pysoftmax.attention, (q, k, k[..., :6], *options))


@torch.no_grad()
def test_a_subclass_without_source_keeps_our_attention(calls, model):
    kind = type("Mine", (type(model),), {"__module__": "a notebook"})
    kind._from_config(model.config, attn_implementation="pysoftmax").eval()(**batch(4))
    assert calls


class OwnAttention(transformers.PreTrainedModel):
    """It declares SDPA support, but adds whatever mask it gets to its own scores."""

    config_class = type("OwnConfig", (transformers.PreTrainedConfig,), {})
    _supports_sdpa = True

    def forward(self, x, padding):
        mask = create_causal_mask(self.config, x, padding, **{CACHE: None})
        return (x @ x.mT + (0 if mask is None else mask[:, 0])).softmax(-1) @ x


class OwnAttentionOnLlama(OwnAttention, transformers.LlamaPreTrainedModel):
    config_class = type("OwnLlamaConfig", (transformers.LlamaConfig,), {})


@pytest.mark.parametrize("kind", [OwnAttention, OwnAttentionOnLlama])
@pytest.mark.parametrize("real", [5, 3])
def test_an_outside_model_with_its_own_attention_keeps_its_mask(kind, real):
    x = torch.randn(1, 5, 4, generator=torch.Generator().manual_seed(0))
    padding = torch.arange(5)[None] < real
    eager, loaded = (
        kind._from_config(kind.config_class(), attn_implementation=name)
        for name in ("eager", "pysoftmax")
    )
    expected = eager(x, padding)
    assert torch.equal(expected[0, 0], x[0, 0])  # The first token sees only itself.
    assert torch.equal(loaded(x, padding), expected)
    eager.set_attn_implementation("pysoftmax")
    assert torch.equal(eager(x, padding), expected)


@pytest.mark.parametrize("name", ["gpt2", "siglip", "falcon", "llama", "bart"])
@pytest.mark.parametrize("asked_by", ["keyword", "config"])
@torch.no_grad()
def test_attention_weights_equal_eager(name, asked_by):
    if name == "siglip":
        torch.manual_seed(0)
        config = transformers.SiglipVisionConfig(**SMALL, image_size=32)
        model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
        inputs = {"pixel_values": torch.randn(1, 3, 32, 32)}
    elif name == "falcon":
        torch.manual_seed(0)
        config = transformers.FalconConfig(**SMALL)
        model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
        inputs = batch(6, 4)
    else:
        model, inputs = tiny(name), batch(6, 4)
    if asked_by == "config":
        model.config.output_attentions = True
    else:
        inputs["output_attentions"] = True

    def weights():
        return {key: value for key, value in model(**inputs).items() if "attentions" in key}

    expected = weights()
    model.set_attn_implementation("pysoftmax")
    assert expected
    torch.testing.assert_close(weights(), expected, atol=1e-4, rtol=1e-4)


PUBLIC = [*(getattr(hf, name) for name in hf.__all__), hf.Cache.fork, hf.Cache.nbytes.fget]


@pytest.mark.parametrize("function", PUBLIC)
def test_docstring(model, function):
    if "cache=cache" in function.__doc__ and CACHE != "cache":
        pytest.skip("this transformers has another name for the example's argument")
    run_docstring(function, pysoftmax=ps, model=model, torch=torch)
