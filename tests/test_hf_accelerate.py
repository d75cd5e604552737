"""Whole jobs after `accelerate`, against the stock model."""

import copy
import gc
import inspect
import logging
import pickle
import weakref
from unittest import mock

import pytest

from pysoftmax._boundary import native

from helpers import linux_only, run_python

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("pysoftmax.hf")

from tiny_models import (  # noqa: E402
    CACHE,
    CONFIGS,
    DECODERS,
    SMALL,
    WITH_LOGITS,
    batch,
    counted_calls,
    recordings,
    tiny,
    whisper,
)

CLOSE, EXACT = {"atol": 1e-4, "rtol": 1e-4}, {"atol": 0, "rtol": 0}


@pytest.fixture
def calls():
    with counted_calls() as counts:
        yield counts


@pytest.fixture
def logged():
    """The plug-in's log lines, also those that it has given before."""
    lines, logger, handler = [], logging.getLogger("transformers.pysoftmax"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.warning_once.cache_clear()
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


def twins(stock, precision="float32"):
    return stock, hf.accelerate(copy.deepcopy(stock), precision)


def default(name, **changes):
    """With the attention that transformers chooses. SDPA has no softcap."""
    return tiny(name, "eager" if name == "gemma2" else None, **changes)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("lengths", [(20,), (20, 3, 11)])
@torch.no_grad()
def test_a_forward_call_equals_stock_also_at_the_padding(calls, logged, name, lengths):
    for stock, ours in (twins(default(name)), twins(tiny(name, "eager"))):
        calls.clear()
        torch.testing.assert_close(ours(**batch(*lengths))[0], stock(**batch(*lengths))[0], **CLOSE)
        assert calls["arrays"] >= 2
    assert not logged


@pytest.mark.parametrize("name", [*DECODERS, "bart"])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((150, 3, 11), {}),
        ((1,), {"do_sample": True, "num_return_sequences": 2}),
        ((12, 7), {"num_beams": 3}),
        ((30,), {"prompt_lookup_num_tokens": 3}),
        ((9,), {"assistant_model": True}),
    ],
    ids=["padded", "sampled", "beams", "lookup", "assistant"],
)
def test_generation_equals_stock(calls, logged, name, lengths, options):
    def generate(model, assistant):
        torch.manual_seed(0)
        extra = {"assistant_model": assistant} if "assistant_model" in options else {}
        return model.generate(
            **batch(*lengths), **options | extra, max_new_tokens=12, **WITH_LOGITS
        )

    assistants = twins(default("bart" if name == "bart" else "gpt2", initializer_range=0.2))
    expected, ours = map(generate, twins(default(name)), assistants)
    assert torch.equal(ours.sequences, expected.sequences)
    torch.testing.assert_close(ours.logits, expected.logits, atol=1e-3, rtol=1e-3)
    assert calls["cache"]
    assert not logged


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize(("precision", "bound"), [("int16", 1e-3), ("int8", 1e-1)])
@torch.no_grad()
def test_the_precision_reaches_the_cache(name, precision, bound):
    def last_logits(model):
        ids = batch(300, 300)["input_ids"]
        cache = model(ids[:, :150])[CACHE]
        model(ids[:, 150:-1], **{CACHE: cache})
        return model(ids[:, -1:], **{CACHE: cache}).logits

    changes = {"sliding_window": 140} if name == "mistral" else {}
    expected, ours = map(last_logits, twins(default(name, **changes), precision))
    assert bound / 100 < (ours - expected).norm() / expected.norm() < bound


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_generate_as_closely_to_float32_as_stock(calls, dtype):
    stock, ours = twins(default("llama").to(dtype), "int16")
    ids = batch(20, 20, 20, 20)["input_ids"]

    @torch.no_grad()
    def logits(model):
        cache = model(ids[:, :4])[CACHE]
        return torch.cat([model(x, **{CACHE: cache}).logits for x in ids[:, 4:].split(1, 1)])

    exact = logits(copy.deepcopy(stock).float())
    assert (logits(ours) - exact).abs().mean() < 1.2 * (logits(stock) - exact).abs().mean()
    assert calls["cache"]


def word_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(97)}, "w2"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w0", padding_side="left"
    )


