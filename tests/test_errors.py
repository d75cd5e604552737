"""Bad arguments name themselves, and change nothing."""

import inspect
import pickle
from collections import Counter, deque

import numpy as np
import pytest
from numpy.exceptions import AxisError

import pysoftmax as ps


def ones(*shape):
    return np.ones(shape, np.float32)


def attend(q=(2, 4, 3, 8), k=(2, 2, 5, 8), v=None, **options):
    return ps.attention(ones(*q), ones(*k), ones(*(v or k)), **options)


class OnGpu:
    def __dlpack_device__(self):
        return 2, 0


class GivesMasked:
    def __array__(self, dtype=None, copy=None):
        return MASKED


def vast(*shape):
    return np.broadcast_to(np.float32(0), shape)


X, MASKED, LOGITS = ones(2, 3), np.ma.array([1.0, 2.0], mask=[0, 1]), ones(50_304)
FROZEN = np.broadcast_to(X, X.shape)

BAD_CALLS = [
    (lambda: ps.softmax([1j]), TypeError, "x must hold real numbers, not complex128"),
    (lambda: ps.softmax(["1"]), TypeError, "x must hold real numbers"),
    (lambda: ps.softmax(None), TypeError, "x must hold real numbers"),
    (lambda: ps.softmax(np.ma.array([1.0])), TypeError, "x is .* a masked array"),
    (lambda: ps.softmax(OnGpu()), TypeError, "x is a tensor on .* CPU"),
    (lambda: ps.softmax([[1], [1, 2]]), ValueError, "x is not a rectangular array"),
    (lambda: ps.softmax([MASKED, MASKED]), TypeError, "x is or holds a masked array"),
    (lambda: ps.softmax([[1.0, np.ma.masked]]), TypeError, "holds a masked array"),
    (lambda: ps.softmax(deque([(MASKED,)])), TypeError, "or holds a masked"),
    (lambda: ps.softmax(GivesMasked()), TypeError, "masked array, whose mask"),
    (lambda: ps.softmax([OnGpu()]), TypeError, "x is a tensor on DLPack device"),
    (lambda: ps.softmax(np.zeros(2, "f,f")), TypeError, "x must hold real numbers, not .*f0"),
    (lambda: ps.softmax(np.zeros(2, "m8[s]")), TypeError, "real numbers, not timedelta"),
    (lambda: ps.logsumexp(X, keepdims="no"), TypeError, "keepdims must be True or False"),
    (lambda: ps.logsumexp(X, return_sign="no"), TypeError, "return_sign must be True or"),
    (lambda: ps.softmax(X, 2), AxisError, "axis 2"),
    (lambda: ps.logsumexp(X, (0, -3)), AxisError, "axis -3"),
    (lambda: ps.softmax(X, (1, -1)), ValueError, "axis names an axis twice"),
    (lambda: ps.softmax(X, 1.0), TypeError, "axis must be an integer, not 1.0"),
    (lambda: ps.softmax(X, temperature=0), ValueError, "temperature .* above 0, not 0"),
    (lambda: ps.entropy(X, temperature=np.inf), ValueError, "temperature .* not inf"),
    (lambda: ps.log_softmax(X, temperature="1"), TypeError, "temperature must be a real number"),
    (lambda: ps.softmax(X, where=[1, 0, 1]), TypeError, "where must be boolean"),
    (lambda: ps.softmax(X, where=[True, False]), ValueError, r"where has shape \(2,\).*\(2, 3\)"),
    (lambda: ps.softmax(X, out=ones(3, 2)), ValueError, r"out has shape \(3, 2\).*\(2, 3\)"),
    (lambda: ps.softmax(X, out=np.ones((2, 3), int)), TypeError, "out has type int.*float32"),
    (lambda: ps.sample(ones(300, 0)), ValueError, "row 0 has no candidate"),
    (lambda: ps.softmax(X, out=FROZEN), ValueError, "out is read-only"),
    (lambda: ps.softmax(X, out=X.tolist()), TypeError, "out must be .* not list"),
    (lambda: ps.token_logprobs(X, [0, 3]), ValueError, "targets holds 3; .* 0 to 2"),
    (lambda: ps.token_logprobs(X, [0, -1]), ValueError, "targets holds -1"),
    (lambda: ps.token_logprobs(X, [0.0, 1.0]), TypeError, "targets must hold integers"),
    (lambda: ps.token_logprobs(X, [0, 1, 2]), ValueError, r"targets has shape \(3,\)"),
    (lambda: ps.top_logprobs(X, 4), ValueError, "k must be at most .* 3, not 4"),
    (lambda: ps.top_logprobs(X, -1), ValueError, "k must be 0 or more"),
    #
    (lambda: attend(q=(5, 1, 8)), ValueError, r"5 query heads .* 2 KV .*\(5, 1, 8\)"),
    (lambda: attend(q=(4, 3, 7)), ValueError, r"head size: q is \(4, 3, 7\), k is \(2, 2, 5, 8\)"),
    (lambda: attend(v=(2, 2, 6, 8)), ValueError, r"length: .* v is \(2, 2, 6, 8\)"),
    (lambda: attend(v=(2, 1, 5, 8)), ValueError, r"same heads.* v is \(2, 1, 5, 8\)"),
    (lambda: attend(q=(3, 4, 3, 8)), ValueError, r"don't broadcast: q is \(3, 4, 3, 8\)"),
    (lambda: attend(q=(8,)), ValueError, r"q is \(8,\)"),
    (lambda: attend(mask=[1, 0, 1, 1, 1]), TypeError, "mask .* must be boolean .* or float"),
    (lambda: attend(mask=ones(3, 4)), ValueError, r"mask has shape \(3, 4\).*\(2, 4, 3, 5\)"),
    (lambda: attend(kv_lengths=6), ValueError, "kv_lengths .* 5, not 6"),
    (lambda: attend(kv_lengths=[1, -1]), ValueError, "kv_lengths must be from 0"),
    (lambda: attend(kv_lengths=[1, 2, 3]), ValueError, r"kv_lengths has shape \(3,\)"),
    (lambda: attend(q_offset=0.5), TypeError, "q_offset must hold integers"),
    (lambda: attend(window=4), TypeError, "window must be a pair"),
    (lambda: attend(window=(-1, 0)), ValueError, "window .* not -1"),
    (lambda: attend(scale=np.nan), ValueError, "scale must be finite"),
    (lambda: attend(softcap=0), ValueError, "softcap .* above 0"),
    (lambda: attend(causal=ones(3, 5)), TypeError, "causal must be True or False"),
    (lambda: attend(return_lse="no"), TypeError, "return_lse must be True or False"),
    (lambda: ps.KVCache().attend(X, X, X, return_lse="no"), TypeError, "return_lse must be True"),
    (lambda: ps.attention(*[vast(2**40, 1, 0)] * 3), ValueError, "q .* limit of 4194304 heads"),
    (lambda: ps.attention(*[vast(1, 2**40, 0)] * 3), ValueError, "2147483648 tokens"),
    (lambda: ps.attention_weights(*[vast(1, 2**40)] * 2), ValueError, "head size of 4194304"),
    (lambda: ps.KVCache().append(*[vast(2**40, 1, 0)] * 2), ValueError, "limit of 65536 heads"),
    (lambda: ps.KVCache().append(X, vast(2, 2**20)), ValueError, "v .* head size of 65536"),
    (lambda: attend(sinks=ones(2)), ValueError, r"sinks has shape \(2,\).*\(4,\)"),
    (lambda: attend(alibi_slopes=ones(4, 1)), ValueError, "alibi_slopes has shape"),
    (lambda: attend(out=ones(2, 4, 3, 7)), ValueError, "out has shape"),
    (lambda: attend(block_table=[[0], [1]]), ValueError, "block_table needs kv_lengths"),
    (lambda: attend(block_table=[[0], [2]], kv_lengths=1), ValueError, r"page 2 at \(1, 0\)"),
    (lambda: attend(block_table=[[0, -1]], kv_lengths=6), ValueError, "holds page -1"),
    (lambda: attend(block_table=[[0]], kv_lengths=6), ValueError, "kv_lengths .* 5, not 6"),
    (lambda: ps.merge_attention([X, X], [ones(2)]), ValueError, r"outputs is \(2, 2, 3\)"),
    (lambda: ps.merge_attention([], []), ValueError, "one or more parts"),
    #
    (lambda: ps.cdf(1.0), ValueError, "weights .* is a scalar"),
    (lambda: ps.categorical(X, u=[0.5, 1.5]), ValueError, "u must be from 0 to 1, not 1.5"),
    (lambda: ps.categorical(X, u=[0.5, np.nan]), ValueError, "u must be from 0 to 1, not nan"),
    (lambda: ps.categorical(X, u=0.5), ValueError, r"u has shape \(\)"),
    (lambda: ps.categorical(X, -1), ValueError, "size must be 0 or more"),
    (lambda: ps.categorical(X, rng="seed"), TypeError, "rng must be a seed"),
    (lambda: ps.categorical([]), ValueError, "weights row 0"),
    (lambda: ps.greedy([]), ValueError, "logits row 0 has no candidate"),
    (lambda: ps.verify_draft(X, [3]), ValueError, "draft_tokens holds 3"),
    (lambda: ps.verify_draft(X, [0, 1]), ValueError, r"not \(2, 3\) and \(2,\)"),
    (lambda: ps.verify_draft(X, [0], X), ValueError, "draft_probs has shape"),
    (lambda: ps.sample(X, top_k=2.5), TypeError, "top_k must be an integer, not 2.5"),
    (lambda: ps.sample(X, top_k=[1.0, 2.0]), TypeError, "top_k must hold integers"),
    (lambda: ps.sample(X, temperature=np.nan), ValueError, "temperature .* not nan"),
    (lambda: ps.sample(X, top_p=[0.5, 1.5]), ValueError, "top_p .* holds 1.5"),
    (lambda: ps.sample(X, min_p=[0.1] * 3), ValueError, r"min_p has shape \(3,\)"),
    (lambda: ps.sample(X, allowed=[0.0, 1.0, 1.0]), TypeError, "allowed must be boolean or"),
    (lambda: ps.sample(X, allowed=[True]), ValueError, "allowed .* cover 3 tokens"),
    (lambda: ps.sample(X, allowed=np.int32([1, 0, 1])), ValueError, "allowed has an int32 for"),
    (lambda: ps.sample(LOGITS, allowed=np.ones(50_257, "i4")), ValueError, "has 50257 words"),
    (lambda: ps.greedy(LOGITS, allowed=np.arange(1000, 2000, dtype="i4")), ValueError, "has 1572"),
    (lambda: ps.greedy(LOGITS, allowed=np.arange(1572, dtype="u4")), ValueError, "list of token"),
    (lambda: ps.greedy(ones(4), allowed=np.int32([2, 3])), ValueError, "like a list of token ids"),
    (lambda: ps.greedy(ones(2), allowed=np.int32([0, 1])), ValueError, "for each of the 2 tokens"),
    (lambda: ps.sample(X, return_logprob="no"), TypeError, "return_logprob must be True or False"),
    (lambda: ps.categorical(X, replace="no"), TypeError, "replace must be True or False"),
    (
        lambda: ps.sample(X, rng=True),
        TypeError,
        "rng must be a seed or a NumPy generator, not True",
    ),
    #
    (lambda: setattr(ps.Sampler(), "temprature", 0), AttributeError, "no setting 'temprature'"),
    (lambda: setattr(ps.Sampler(), "rng", 5), AttributeError, "no setting 'rng'"),
    (lambda: setattr(ps.KVCache(), "window", 4), AttributeError, "window is read-only"),
    (lambda: setattr(ps.KVCache(), "dtype", "int8"), AttributeError, "dtype is read-only"),
    (lambda: ps.Sampler().sample(X[0], return_logprob="no"), TypeError, "return_logprob must be"),
    (lambda: ps.Sampler(repetition_penalty=0), ValueError, "repetition_penalty .* not 0"),
    (lambda: ps.Sampler(dry_base=0.5), ValueError, "dry_base"),
    (lambda: ps.Sampler(logit_bias={-1: 0.0}), ValueError, "logit_bias .* not -1"),
    (lambda: ps.Sampler(logit_bias={0: np.nan}), ValueError, "logit_bias holds NaN"),
    (lambda: ps.Sampler(logit_bias=[0]), TypeError, "logit_bias must map"),
    (lambda: ps.Sampler(logit_bias={3: 1}).sample(X[0]), ValueError, "logit_bias holds id 3"),
    (lambda: ps.Sampler(order="tgi"), ValueError, "order must be one of"),
    (lambda: ps.Sampler(order=["top_q"]), ValueError, "order must name stages"),
    (lambda: ps.Sampler(order=["top_k"], top_p=0.5), ValueError, "top_p is set, but order"),
    (lambda: ps.Sampler().sample(X), ValueError, "use sample_batch"),
    (lambda: ps.Sampler().sample(X[0], u=2), ValueError, "u must be from 0 to 1"),
    (lambda: ps.Sampler().accept(-1), ValueError, "token must be a token id"),
    (lambda: ps.Sampler().reset([0.5]), TypeError, "prompt must hold integers"),
    (lambda: ps.Sampler().rewind(1), ValueError, "n must be at most the 0 tokens"),
    (lambda: ps.sample_batch([ps.Sampler()], X), ValueError, r"1 samplers need \(1, V\)"),
    (lambda: ps.sample_batch([ps.Sampler()] * 2, X), ValueError, "one Sampler twice"),
    (lambda: ps.sample_batch([1, 2], X), TypeError, "samplers must be"),
    #
    (lambda: ps.set_num_threads(0), ValueError, "threads must be from 1"),
    (lambda: ps.set_num_threads(1.5), TypeError, "threads must be an integer"),
    (lambda: ps.set_isa("sse"), ValueError, "one of .*portable.* not 'sse'"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_the_error_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_text_of_numpys_own_type_is_refused():
    if not hasattr(np.dtypes, "StringDType"):
        pytest.skip("needs NumPy 2")
    text = np.array(["1", "2"], np.dtypes.StringDType())
    for call in (
        ps.softmax,
        lambda x: ps.softmax([0, 0], where=x),
        lambda x: ps.softmax([0, 0], out=x),
    ):
        with pytest.raises(TypeError, match="StringDType"):
            call(text)


def junk(rng):
    shape = tuple(rng.choice([0, 1, 1, 2, 2, 3], rng.integers(6)))
    choices = [None, True, -1, 2, 0.5, 2**70, "a", (), (0, 1), [None], shape, ps.KVCache()]
    if rng.random() < 0.3:
        return choices[rng.integers(len(choices))]
    return rng.integers(-1, 3, shape).astype(rng.choice(["f", "f", "d", "e", "i4", "i8", "?"]))


def test_any_mix_of_wrong_arguments_is_an_error_and_no_crash(rng):
    """The checks are in C, where a missing one would read out of bounds."""
    x, cache, sampler = ones(2, 2, 2, 2), ps.KVCache(), ps.Sampler()
    right = dict.fromkeys(["x", "logits", "weights", "q", "k", "v", "outputs", "target_probs"], x)
    right |= {"targets": np.zeros((2, 2, 2), int), "lses": x[0], "draft": [0], "token": 0, "n": 0}
    right |= {"draft_tokens": np.zeros((2, 2, 1), int), "samplers": [sampler, ps.Sampler()]}
    right |= {"caches": [cache, ps.KVCache()], "other": x}
    functions = [getattr(ps, name) for name in ps.__all__ if not name.startswith("set_")]
    functions += [cache.append, cache.attend, cache.rewind]
    functions += [sampler.sample, sampler.probs, sampler.verify, sampler.reset, sampler.accept]
    outcomes = Counter()
    for function in functions:
        parameters = inspect.signature(function).parameters
        for _ in range(400):
            arguments = {name: right[name] for name in parameters if name in right}
            for name in rng.permutation(list(parameters))[: rng.integers(1, 4)]:
                arguments[str(name)] = junk(rng)
            try:
                function(**arguments)
                outcomes["ran"] += 1
            except (TypeError, ValueError):
                outcomes["refused"] += 1
    assert min(outcomes["ran"], outcomes["refused"]) > 1000


NUMBERS = [name for name, off in ps.Sampler.__init__.__kwdefaults__.items() if np.isscalar(off)]


@pytest.mark.parametrize("name", NUMBERS)
@pytest.mark.parametrize("value", [np.nan, -np.inf, "1", [1, 1]])
def test_every_setting_is_checked(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        ps.Sampler(**{name: value})


def test_an_instruction_set_that_the_cpu_lacks():
    for name in {"avx512", "avx2", "neon"} - set(ps.available_isas()):
        with pytest.raises(ValueError, match=name):
            ps.set_isa(name)


def test_out_is_untouched_after_an_error():
    out = ones(2, 4, 3, 8) * 7
    with pytest.raises(ValueError, match="page 2"):
        attend(block_table=[[0], [2]], kv_lengths=1, out=out)
    with pytest.raises(ValueError, match="temperature"):
        ps.softmax(out, temperature=-1, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    "call", [ps.sample, ps.categorical, lambda x, rng: ps.verify_draft(x, [0], rng=rng)]
)
def test_the_generator_is_untouched_after_an_error(rng, call):
    with pytest.raises(ValueError, match="row 1"):
        call([[1, 1], [1, np.nan]], rng=rng)
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("make_rng", [int, np.random.default_rng])
def test_samplers_are_untouched_after_an_error(make_rng):
    samplers = [ps.Sampler(rng=make_rng(seed), presence_penalty=1) for seed in range(2)]
    ps.sample_batch(samplers, X)
    before = pickle.dumps(samplers)
    with pytest.raises(ValueError, match="NaN"):
        samplers[0].sample([0, np.nan, 0])
    with pytest.raises(ValueError, match="row 1"):
        ps.sample_batch(samplers, [[0, 0, 0], [0, np.nan, 0]])
    assert pickle.dumps(samplers) == before


STEPS = ones(1, 2, 8)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (ps.attention_weights, (STEPS, STEPS)),
        (ps.KVCache().attend, (STEPS, STEPS, STEPS)),
        (ps.attend_batch, ([ps.KVCache()], *[STEPS[None]] * 3)),
        (ps.Sampler().sample, (X[0],)),
        (ps.Sampler().verify, (X, [0])),
        (ps.sample_batch, ([ps.Sampler()], X[:1])),
        (ps.categorical, (X,)),
        (ps.verify_draft, (X, [0])),
    ],
)
def test_c_reads_every_parameter_that_python_hands_it(function, arguments):
    """C finds them by name, and would take one that it does not know for absent."""
    function(*arguments)
    for name in list(inspect.signature(function).parameters)[len(arguments) :]:
        with pytest.raises((TypeError, ValueError), match=name):
            function(*arguments, **{name: "nonsense"})
