import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose

import pysoftmax as ps

import reference
from helpers import (
    BOUNDS,
    assert_same_bits,
    layouts,
    linux_only,
    native_only,
    normal,
    relative_error,
    run_python,
    seeded_rngs,
)

pytestmark = [pytest.mark.amx, pytest.mark.integer]
all_types = pytest.mark.parametrize("dtype", BOUNDS)
integer_types = pytest.mark.parametrize("dtype", ["int16", "int8"])


def tokens(rng, n, dim=16, value_dim=None, heads=4, kv_heads=2):
    shapes = (heads, n, dim), (kv_heads, n, dim), (kv_heads, n, value_dim or dim)
    return [normal(rng, *shape) for shape in shapes]


def seen_by_last(queries, keys, window, keep_first):
    position, key = np.arange(keys - queries, keys)[:, None], np.arange(keys)
    in_window = True if window is None else key >= position - window
    return (key <= position) & (in_window | (key < keep_first))


class Modelled:
    """A cache, and all its tokens as they were given."""

    def __init__(self, dtype, window, keep_first, k, v):
        self.dtype, self.window, self.k, self.v = dtype, window, k, v
        self.keep_first = 0 if window is None else keep_first
        self.cache = self.new_cache()
        self.rewindable = 0

    def new_cache(self):
        return ps.KVCache(self.dtype, window=self.window, keep_first=self.keep_first)

    def add(self, k, v):
        self.k, self.v = np.concatenate([self.k, k], 1), np.concatenate([self.v, v], 1)
        self.rewindable = min(self.rewindable + k.shape[1], 128)

    def check(self, q, output, options):
        if not q.size:
            return
        seen = seen_by_last(q.shape[1], self.k.shape[1], self.window, self.keep_first)
        expected = reference.attention(q, self.k, self.v, mask=seen, **options)[0]
        # The bounds are for a mean over many numbers, so a few may stray further.
        stray = BOUNDS[self.dtype] * (np.linalg.norm(expected) + 4 * abs(self.v).max())
        assert np.linalg.norm(output - expected) < stray
        if self.dtype.startswith("int"):
            fresh, longer = self.new_cache(), np.tile(q, (1, 3, 1))
            whole = fresh.attend(longer, self.k, self.v, **options)
            assert_same_bits(output, whole[:, -q.shape[1] :])


