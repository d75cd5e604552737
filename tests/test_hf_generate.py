"""The plug-in's generation, against stock `generate`."""

import copy
import functools
import shutil
import subprocess

import numpy as np
import pytest

import pysoftmax as ps

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
hf = pytest.importorskip("pysoftmax.hf")
hf.register()

from tiny_models import WHISPER_TOKENS, as_custom_generate, batch, recordings, tiny, tokens, whisper  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WITH_SCORES = {"output_scores": True, "return_dict_in_generate": True}


@pytest.fixture
def model():
    return tiny("llama")


SETTINGS = {
    "repetition_penalty": [0.7, 1.6],
    "no_repeat_ngram_size": [2, 3],
    "min_new_tokens": [4],
    "bad_words_ids": [[[5], [7, 8]]],
    "sequence_bias": [[[[9], 4.0], [[9, 9], -3.0]]],
    "renormalize_logits": [True],
    "num_return_sequences": [1],
}
TEXT_SETTINGS = SETTINGS | {
    "no_repeat_ngram_size": [1, 2],
    "eos_token_id": [9, [9, *range(40, 60)]],
    "forced_bos_token_id": [9],
    "forced_eos_token_id": [9],
    "exponential_decay_length_penalty": [(2, 1.5)],
    "suppress_tokens": [list(range(10, 40))],
    "begin_suppress_tokens": [list(range(50, 97))],
    "encoder_repetition_penalty": [1.5],
    "prefix_allowed_tokens_fn": [lambda row, ids: list(range(row + len(ids), 90))],
    "logits_processor": [[lambda ids, scores: scores - 3 * (torch.arange(97) % 2)]],
    "use_cache": [False],
}
WHISPER_SETTINGS = SETTINGS | {
    "language": ["en", "fr"],
    "task": ["translate"],
    "condition_on_prev_tokens": [True],
    "return_segments": [True],
}
STAGES = {
    "temperature": [0.6, 1.5],
    "top_k": [0, 5],
    "top_p": [0.8],
    "min_p": [0.1],
    "typical_p": [0.7],
    "epsilon_cutoff": [0.02],
    "eta_cutoff": [0.02],
}


def draw(rng, choices):
    chosen = (name for name in choices if rng.random() < 0.3)
    return {name: choices[name][rng.integers(len(choices[name]))] for name in chosen}


def problem(name, rng):
    if name == "whisper":
        frames = [(40,), (40, 40), (100,), (130, 50, 90)][rng.integers(4)]
        options = recordings(*frames) | {"return_timestamps": max(frames) > 40}
        return whisper(), options | draw(rng, WHISPER_SETTINGS) | {"max_new_tokens": 8}
    options = batch(*[(6,), (1,), (7, 2, 5)][rng.integers(3)]) | draw(rng, TEXT_SETTINGS)
    if "exponential_decay_length_penalty" in options:
        options["eos_token_id"] = 9
    return tiny(name), options | {"max_new_tokens": 8}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("name", ["llama", "bart", "whisper"])
