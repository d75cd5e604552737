"""Arrays as users hold them."""

import array
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import pysoftmax as ps

import reference
from helpers import (
    LAYOUTS,
    assert_same_bits,
    before_unreadable_page,
    linux_only,
    misaligned,
    normal,
    spread_out,
)

HALVES = [np.float16, ml_dtypes.bfloat16]
# Each takes one array of shape (2, 6, 48), whose entries are above 0.
CALLS = {
    "softmax": ps.softmax,
    "log_softmax": lambda x: ps.log_softmax(x, 1),
    "logsumexp": ps.logsumexp,
    "entropy": ps.entropy,
    "token_logprobs": lambda x: ps.token_logprobs(x, np.arange(12).reshape(2, 6)),
    "top_logprobs": lambda x: ps.top_logprobs(x, 3)[0],
    "attention": lambda x: ps.attention(x, x, x, causal=True),
    "attention_weights": lambda x: ps.attention_weights(x, x),
    "merge_attention": lambda x: ps.merge_attention(x, np.ones((2, 6)))[0],
    "cdf": ps.cdf,
    "categorical": lambda x: ps.categorical(x, 5, rng=0),
    "verify_draft": lambda x: ps.verify_draft(x, np.ones((2, 5), int), rng=0),
    "greedy": ps.greedy,
    "sample": lambda x: ps.sample(x, top_p=0.9, rng=0),
    "sampling_probs": lambda x: ps.sampling_probs(x, top_k=5),
    "Sampler": lambda x: ps.Sampler(logit_bias={1: 2.0}).probs(x[1][2]),
}
calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def x(rng):
    """Exact in every float type."""
    return (rng.integers(1, 128, (2, 6, 48)) / 16).astype(np.float32)


def read_only(x):
    copy = x.copy()
    copy.flags.writeable = False
    return copy


@calls
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_any_layout_gives_the_same_bits(isa, x, call, dtype, tmp_path):
    x = x.astype(dtype)
    np.save(tmp_path / "x.npy", x)
    held = [layout(x) for layout in LAYOUTS.values()]
    held += [read_only(x), x.astype(x.dtype.newbyteorder()), np.load(tmp_path / "x.npy", "r")]
    expected = call(x.copy())
    for variant in held:
        result = call(variant)
        assert type(result) is np.ndarray
        assert_same_bits(result, expected)
        np.testing.assert_array_equal(variant, x)


@calls
def test_broadcast_views_and_lists(x, call):
    view = np.broadcast_to(x[:1, :1], x.shape)
    assert_same_bits(call(view), call(view.copy()))
    assert_same_bits(call(x.tolist()), call(x.astype(np.float64)))


@calls
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, ">i4", np.longdouble])
def test_other_numbers_count_as_float64(x, call, dtype):
    assert_same_bits(call(np.ceil(x).astype(dtype)), call(np.ceil(x).astype(np.float64)))


@pytest.mark.parametrize("name", ["int1", "int2", "uint4", "float8_e5m2", "float4_e2m1fn"])
def test_a_foreign_type_is_not_taken_for_one_with_the_same_letter(name):
    if not hasattr(ml_dtypes, name):
        pytest.skip("needs a newer ml_dtypes")
    x = np.array([0, -1, 0, 1]).astype(getattr(ml_dtypes, name))
    assert_same_bits(ps.softmax(x), ps.softmax(x.astype(np.float64)))


def test_buffers():
    assert_same_bits(ps.softmax(array.array("f", [1, 2])), ps.softmax(np.float32([1, 2])))
    assert_same_bits(ps.softmax(range(3)), ps.softmax([0.0, 1.0, 2.0]))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_computed_in_float32(isa, x, name, dtype):
    keeps_type = "softmax" in name or "attention" in name or name == "logsumexp"
    expected = CALLS[name](x)
    assert_same_bits(
        CALLS[name](x.astype(dtype)), expected.astype(dtype) if keeps_type else expected
    )


