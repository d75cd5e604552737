"""Samplers and caches under signals, forks, exceptions and other threads."""

import contextlib
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pysoftmax as ps

from helpers import linux_only, native_only, normal, run_python

both_streams = pytest.mark.parametrize("make_rng", [int, np.random.default_rng])


@contextlib.contextmanager
def on_alarm(handler):
    before = signal.signal(signal.SIGALRM, lambda *_: handler())
    try:
        yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def generated(sampler):
    return sampler.__getstate__()["generated"]


@linux_only
@both_streams
def test_a_signal_handler_pickles_a_state_from_between_two_steps(rng, make_rng):
    x, sampler, stored = normal(rng, 500), ps.Sampler(rng=make_rng(1), presence_penalty=0.1), []
    with on_alarm(lambda: stored.append(pickle.dumps(sampler))) as set_alarm:
        for count in range(200):
            set_alarm(rng.uniform(1e-6, 1e-4))
            while len(stored) == count:
                sampler.sample(x)
    for _ in range(3):
        sampler.sample(x)
    tokens = generated(sampler)
    for twin in map(pickle.loads, stored):
        done = len(generated(twin))
        assert [twin.sample(x) for _ in range(3)] == tokens[done : done + 3]


def change_a_setting(sampler):
    """Not through `setattr`, after whose return Python itself runs a signal's handler."""
    sampler.top_k = 2


def interrupt():
    raise KeyboardInterrupt


def assert_all_or_nothing(rng, make, call, seconds):
    """Interrupts the call at random moments. It then either returns, or has changed nothing."""
    done, undone = make(), 0
    before = pickle.dumps(done)
    call(done)
    with on_alarm(interrupt) as set_alarm:
        for _ in range(60):
            subject, expected = make(), before
            try:
                set_alarm(rng.uniform(1e-6, seconds))
                call(subject)
                expected = None
                set_alarm(0)
            except KeyboardInterrupt:
                pass
            if expected:
                undone += 1
                assert pickle.dumps(subject) == before
                call(subject)
            assert pickle.dumps(subject) == pickle.dumps(done)
    assert undone


X = np.sin(np.arange(2 * 300 * 32, dtype=np.float32)).reshape(2, 300, 32)
LOGITS = np.sin(np.arange(9 * 40_000, dtype=np.float32)).reshape(9, -1)
# Before this version, Python may run a handler between a call's return and the next line.
exact_signals = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Python 3.11")


@linux_only
@exact_signals
@pytest.mark.parametrize(
    "call",
    [
        lambda caches: caches[0].attend(X, X, X),
        lambda caches: caches[1].append(X, X),
        lambda caches: ps.attend_batch(caches, X, X, X, q_lengths=[200, 100]),
        lambda caches: caches[0].rewind(120),
    ],
)
def test_an_interrupted_call_leaves_its_caches_as_they_were(rng, call):
    def make():
        caches = [ps.KVCache(window=20), ps.KVCache()]
        caches[0].append(X, -X)
        return caches

    assert_all_or_nothing(rng, make, call, 3e-5)


@linux_only
@exact_signals
@both_streams
@pytest.mark.parametrize(
    "call",
    [
        lambda sampler: sampler.verify(LOGITS, LOGITS[:-1].argmax(1)),
        lambda sampler: sampler.sample(LOGITS[0]),
        lambda sampler: ps.sample_batch([sampler], LOGITS[:1]),
        lambda sampler: sampler.reset(np.arange(20_000)),
        lambda sampler: sampler.rewind(1),
        change_a_setting,
    ],
)
def test_an_interrupted_call_leaves_its_sampler_as_it_was(rng, make_rng, call):
    def make():
        sampler = ps.Sampler(rng=make_rng(0), top_k=1, mirostat_tau=3)
        sampler.accept(7)
        return sampler

    assert_all_or_nothing(rng, make, call, 3e-5)