def test_greedy_tokens_equal_stock(name, seed):
    model, options = problem(name, np.random.default_rng(seed))
    expected = tokens(model.generate(**options))
    model.set_attn_implementation("pysoftmax")
    assert tokens(hf.generate(model, **options)) == expected
    assert tokens(hf.generate(model, **options, dry_multiplier=0.0)) == expected


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("name", ["llama", "bart", "whisper"])
def test_sampled_tokens_equal_stock_on_the_same_numbers(monkeypatch, name, seed):
    rng = np.random.default_rng(seed)
    model, options = problem(name, rng)
    options |= draw(rng, STAGES) | {"do_sample": True, "num_return_sequences": 1 + seed % 4 // 3}
    if name == "whisper":
        options["temperature"] = [0.6, 1.5, (0.0, 0.5, 1.0), (0.4, 0.8)][seed % 4]
        options |= {"logprob_threshold": -1.2} if seed % 4 == 2 else {}
    numbers = np.random.RandomState(seed)  # All rows share one of these, in turn.

    def inverse_cdf(probs, num_samples):
        ends = probs.double().cumsum(-1)
        u = torch.asarray(numbers.random_sample((len(probs), 1)))
        return (ends <= u * ends[:, -1:]).sum(-1, keepdim=True)

    ours = tokens(hf.generate(model, **options, rng=np.random.RandomState(seed)))
    monkeypatch.setattr(torch, "multinomial", inverse_cdf)
    assert ours == tokens(model.generate(**options))


def test_greedy_scores_are_stock(model):
    options = batch(5, 3) | WITH_SCORES | {"max_new_tokens": 3, "repetition_penalty": 1.5}
    assert all(
        map(torch.equal, hf.generate(model, **options).scores, model.generate(**options).scores)
    )


@pytest.mark.parametrize("extra", [{}, {"do_sample": True}, {"penalty_window": 9}])
@pytest.mark.parametrize("sampling", [False, True])
def test_a_forced_token_beats_a_ban(model, extra, sampling):
    options = {"no_repeat_ngram_size": 2, "forced_eos_token_id": 2, "do_sample": sampling} | extra
    assert hf.generate(model, torch.tensor([[5, 2, 7, 5]]), max_new_tokens=1, **options)[0, -1] == 2


def test_a_row_with_no_token_left(model):
    options = batch(4, 4) | {"max_new_tokens": 2}
    options["logits_processor"] = [lambda ids, scores: scores + torch.tensor([[0], [-torch.inf]])]
    assert torch.equal(hf.generate(model, **options, dry_base=2), model.generate(**options))
    with pytest.raises(ValueError, match="every token of row 1"):  # as stock sampling fails
        hf.generate(model, **options, do_sample=True)


def test_top_k_keeps_ties_as_stock_does(model):
    options = batch(5) | WITH_SCORES | {"do_sample": True, "top_k": 3, "max_new_tokens": 1}
    options["logits_processor"] = [lambda ids, scores: (scores / 3).round()]
    expected = model.generate(**options).scores[0].softmax(-1)
    assert expected.count_nonzero() > 3
    torch.testing.assert_close(hf.generate(model, **options).scores[0].exp(), expected)


def test_whisper_reads_its_language_from_a_generation_config():
    model, inputs = whisper(), recordings(40) | {"max_new_tokens": 3}
    config = copy.deepcopy(model.generation_config)
    config.language, config.return_dict_in_generate = "fr", True
    result = hf.generate(model, **inputs, generation_config=config)
    assert result.sequences[0, 1] == WHISPER_TOKENS["lang_to_id"]["<|fr|>"]


@pytest.mark.parametrize("own", [{}, {"penalty_window": 50}, {"top_n_sigma": 9.0}])
def test_as_custom_generate_each_setting_applies_once(model, own):
    options = batch(9) | WITH_SCORES | {"do_sample": True, "max_new_tokens": 1, "top_k": 20}
    options |= {"temperature": 0.5, "repetition_penalty": 1.5}
    expected = model.generate(**options).scores[0].softmax(-1)
    result = model.generate(**options, **own, custom_generate=hf.generate, rng=0)
    torch.testing.assert_close(result.scores[0].exp(), expected)
    assert result.sequences[0, -1] == ps.categorical(expected[0], rng=0)


def test_wrapped_models(model):
    class Wrapper:
        def generate(self, **kwargs):
            return model.generate(**kwargs | {"temperature": 0.3})

    ids, options = batch(5)["input_ids"], {"do_sample": True, "rng": 1, "max_new_tokens": 9}
    expected = hf.generate(model, ids, temperature=0.3, **options)
    assert torch.equal(hf.generate(Wrapper(), inputs=ids, **options), expected)
    compiled = torch.compile(model, backend="eager")
    assert torch.equal(hf.generate(compiled, ids, temperature=0.3, **options), expected)


def test_a_model_that_drops_processors_is_refused(model):
    class Deaf:
        def generate(self, inputs, **_):
            return model.generate(inputs, max_new_tokens=1)

    with pytest.raises(ValueError, match=r"Deaf.*rng"):
        hf.generate(Deaf(), batch(3)["input_ids"], do_sample=True, rng=0)


def test_values_that_only_a_sampler_takes(model):
    options = batch(5) | {"max_new_tokens": 6}
    ours = hf.generate(model, **options, do_sample=True, temperature=0, repetition_penalty=2)
    assert torch.equal(ours, model.generate(**options, repetition_penalty=2.0))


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
    settings["penalty_window"] = 100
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


def as_a_partial(model, *args, rng=None, **options):
    return model.generate(*args, custom_generate=functools.partial(hf.generate, rng=rng), **options)


ROUTES = [hf.generate, as_custom_generate, as_a_partial]


@pytest.mark.parametrize("route", ROUTES)
def test_streaming(model, route):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor([-1]))

    streamer = Streamer()
    tokens = route(model, **batch(3), do_sample=True, max_new_tokens=5, streamer=streamer, rng=0)
    assert [t for part in streamer for t in part.flatten().tolist()] == [*tokens[0].tolist(), -1]