class Caches(stateful.RuleBasedStateMachine):
    lengths = st.integers(0, 5) | st.sampled_from([40, 127, 128, 200])
    choice = st.integers(0, 99)

    @stateful.initialize(
        rng=seeded_rngs,
        dims=st.tuples(*[st.sampled_from([1, 7, 16, 40, 64, 130])] * 2),
        heads=st.sampled_from([(1, 1), (3, 1), (4, 2), (5, 1)]),
        features=st.sets(st.sampled_from(["softcap", "alibi_slopes", "sinks"])),
        kinds=st.lists(
            st.tuples(
                st.sampled_from(list(BOUNDS)),
                st.sampled_from([None, None, 0, 50, 300]),
                st.sampled_from([0, 4, 128, 150]),
            ),
            min_size=1,
            max_size=3,
        ),
    )
    def start(self, rng, dims, heads, features, kinds):
        def new(n):
            q, k, v = tokens(rng, n, *dims, *heads)
            k[..., 0] += rng.choice([0, 0, 3, -6])  # Such jumps make outliers.
            q[..., 0] /= 6
            return q, k, v

        self.new = new
        values = {
            "softcap": 3,
            "alibi_slopes": rng.random(heads[0]) / 9,
            "sinks": np.ones(heads[0]),
        }
        self.options = {name: values[name] for name in features}
        self.all = [Modelled(*kind, *self.new(0)[1:]) for kind in kinds]

    def pick(self, choice):
        return self.all[choice % len(self.all)]

    @stateful.rule(choice=choice, n=lengths | st.just(1000), layout=layouts)
    def append(self, choice, n, layout):
        _, k, v = self.new(n)
        self.pick(choice).cache.append(layout(k), layout(v))
        self.pick(choice).add(k, v)

    @stateful.rule(choice=choice, n=lengths, layout=layouts, threads=st.sampled_from([1, 3]))
    def attend(self, choice, n, layout, threads):
        ps.set_num_threads(threads)
        one, (q, k, v) = self.pick(choice), self.new(n)
        output = one.cache.attend(*map(layout, (q, k, v)), **self.options)
        one.add(k, v)
        one.check(q, output, self.options)

    @stateful.rule(lengths=st.lists(lengths, min_size=5, max_size=5), packed=st.booleans())
    def batch(self, lengths, packed):
        lengths = [lengths[i * packed] for i in range(len(self.all))]
        parts, caches = [self.new(n) for n in lengths], [one.cache for one in self.all]
        if packed:
            qkv = (np.concatenate(arrays, 1) for arrays in zip(*parts, strict=True))
            output = ps.attend_batch(caches, *qkv, q_lengths=lengths, **self.options)
            outputs = np.split(output, np.cumsum(lengths)[:-1], 1)
        else:
            qkv = map(np.stack, zip(*parts, strict=True))
            outputs = ps.attend_batch(caches, *qkv, **self.options)
        for one, (q, k, v), output in zip(self.all, parts, outputs, strict=True):
            one.add(k, v)
            one.check(q, output, self.options)

    @stateful.rule(choice=choice, share=st.floats(0, 1))
    def rewind(self, choice, share):
        one = self.pick(choice)
        n = round(share * (len(one.cache) if one.window is None else one.rewindable))
        n = len(one.cache) - min(one.keep_first, len(one.cache)) if share == 1 else n
        one.cache.rewind(n)
        one.k, one.v = (x[:, : x.shape[1] - n] for x in (one.k, one.v))
        one.rewindable = max(one.rewindable - n, 0)

    @stateful.rule(choice=choice, clone=st.sampled_from([ps.KVCache.fork, copy.deepcopy]))
    def branch(self, choice, clone):
        twin = copy.copy(self.pick(choice))
        twin.cache = clone(twin.cache)
        self.all = [*self.all[-4:], twin]

    @stateful.rule(choice=choice, n=st.sampled_from([0, 300, 1100]))
    def beams(self, choice, n):
        self.append(choice, n, np.asarray)
        for _ in range(2):
            self.branch(choice, ps.KVCache.fork)
        self.batch([1, 2, 1, 0, 3], packed=True)

    @stateful.rule(choice=choice, protocol=st.sampled_from([2, 4, 5]))
    def store_and_read(self, choice, protocol):
        one = self.pick(choice)
        one.cache = pickle.loads(pickle.dumps(one.cache, protocol))
        for held, given in zip(one.cache.read(), (one.k, one.v), strict=True):
            n = held.shape[1]
            assert n >= min(given.shape[1], inf if one.window is None else one.window)
            if n:
                kept = min(one.keep_first, n)
                expected = np.concatenate(
                    [given[:, :kept], given[:, given.shape[1] - n + kept :]], 1
                )
                assert_allclose(held, expected, atol=6 * BOUNDS[one.dtype])

    @stateful.invariant()
    def lengths_agree(self):
        assert [len(one.cache) for one in self.all] == [one.k.shape[1] for one in self.all]


