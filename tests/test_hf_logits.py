"""After `accelerate`: transformers' logits processors, the loss, autocast and the profiler."""

import copy
import pickle
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import pysoftmax as ps

from helpers import normal, real_logits

torch = pytest.importorskip("torch")
tf = pytest.importorskip("transformers")

from pysoftmax import hf  # noqa: E402
from pysoftmax.hf._stock_processors import Processors  # noqa: E402

from tiny_models import batch, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROCESSORS = [
    tf.TopKLogitsWarper(40),
    tf.TopKLogitsWarper(10**6),
    tf.TopPLogitsWarper(0.9),
    tf.TopPLogitsWarper(0.0),
    tf.TopPLogitsWarper(0.3, min_tokens_to_keep=3),
    tf.MinPLogitsWarper(0.013),
    tf.SuppressTokensLogitsProcessor([3, 5, -1, 10**6]),
    tf.SuppressTokensAtBeginLogitsProcessor([7], 4),
    tf.SuppressTokensAtBeginLogitsProcessor([7], 3),
    tf.MinLengthLogitsProcessor(5, [2, 9]),
    tf.MinLengthLogitsProcessor(4, 2),
    tf.MinNewTokensLengthLogitsProcessor(2, 3, 1),
    tf.MinNewTokensLengthLogitsProcessor(2, 2, 1),
]
IDS = torch.ones(3, 4, dtype=torch.long)


def profiled(call):
    """The result, and how often each of our names shows in torch's profile."""
    with torch.profiler.profile() as profile, torch.no_grad():
        result = call()
    names = (event.name for event in profile.events())
    return result, Counter(name.split("::")[1] for name in names if name.startswith("pysoftmax::"))


def twins(name="llama", attention="sdpa"):
    stock = tiny(name, attention)
    return stock, hf.accelerate(copy.deepcopy(stock), torch.float32)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("stock", PROCESSORS, ids=lambda p: type(p).__name__)
def test_a_processor_gives_its_own_scores_without_running(rng, stock):
    real = torch.tensor(real_logits()).float().repeat(3, 1) * torch.tensor([[1], [0.5], [2]])
    few = torch.where(torch.arange(300) % 9 < 1, torch.tensor(normal(rng, 3, 300)), -torch.inf)
    for scores in (real, few, few.T.contiguous().T):
        before, expected = scores.clone(), stock(IDS, scores)
        with mock.patch.object(tf.LogitsProcessorList, "__call__", side_effect=AssertionError):
            ours = Processors([stock])(IDS, scores)
        assert_equal(ours.sort().values, expected.sort().values)
        assert_equal(torch.where(ours > -torch.inf, ours, scores), before)
        assert type(stock) is tf.TopPLogitsWarper or torch.equal(ours, expected)


@pytest.mark.parametrize(
    "stock",
    [
        *PROCESSORS,
        tf.TopKLogitsWarper(2, filter_value=-9.0),
        tf.MinPLogitsWarper(np.exp(-1)),
        tf.MinPLogitsWarper(1.0),
    ],
    ids=lambda p: type(p).__name__,
)
def test_unusual_scores_and_settings_give_the_same_too(stock):
    plain = torch.arange(12.0).repeat(3, 1)
    spoilt = [plain.index_fill(1, torch.tensor(4), bad) for bad in (torch.nan, torch.inf)]
    for scores in (plain, plain.bfloat16(), plain.double(), plain - torch.inf, *spoilt):
        assert_equal(Processors([stock])(IDS, scores), stock(IDS, scores))
    assert Processors([stock])(IDS, plain.requires_grad_() * 1).requires_grad


def test_subclasses_and_patched_classes_run_as_they_are():
    class Mine(tf.TopKLogitsWarper):
        def __call__(self, input_ids, scores):
            return scores + 1

    scores = torch.arange(5.0)[None]
    assert_equal(Processors([Mine(1)])(IDS, scores), scores + 1)
    with mock.patch.object(tf.TopKLogitsWarper, "__call__", Mine.__call__):
        assert_equal(Processors([tf.TopKLogitsWarper(1)])(IDS, scores), scores + 1)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
        {"do_sample": True, "num_beams": 3, "top_p": 0.5},
        {"do_sample": True, "top_p": 0.9, "prompt_lookup_num_tokens": 2},
        {"num_beams": 2, "suppress_tokens": [4, 5], "begin_suppress_tokens": [6]},
    ],
    ids=str,
)
def test_a_seed_gives_stocks_text(options):
    def text(model):
        torch.manual_seed(1)
        return model.generate(**batch(9), min_new_tokens=6, max_new_tokens=8, **options)

    stock, ours = twins()
    tokens, names = profiled(lambda: text(pickle.loads(pickle.dumps(ours))))
    assert_equal(tokens, text(stock))
    assert names["logits_processor"] >= 8
    assert names["attend_to_cache"]
    assert not profiled(lambda: text(hf.restore(ours)))[1]