def test_stop_strings_get_their_tokenizer(model):
    vocabulary = {chr(code): code - 33 for code in range(33, 127)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    ids, options = batch(4)["input_ids"], {"max_new_tokens": 9}
    stop = tokenizer.decode(model.generate(ids, **options)[0, 5:7])
    options |= {"stop_strings": [stop], "tokenizer": tokenizer}
    expected = model.generate(ids, **options)
    assert expected.shape[1] == 7
    assert torch.equal(hf.generate(model, ids, **options), expected)
    model.generation_config.stop_strings = options.pop("stop_strings")
    assert torch.equal(hf.generate(model, ids, **options), expected)


@pytest.mark.parametrize("route", ROUTES)
def test_the_callers_own_warper_applies(model, route):
    options = batch(5) | WITH_SCORES | {"do_sample": True, "max_new_tokens": 1}
    options["logits_processor"] = [transformers.TemperatureLogitsWarper(0.4)]
    expected = model.generate(**options).scores[0].softmax(-1)
    torch.testing.assert_close(route(model, **options).scores[0].exp(), expected)


def test_whisper_takes_custom_generate():
    model, options = whisper(), recordings(100) | {"return_timestamps": True, "max_new_tokens": 6}
    assert tokens(as_custom_generate(model, **options, dry_base=2)) == tokens(
        model.generate(**options)
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "option",
    [
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": "llama"},
        {"top_p": -1, "do_sample": True},
    ],
)
def test_refusals_name_the_option(model, route, option):
    if "assistant_model" in option:
        option = {"assistant_model": model}
    with pytest.raises(ValueError, match=next(iter(option))):
        route(model, **batch(3), max_new_tokens=1, **option)


@pytest.mark.parametrize("option", [{"cache_implementation": "paged"}, {"token_healing": True}])
def test_what_would_bypass_our_loop_is_refused(model, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        hf.generate(model, **batch(3), max_new_tokens=1, **option)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stage", [{"top_n_sigma": 1.0}, {"mirostat_tau": 5}, {"draw": "gumbel"}])
def test_a_stage_without_sampling_is_refused(model, route, stage):
    with pytest.raises(ValueError, match=f"{next(iter(stage))} has no effect without do_sample"):
        route(model, **batch(3), max_new_tokens=1, **stage)


@pytest.mark.parametrize("own", [{}, {"presence_penalty": 0.1}])
def test_scores_stay_finite_where_a_probability_rounds_to_zero(model, own):
    options = batch(5) | WITH_SCORES | {"do_sample": True, "temperature": 0.01, "max_new_tokens": 1}
    expected = model.generate(**options).scores[0].log_softmax(-1)
    assert expected[expected.isfinite()].min() < -150
    torch.testing.assert_close(hf.generate(model, **options, **own).scores[0], expected)


@pytest.mark.parametrize(
    "off",
    [
        {"top_p": 1.5},
        {"typical_p": 2},
        {"epsilon_cutoff": 3.0},
        {"eta_cutoff": -1.0},
        {"no_repeat_ngram_size": -1},
    ],
)
def test_values_that_transformers_ignores(model, off):
    options = batch(5) | WITH_SCORES | off | {"do_sample": True, "max_new_tokens": 1}
    expected = model.generate(**options).scores[0].softmax(-1)
    ours = hf.generate(model, **options, penalty_window=9)
    torch.testing.assert_close(ours.scores[0].exp(), expected)


def with_a_processor(model, *, min_tokens, **options):
    processor = hf.SamplerProcessor(temperature=0, min_tokens=min_tokens)
    return model.generate(**options, logits_processor=[processor])


@pytest.mark.parametrize("route", [*ROUTES, with_a_processor])
def test_min_tokens_holds_back_the_models_end_token(model, route):
    options = batch(5) | {"max_new_tokens": 8}
    model.generation_config.eos_token_id = [96, int(model.generate(**options)[0, 5])]
    expected = model.generate(**options, min_new_tokens=4)
    assert model.generate(**options).shape[1] == 6 < expected.shape[1]
    assert torch.equal(route(model, **options, min_tokens=4), expected)


@pytest.mark.models
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak")
@pytest.mark.parametrize("repeats", [1, 14])  # one segment, and two
def test_whisper_tiny_transcribes_as_it_does_without_us(repeats):
    text = "The weather is fine today, and we are going home. " * repeats
    wave = np.frombuffer(subprocess.check_output(["espeak-ng", "--stdout", text])[44:], np.int16)
    audio = np.interp(np.arange(0, len(wave), 22_050 / 16_000), np.arange(len(wave)), wave / 32_768)
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    whole = {"truncation": False, "padding": "longest"} if repeats > 1 else {}
    inputs = processor(audio, sampling_rate=16_000, return_tensors="pt", **whole)
    options = {**inputs, "language": "en", "return_timestamps": True, "repetition_penalty": 1.1}
    expected = model.generate(**options)
    assert "going home" in processor.decode(expected[0])
    model.set_attn_implementation("pysoftmax")
    assert torch.equal(hf.generate(model, **options), expected)


def test_the_samplers_own_keywords_reach_it():
    model, inputs = tiny("llama"), batch(6) | {"max_new_tokens": 8}
    plain = model.generate(**inputs)[0, 6:].tolist()
    bans = {"banned_sequences": [plain[:2]], "stop_ids": [plain[0]], "min_tokens": 0}
    assert hf.generate(model, **inputs, **bans)[0, 6:8].tolist() != plain[:2]
    steering = {"draw": "gumbel", "dynatemp_range": 0.5, "mirostat_tau": 1e-3, "mirostat_eta": 0}
    assert hf.generate(model, **inputs, do_sample=True, **steering)[0, 6:].tolist() == plain


def test_top_h_exempt_tokens_and_adaptive_p_reach_the_sampler():
    model, inputs = tiny("llama"), batch(6) | WITH_SCORES | {"output_logits": True}
    prompt = inputs["input_ids"][0].tolist()
    exempt = {"repetition_penalty": 3.0, "penalty_exempt": prompt[:3]}
    for settings in ({"top_h": 0.4}, exempt, {"adaptive_target": 0.01}):
        result = hf.generate(model, **inputs, do_sample=True, top_k=0, max_new_tokens=1, **settings)
        sampler = ps.Sampler(**settings)
        sampler.reset(prompt)
        expected = torch.from_numpy(sampler.probs(result.logits[0][0]))
        torch.testing.assert_close(result.scores[0][0].softmax(-1), expected, check_dtype=False)


@pytest.mark.parametrize("own", [{"penalty_window": 1000}, {"logit_bias": {0: 0.0}}])
@pytest.mark.parametrize(
    ("setting", "processor"),
    [
        ({"repetition_penalty": 1.01}, transformers.RepetitionPenaltyLogitsProcessor(0.2)),
        ({"no_repeat_ngram_size": 9}, transformers.NoRepeatNGramLogitsProcessor(1)),
    ],
)
def test_a_callers_penalty_takes_the_place_of_the_setting(own, setting, processor):
    model, options = tiny("llama"), batch(30) | setting | {"max_new_tokens": 20}
    expected = model.generate(**options, logits_processor=[processor])
    assert not torch.equal(expected, model.generate(**options))
    assert torch.equal(hf.generate(model, **options, **own, logits_processor=[processor]), expected)
