"""The transformers plug-in, against transformers' own attention and generation."""

import numpy as np
import pytest

import pysoftmax as ps

from helpers import run_docstring

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("pysoftmax.hf")
hf.register()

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


def tiny(name, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    kind = "ForCausalLM" if name in DECODERS else "ForSeq2SeqLM" if name == "bart" else ""
    model = getattr(transformers, f"AutoModel{kind}").from_config(
        config, attn_implementation="eager"
    )
    return model.eval()


def batch(*lengths):
    ids = torch.asarray(np.random.default_rng(0).integers(3, 97, (len(lengths), max(lengths))))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


@pytest.fixture
def model():
    return tiny("llama")


@pytest.fixture
def calls(monkeypatch):
    """So that a test can't pass on transformers' own attention."""
    seen, attention = [], ps.attention
    monkeypatch.setattr(ps, "attention", lambda *a, **k: seen.append(k) or attention(*a, **k))
    return seen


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


def test_training_and_dropout_are_refused():
    model = tiny("llama", attention_dropout=0.1)
    model.set_attn_implementation("pysoftmax")
    with pytest.raises(TypeError, match="no gradients"):
        model(**batch(4))
    with torch.no_grad(), pytest.raises(ValueError, match="no dropout"):
        model.train()(**batch(4))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_k": 0, "top_p": 0.8, "repetition_penalty": 1.3},
        {"min_p": 0.1, "no_repeat_ngram_size": 1, "suppress_tokens": [5, 6]},
        {"typical_p": 0.7, "eta_cutoff": 0.01},
    ],
)
@pytest.mark.parametrize("source", ["keywords", "argument", "model"])
def test_each_setting_applies_once(model, settings, source):
    settings = settings | {"do_sample": True, "max_new_tokens": 1}
    options = batch(9) | {"output_scores": True, "return_dict_in_generate": True}
    if source == "model":
        model.generation_config.update(**settings)
    elif source == "argument":
        options["generation_config"] = transformers.GenerationConfig(**settings)
    else:
        options |= settings
    expected = model.generate(**options).scores[0].softmax(-1)
    result = hf.generate(model, **options, rng=0)
    torch.testing.assert_close(result.scores[0].exp(), expected)
    assert result.sequences[0, -1] == ps.categorical(expected[0], rng=0)


def test_each_sequence_has_a_sampler_with_its_own_prompt(model):
    settings = {"rng": 3, "top_k": 0, "repetition_penalty": 1.5, "frequency_penalty": 0.5}
    inputs = batch(4, 9)
    options = {"do_sample": True, "output_logits": True, "return_dict_in_generate": True}
    result = hf.generate(model, **inputs, **settings, **options, max_new_tokens=20)
    sampler = ps.Sampler(**settings)
    sampler.reset(inputs["input_ids"][0, 5:])
    assert result.sequences[0, 9:].tolist() == [sampler.sample(step[0]) for step in result.logits]


def test_copies_differ_and_a_seed_repeats_them(model):
    options = batch(5) | {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 12}
    tokens = hf.generate(model, **options, rng=0)
    assert len(tokens.unique(dim=0)) == 3
    assert torch.equal(hf.generate(model, **options, rng=0), tokens)


def test_stopping_padding_and_the_callers_processors(model):
    def favour_even(ids, scores):
        return scores + 2 * (torch.arange(97) % 2 == 0)

    options = batch(9, 4) | {"max_new_tokens": 12}
    options |= {"repetition_penalty": 1.5, "logits_processor": [favour_even]}
    options["eos_token_id"] = int(model.generate(**options)[0, 12])
    expected = model.generate(**options)
    assert expected[0, -1] == 0
    assert torch.equal(hf.generate(model, **options), expected)


def test_streaming(model):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor([-1]))

    streamer = Streamer()
    tokens = hf.generate(model, **batch(3), do_sample=True, max_new_tokens=5, streamer=streamer)
    assert [t for part in streamer for t in part.flatten().tolist()] == [*tokens[0].tolist(), -1]


@pytest.mark.parametrize(
    "option", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"top_p": 2, "do_sample": True}]
)
def test_refusals_name_the_option(model, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        hf.generate(model, **batch(3), max_new_tokens=1, **option)


@pytest.mark.parametrize("name", hf.__all__)
def test_docstring(model, name):
    run_docstring(getattr(hf, name), pysoftmax=ps, model=model, torch=torch)
