"""pysoftmax.hf.Cache, against transformers' own cache and attention."""

import copy
import pickle

import numpy as np
import pytest

import pysoftmax as ps

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("pysoftmax.hf")
hf.register()

import architectures  # noqa: E402
from tiny_models import (  # noqa: E402
    CACHE,
    CLOSE,
    DECODER,
    DECODERS,
    SMALL,
    WITH_LOGITS,
    batch,
    recordings,
    tiny,
    twins,
    whisper,
)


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
    assert torch.equal(model.generate(**options, **{CACHE: cache}), expected)
    assert cache.get_seq_length() == expected.shape[1] - 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@torch.no_grad()
def test_a_copied_cache_goes_on_with_a_chunk(dtype):
    model, ids, cache = tiny("llama").to(dtype), batch(20)["input_ids"], hf.Cache()
    expected = model(ids, output_attentions=True)
    model.set_attn_implementation("pysoftmax")
    model(ids[:, :15], **{CACHE: cache})
    ours = model(ids[:, 15:], **{CACHE: copy.deepcopy(cache)}, output_attentions=True)
    error = {"atol": 0.2 if dtype == torch.bfloat16 else 5e-3, "rtol": 0}
    torch.testing.assert_close(ours.logits, expected.logits[:, 15:], **error)
    torch.testing.assert_close(ours.attentions[1], expected.attentions[1][:, :, 15:], **error)
    assert cache.get_seq_length() == 15


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_another_attention_gets_exact_tensors(name, attention):
    model = tiny(name, attention)
    options = batch(5, 3) | {"max_new_tokens": 3} | WITH_LOGITS
    ours = model.generate(**options, **{CACHE: hf.Cache("int8")})
    torch.testing.assert_close(ours.logits, model.generate(**options).logits, atol=0, rtol=0)


def test_an_encoder_decoder_takes_it_for_self_attention_only():
    model, options = tiny("bart"), batch(9, 4) | {"max_new_tokens": 8}
    expected = model.generate(**options)
    model.set_attn_implementation("pysoftmax")
    both = transformers.EncoderDecoderCache(hf.Cache(), transformers.DynamicCache())
    assert torch.equal(model.generate(**options, **{CACHE: both}), expected)
    with pytest.raises(ValueError, match="cross-attention"):
        model.generate(**options, **{CACHE: hf.Cache()})


