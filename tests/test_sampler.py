import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import pysoftmax as ps

import reference
from helpers import assert_same_bits, normal, seeded_rngs

f32 = np.float32
CHAT = {"temperature": 0.9, "top_k": 30, "repetition_penalty": 1.3, "frequency_penalty": 0.2}


def test_known_adjustments(isa):
    sampler = ps.Sampler(repetition_penalty=2)
    sampler.reset([0, 0, 2])
    assert_same_bits(sampler.probs([-2, -3, 4]), ps.sampling_probs([-4, -3, 2]))
    sampler = ps.Sampler(repetition_penalty=2, frequency_penalty=0.25, presence_penalty=0.5)
    sampler.reset([0])
    sampler.accept(1)
    sampler.accept(1)
    assert_same_bits(sampler.probs([2, 2, 2]), ps.sampling_probs([1, 0, 2]))


penalties = st.fixed_dictionaries(
    {},
    optional={
        "logit_bias": st.dictionaries(
            st.integers(0, 5), st.sampled_from([-inf, -2.0, 3.0]), max_size=3
        ),
        "penalty_window": st.integers(0, 30),
        "repetition_penalty": st.sampled_from([0.5, 1.3]),
        "frequency_penalty": st.sampled_from([-0.1, 0.25]),
        "presence_penalty": st.sampled_from([-1, 0.5]),
        "dry_multiplier": st.just(0.8),
        "dry_base": st.sampled_from([1, 1.1]),
        "dry_allowed_length": st.integers(0, 3),
        "dry_breakers": st.sets(st.integers(0, 5), max_size=1),
        "no_repeat_ngram_size": st.integers(0, 4),
    },
)