@pytest.mark.parametrize("per_request", [False, True])
def test_continuous_batching_samples_stocks_text(per_request):
    def text(model):
        torch.manual_seed(1)
        options = tf.GenerationConfig(
            do_sample=True, top_k=9, top_p=0.8, max_new_tokens=5, eos_token_id=-1
        )
        sizes = tf.ContinuousBatchingConfig(
            num_blocks=8, max_batch_tokens=64, per_request_processors=per_request, seed=1
        )
        results = model.generate_batch(
            [[3, 4, 5]], options, continuous_batching_config=sizes, progress_bar=False
        )
        return [result.generated_tokens for result in results.values()]

    stock, ours = twins()
    with mock.patch.object(ps, "sampling_probs", wraps=ps.sampling_probs) as top_p:
        assert text(ours) == text(stock)
    assert top_p.call_count >= 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("extra", [None, "shift_labels", "num_items_in_batch"])
def test_the_loss_is_stocks(dtype, extra):
    stock, ours = twins()
    logits, labels = torch.randn(2, 9, 97).to(dtype) * 4, batch(9, 9)["input_ids"]
    labels[1, :5] = -100
    options = {"shift_labels": labels.flip(1), "num_items_in_batch": torch.tensor(31)}
    arguments = {"logits": logits, "labels": labels, "vocab_size": 97} | (
        {extra: options[extra]} if extra else {}
    )
    loss, names = profiled(lambda: ours.loss_function(**arguments))
    torch.testing.assert_close(loss, stock.loss_function(**arguments), rtol=1e-6, atol=0)
    assert names == {"loss": 1}


@torch.no_grad()
def test_the_loss_follows_a_later_change_of_its_type():
    (stock, ours), ids = twins(), batch(9)["input_ids"]
    before = ours(ids, labels=ids).loss
    stock.loss_type = ours.loss_type = "ForMaskedLM"
    torch.testing.assert_close(ours(ids, labels=ids).loss, stock(ids, labels=ids).loss)
    assert ours(ids, labels=ids).loss != before


def test_gradients_bad_labels_and_a_models_own_loss_are_left_alone():
    (stock, ours), ids = twins(), batch(9)["input_ids"]
    assert profiled(lambda: ours(ids, labels=ids))[1]["loss"] == 1
    assert ours(ids, labels=ids).loss.requires_grad
    with torch.no_grad():
        assert ours(ids, labels=ids * 0 - 100).loss.isnan()
        with pytest.raises(IndexError, match="out of bounds"):
            ours(ids, labels=ids + 97)
    assert hf.restore(ours).loss_function is stock.loss_function
    stock.loss_function = own = lambda **_: torch.tensor(7.0)
    assert hf.accelerate(stock).loss_function is hf.restore(stock).loss_function is own


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_autocast_is_followed(attention, narrow):
    stock, seen = tiny("llama", attention), []
    ours, ids = hf.accelerate(copy.deepcopy(stock)), batch(40)["input_ids"]
    ours.model.layers[0].self_attn.o_proj.register_forward_pre_hook(
        lambda _, x: seen.append(x[0].dtype)
    )

    def logits(model):
        with torch.autocast("cpu", narrow):
            cache = model(ids[:, :30]).past_key_values
            steps = [
                model(part, past_key_values=cache).logits
                for part in ids[:, 30:].split([4, 1, 5], 1)
            ]
        return torch.cat(steps, 1)

    actual, names = profiled(lambda: logits(ours))
    assert seen == [narrow] * 4
    assert {"attention", "attend_to_cache"} <= set(names)
    with torch.no_grad():
        exact = stock(ids).logits[:, 30:]
        assert (actual - exact).norm() < 1.5 * (logits(stock) - exact).norm()


def test_pages_are_built_at_their_first_use():
    _, ours = twins()
    ids = batch(200)["input_ids"]
    output, names = profiled(lambda: ours(ids))
    assert set(names) == {"attention"}
    cache = output.past_key_values
    branch, names = profiled(cache.fork)
    assert names["append_to_cache"]
    assert ps.nbytes(row for c in (cache, branch) for row in c.layers[0].store.rows) == ps.nbytes(
        cache.layers[0].store.rows
    )


def test_a_short_sentence_in_a_wide_model_is_left_to_stock(logged):
    stock = tiny("llama", "sdpa", hidden_size=256, head_dim=64, num_attention_heads=4)
    ours = hf.accelerate(copy.deepcopy(stock))
    output, names = profiled(lambda: ours(**batch(12)))
    assert_equal(output.logits, stock(**batch(12)).logits)
    assert not names
    assert not logged
    assert profiled(lambda: ours(**batch(100)))[1]["attention"]