@pytest.mark.parametrize("history", ["new", "filled", "cropped", "emptied", "reset", "repeated"])
@torch.no_grad()
def test_it_answers_as_a_dynamic_cache_does(history):
    model, ours, stock = tiny("llama"), hf.Cache(), transformers.DynamicCache()
    model.set_attn_implementation("pysoftmax")
    for cache in (ours, stock):
        if history != "new":
            model(**batch(6, 4), **{CACHE: cache})
        if history in ("cropped", "emptied"):
            cache.crop(torch.tensor(-2) if history == "cropped" else -9)
        if history == "reset":
            cache.reset()
        if history == "repeated":
            cache.batch_repeat_interleave(2)

    def facts(holder):
        """Every public attribute that is plain data, so that a new one can't go unnoticed."""
        names = {name for name in dir(holder) if name[0] != "_"} - {"layers", "keys", "values"}
        values = {name: getattr(holder, name) for name in names}
        return {name: value for name, value in values.items() if isinstance(value, int | list)}

    assert facts(stock).items() <= facts(ours).items()
    assert ours.is_initialized == (history not in ("new", "reset"))
    assert (len(ours), ours.get_seq_length()) == (len(stock), stock.get_seq_length())
    assert ours.get_mask_sizes(3, 1) == stock.get_mask_sizes(3, 1)
    for mine, theirs in zip(ours.layers, stock.layers, strict=True):
        assert facts(theirs).items() <= facts(mine).items()
        assert mine.device == theirs.device


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_its_keys_can_be_read_and_changed(name):
    def logits(model, cache):
        for chunk in (slice(0, 3), slice(3, 4), slice(4, 9), slice(9, 10)):
            model(batch(10, 10)["input_ids"][:, chunk], **{CACHE: cache})
        cache.layers[0].keys[:, :, -2:] *= 3
        cache.layers[1].values = -cache.layers[1].values
        return model(torch.tensor([[5], [6]]), **{CACHE: cache}).logits, [x[:2] for x in cache]

    model = tiny(name)
    expected = logits(model, transformers.DynamicCache(config=model.config))
    ours = logits(hf.accelerate(model, "float32"), hf.Cache("float32", config=model.config))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize(
    "duplicate", [hf.Cache.fork, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]
)
def test_a_fork_goes_its_own_way(name, duplicate):
    stock, ids = tiny(name), batch(140, 140)["input_ids"]
    model = hf.accelerate(copy.deepcopy(stock), "float32")
    cache = model(ids[:, :135])[CACHE]
    branches = {136: duplicate(cache), 137: cache}
    for _ in range(2):
        logits = {i: model(ids[:, [i]], **{CACHE: branch}).logits for i, branch in branches.items()}
    for i, ours in logits.items():
        expected = stock(ids[:, [*range(135), i, i]]).logits[:, -1:]
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_its_bytes_follow_the_precision_and_the_window():
    def bytes_after(name, precision):
        model = hf.accelerate(tiny(name, "sdpa", head_dim=64), precision)
        cache = model(batch(2047)["input_ids"])[CACHE]
        return model(torch.tensor([[5]]), **{CACHE: cache})[CACHE].nbytes

    numbers = 2 * 2 * 2 * 2048 * 64  # layers, keys and values, heads, tokens, head size
    for precision, size in (("float32", 4), ("int16", 2), ("int8", 1)):
        assert size <= bytes_after("llama", precision) / numbers < size + 0.5
    assert bytes_after("mistral", "float32") < numbers * 4 / 7  # all but two pages are gone


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ["moshi", "qwen3_next"])
def test_it_gets_the_window_or_the_state_that_a_model_needs(model_type):
    classes = architectures.registry(architectures.GENERATING)
    _, model, cases = architectures.tiny_model(model_type, classes)
    options = cases[0][0] | {"max_new_tokens": 3, "do_sample": False} | WITH_LOGITS
    expected = model.generate(**options).logits
    model.set_attn_implementation("pysoftmax")
    ours = model.generate(**options, **{CACHE: hf.Cache("float32")}).logits
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, "int4", transformers.LlamaConfig()])
def test_a_wrong_type_is_refused_at_once(dtype):
    with pytest.raises((TypeError, ValueError), match="dtype"):
        hf.Cache(dtype)


@torch.no_grad()
def test_paligemma_goes_on_causally_after_its_prefix():
    torch.manual_seed(0)
    config = transformers.PaliGemmaConfig(
        text_config=DECODER | {"model_type": "gemma"},
        vision_config=SMALL | {"model_type": "siglip_vision_model", "image_size": 16},
        projection_dim=32,
    )
    model, ids = transformers.PaliGemmaForConditionalGeneration(config).eval(), batch(12)

    def second_chunk(attention, cache):
        model.set_attn_implementation(attention)
        for chunk in ids["input_ids"].split(6, dim=1):
            logits = model(chunk, token_type_ids=torch.zeros_like(chunk), **{CACHE: cache}).logits
        return logits

    expected = second_chunk("eager", transformers.DynamicCache())
    ours = second_chunk("pysoftmax", hf.Cache("float32"))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lengths", [(3,), (9,), (9, 4)])