def test_any_mix_of_calls_follows_the_model(isa):
    limits = settings(max_examples=settings().max_examples // 6, stateful_step_count=14)
    stateful.run_state_machine_as_test(Caches, settings=limits)


@all_types
@pytest.mark.parametrize("dim", [2, 24, 64, 128, 200, 1024])
def test_the_error_bounds_at_any_size_and_magnitude(isa, rng, dtype, dim):
    q, k, v = tokens(rng, 300, dim, heads=2)
    expected = reference.attention(q[:, -200:], k, v)[0]
    for unit in (1, 1e-3, 1e3) if dtype == "float16" else (1, 1e-15, 1e15):
        options = {"causal": False, "scale": dim**-0.5 / unit**2}
        cache = ps.KVCache(dtype)
        output = cache.attend(q[:, -200:] * unit, k * unit, v * unit, **options)
        if dtype.endswith("float16"):  # Their bounds are on what they hold.
            held = (x / np.float64(unit) for x in cache.read())
            expected = reference.attention(q[:, -200:], *held)[0]
        bound = BOUNDS["int16" if dtype == "float16" else dtype]
        assert relative_error(output / np.float64(unit), expected) < bound


@integer_types
@pytest.mark.parametrize("dim", [1, 2, 128, 1024])
@pytest.mark.parametrize("sign", [1, -1])
def test_no_sum_overflows(isa, dtype, dim, sign):
    x = np.full((1, 256, dim), sign, np.float32)
    output, lse = ps.KVCache(dtype).attend(x[:, :1], x, x, scale=1 / dim, return_lse=True)
    assert relative_error(output, x[:, :1]) < BOUNDS[dtype]
    assert_allclose(lse, 1 + np.log(256), atol=BOUNDS[dtype])


@integer_types
@pytest.mark.parametrize("options", [{}, {"window": 1500}, {"window": 1100, "keep_first": 4}])
def test_chunks_and_threads_change_no_bit(isa, rng, dtype, options):
    q, k, v = tokens(rng, 3300, 32)
    whole = ps.KVCache(dtype, **options).attend(q, k, v, return_lse=True)
    cache, first = ps.KVCache(dtype, **options), 0
    while first < 3300:
        ps.set_num_threads(rng.integers(1, 4))
        part = np.s_[:, first : (first := first + rng.choice([1, 1, 2, 7, 130]))]
        ours = cache.attend(q[part], k[part], v[part], return_lse=True)
        for actual, expected in zip(ours, whole, strict=True):
            assert_same_bits(actual, expected[part])


@all_types
@pytest.mark.parametrize("bad", [nan, inf, -inf])
@pytest.mark.parametrize("which", [1, 2])
def test_a_bad_token_spoils_only_the_queries_that_see_it(isa, rng, dtype, bad, which):
    qkv = tokens(rng, 300, 150)
    expected = ps.KVCache(dtype, window=100).attend(*qkv)
    qkv[which][1, 140, 3] = bad
    cache = ps.KVCache(dtype, window=100)
    output, spoiled = cache.attend(*qkv), np.zeros((4, 300), bool)
    spoiled[2:, 140:241] = True
    assert_same_bits(output[:, :140], expected[:, :140])
    assert relative_error(output[~spoiled], expected[~spoiled]) < BOUNDS[dtype]
    assert not np.isfinite(cache.read()[which - 1][1, 140, 3])
    assert not np.isfinite(output[spoiled]).all(-1).any()


@pytest.mark.parametrize("sink", [8, 9, 10, 11, 12])
def test_a_flat_tail_beside_a_sink_keeps_its_weight(isa, sink):
    ones, k = np.ones((1, 128, 1)), np.zeros((1, 128, 1))
    k[0, 0] = sink
    assert abs(ps.KVCache().attend(ones[:, :1], k, ones) - 1) < BOUNDS["int16"]


@all_types
@pytest.mark.parametrize("hidden", [False, -inf, -1e9])
def test_masks(isa, rng, dtype, hidden):
    q, k, v = (np.stack([x, x]) for x in tokens(rng, 600))
    seen = (np.arange(600) // 150 + np.arange(2)[:, None, None, None]) % 2 == 1
    mask = seen if hidden is False else np.where(seen, 0, hidden)
    caches = [ps.KVCache(dtype), ps.KVCache(dtype)]
    output = ps.attend_batch(caches, q, k, v, mask=mask, causal=False)
    assert relative_error(output, reference.attention(q, k, v, mask=seen)[0]) < BOUNDS[dtype]
    assert_same_bits(caches[1].attend(q[1], mask=seen[1], causal=False), output[1])


def test_shapes_and_types_follow_attention(rng):
    q, k, v = tokens(rng, 5)
    cache = ps.KVCache(np.float32)
    assert_same_bits(cache.attend(q[None], k[None], v), ps.attention(q, k, v, causal=True)[None])
    assert cache.attend(q.astype("e")).dtype == np.float16
    assert cache.attend(q, out=q) is q
    assert ps.KVCache().attend(q[0], k[0], v[0]).shape == (5, 16)
    assert ps.attend_batch([], *np.zeros((3, 0, 2, 1, 4))).shape == (0, 2, 1, 4)
    assert not ps.KVCache().attend(q, k[:, :0], v[:, :0]).any()


X = np.ones((2, 3, 8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: ps.KVCache("float64"), ValueError, "dtype"),
        (lambda c: ps.KVCache(None), TypeError, "dtype"),
        (lambda c: ps.KVCache(window=-1), ValueError, "window"),
        (lambda c: ps.KVCache(keep_first=4), ValueError, "keep_first needs a window"),
        (lambda c: ps.KVCache(window=9, keep_first=-1), ValueError, "keep_first"),
        (lambda c: ps.KVCache(window=9, keep_first=1.5), TypeError, "keep_first"),
        (lambda c: setattr(c, "keep_first", 4), AttributeError, "read-only"),
        (lambda c: ps.nbytes(c), TypeError, "sequence of KVCache"),
        (lambda c: ps.nbytes([[c]]), TypeError, "sequence of KVCache"),
        (lambda c: ps.KVCache().attend(X), ValueError, "nothing has been appended"),
        (lambda c: c.append(X, X[:, :2]), ValueError, "same heads"),
        (lambda c: c.append(X[:1], X[:1]), ValueError, r"\(2, 8, 8\) in the cache"),
        (lambda c: c.append(X, X[..., :4]), ValueError, "in the cache"),
        (lambda c: c.append([X, X], [X, X]), ValueError, "axis of 1"),
        (lambda c: c.attend(X[..., :4]), ValueError, "in the cache"),
        (lambda c: c.attend(np.ones((3, 3, 8)), X, X), ValueError, "multiple"),
        (lambda c: c.attend(X, X), ValueError, "together"),
        (lambda c: c.attend(X, X, X, mask=np.ones(3, bool)), ValueError, "mask"),
        (lambda c: c.attend(X, X, X, out=X), TypeError, "out"),
        (lambda c: c.rewind(4), ValueError, "3 tokens"),
        (lambda c: ps.attend_batch([c, c], [X, X]), ValueError, "twice"),
        (lambda c: ps.attend_batch(c, X), TypeError, "sequence of KVCache"),
        (lambda c: ps.attend_batch([c], [X, X]), ValueError, "1 caches need"),
        (lambda c: ps.attend_batch([c], X, X, X, q_lengths=[2]), ValueError, r"\[2\] add up"),
        (lambda c: ps.attend_batch([c], X, X, X, q_lengths=[2, 1]), ValueError, "1 caches"),
    ],
)
def test_an_error_names_its_cause_and_changes_nothing(call, error, message):
    cache = ps.KVCache()
    cache.append(X, X)
    before = pickle.dumps(cache)
    with pytest.raises(error, match=message):
        call(cache)
    assert pickle.dumps(cache) == before


def test_a_failed_batch_does_not_even_fix_a_shape():
    new, other = ps.KVCache(), ps.KVCache()
    other.append(X[:1], X[:1])
    with pytest.raises(ValueError, match="shapes don't fit"):
        ps.attend_batch([new, other], *[[X, X]] * 3)
    assert (len(new), new.nbytes) == (0, 0)
    new.append(X[:1], X[:1])


def test_threads_share_a_cache_and_its_forks(rng):
    cache, (q, k, v) = ps.KVCache(), tokens(rng, 3)

    def step(_):
        cache.attend(q, k, v)
        fork = cache.fork()
        fork.rewind(3)
        fork.append(-k, -v)
        return len(fork)

    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(step, range(300))) == 900
    assert_allclose(cache.read()[0], np.tile(k, (1, 300, 1)), atol=1e-3)


