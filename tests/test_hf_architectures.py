"""Every architecture gives eager attention's results, or an error that names it.

A fixed part runs by default, and all with `pytest tests/test_hf_architectures.py --architectures`.
"""

import re

import pytest

import pysoftmax as ps

torch = pytest.importorskip("torch")
hf = pytest.importorskip("pysoftmax.hf")
architectures = pytest.importorskip("architectures")
hf.register()

from tiny_models import CACHE  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

USES_OURS = """bart bert clip deepseek_v3 deepseek_v4 gemma2 gemma3_text gpt2 gpt_oss llama mistral
modernbert nllb-moe pegasus_x phi3 qwen2 qwen3_next splinter vit wav2vec2 whisper"""
COMPUTES_ITS_OWN = "bloom mpt longformer mpnet xglm"
FIXED = dict.fromkeys(USES_OURS.split(), "right")
FIXED |= dict.fromkeys(COMPUTES_ITS_OWN.split(), "right, with its own attention")
FIXED |= {"deepseek_v32": "refused", "inkling2_text": "refused"}
FIXED |= dict.fromkeys(
    ["falcon", "git", "recurrent_gemma", "t5"]
)  # which kind of right depends on the release
WITH_CACHE = dict.fromkeys(["gemma2", "gemma3_text", "gpt_oss", "llama", "phi3", "qwen2"], "right")
WITH_CACHE |= dict.fromkeys(["bart", "bloom", "moshi", "qwen3_next"], "refused")


def pytest_generate_tests(metafunc):
    known = architectures.registry()
    everything = metafunc.config.getoption("--architectures")
    metafunc.parametrize(
        "model_type", sorted(known if everything else (FIXED | WITH_CACHE).keys() & known)
    )


def verdict(model_type, calls):
    if not (tiny := architectures.tiny_model(model_type)):
        return "not built"
    config, switched, cases = tiny
    try:
        loaded = architectures.build(type(switched), config, "pysoftmax")
        switched.set_attn_implementation("pysoftmax")
        for model in (switched, loaded):
            for inputs, expected in cases:
                actual = architectures.outputs(model, inputs)
                for ours, theirs in zip(actual, expected, strict=True):
                    size = float(theirs.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num())
                    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3 * size)
    except ValueError as error:
        names = {type(module).__name__ for module in switched.modules()}
        if "pysoftmax" not in str(error) or not names & set(str(error).split()):
            raise
        return "refused"
    return "right" if calls else "right, with its own attention"


@torch.no_grad()
def test_equals_eager_or_is_refused(model_type, monkeypatch, record_property):
    calls, attention = [], ps.attention
    monkeypatch.setattr(ps, "attention", lambda *a, **k: calls.append(1) or attention(*a, **k))
    outcome = verdict(model_type, calls)
    record_property("architectures", outcome)
    if model_type in FIXED:
        assert outcome == FIXED[model_type] if FIXED[model_type] else outcome.startswith("right")
    if outcome == "not built":
        pytest.skip("no tiny model could be built")


def cache_verdict(model_type):
    classes = architectures.registry(["FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_CAUSAL_LM_"])
    if model_type not in classes or not (tiny := architectures.tiny_model(model_type, classes)):
        return None
    _, model, cases = tiny
    options = cases[-1][0] | {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    try:
        expected = torch.stack(model.generate(**options).logits)
    except Exception:
        return None
    try:
        model.set_attn_implementation("pysoftmax")
        ours = model.generate(**options, **{CACHE: hf.Cache("float32")})
    except ValueError as error:
        if not re.search("pysoftmax|must be of type|not used by the model", str(error)):
            raise
        return "refused"
    size = float(expected.nan_to_num(0, 0, 0).square().mean().sqrt())
    torch.testing.assert_close(torch.stack(ours.logits), expected, rtol=1e-3, atol=1e-3 * size)
    return "right"


@torch.no_grad()
def test_the_cache_is_right_or_refused(model_type, record_property):
    outcome = cache_verdict(model_type)
    assert outcome == WITH_CACHE.get(model_type, outcome)
    if not outcome:
        pytest.skip("no tiny model could generate")
    record_property("architectures", f"with our cache, {outcome}")