def test_gemma_4_shares_its_keys_between_layers(lengths):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 5}
    config = transformers.Gemma4TextConfig(
        **DECODER | sizes,
        layer_types=["sliding_attention", "full_attention"] * 2,
        global_head_dim=8,
        vocab_size_per_layer_input=97,
        hidden_size_per_layer_input=8,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    options = batch(*lengths) | {"max_new_tokens": 4}
    options |= WITH_LOGITS
    expected = model.eval().generate(**options).logits
    model.set_attn_implementation("pysoftmax")
    ours = model.generate(**options, **{CACHE: hf.Cache("float32")}).logits
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["LoraConfig", "PrefixTuningConfig", "PromptTuningConfig"])
def test_peft_generates_as_with_its_own_cache(method):
    peft = pytest.importorskip("peft")
    size = {"init_lora_weights": False} if method == "LoraConfig" else {"num_virtual_tokens": 3}
    base, options = tiny("llama"), batch(6, 4) | {"max_new_tokens": 6}
    model = peft.get_peft_model(base, getattr(peft, method)(task_type="CAUSAL_LM", **size)).eval()
    expected = model.generate(**options)
    base.set_attn_implementation("pysoftmax")
    assert torch.equal(hf.generate(model, **options, **{CACHE: hf.Cache("float32")}), expected)


def test_whisper_is_right_for_one_segment_and_refuses_a_second():
    model, options = whisper(), {"max_new_tokens": 6, "return_timestamps": True, "language": "en"}
    expected = model.generate(**recordings(40), max_new_tokens=6)
    model.set_attn_implementation("pysoftmax")

    def cache():
        return {CACHE: transformers.EncoderDecoderCache(hf.Cache(), transformers.DynamicCache())}

    assert torch.equal(model.generate(**recordings(40), max_new_tokens=6, **cache()), expected)
    with pytest.raises(ValueError, match="on top of an earlier one"):
        model.generate(**recordings(100), **options, **cache())


@pytest.mark.parametrize("length", [9, 130])
@torch.no_grad()
def test_a_forks_tensors_are_its_own(length):
    cache = hf.accelerate(tiny("llama", "sdpa"))(**batch(length))[CACHE]
    fork, before = cache.fork(), copy.deepcopy(cache)
    fork.layers[0].values.add_(1)
    assert torch.equal(cache.layers[0].values, before.layers[0].values)


def test_update_copies_what_it_is_given_and_returns_tensors_that_read_as_stocks():
    cache, x = hf.Cache(), torch.randn(1, 2, 3, 8)
    given = x.clone()
    first, _ = cache.update(given, given, 0)
    given.zero_()
    second, _ = cache.update(x, x, 0)
    assert np.array_equal(ps.softmax(second), ps.softmax(torch.cat([x, x], dim=2)))
    assert torch.equal(first, x)