@linux_only
@native_only
def test_a_child_uses_a_cache_that_was_busy_at_the_fork():
    run_python("""
        import os, signal, threading, numpy as np, pysoftmax as ps
        cache, x = ps.KVCache(window=500), np.ones((2, 300, 64), np.float32)
        def work():
            while True:
                cache.attend(x, x, x)
        threading.Thread(target=work, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(bool(abs(cache.attend(x, x, x) - 1).max() > 1e-3 or len(cache) % 300))
            assert os.waitpid(child, 0)[1] == 0
    """)


class Labelled(ps.KVCache):
    def __init__(self):
        super().__init__(window=3)
        self.label = 1


def test_a_subclass_keeps_its_attributes():
    for twin in (Labelled().fork(), pickle.loads(pickle.dumps(Labelled()))):
        assert (twin.window, twin.label, twin.dtype) == (3, 1, "int16")
        assert "window=3" in repr(twin)


def test_a_stored_attribute_is_kept_under_a_property_of_its_name():
    cache = Labelled()
    cache.__setstate__(cache.__getstate__() | {"attributes": {"window": "its own"}})
    assert (cache.window, vars(cache.fork())["window"]) == (3, "its own")


@all_types
def test_single_steps_across_the_end_of_a_page_can_be_rewound(rng, dtype):
    q, k, v = tokens(rng, 400)
    for length in range(166, 171):  # The window leaves the first page here.
        cache = ps.KVCache(dtype, window=40)
        cache.append(k[:, :length], v[:, :length])
        steps = [[x[:, i : i + 1] for x in (q, k, v)] for i in range(length, length + 3)]
        first = [cache.attend(*step) for step in steps]
        cache.rewind(3)
        assert_same_bits([cache.attend(*step) for step in steps], first)


