"""What `accelerate` changes in a model, and how that is copied, stored and undone."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest

from helpers import linux_only, run_python

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("pysoftmax.hf")

from tiny_models import (  # noqa: E402
    CACHE,
    CLOSE,
    EXACT,
    WITH_LOGITS,
    batch,
    default,
    twins,
)


def test_a_model_that_shares_its_config_is_not_touched(calls):
    model = default("llama")
    other, before = type(model)(model.config).eval(), copy.deepcopy(vars(model.config))
    assert hf.accelerate(model) is model
    assert other.config is model.config
    assert vars(model.config) == before
    cache = other.generate(**batch(5), max_new_tokens=3, **WITH_LOGITS)[CACHE]
    assert type(cache) is transformers.DynamicCache
    assert not calls


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_accelerated_and_outlives_the_original(calls, duplicate):
    model, options = hf.accelerate(default("llama")), batch(5) | {"max_new_tokens": 3} | WITH_LOGITS
    expected, twin, original = (
        model.generate(**options).logits,
        duplicate(model),
        weakref.ref(model),
    )
    gc.disable()
    try:
        del model
        assert original() is None  # so no cycle holds on to its weights
    finally:
        gc.enable()
    calls.clear()
    torch.testing.assert_close(twin.generate(**options).logits, expected, **EXACT)
    assert calls["cache"]


def test_save_pretrained_writes_nothing_of_ours(tmp_path):
    def saved(model, folder):
        model.save_pretrained(tmp_path / folder)
        return {file.name: file.read_bytes() for file in (tmp_path / folder).iterdir()}

    stock, ours = twins(default("llama"))
    assert saved(ours, "ours") == saved(stock, "stock")


def test_a_second_call_changes_the_precision():
    once, options = hf.accelerate(default("llama"), "float32"), batch(200) | WITH_LOGITS
    twice = hf.accelerate(hf.accelerate(default("llama"), "int8"), "float32")
    logits = (model.generate(**options, max_new_tokens=3).logits for model in (once, twice))
    torch.testing.assert_close(*logits, **EXACT)


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="precision must be one of"):
        hf.accelerate(default("llama"), "int4")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        hf.accelerate("gpt2")


@linux_only
def test_a_pickle_works_in_a_new_process_and_in_its_forked_child(tmp_path):
    model, ids = hf.accelerate(default("llama")), batch(300)["input_ids"]
    torch.save((model, ids, model.generate(ids, max_new_tokens=4)), tmp_path / "job.pt")
    run_python(f"""
        import os, signal, torch
        model, ids, expected = torch.load({str(tmp_path / "job.pt")!r}, weights_only=False)
        torch.set_num_threads(2)
        result = model.generate(ids, max_new_tokens=4, return_dict_in_generate=True)
        assert type(result[{CACHE!r}]).__module__.startswith("pysoftmax")
        if os.fork() == 0:
            signal.alarm(60)
            torch.set_num_threads(1)  # as PyTorch itself needs after a fork
            os._exit(not torch.equal(model.generate(ids, max_new_tokens=4), expected))
        assert os.wait()[1] == 0
        """)


def test_the_private_names_that_we_rely_on_have_not_moved():
    from transformers.utils import output_capturing

    mixin, model = transformers.GenerationMixin, default("llama")
    prepare = list(inspect.signature(mixin._prepare_cache_for_generation).parameters)
    assert prepare[:3] == ["self", "generation_config", "model_kwargs"]
    known = inspect.unwrap(mixin.generate).__code__
    assert {"model_kwargs", "streamer"} <= {*known.co_varnames, *known.co_cellvars}
    assert model.config._attn_implementation == "sdpa"
    assert model._can_set_attn_implementation()
    assert output_capturing._active_collector.get() is None


def test_restore_leaves_nothing_of_ours(calls):
    stock, ours = twins(default("llama"), None)
    assert hf.restore(ours) is ours
    assert b"pysoftmax" not in pickle.dumps(ours)
    options = batch(150, 4) | {"max_new_tokens": 3} | WITH_LOGITS
    expected = stock.generate(**options).logits
    torch.testing.assert_close(ours.generate(**options).logits, expected, **EXACT)
    assert not calls
    hf.accelerate(ours).generate(**options)
    assert calls["cache"]


def test_a_shallow_copy_outlives_the_original(calls):
    model, options = hf.accelerate(default("llama")), batch(5) | {"max_new_tokens": 3}
    expected, twin = model.generate(**options), copy.copy(pickle.loads(pickle.dumps(model)))
    calls.clear()
    assert torch.equal(twin.generate(**options), expected)
    assert calls["cache"]


@pytest.mark.parametrize(
    "build", [transformers.LlamaForCausalLM, transformers.AutoModelForCausalLM.from_config]
)
@torch.no_grad()
def test_a_layers_config_builds_a_model(build):
    stock, ours = twins(default("llama"))
    model = build(ours.model.layers[0].self_attn.config).eval()
    model.load_state_dict(stock.state_dict())
    assert ours.config._attn_implementation == "sdpa"
    torch.testing.assert_close(model(**batch(6, 4))[0], stock(**batch(6, 4))[0], **CLOSE)


def test_importing_changes_nothing_in_other_libraries():
    run_python("""
        import sys, torch, transformers
        owners = transformers.GenerationMixin, transformers.PreTrainedModel, torch.nn.functional
        state = lambda: [list(sys.meta_path), *(dict(vars(owner)) for owner in owners)]
        before = state()
        import pysoftmax.hf, pysoftmax.torch
        assert state() == before
        """)


def test_a_layers_config_equals_the_models():
    model, other = (hf.accelerate(default("llama", vocab_size=n)) for n in (97, 98))
    first, second = (layer.self_attn.config for layer in model.model.layers)
    assert first == model.config == second == first
    assert first != other.config != second