@pytest.mark.parametrize("ask", [len, ps.KVCache.fork, lambda c: c.nbytes, lambda c: c.rewind(0)])
def test_only_the_thread_that_asks_waits_for_a_busy_cache(ask):
    """The main thread sees `out` half written while the asker waits, so it has had the GIL."""
    ps.set_num_threads(1)
    asking, seen_midway = threading.Event(), False
    for tokens in sorted([2000, 4000, 8000, 16_000] * 3):  # A busy machine needs a longer call.
        x = np.ones((2, tokens, 64), np.float32)
        cache, out = ps.KVCache(), np.full_like(x, np.nan)
        asking.clear()
        with ThreadPoolExecutor(2) as pool:
            working = pool.submit(cache.attend, x, x, x, out=out)
            while np.isnan(out[0, -1, 0]) and not working.done():
                pass
            asked = pool.submit(lambda cache=cache: (asking.set(), ask(cache)))
            asking.wait()
            threading.Event().wait(1e-3)
            if seen_midway := np.isnan(out[1, 0, 0]) and not asked.done():
                break
    assert seen_midway


@linux_only
@both_streams
def test_an_interrupted_batch_leaves_every_sampler_between_two_steps(rng, make_rng):
    x, samplers = normal(rng, 256, 50), [ps.Sampler(rng=make_rng(i)) for i in range(256)]
    with on_alarm(interrupt) as set_alarm:
        for _ in range(300):
            with contextlib.suppress(KeyboardInterrupt):
                set_alarm(rng.uniform(1e-6, 5e-4))
                for _ in range(50):
                    ps.sample_batch(samplers, x)
                set_alarm(0)
    ps.sample_batch(samplers, x)
    assert len({len(generated(sampler)) for sampler in samplers}) == 1
    for i in (0, 100, 255):
        fresh, tokens = ps.Sampler(rng=i), generated(samplers[i])
        assert tokens == [fresh.sample(x[i]) for _ in tokens]


@linux_only
@native_only
@pytest.mark.parametrize("rng", ["0", "None", "np.random.default_rng(0)"])
def test_a_child_samples_after_a_fork_in_the_middle_of_a_step(rng):
    run_python(f"""
        import os, signal, threading, numpy as np, pysoftmax as ps
        x, sampler = np.zeros(300_000, np.float32), ps.Sampler(rng={rng}, presence_penalty=1)
        sampler.sample(x)
        def work():
            while True:
                sampler.sample(x)
        threading.Thread(target=work, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(not 0 <= sampler.sample(x) < len(x))
            assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_a_failed_call_repeats_no_number_of_another_thread(bits):
    generator, done = np.random.Generator(bits(0)), threading.Event()
    bad, sampler = np.r_[np.zeros(200_000), np.nan], ps.Sampler(rng=generator)

    def fail():
        for call in [lambda: ps.sample(bad, rng=generator), lambda: sampler.sample(bad)] * 10:
            with contextlib.suppress(ValueError):
                call()
        done.set()

    threading.Thread(target=fail).start()
    numbers = [generator.random(20)]
    while not done.wait(1e-5):
        numbers.append(generator.random(20))
    assert len(np.unique(numbers)) == np.size(numbers)


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_a_failed_call_puts_back_the_numbers_of_any_generator(bits):
    generator, twin = (np.random.Generator(bits(0)) for _ in "ab")
    assert generator.random(dtype="f") == twin.random(dtype="f")  # leaves half a number waiting
    for call in (lambda x: ps.sample([x, x], rng=generator), ps.Sampler(rng=generator).sample):
        with pytest.raises(ValueError, match="NaN"):
            call([np.nan])
    assert generator.random(5, "f").tolist() == twin.random(5, "f").tolist()


def test_two_threads_take_turns_on_the_same_batch(rng):
    def make():
        return [ps.Sampler(rng=i, frequency_penalty=0.5) for i in range(4)]

    x, shared, alone = np.tile(normal(rng, 20_000), (4, 1)), make(), make()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda i: ps.sample_batch(shared[:: (-1) ** i], x), range(400)))
    for _ in range(400):
        ps.sample_batch(alone, x)
    assert list(map(generated, shared)) == list(map(generated, alone))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_another_thread_may_reshape_an_input_during_a_call(rng):
    q, k = normal(rng, 2, 4, 1500, 64)
    expected, litter = ps.attention(q, k, k), []
    for _ in range(3):
        k.shape = q.shape
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(ps.attention, q, k, k)
            threading.Event().wait(0.005)
            k.shape = (1, *q.shape)
            litter += [np.empty((0, 7, 9)) for _ in range(20)]  # takes the freed shape's memory
        np.testing.assert_array_equal(result.result().reshape(q.shape), expected)
