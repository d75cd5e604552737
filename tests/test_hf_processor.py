"""`SamplerProcessor`, which follows the ids that a loop shows it."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
hf = pytest.importorskip("pysoftmax.hf")
hf.register()

from tiny_models import batch, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def model():
    return tiny("llama")


def test_the_processor_does_not_count_padding(model):
    def favour_padding(ids, scores):
        return scores.index_fill(1, torch.tensor([0]), 30)

    options = batch(7, 2) | {"max_new_tokens": 3}
    stages = [favour_padding, hf.SamplerProcessor(temperature=0, no_repeat_ngram_size=1)]
    new = model.generate(**options, logits_processor=stages)[:, 7:]
    assert (new == 0).tolist() == [[True, False, False]] * 2


def test_the_processor_refuses_what_it_cannot_follow():
    ids, scores = torch.tensor([[1, 2]]), torch.zeros(1, 9)
    with pytest.raises(ValueError, match="stop_ids"):
        hf.SamplerProcessor(min_tokens=2)(ids, scores)
    for wrong in ((ids[0], scores), (ids, scores[None]), (ids, scores.expand(2, 9))):
        with pytest.raises(ValueError, match="must be \\(batch, length"):
            hf.SamplerProcessor()(*wrong)
    with pytest.raises(TypeError, match="rng"):
        hf.SamplerProcessor(rng=torch.Generator())


def counted(processor, *rows):
    """With these scores, a greedy sampler takes the lowest id that it has not generated."""
    scores = -torch.arange(9.0).expand(len(rows), -1)
    picked = processor(torch.tensor(rows), scores)
    assert (picked.isfinite().sum(-1) == 1).all()
    return picked.argmax(-1).tolist()


def test_the_processor_follows_the_ids_that_it_is_given():
    processor = hf.SamplerProcessor(temperature=0, presence_penalty=50)
    assert counted(processor, [0, -200], [1, 700], [2, 2]) == [0, 0, 0]
    assert counted(processor, [0, -200, 0], [1, 700, 5], [2, 2, 0]) == [1, 0, 1]
    assert counted(processor, [2, 2, 0, 1], [1, 700, 5, 0]) == [2, 1]  # a row has finished
    assert counted(processor, [2, 2, 0, 1, 2], [2, 2, 0, 1, 3]) == [3, 2]  # two beams of one
    assert counted(processor, [2, 2, 1]) == [0]  # a rejected draft
    assert counted(processor, [2, 2]) == [0]  # the same prompt again
    assert counted(processor, [2, 2, 0, 1, 2, 3]) == [0]  # a new, longer prompt


def test_the_processor_equals_generate_and_survives_drafts(model):
    inputs = {"input_ids": torch.tensor([[3, 4, 5, 3, 4, 5, 3]]), "max_new_tokens": 25}
    own = {"frequency_penalty": -0.3, "dry_multiplier": 0.1}
    expected = hf.generate(model, **inputs, **own)
    processors = [hf.SamplerProcessor(temperature=0, **own)]
    for extra in ({}, {"assistant_model": tiny("llama", num_hidden_layers=1)}, {}):
        assert torch.equal(model.generate(**inputs, **extra, logits_processor=processors), expected)


@pytest.mark.models
def test_the_processor_in_a_pipeline():
    pipe = transformers.pipeline("text-generation", "distilbert/distilgpt2", max_new_tokens=12)
    texts = [
        pipe("Once upon a time", logits_processor=[hf.SamplerProcessor(rng=seed, top_p=0.9)])
        for seed in (0, 0, 1)
    ]
    assert texts[0] == texts[1] != texts[2]
