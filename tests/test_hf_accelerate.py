"""Whole jobs after `accelerate`, against the stock model."""

import copy
import inspect
from unittest import mock

import pytest

from pysoftmax._boundary import native

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("pysoftmax.hf")

from tiny_models import (  # noqa: E402
    CACHE,
    CLOSE,
    CONFIGS,
    DECODERS,
    WITH_LOGITS,
    batch,
    default,
    recordings,
    tiny,
    twins,
    whisper,
)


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


@pytest.mark.parametrize(
    ("dtype", "held"),
    [(torch.float32, "int16"), (torch.bfloat16, "bfloat16"), (torch.float16, "float16")],
)
@torch.no_grad()
def test_the_cache_follows_the_models_type(dtype, held):
    model = hf.accelerate(default("llama").to(dtype))
    for cache in (None, hf.Cache()):
        cache = model(**batch(130), **{CACHE: cache})[CACHE]
        model(torch.tensor([[5]]), **{CACHE: cache})
        assert cache.layers[0].store.rows[0].dtype == held


@pytest.mark.parametrize("draft", [3, 140])
def test_drafts_keep_our_cache_in_sliding_layers(draft):
    ids = batch(150)["input_ids"]
    options = {"prompt_lookup_num_tokens": draft, "max_new_tokens": 150} | WITH_LOGITS
    expected, ours = (m.generate(ids.repeat(1, 2), **options) for m in twins(default("gemma2")))
    assert torch.equal(ours.sequences, expected.sequences)
    assert draft > 128 or all(layer.store.rows for layer in ours[CACHE].layers)


def batch_tokens(model):
    pytest.importorskip("psutil")  # by which transformers sizes its paged cache
    sizes = transformers.ContinuousBatchingConfig(
        num_blocks=16, max_batch_tokens=32, auto_switch_to_flash=False
    )
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    prompts = [batch(length)["input_ids"][0].tolist() for length in (50, 3, 17)]
    results = model.generate_batch(prompts, config, sizes, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize("attention", [None, "eager", "pysoftmax"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_continuous_batching_attends_request_by_request(name, attention):
    hf.register()
    changes = {"attn_logit_softcapping": None} if name == "gemma2" else {}
    expected, model = batch_tokens(tiny(name, "eager", **changes)), tiny(name, attention, **changes)
    with mock.patch.object(native, "attention", wraps=native.attention) as spy:
        assert (
            batch_tokens(model if attention == "pysoftmax" else hf.accelerate(model, "float32"))
            == expected
        )
    assert [len(row) for row in expected] == [6, 6, 6]
    if "cache" in inspect.signature(transformers.AttentionInterface()["sdpa"]).parameters:
        return  # This transformers fills its paged cache inside its own attention function.
    packed = [call.kwargs for call in spy.call_args_list if "q_lengths" in call.kwargs]
    assert len(packed) >= 2 * 6
    assert all(call["mask"] is None for call in packed)


@pytest.mark.parametrize("in_place", [False, True])
def test_continuous_batching_reads_a_mask_that_was_changed(in_place):
    def add_a_bias(layer, args, kwargs):
        if (mask := kwargs["attention_mask"]) is None:  # transformers only measures the model.
            return None
        bias = -3.0 * (torch.arange(mask.shape[-1]) % 3)
        return args, kwargs | {"attention_mask": mask.add_(bias) if in_place else mask + bias}

    plain, models = batch_tokens(tiny("llama")), twins(tiny("llama"))
    for model in models:
        model.model.layers[1].self_attn.register_forward_pre_hook(add_a_bias, with_kwargs=True)
    assert plain != batch_tokens(models[0]) == batch_tokens(models[1])


def test_a_copy_of_a_layers_config_is_its_own():
    model = hf.accelerate(tiny("llama"))
    config = model.model.layers[0].self_attn.config
    twin = copy.copy(config)
    twin.rms_norm_eps, twin.added = 0.5, 1
    assert (twin.rms_norm_eps, twin._attn_implementation) == (0.5, config._attn_implementation)
    assert model.config.rms_norm_eps != 0.5
    assert not hasattr(model.config, "added")