@given(
    seeded_rngs,
    penalties,
    st.sampled_from([{}, {"top_k": 3}, {"min_p": 0.1}, {"top_p": 0.77, "temperature": 0.7}]),
    st.sampled_from([40, 100, 3000]),
    st.lists(
        st.sampled_from(["sample", "accept", "accept", "rewind", "reset", "pickle"]),
        min_size=8,
        max_size=16,
    ),
)
def test_any_history_matches_the_reference(isa, rng, penalties, stages, n, actions):
    sampler, prompt, generated = ps.Sampler(rng=0, **penalties, **stages), [], []
    x = normal(rng, n)
    x[:3] += 3  # so that penalties move the maximum
    for action in ["reset", *actions]:
        if action == "reset":
            prompt, generated = rng.integers(rng.choice([2, 4, n // 2]), size=25).tolist(), []
            sampler.reset(prompt)
        elif action == "rewind":
            count = rng.integers(len(generated) + 1)
            sampler.rewind(count)
            del generated[len(generated) - count :]
        elif action == "accept":
            generated.append(int(rng.integers(3)))
            sampler.accept(generated[-1])
        elif action == "sample":
            generated.append(sampler.sample(x, allowed=np.arange(n) < n - 1))
        else:
            sampler = pickle.loads(pickle.dumps(sampler))
        z = reference.adjusted_logits(x, prompt, generated, **penalties)
        assert_allclose(sampler.probs(x), reference.sampling_probs(z, **stages), 1e-5, 1e-30)


def test_one_token_repeated_for_long_does_not_overflow(isa):
    sampler = ps.Sampler(dry_multiplier=0.8)
    sampler.reset([1] * 100_000)
    assert_array_equal(sampler.probs([0, 5, 0]), [0.5, 0, 0.5])
    assert sampler.sample([-inf, 5, -inf]) == 1  # penalised, not banned


@pytest.mark.parametrize("n", [3, 500])
def test_a_bias_bans_even_a_nan(isa, n):
    x = np.zeros(n, f32)
    x[1] = nan
    assert ps.Sampler(logit_bias={1: -inf, 2: inf}).sample(x) == 2


@pytest.mark.parametrize("make_rng", [lambda: 7, lambda: np.random.default_rng(7)])
def test_each_step_takes_the_generators_next_number(rng, make_rng):
    x, sampler = normal(rng, 100, 50), ps.Sampler(rng=make_rng())
    tokens = []
    for i, row in enumerate(x):
        if i % 10 == 0:  # none of these uses a number up
            sampler.reset()
            sampler.probs(row)
            sampler.sample(row, u=0.5)
            with pytest.raises(ValueError, match="NaN"):
                sampler.sample(row * nan)
        tokens.append(sampler.sample(row[None]))
    assert_array_equal(tokens, ps.sample(x, rng=7))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
@pytest.mark.parametrize("make_rng", [lambda: None, lambda: 1, lambda: np.random.Philox(1)])
def test_a_copy_goes_on_with_the_same_tokens(rng, clone, make_rng):
    x, sampler = normal(rng, 80, 200), ps.Sampler(rng=make_rng(), penalty_window=20, **CHAT)
    sampler.reset(np.arange(10)[None])
    for row in x[:7]:
        sampler.sample(row)
    twin = clone(sampler)
    assert [sampler.sample(row) for row in x] == [twin.sample(row) for row in x]


def test_a_version_1_pickle_still_loads():
    stored = pickle.loads((Path(__file__).parent / "data/sampler_v1.pickle").read_bytes())
    x = np.linspace(0, 3, 50)
    fresh = ps.Sampler(rng=1, logit_bias={49: -inf}, order="vllm", **CHAT)
    fresh.reset([48, 47])
    for _ in range(5):
        fresh.sample(x)
    assert [stored.sample(x) for _ in range(60)] == [fresh.sample(x) for _ in range(60)]


def test_a_later_state_version_is_refused():
    with pytest.raises(ValueError, match="version 99"):
        ps.Sampler().__setstate__({"version": 99})


@pytest.mark.parametrize("shared", [False, True])
def test_a_batch_equals_its_samplers_alone(isa, rng, shared):
    def make():
        generator = np.random.default_rng(0)
        return [
            ps.Sampler(rng=generator if shared else i, top_p=1 - i / 9, **CHAT) for i in range(5)
        ]

    together, alone = make(), make()
    for _ in range(6):
        x, allowed = normal(rng, 5, 300), rng.random((5, 300)) < 0.5
        with pytest.raises(ValueError, match="row 3 has no candidate"):
            ps.sample_batch(together, x, allowed=allowed & (np.arange(5) != 3)[:, None])
        expected = [s.sample(row, allowed=a) for s, row, a in zip(alone, x, allowed, strict=True)]
        assert ps.sample_batch(together, x, allowed=allowed).tolist() == expected
    assert ps.sample_batch([], np.zeros((0, 4))).shape == (0,)


def test_the_vocabulary_may_change(isa):
    sampler = ps.Sampler(temperature=0, presence_penalty=9)
    assert [sampler.sample(np.arange(n)) for n in (5, 6, 6)] == [4, 5, 3]
    with pytest.raises(ValueError, match="history holds id 5"):
        sampler.sample(np.arange(5))
    sampler.rewind(2)
    assert sampler.sample(np.arange(5)) == 3


def test_repr_shows_what_is_set():
    assert repr(ps.Sampler(top_k=5, order="vllm")) == "Sampler(top_k=5, order='vllm')"


@pytest.mark.parametrize("stranger", [-200, 9, 2**40])
def test_prompt_ids_outside_the_vocabulary_are_not_penalised(stranger):
    sampler = ps.Sampler(temperature=0, presence_penalty=2)
    sampler.reset([0, -200, stranger, 1])
    assert [sampler.sample([4, 3, 0]) for _ in range(2)] == [0, 1]
    sampler = ps.Sampler(no_repeat_ngram_size=2, dry_multiplier=1, penalty_window=5)
    sampler.reset([stranger, stranger, stranger, 0, stranger])
    assert_array_equal(pickle.loads(pickle.dumps(sampler)).probs([1, 1, 1]), [0, 0.5, 0.5])


class Named(ps.Sampler):
    __slots__ = ("slot",)

    def __init__(self, name, **settings):
        super().__init__(**settings)
        self.name, self.slot, self.me = name, [1], self


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_subclass_keeps_its_attributes(clone):
    twin = clone(Named("a", temperature=0.5))
    assert (type(twin), twin.name, twin.slot, twin.temperature) == (Named, "a", [1], 0.5)
    assert twin.me is twin


@pytest.mark.parametrize("number", [nan, 7.0, 0.5])
def test_damaged_numbers_are_refused(number):
    state = ps.Sampler(rng=0).__getstate__() | {"version": 1}
    state["random"]["ahead"] = [number]
    with pytest.raises(ValueError, match="damaged"):
        ps.Sampler().__setstate__(state)


@pytest.mark.parametrize(
    "damage",
    [{"generated": [-1]}, {"prompt": "a"}, {"random": {}}, {"arguments": {"top_p": 2}},
     {"random": {"generator": np.random.default_rng(0), "lent": 7}}],
)  # fmt: skip
def test_a_damaged_state_is_refused(damage):
    with pytest.raises(ValueError, match="damaged"):
        ps.Sampler().__setstate__(ps.Sampler(rng=0).__getstate__() | damage)


def test_settings_change_between_steps(rng):
    x, sampler = normal(rng, 300), ps.Sampler(rng=0, order=["temperature"])
    sampler.temperature = 0
    assert {sampler.sample(x) for _ in range(20)} == {x.argmax()}
    sampler.presence_penalty = 99
    assert sampler.sample(x) == np.argsort(x)[-2]
    for name, value in (("top_p", 0.5), ("temperature", -1)):
        with pytest.raises(ValueError, match=name):
            setattr(sampler, name, value)
    assert (sampler.top_p, sampler.temperature, sampler.order) == (1, 0, ("temperature",))
    sampler.temperature, sampler.logit_bias = None, {"3": 1}
    assert (sampler.temperature, sampler.logit_bias) == (1, {3: 1})
    with pytest.raises(TypeError):
        sampler.logit_bias[4] = 1


def test_a_seed_gives_its_generators_numbers_past_a_refill(rng):
    x, sampler = normal(rng, 50), ps.Sampler(rng=5)
    expected = ps.sample(x, u=np.random.default_rng(5).random(700))
    assert [sampler.sample(x) for _ in range(700)] == expected.tolist()


def test_a_long_history_survives_its_growth():
    sampler = ps.Sampler(temperature=0, presence_penalty=1e9)
    x = -np.arange(9001, dtype=f32)
    assert [sampler.sample(x) for _ in range(9000)] == list(range(9000))
    assert copy.deepcopy(sampler).sample(x) == 9000


def test_a_breaker_keeps_its_bias():
    sampler = ps.Sampler(dry_multiplier=1, dry_breakers=[1], logit_bias={1: 2})
    assert_same_bits(sampler.probs([0, 0]), ps.sampling_probs([0, 2]))


def test_float64_logits_are_adjusted_before_they_are_narrowed():
    sampler = ps.Sampler(logit_bias={0: 2}, presence_penalty=1)
    sampler.accept(2)
    assert_allclose(sampler.probs(-1e8 + np.arange(3.0)), reference.softmax([2, 1, 1]), 1e-6)


def test_changed_penalties_apply_to_the_history_so_far(rng):
    x, sampler = normal(rng, 9), ps.Sampler(rng=0, frequency_penalty=1, logit_bias={0: 1})
    tokens = [sampler.sample(x) for _ in range(9)]
    changes = {"frequency_penalty": 0.5, "penalty_window": 4, "logit_bias": {1: 2}}
    for name, value in changes.items():
        setattr(sampler, name, value)
    expected = reference.softmax(reference.adjusted_logits(x, [], tokens, **changes))
    assert_allclose(sampler.probs(x), expected, 1e-5)


def test_a_setting_that_is_turned_off_leaves_no_trace(rng):
    on = {"logit_bias": {1: 5}, "no_repeat_ngram_size": 1, "dry_multiplier": 3}
    on |= {"banned_sequences": [[2]], "dry_breakers": [4]}
    x, sampler = normal(rng, 9), ps.Sampler(repetition_penalty=2, **on)
    sampler.reset([0, 3, 0, 3, 0])
    sampler.probs(x)
    for name in on:
        setattr(sampler, name, None)
    expected = reference.softmax(reference.adjusted_logits(x, [0, 3], [], repetition_penalty=2))
    assert_allclose(sampler.fork().probs(x), expected, 1e-5)
    assert_allclose(sampler.probs(x), expected, 1e-5)


def test_attributes_that_an_earlier_release_stored_are_kept():
    sampler = ps.Sampler()
    sampler.__setstate__(sampler.__getstate__() | {"attributes": {"note": 1}})
    sampler.note += 1
    assert pickle.loads(pickle.dumps(sampler)).note == sampler.fork().note == 2


def test_the_prompt_and_the_generated_tokens_can_be_read_but_not_set():
    sampler = ps.Sampler(temperature=0)
    assert sampler.prompt == sampler.generated == ()
    sampler.reset(np.arange(9000) - 1)
    sampler.verify([[0, 1], [1, 0], [0, 1]], [1, 0])
    sampler.accept(7)
    assert (sampler.prompt, sampler.generated) == (tuple(range(-1, 8999)), (1, 0, 1, 7))
    sampler.rewind(2)
    assert sampler.fork().generated == (1, 0)
    for name in ("prompt", "generated"):
        with pytest.raises(AttributeError, match="read-only"):
            setattr(sampler, name, [1])


def test_verify_gives_the_log_probabilities_of_single_steps(rng):
    logits, settings = rng.standard_normal((4, 50)), {"top_k": 9, "presence_penalty": 1}
    stepping = ps.Sampler(rng=0, **settings)
    tokens, logprobs = zip(*(stepping.sample(x, return_logprob=True) for x in logits), strict=True)
    draft = [*tokens[:2], (tokens[2] + 1) % 50]
    result = ps.Sampler(rng=0, **settings).verify(logits, draft, return_logprob=True)
    assert result == (list(tokens[:3]), list(logprobs[:3]))


@pytest.mark.parametrize("share", [1e-9, 0.2, 0.5, 0.95, 1])
@pytest.mark.parametrize("n", [1, 7, 100, 3000])
def test_top_h_follows_the_reference(isa, rng, share, n):
    for x in (3 * normal(rng, n), normal(rng, n).round(), np.r_[0, np.full(n - 1, -np.inf)]):
        for order in reference.ORDERS:
            options = {"top_h": share, "temperature": 0.8, "order": order}
            np.testing.assert_allclose(
                ps.Sampler(**options).probs(x), reference.sampling_probs(x, **options), 1e-5
            )


def test_exempt_ids_escape_three_penalties_and_no_others(rng):
    x, prompt, generated = normal(rng, 9), [1, 2, 3], [2, 4, 4, 1, 2]
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.3, "presence_penalty": 0.2}
    penalties |= {"logit_bias": {2: 1.0}, "dry_multiplier": 1, "dry_allowed_length": 1}
    sampler = ps.Sampler(**penalties)
    sampler.reset(prompt)
    for token in generated:
        sampler.accept(token)
    for exempt in ([2, 4, 99, -1, 2**40], [1], []):
        sampler.penalty_exempt = exempt
        z = reference.adjusted_logits(x, prompt, generated, penalty_exempt=exempt, **penalties)
        np.testing.assert_allclose(sampler.probs(x), reference.softmax(z), 1e-5)
