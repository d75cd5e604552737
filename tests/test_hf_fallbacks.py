"""What an accelerated model leaves to transformers' own code."""

from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("pysoftmax.hf")

from tiny_models import (  # noqa: E402
    CACHE,
    CLOSE,
    EXACT,
    SMALL,
    WITH_LOGITS,
    batch,
    default,
    tiny,
    twins,
)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_training_is_exactly_stocks(calls, logged, name, attention):
    def gradients(model):
        torch.manual_seed(0)
        inputs = batch(9, 4)
        model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(*map(gradients, twins(tiny(name, attention), "int8")), **EXACT)
    assert not calls
    assert len(logged) == 1
    assert "gradients" in logged[0]


def test_gradients_flow_after_a_prefix_in_our_cache():
    def gradients(model):
        with torch.no_grad():
            cache = model(batch(130)["input_ids"])[CACHE]
        model(torch.tensor([[4, 5]]), **{CACHE: cache}).logits.square().mean().backward()
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(*map(gradients, twins(default("llama"))), **CLOSE)


@pytest.mark.parametrize(
    ("prepare", "options", "word"),
    [
        (lambda model: model.train(), {}, "dropout"),
        (lambda model: model.double(), {}, "type other than"),
        (
            lambda model: model.set_attn_implementation("eager"),
            {"output_attentions": True},
            "output",
        ),
    ],
)
def test_what_we_cannot_serve_is_exactly_stocks(calls, logged, prepare, options, word):
    def generate(model):
        torch.manual_seed(0)
        prepare(model)
        result = model.generate(**batch(6, 4), max_new_tokens=3, **options, **WITH_LOGITS)
        return result.logits, result.attentions or ()

    models = twins(default("llama", attention_dropout=0.1), "int8")
    torch.testing.assert_close(*map(generate, models), **EXACT)
    assert not calls
    assert len(logged) == 1
    assert word in logged[0]


@torch.no_grad()
def test_another_device_gets_stock_code(logged):
    model = hf.accelerate(default("llama")).to("meta")
    mask = torch.ones(1, 1, 5, 5, dtype=torch.bool, device="meta")
    output = model(batch(5)["input_ids"].to("meta"), attention_mask=mask)
    assert output.logits.is_meta
    assert type(output[CACHE]) is transformers.DynamicCache
    assert "device" in logged[0]


def test_a_model_with_its_own_attention_is_left_alone(logged):
    torch.manual_seed(0)
    stock, ours = twins(transformers.BloomForCausalLM(transformers.BloomConfig(**SMALL)).eval())
    options = batch(6, 4) | {"max_new_tokens": 3} | WITH_LOGITS
    torch.testing.assert_close(
        ours.generate(**options).logits, stock.generate(**options).logits, **EXACT
    )
    assert len(logged) == 1
    assert "BloomForCausalLM" in logged[0]


@torch.no_grad()
def test_a_cache_that_was_read_goes_on_as_stocks_and_says_so(logged):
    model, ids = hf.accelerate(default("llama")), torch.arange(9)[None]
    cache = hf.Cache()
    model(ids, **{CACHE: cache})
    assert cache.layers[0].keys.shape[2] == 9
    assert not logged
    model(ids, **{CACHE: cache})
    assert any("read as tensors" in line for line in logged)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_a_function_that_the_user_has_registered_is_called(logged, attention):
    mine = mock.Mock(wraps=transformers.models.llama.modeling_llama.eager_attention_forward)
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, {attention: mine}):
        hf.accelerate(tiny("llama", attention))(**batch(5))
    assert mine.call_count == 2
    assert "another function" in logged[0]


@torch.no_grad()
def test_eager_attention_adds_a_boolean_mask_as_stock_does(logged):
    ids, mask = batch(6)["input_ids"], torch.ones(1, 1, 6, 6, dtype=torch.bool).tril()
    stock, ours = (model(ids, attention_mask=mask)[0] for model in twins(tiny("llama")))
    torch.testing.assert_close(ours, stock, **EXACT)
    assert "boolean mask" in logged[0]
