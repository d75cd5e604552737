"""An accelerated model under the compiler and the exporter."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("pysoftmax.hf")

from tiny_models import (  # noqa: E402
    CACHE,
    CLOSE,
    WITH_LOGITS,
    batch,
    default,
    tiny,
    twins,
)


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
@torch.no_grad()
def test_it_compiles_to_one_graph(calls, name):
    stock, ours = twins(default(name))
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**batch(9, 4))[0], stock(**batch(9, 4))[0], **CLOSE)
    assert calls["arrays"] == 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_compiled_model_generates_and_trains(calls, attention):
    stock, ours = twins(tiny("llama", attention, num_hidden_layers=1))
    torch.compiler.reset()
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="eager")
    options = batch(5) | {"max_new_tokens": 2} | WITH_LOGITS
    torch.testing.assert_close(
        ours.generate(**options).logits, stock.generate(**options).logits, **CLOSE
    )
    assert calls["arrays"] == 2
    for model in (stock, ours):
        model(**batch(5)).logits.square().mean().backward()
    torch.testing.assert_close(*([x.grad for x in m.parameters()] for m in (stock, ours)), **CLOSE)


@torch.no_grad()
def test_a_compiled_model_takes_our_cache():
    stock, ours = twins(default("llama", num_hidden_layers=1))
    ids = batch(131)["input_ids"]
    cache = ours(ids[:, :-1])[CACHE]
    torch.compiler.reset()
    logits = torch.compile(ours, backend="eager")(ids[:, -1:], **{CACHE: cache}).logits
    torch.testing.assert_close(logits, stock(ids).logits[:, -1:], **CLOSE)


@torch.no_grad()
def test_an_exported_graph_needs_nothing_of_ours():
    (stock, ours), inputs = twins(default("bert")), batch(9, 4)
    exported = torch.export.export(ours, (), inputs)
    assert "pysoftmax" not in str(exported.graph)
    torch.testing.assert_close(exported.module()(**inputs)[0], stock(**inputs)[0], **CLOSE)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_layers_that_are_compiled_one_by_one_generate(name):
    def logits(model):
        torch.compiler.reset()
        for layer in model.model.layers:
            layer.compile(fullgraph=True, backend="eager")
        return model.generate(**batch(130), max_new_tokens=5, **WITH_LOGITS).logits

    torch.testing.assert_close(*map(logits, twins(default(name))), **CLOSE)


@pytest.mark.parametrize("name", ["llama", "mistral", "bart"])
@torch.no_grad()
def test_a_decode_in_one_graph_follows_an_eager_prefill(name):
    def logits(model):
        ids, key = batch(132)["input_ids"], "decoder_input_ids" if name == "bart" else "input_ids"
        fixed = {"input_ids": ids} if name == "bart" else {}
        cache = model(**fixed, **{key: ids[:, :130]})[CACHE]
        torch.compiler.reset()
        step = torch.compile(model, fullgraph=True, backend="aot_eager")
        return step(**fixed, **{key: ids[:, 130:131], CACHE: cache}).logits, model(
            **fixed, **{key: ids[:, 131:], CACHE: cache}
        ).logits

    changes = {"sliding_window": 129} if name == "mistral" else {}
    torch.testing.assert_close(*map(logits, twins(default(name, **changes))), **CLOSE)