@all_types
@pytest.mark.parametrize("hidden", [False, -inf, -1e9])
@pytest.mark.parametrize("keep_first", [3, 200])
def test_kept_tokens_obey_masks_and_alibi(isa, rng, dtype, hidden, keep_first):
    q, k, v = tokens(rng, 700)
    shown, slopes = (np.arange(700) % 90 > 1), np.arange(4) / 300
    seen = seen_by_last(700, 700, 100, keep_first) & shown
    expected = reference.attention(q, k, v, mask=seen, alibi_slopes=slopes)[0]
    mask = shown if hidden is False else np.where(shown, 0, hidden)
    cache = ps.KVCache(dtype, window=100, keep_first=keep_first)
    outputs = [
        cache.attend(*(x[:, a:b] for x in (q, k, v)), mask=mask[:b], alibi_slopes=slopes)
        for a, b in pairwise([0, 2, 500, 501, 690, 700])
    ]
    assert relative_error(np.concatenate(outputs[1:], 1), expected[:, 2:]) < BOUNDS[dtype]


@integer_types
@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("trunk_length", [128, 1024, 1300, 2100])
def test_a_tree_of_forks_has_the_bits_that_each_has_alone(isa, rng, dtype, threads, trunk_length):
    ps.set_num_threads(threads)
    caches = [ps.KVCache(dtype), ps.KVCache(dtype)]
    for cache in caches:
        cache.append(*tokens(rng, trunk_length)[1:])
    for _ in range(40):
        caches.append(caches[rng.integers(len(caches))].fork())
        caches[-1].rewind(rng.choice([0, 0, len(caches[-1]) // 3]))
        caches[-1].append(*tokens(rng, rng.choice([0, 1, 200, 1000]))[1:])
    lengths = rng.choice([0, 1, 1, 1, 3, 20], len(caches))
    q, k, v = tokens(rng, lengths.sum())
    options = {"sinks": normal(rng, 4), "softcap": 4, "return_lse": True}
    for new in ((), (k, v)):
        alone = [
            cache.fork().attend(*(x[:, end - n : end] for x in (q, *new)), **options)
            for cache, n, end in zip(caches, lengths, np.cumsum(lengths), strict=True)
        ]
        together = ps.attend_batch(caches, q, *new, q_lengths=lengths, **options)
        for actual, parts in zip(together, zip(*alone, strict=True), strict=True):
            assert_same_bits(actual, np.concatenate(parts, 1))
