"""Where `generate` and `SamplerProcessor` take their random numbers from."""

import numpy as np
import pytest

import pysoftmax as ps

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
hf = pytest.importorskip("pysoftmax.hf")
hf.register()

from tiny_models import as_custom_generate, batch, tiny, tokens  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WITH_SCORES = {"output_scores": True, "return_dict_in_generate": True}


@pytest.fixture
def model():
    return tiny("llama")


SAMPLING = {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 6}


def drawing(model, way, rng):
    """A function that generates three copies. Its processor, if it has one, is reused."""
    if way == "processor":
        processor = hf.SamplerProcessor(rng=rng)
        return lambda: tokens(model.generate(**batch(5), **SAMPLING, logits_processor=[processor]))
    route = hf.generate if way == "generate" else as_custom_generate
    return lambda: tokens(route(model, **batch(5), **SAMPLING, rng=rng))


@pytest.mark.parametrize("way", ["generate", "custom_generate", "processor"])
@pytest.mark.parametrize("seed", [transformers.set_seed, torch.manual_seed])
def test_torchs_seed_repeats_a_text(model, way, seed):
    generate = drawing(model, way, None)
    seed(0)
    first, second = generate(), generate()
    seed(0)
    assert generate() == first != second
    assert len(set(map(tuple, first))) == 3
    seed(1)
    assert generate() != first


def test_draws_from_torchs_generator_follow_the_distribution():
    torch.manual_seed(0)
    p, processor = torch.tensor([0.2, 0.3, 0.5]), hf.SamplerProcessor()
    ids, scores = torch.zeros(20, 1, dtype=torch.long), p.log().expand(20, 3)
    drawn = torch.cat([processor(ids, scores).argmax(-1) for _ in range(200)])
    torch.testing.assert_close(drawn.bincount() / 4000, p, atol=0.032, rtol=0)  # four sigma


@pytest.mark.parametrize("options", [{"dry_multiplier": 0.5}, {"do_sample": True, "rng": 0}])
def test_torchs_generator_is_otherwise_left_alone(model, options):
    before = torch.get_rng_state()
    hf.generate(model, **batch(3), max_new_tokens=2, **options)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("way", ["generate", "processor"])
@pytest.mark.parametrize("wrap", [lambda bits: bits, np.random.Generator, np.random.RandomState])
def test_a_generators_state_decides_every_row(model, way, wrap):
    bits = np.random.PCG64(0).jumped()
    start, generate = bits.state, drawing(model, way, wrap(bits))
    first = generate()
    assert len(set(map(tuple, first))) == 3
    assert generate() != first
    bits.state = start
    assert generate() == first
    assert drawing(model, way, wrap(np.random.PCG64(0).jumped()))() == first


def test_a_seed_gives_each_row_a_spawned_stream(model):
    result = hf.generate(model, **batch(5), **SAMPLING, **WITH_SCORES, rng=7)
    streams = [np.random.default_rng(7), *np.random.default_rng(7).spawn(2)]
    for row, stream in enumerate(streams):
        expected = [ps.categorical(step[row].exp(), u=stream.random()) for step in result.scores]
        assert result.sequences[row, 5:].tolist() == expected
    generate = drawing(model, "generate", np.random.SeedSequence(7))
    assert generate() == generate() == tokens(result)