def test_float64_stays_float64_except_in_attention(x):
    types = {name: call(x.astype(np.float64)).dtype for name, call in CALLS.items()}
    assert {name for name in types if types[name] == np.float32} == {
        "attention", "attention_weights", "merge_attention",
    }  # fmt: skip
    assert set(types.values()) == set(map(np.dtype, ["f4", "f8", "i8"]))


@calls
@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_tensors(x, call, library):
    xp = pytest.importorskip(library)
    assert_same_bits(call(xp.asarray(x)), call(x))
    assert_same_bits(call(xp.asarray(x.swapaxes(0, 2).copy()).swapaxes(0, 2)), call(x))
    assert_same_bits(call(xp.asarray(x, dtype=xp.float16)), call(x.astype(np.float16)))
    assert_same_bits(call(xp.asarray(x, dtype=xp.bfloat16)), call(x))


def test_tensors_as_out_and_as_options(x):
    torch = pytest.importorskip("torch")
    tensor = torch.asarray(x, copy=True)
    assert ps.softmax(tensor, where=tensor > 1, out=tensor) is tensor
    assert_same_bits(tensor, ps.softmax(x, where=x > 1))

    half = torch.asarray(x, dtype=torch.bfloat16)
    out = torch.empty(6, 2, 48, dtype=torch.bfloat16).transpose(0, 1)
    assert ps.attention(half, half, half, kv_lengths=torch.tensor(4), out=out) is out
    assert torch.equal(out, torch.asarray(ps.attention(x, x, x, kv_lengths=4)).bfloat16())
    assert ps.sample(half[0, 0], top_k=torch.tensor(1)) == ps.greedy(x[0, 0])


def test_tensors_that_cannot_be_read():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="x requires grad"):
        ps.softmax(torch.ones(3, requires_grad=True))
    with pytest.raises(TypeError, match="logits is a tensor on meta"):
        ps.greedy(torch.ones(3, device="meta"))


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_inputs_are_not_copied(library, dtype):
    xp = pytest.importorskip(library)
    cache = xp.ones((2, 4, 2048, 64), dtype=getattr(xp, dtype, ml_dtypes.bfloat16))
    k, q, logits = cache[:, :, :2000], cache[:, :, :1], cache.reshape(2, 4, -1)[:, -1]
    ps.attention(q, k, k)
    tracemalloc.start()
    ps.attention(q, k, k)
    for function in (ps.logsumexp, ps.entropy, ps.greedy):
        function(logits)
    ps.token_logprobs(logits, [0, 1])
    ps.top_logprobs(logits, 5)
    ps.sample(logits, u=[0.5, 0.5])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000


@pytest.mark.parametrize("hold", [lambda x: x, misaligned])
def test_backwards_into_a_strided_out(isa, hold):
    x, out = hold(np.arange(5, dtype=np.float32))[::-2], spread_out(np.zeros(3, np.float32))
    assert ps.softmax(x, out=out) is out
    np.testing.assert_allclose(out, [0.866813, 0.117310, 0.015876], atol=1e-6)


@pytest.mark.parametrize("function", [ps.softmax, ps.log_softmax])
@pytest.mark.parametrize("n", [5, 100, 5000])
@pytest.mark.parametrize(
    "overlap",
    [
        lambda a: (a, a),
        lambda a: (a[:], a[:]),
        lambda a: (a[1:], a[:-1]),
        lambda a: (a[:, :-1], a[:, 1:]),
        lambda a: (a, a[::-1, ::-1]),
        lambda a: (a[:, :4], a[:, :4].T),
        lambda a: (a.view(np.float16)[:, 1::2], a),
    ],
)
def test_out_may_overlap_the_input(isa, rng, function, n, overlap):
    x, out = overlap(normal(rng, 4, n))
    expected = function(x.astype(np.float32))
    assert function(x, out=out) is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize("which", range(4))