@pytest.mark.parametrize("batch_size", [1, 2])
def test_each_prompt_of_a_pipeline_gets_a_fresh_cache(calls, batch_size):
    def texts(model):
        pipeline = transformers.pipeline("text-generation", model, tokenizer=word_tokenizer())
        prompts = ["w5 w6 w7", "w9", "w5 w6 w7 w8 w30"]
        return pipeline(prompts, max_new_tokens=6, do_sample=False, batch_size=batch_size)

    expected, ours = map(texts, twins(default("llama")))
    assert ours == expected
    assert calls["cache"]


def test_a_streamer_gets_stocks_text(calls):
    def streamed(model):
        streamer = transformers.TextIteratorStreamer(word_tokenizer())
        model.generate(**batch(5), max_new_tokens=6, streamer=streamer)
        return list(streamer)

    expected, ours = map(streamed, twins(default("llama")))
    assert ours == expected
    assert calls["cache"] == 2 * 5


@pytest.mark.parametrize("name", DECODERS)
def test_a_chat_of_three_turns_goes_on_with_its_cache(name):
    def chat(model):
        ids, cache, logits = batch(4)["input_ids"], None, []
        for turn in (9, 2, 140):
            ids = torch.cat([ids, batch(turn)["input_ids"]], dim=1)
            mask = torch.ones_like(ids)
            reply = model.generate(
                ids, attention_mask=mask, max_new_tokens=4, **{CACHE: cache}, **WITH_LOGITS
            )
            ids, cache = reply.sequences, reply[CACHE]
            logits += reply.logits
        return logits, cache

    (expected, stock_cache), (ours, cache) = map(chat, twins(default(name)))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)
    assert type(cache) is hf.Cache
    assert all(layer.store.rows for layer in cache.layers)
    assert cache.get_seq_length() == stock_cache.get_seq_length()


def test_a_sliding_layer_holds_only_its_window():
    model = hf.accelerate(default("mistral", num_hidden_layers=1), "float32")
    cache = model.generate(**batch(3), max_new_tokens=600, **WITH_LOGITS)[CACHE]
    token_bytes = 2 * 2 * 8 * 4
    assert 0 < cache.nbytes < 400 * token_bytes  # the window, and the pages that it touches


@pytest.mark.parametrize(
    "asked", ["passed", {"cache_implementation": "static"}, {"cache_implementation": "dynamic"}]
)
@torch.no_grad()
def test_a_cache_that_the_user_chooses_is_used_as_it_is(calls, asked):
    def generate(model):
        options = {CACHE: transformers.DynamicCache()} if asked == "passed" else asked
        return model.generate(**batch(6, 6), max_new_tokens=3, **options, **WITH_LOGITS)

    stock, model = twins(default("llama"))
    expected, ours = generate(stock), generate(model)
    torch.testing.assert_close(ours.logits, expected.logits, **CLOSE)
    assert type(ours[CACHE]) is type(expected[CACHE])
    passed = transformers.DynamicCache()
    assert type(model(**batch(6), **{CACHE: passed})[CACHE]) is transformers.DynamicCache
    assert set(calls) == {"arrays"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["LoraConfig", "PrefixTuningConfig", "PromptTuningConfig"])
@pytest.mark.parametrize("accelerated", ["before", "after"])
def test_peft_generates_as_stock(calls, method, accelerated):
    peft = pytest.importorskip("peft")
    size = {"init_lora_weights": False} if method == "LoraConfig" else {"num_virtual_tokens": 3}

    def adapted(base):
        torch.manual_seed(1)
        return peft.get_peft_model(
            base, getattr(peft, method)(task_type="CAUSAL_LM", **size)
        ).eval()

    stock, ours = map(adapted, twins(default("llama")))
    ours = ours if accelerated == "before" else twins(stock)[1]
    options = batch(6, 4) | {"max_new_tokens": 6} | WITH_LOGITS
    torch.testing.assert_close(
        ours.generate(**options).logits, stock.generate(**options).logits, **CLOSE
    )
    assert calls[
        "arrays" if method == "PrefixTuningConfig" else "cache"
    ]  # It passes its own cache.


@pytest.mark.parametrize(
    ("frames", "options"),
    [
        ((40,), {"return_dict_in_generate": True}),
        ((40, 40), {"num_beams": 2}),
        ((130, 90), {"return_timestamps": True, "condition_on_prev_tokens": True}),
        ((100,), {"return_timestamps": True, "temperature": (0.0, 0.5), "logprob_threshold": 0.0}),
    ],
    ids=["short", "beams", "long", "retries"],
)
def test_each_segment_of_whisper_gets_a_fresh_cache(calls, logged, frames, options):
    def transcribe(model):
        torch.manual_seed(0)
        result = model.generate(**recordings(*frames), max_new_tokens=6, **options)
        return result["sequences"] if isinstance(result, dict) else result

    assert torch.equal(*map(transcribe, twins(whisper())))
    assert calls["cache"]
    assert not logged