@torch.no_grad()
def test_its_class_takes_what_a_dynamic_caches_does():
    model = hf.accelerate(tiny("llama", "sdpa"), "float32")
    cache, step = model(**batch(9))[CACHE], torch.tensor([[5]])
    pairs = [layer[:2] for layer in cache]
    expected = model(step, **{CACHE: cache}).logits
    for twin in (type(cache)(pairs), type(cache)(ddp_cache_data=iter(pairs), config=model.config)):
        torch.testing.assert_close(model(step, **{CACHE: twin}).logits, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("cache", [lambda: None, lambda: hf.Cache("int8")], ids=["default", "own"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_padding_takes_no_room_and_teaches_the_frames_nothing(attention, cache):
    model = hf.accelerate(tiny("llama", attention), "int8")
    inputs = batch(300, 40)
    rows = model.generate(**inputs, **{CACHE: cache()}, max_new_tokens=2, **WITH_LOGITS)[CACHE]
    alone = model.generate(inputs["input_ids"][1:, -40:], max_new_tokens=2, **WITH_LOGITS)[CACHE]
    (long, short), (same,) = rows.layers[0].store.rows, alone.layers[0].store.rows
    assert (len(long), len(short), rows.get_seq_length()) == (301, 41, 301)
    np.testing.assert_allclose(short.read()[0], same.read()[0], atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
@torch.no_grad()
def test_any_history_with_padding_anywhere_equals_stock(name, seed):
    rng, stock = (
        np.random.default_rng(seed),
        tiny(name, "eager" if seed % 2 else None, attn_logit_softcapping=None),
    )
    ours = hf.accelerate(copy.deepcopy(stock), "float32")
    caches = [None, hf.Cache("float32", config=stock.config) if seed % 3 else None]
    mask = torch.ones(3, 0, dtype=torch.long)
    for _ in range(9):
        count = int(rng.choice([1, 1, 1, 2, 7, 135]))
        real = torch.asarray(rng.random((3, count)) < rng.choice([0.1, 0.6, 1], (3, 1))) | (
            count == 1
        )
        mask, ids = torch.cat([mask, real], dim=1), torch.asarray(rng.integers(97, size=(3, count)))
        outputs = [m(ids, mask, **{CACHE: c}) for m, c in zip((stock, ours), caches, strict=True)]
        torch.testing.assert_close(*(x.logits[real] for x in outputs), atol=1e-3, rtol=1e-3)
        caches, rows = [x[CACHE] for x in outputs], torch.asarray(rng.integers(3, size=3))
        dropped = int(rng.integers(min(mask.shape[1], 4))) if name == "llama" else 0
        mask = mask[rows, : mask.shape[1] - dropped]
        for cache in caches:
            cache.reorder_cache(rows)
            if dropped:
                cache.crop(-dropped)
    assert all(hasattr(layer, "store") for layer in caches[1].layers)
    for expected, actual in zip(*caches, strict=True):
        real = mask[:, None, -expected[0].shape[2] :, None]
        torch.testing.assert_close(actual[0] * real, expected[0] * real, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_a_token_that_a_custom_mask_hides_for_one_call_is_no_padding():
    def logits(model):
        ids, seen = batch(9)["input_ids"], torch.ones(1, 1, 4, 8, dtype=torch.bool).tril(3)
        cache = model(ids[:, :3])[CACHE]
        model(ids[:, 3:4], **{CACHE: cache})
        model(ids[:, 4:8], seen, **{CACHE: cache})
        return model(ids[:, 8:], **{CACHE: cache}).logits

    expected = logits(model := tiny("llama", "sdpa"))
    torch.testing.assert_close(logits(hf.accelerate(model, "float32")), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_shallow_copy_of_a_layer_goes_its_own_way():
    layer = hf.accelerate(tiny("llama", "sdpa"))(**batch(9))[CACHE].layers[0]
    copy.copy(layer).update(*torch.ones(2, 1, 2, 3, 8))
    assert layer.get_seq_length() == 9


def step_after_padding(model, length, mask, read_keys=False, paged=False):
    with torch.no_grad():
        cache = model(**batch(length, length - 5))[CACHE]
        cache = cache.fork() if paged else cache
        assert not read_keys or cache.layers[0].keys is not None
        return model(torch.tensor([[5], [6]]), attention_mask=mask, **{CACHE: cache}).logits


def masks_that_show_all(length):
    return None, torch.ones(2, length + 1, dtype=torch.long), torch.zeros(2, 1, 1, length + 1)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_padding_that_is_shown_later_is_attended_to_or_refused(attention):
    stock, model = twins(tiny("llama", attention))
    for length in (20, 200):
        for mask in masks_that_show_all(length):
            torch.testing.assert_close(
                *(step_after_padding(m, length, mask) for m in (stock, model)), **CLOSE
            )
    for mask, read_keys in [
        *((m, False) for m in masks_that_show_all(200)),
        (torch.ones(2, 201), True),
    ]:
        with pytest.raises(ValueError, match=r"padding.*DynamicCache"):
            step_after_padding(model, 200, mask, read_keys, paged=True)


@pytest.mark.parametrize("length", [20, 200])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_batch_may_shrink_to_no_rows(name, length):
    shapes = []
    for model in twins(tiny(name)):
        with torch.no_grad():
            cache = model(**batch(length, length - 5))[CACHE]
        cache.batch_select_indices(torch.zeros(2, dtype=torch.bool))
        shapes.append([(layer.keys.shape, layer.values.shape) for layer in cache.layers])
    assert shapes[0] == shapes[1]