def test_attention_out_may_be_any_input(rng, which):
    arrays = normal(rng, 4, 2, 300, 300)
    q, k, v, mask = arrays
    expected = ps.attention(q, k, v, mask=mask)
    assert_same_bits(ps.attention(q, k, v, mask=mask, out=arrays[which]), expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_out_for_halves_may_be_float32(x, dtype):
    half, out = x.astype(dtype), np.empty(x.shape, ">f4")
    np.testing.assert_array_equal(ps.softmax(half, out=out), ps.softmax(x))
    np.testing.assert_array_equal(ps.attention(half, half, half, out=out), ps.attention(x, x, x))


@linux_only
@pytest.mark.parametrize("dtype", [np.float32, np.float64, *HALVES])
def test_nothing_is_touched_past_the_end(isa, dtype):
    for n in range(1, 66):
        x = before_unreadable_page(np.full(n, -50, dtype))
        keep = before_unreadable_page(np.ones(n, bool))
        assert ps.greedy(x) == 0
        assert ps.sample(x, top_p=0.999, allowed=keep, u=1) == n - 1
        np.testing.assert_array_equal(ps.attention(x[None], x[None], x[None]), x[None])
        np.testing.assert_allclose(float(ps.logsumexp(x)), reference.logsumexp(x), rtol=0.01)
        ps.softmax(x, where=keep, out=x)
        np.testing.assert_allclose(x.astype(float), 1 / n, rtol=float(ml_dtypes.finfo(dtype).eps))


@pytest.mark.parametrize("name", CALLS)
def test_an_empty_batch_gives_an_empty_result(name):
    own_calls = {
        "token_logprobs": lambda x: ps.token_logprobs(x, np.zeros((2, 0), int)),
        "merge_attention": lambda x: ps.merge_attention(x, np.ones((2, 0)))[0],
        "verify_draft": lambda x: ps.verify_draft(x.swapaxes(0, 1), np.zeros((0, 1), int)),
        "Sampler": lambda x: ps.sample_batch([], x[0]),
    }
    assert (CALLS | own_calls)[name](np.ones((2, 0, 48), np.float32)).size == 0


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__


def test_an_array_that_speaks_only_dlpack(x):
    assert_same_bits(ps.softmax(OnlyDLPack(x[..., ::2])), ps.softmax(x[..., ::2]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_that_speak_only_dlpack(x, dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(x).to(getattr(torch, dtype))
    out = torch.empty_like(tensor)
    assert_same_bits(ps.softmax(OnlyDLPack(tensor)), ps.softmax(tensor))
    ps.softmax(tensor, out=OnlyDLPack(out))
    assert torch.equal(out, torch.from_numpy(ps.softmax(tensor)).to(out.dtype))


class LikeMlx(OnlyDLPack):
    """In a Mac's shared memory, and with no way to show bfloat16 to NumPy."""

    def __dlpack_device__(self):
        return 8, 0

    def __array__(self, dtype=None, copy=None):
        raise ValueError("bfloat16 is not a valid buffer format")


def test_dlpack_comes_before_numpys_protocol(x):
    tensor = pytest.importorskip("torch").from_numpy(x).bfloat16()
    assert_same_bits(ps.softmax(LikeMlx(tensor)), ps.softmax(x))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_are_more_than_their_memory(x):
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(x)
    assert_same_bits(ps.softmax(torch.complex(tensor, tensor).conj().imag), ps.softmax(-x))
    assert_same_bits(ps.softmax(list(tensor.bfloat16())), ps.softmax(x))
    assert_same_bits(ps.softmax(tensor.to(torch.uint8)), ps.softmax(x.astype(np.uint8)))
    for other in (tensor.to_sparse(), torch.masked.masked_tensor(tensor, tensor > 1)):
        with pytest.raises(TypeError, match="not a plain one"):
            ps.softmax(other)
    with pytest.raises(TypeError, match="x requires grad"):
        ps.softmax([torch.ones(3, requires_grad=True)])


def test_an_immutable_tensor_is_no_out():
    jnp = pytest.importorskip("jax.numpy")
    with pytest.raises(ValueError, match="read-only"):
        ps.softmax(np.ones(3, np.float32), out=jnp.zeros(3))


def test_tensors_that_are_no_safe_out():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="overlap"):
        ps.softmax(torch.ones(4, 5000), out=torch.zeros(5000).expand(4, -1))


@pytest.mark.parametrize(
    ("strides", "overlaps"), [((0, 8), True), ((8, 8), True), ((32, 4), True), ((24, 16), False)]
)
def test_an_out_whose_elements_overlap(strides, overlaps):
    out = np.lib.stride_tricks.as_strided(np.zeros(99), (2, 3), strides)
    if overlaps:
        with pytest.raises(ValueError, match="overlap"):
            ps.softmax(np.ones((2, 3)), out=out)
    else:
        assert (ps.softmax(np.ones((2, 3)), out=out) == 1 / 3).all()


def test_an_out_that_can_only_be_copied():
    class Copying(OnlyDLPack):
        def __array__(self, dtype=None, copy=None):
            return np.zeros(3)

    with pytest.raises(ValueError, match="only copies"):
        ps.softmax(np.ones(3), out=Copying(np.zeros(3)))


def test_out_may_be_the_transpose_of_the_input(rng):
    x = normal(rng, 300, 300)
    expected = ps.softmax(x)
    assert_same_bits(ps.softmax(x, out=x.T), expected)


def test_float64_is_not_narrowed_too_early(isa):
    assert ps.greedy([1, 1 + 1e-8]) == ps.sample([1, 1 + 1e-8], temperature=0) == 1
    assert ps.sample([1e300, 2e300], top_k=1) == ps.Sampler(temperature=0).sample([0, 1e-300]) == 1
    expected = ps.softmax([0, 1, 2])
    np.testing.assert_allclose(ps.sampling_probs(-1e8 + np.arange(3.0)), expected, 1e-6)
    for unit in (1e-60, 1e60):
        probs = ps.sampling_probs(unit * np.arange(3.0), temperature=unit)
        np.testing.assert_allclose(probs, expected, 1e-6)


def test_a_scalar_is_a_row_of_one():
    assert type(ps.softmax(3)) is type(ps.log_softmax(3.0)) is np.float64
    assert ps.softmax(1000) == ps.softmax(1000, axis=0) == 1
    assert (ps.log_softmax(np.float32(3)), ps.logsumexp(3), ps.entropy(3)) == (0, 3, 0)


def test_only_the_named_pages_of_an_integer_pool_are_converted(rng):
    pool = rng.integers(-3, 3, (1000, 2, 16, 32), np.int8)
    q, options = normal(rng, 1, 2, 1, 32), {"block_table": [[900, 3, 3, -1]], "kv_lengths": 40}
    expected = ps.attention(q, np.float32(pool), np.float32(pool), **options)
    ps.attention(q, pool, pool, **options)  # NumPy imports some of itself at first use
    tracemalloc.start()
    result = ps.attention(q, pool, pool, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same_bits(result, expected)
    assert peak < pool.nbytes


@pytest.mark.parametrize("backwards", [False, True])
def test_out_may_share_just_one_element_with_the_input(rng, backwards):
    memory = normal(rng, 2 * 9000 - 1)
    x, out = memory[8999:].reshape(3, -1), memory[:9000].reshape(3, -1)
    x = x[::-1] if backwards else x
    ps.set_num_threads(1)
    expected = ps.softmax(x, None)
    assert_same_bits(ps.softmax(x, None, out=out), expected)


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_a_frame_of_nullable_columns_is_read(backend):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    x = np.array([[1, 0.5, 2], [3, 0.25, np.nan], [2, 1.5, 0]])
    frame = pandas.DataFrame(x).convert_dtypes(dtype_backend=backend)
    np.testing.assert_array_equal(
        ps.softmax(frame, where=frame.notna()), ps.softmax(x, where=x == x)
    )
    np.testing.assert_array_equal(ps.softmax(frame), ps.softmax(x))
    assert np.array_equal(
        ps.token_logprobs(np.eye(4), frame[[0]]), ps.token_logprobs(np.eye(4), [[1], [3], [2]])
    )
    with pytest.raises(TypeError, match="real numbers"):
        ps.softmax(frame.assign(name="a").convert_dtypes(dtype_backend=backend))