def test_cross_attention_is_stored_once_and_can_still_be_read():
    def cross(model):
        cache = model.generate(**batch(9, 4), max_new_tokens=5, **WITH_LOGITS)[CACHE]
        return cache.cross_attention_cache

    expected, ours = map(cross, twins(default("bart")))
    assert [len(row) for row in ours.layers[0].store.rows] == [9, 9]
    assert not ours.layers[0].store.waiting
    torch.testing.assert_close([x[:2] for x in ours], [x[:2] for x in expected], **CLOSE)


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


@torch.no_grad()
def test_a_cache_that_was_read_goes_on_as_stocks_and_says_so(logged):
    model, ids = hf.accelerate(default("llama")), torch.arange(9)[None]
    cache = hf.Cache()
    model(ids, **{CACHE: cache})
    assert cache.layers[0].keys.shape[2] == 9
    assert not logged
    model(ids, **{CACHE: cache})
    assert any("read as tensors" in line for line in logged)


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


@pytest.mark.parametrize(
    ("dtype", "held"),
    [(torch.float32, "int16"), (torch.bfloat16, "bfloat16"), (torch.float16, "float16")],
)
@torch.no_grad()
def test_the_cache_follows_the_models_type(dtype, held):
    model = hf.accelerate(default("llama").to(dtype))
    for cache in (None, hf.Cache()):
        cache = model(**batch(130), **{CACHE: cache})[CACHE]
        assert cache.layers[0].store.rows[0].dtype == held


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_a_function_that_the_user_has_registered_is_called(logged, attention):
    mine = mock.Mock(wraps=transformers.models.llama.modeling_llama.eager_attention_forward)
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, {attention: mine}):
        hf.accelerate(tiny("llama", attention))(**batch(5))
    assert mine.call_count == 2
    assert "another function" in logged[0]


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


@pytest.mark.parametrize("draft", [3, 140])
def test_drafts_keep_our_cache_in_sliding_layers(draft):
    ids = batch(150)["input_ids"]
    options = {"prompt_lookup_num_tokens": draft, "max_new_tokens": 150} | WITH_LOGITS
    expected, ours = (m.generate(ids.repeat(1, 2), **options) for m in twins(default("gemma2")))
    assert torch.equal(ours.sequences, expected.sequences)
    assert draft > 128 or all(layer.store.rows for layer in ours[CACHE].layers)


@pytest.mark.parametrize("attention", [None, "eager", "pysoftmax"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_continuous_batching_attends_request_by_request(name, attention):
    pytest.importorskip("psutil")  # by which transformers sizes its paged cache

    def tokens(model):
        sizes = transformers.ContinuousBatchingConfig(
            num_blocks=16, max_batch_tokens=32, auto_switch_to_flash=False
        )
        config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
        prompts = [batch(length)["input_ids"][0].tolist() for length in (50, 3, 17)]
        results = model.generate_batch(prompts, config, sizes, progress_bar=False)
        return [result.generated_tokens for result in results.values()]

    hf.register()
    changes = {"attn_logit_softcapping": None} if name == "gemma2" else {}
    expected, model = tokens(tiny(name, "eager", **changes)), tiny(name, attention, **changes)
    with mock.patch.object(native, "attention", wraps=native.attention) as spy:
        assert (
            tokens(model if attention == "pysoftmax" else hf.accelerate(model, "float32"))
            == expected
        )
    assert [len(row) for row in expected] == [6, 6, 6]
    if "cache" in inspect.signature(transformers.AttentionInterface()["sdpa"]).parameters:
        return  # This transformers fills its paged cache inside its own attention function.
    packed = [call.kwargs for call in spy.call_args_list if "q_lengths" in call.kwargs]
    assert len(packed) >= 2 * 6
    assert all(call["mask"] is None for call in packed)


def test_importing_changes_nothing_in_other_libraries():
    run_python("""
        import sys, torch, transformers
        owners = transformers.GenerationMixin, transformers.PreTrainedModel, torch.nn.functional
        state = lambda: [list(sys.meta_path), *(dict(vars(owner)) for owner in owners)]
        before = state()
        import pysoftmax.hf, pysoftmax.torch
        assert state() == before
        """)
