"""Every architecture gives its stock results after `accelerate`, and eager's after `register`.

A fixed part runs by default, and all with `pytest tests/test_hf_architectures.py --architectures`.
"""

import copy

import pytest

torch = pytest.importorskip("torch")
hf = pytest.importorskip("pysoftmax.hf")
architectures = pytest.importorskip("architectures")
hf.register()

from tiny_models import WITH_LOGITS, counted_calls  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

OUR_KERNEL, OUR_CACHE, STOCK = "on our kernel", "on our kernel and our cache", "on stock code"
USES_OURS = """bart bert clip deepseek_v3 deepseek_v4 falcon_h1 gemma2 gemma3_text gpt2 gpt_oss
llama mistral modernbert nllb-moe pegasus_x phi3 qwen2 qwen3_next splinter vit wav2vec2 whisper"""
FORWARD = dict.fromkeys(USES_OURS.split(), OUR_KERNEL)
FORWARD |= dict.fromkeys(["bloom", "mpt", "longformer", "mpnet", "xglm"], STOCK)
# What serves these depends on the release of transformers.
FORWARD |= dict.fromkeys(
    ["deepseek_v32", "falcon", "git", "inkling2_text", "moshi", "recurrent_gemma", "t5"]
)
KEEPS_OUR_CACHE = "bart falcon_h1 gemma2 gemma3_text gpt2 gpt_oss llama moshi phi3 qwen3_next"
GENERATE = dict.fromkeys(KEEPS_OUR_CACHE.split(), OUR_CACHE) | {"bloom": STOCK}


def pytest_generate_tests(metafunc):
    known = architectures.registry()
    everything = metafunc.config.getoption("--architectures")
    metafunc.parametrize("model_type", sorted(known if everything else FORWARD.keys() & known))


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        size = float(theirs.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num())
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3 * size, equal_nan=True)


def served_by(calls):
    return OUR_CACHE if calls["cache"] else OUR_KERNEL if calls["arrays"] else STOCK


def stock_models(config, eager):
    """The model with eager attention, and with SDPA if it has that."""
    yield eager
    try:
        yield architectures.build(type(eager), config, "sdpa")
    except (KeyError, ValueError):
        return


def compare_accelerated(models, runs):
    """Return what served the runs that the stock models can do, or None if there are none."""
    compared = False
    with counted_calls() as calls:
        for stock in models:
            ours = hf.accelerate(copy.deepcopy(stock), "float32")
            for run in runs:
                try:
                    expected = run(stock)
                except Exception:
                    continue
                assert_close(run(ours), expected)
                compared = True
    return served_by(calls) if compared else None


def compare_registered(config, switched, cases):
    with counted_calls() as calls:
        try:
            loaded = architectures.build(type(switched), config, "pysoftmax")
            switched.set_attn_implementation("pysoftmax")
            for model in (switched, loaded):
                for inputs, expected in cases:
                    assert_close(architectures.outputs(model, inputs), expected)
        except ValueError as error:
            if "use pysoftmax.hf.accelerate" not in str(error):
                raise
            return "refused"
    return served_by(calls)


@torch.no_grad()
def test_forward(model_type, record_property):
    if not (tiny := architectures.tiny_model(model_type)):
        assert not FORWARD.get(model_type)
        record_property("architectures", "not built")
        pytest.skip("no tiny model could be built")
    config, eager, cases = tiny
    runs = [lambda model, x=inputs: architectures.outputs(model, x) for inputs, _ in cases]
    accelerated = compare_accelerated(stock_models(config, eager), runs)
    registered = compare_registered(config, eager, cases)
    record_property("architectures", f"accelerated {accelerated}, registered {registered}")
    if FORWARD.get(model_type):
        assert accelerated == registered == FORWARD[model_type]


def generation(inputs, **options):
    options |= {"max_new_tokens": 4, "do_sample": False, "use_cache": True} | WITH_LOGITS

    def run(model):
        torch.manual_seed(2)
        return [torch.stack(model.generate(**copy.deepcopy(inputs), **options).logits)]

    return run


def sampling(inputs):
    options = {"top_k": 30, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
    options |= {"max_new_tokens": 3, "do_sample": True, "output_scores": True} | WITH_LOGITS

    def run(model):
        torch.manual_seed(2)
        result = model.generate(**copy.deepcopy(inputs), **options)
        return [torch.stack(result.logits), torch.stack(result.scores)]

    return run


def loss(inputs):
    def run(model):
        labels = inputs.get("decoder_input_ids", inputs["input_ids"]).clone()
        labels[:, 1] = -100
        torch.manual_seed(2)
        return [model(**copy.deepcopy(inputs), labels=labels).loss.clone()]

    return run


@torch.no_grad()
def test_generate(model_type, record_property):
    classes = architectures.registry(architectures.GENERATING)
    outcome = None
    if model_type in classes and (tiny := architectures.tiny_model(model_type, classes)):
        config, eager, cases = tiny
        runs = [generation(cases[0][0]), generation(cases[-1][0], num_beams=2)]
        runs += [sampling(cases[0][0]), loss(cases[0][0])]
        outcome = compare_accelerated(stock_models(config, eager), runs)
    if model_type in GENERATE:
        assert outcome == GENERATE[model_type]
    if not outcome:
        pytest.skip("no tiny model could generate")
    record_property("architectures", f"generating {outcome}")
