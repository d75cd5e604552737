import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pysoftmax as ps

from helpers import normal

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.models
def test_smollm2_equals_transformers(example):
    import torch
    import transformers

    smollm2 = example("smollm2")
    ours = smollm2.SmolLM2()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(smollm2.MODEL, dtype=torch.float32)
    prompt = ours.tokenizer.encode("The history of the printing press begins").ids
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
    tokens = prompt + list(ours.generate(prompt, ps.Sampler(temperature=0), 24))
    assert tokens == expected[0].tolist()
    loss = theirs(expected, labels=expected).loss.item()
    assert ours.perplexity(tokens) == pytest.approx(np.exp(loss), rel=1e-4)


@pytest.mark.models
def test_smollm2_streams_text_without_torch():
    code = "import sys; sys.modules['torch'] = None; import smollm2; smollm2.main()"
    command = [sys.executable, "-c", code, "The capital of France is", "--temperature=0"]
    assert "Paris" in subprocess.check_output([*command, "--tokens=4"], cwd=EXAMPLES, text=True)


def test_shards_on_a_cluster_equal_one_call(example, rng):
    distributed = pytest.importorskip("distributed")
    sharded = example("sharded_attention")
    q, (k, v) = normal(rng, 4, 5, 16), normal(rng, 2, 2, 300, 16)
    with sharded.local_cluster() as cluster, distributed.Client(cluster) as client:
        cache = sharded.ShardedCache(client)
        # The first three queries see nothing of the last shard.
        for keys in (slice(100), slice(100, 298), slice(298, 300)):
            cache.append(k[:, keys], v[:, keys])
        assert all(client.has_what().values())
        result = cache.attend(q)
    np.testing.assert_allclose(result, ps.attention(q, k, v, causal=True), atol=1e-6)


def test_why_root_d_draws_its_picture(tmp_path):
    pytest.importorskip("matplotlib")
    subprocess.run([sys.executable, EXAMPLES / "why_root_d.py", tmp_path / "d.png"], check=True)
    assert (tmp_path / "d.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.models
def test_served_answers_depend_on_neither_speculation_nor_chunks(example, monkeypatch):
    serve, model, lengths = example("serve"), example("smollm2").SmolLM2(), []
    plain = {r.text: text for r, text in serve.Server(model, 500, 0).serve(serve.REQUESTS)}
    verify = ps.Sampler.verify
    monkeypatch.setattr(
        ps.Sampler, "verify", lambda *a, **k: lengths.append(verify(*a, **k)) or lengths[-1]
    )
    assert {r.text: text for r, text in serve.Server(model, 7).serve(serve.REQUESTS)} == plain
    assert max(map(len, lengths)) > 2
    assert json.loads(plain[serve.REQUESTS[2].text]).keys() == {"city", "coastal"}
