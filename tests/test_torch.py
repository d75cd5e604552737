"""The drop-in and the backend of pysoftmax.torch, against PyTorch's own attention."""

import itertools
import re
from unittest import mock

import numpy as np
import pytest

import pysoftmax as ps
from pysoftmax._boundary import native

from helpers import linux_only, native_only, run_docstring, run_python

torch = pytest.importorskip("torch")
ours = pytest.importorskip("pysoftmax.torch").scaled_dot_product_attention
accelerate = ps.torch.accelerate
theirs = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture
def kernel():
    with mock.patch.object(native, "attention", wraps=native.attention) as spy:
        yield spy


def normals(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def inputs(queries=70, keys=90, kv_heads=4, dtype=torch.float32):
    kv = 2, kv_heads, keys, 16
    return normals((2, 4, queries, 16), kv, kv, dtype=dtype)


BIAS = normals((2, 1, 70, 90))[0]


@pytest.mark.parametrize(
    ("tensors", "options"),
    [
        (inputs(), {}),
        (inputs(), {"scale": -0.3}),
        (inputs(), {"is_causal": True}),
        (inputs(90, 70), {"is_causal": True}),
        (inputs(1), {"is_causal": True}),
        (inputs(), {"attn_mask": BIAS}),
        (inputs(), {"attn_mask": BIAS[0, 0] > 0}),
        (inputs(), {"attn_mask": BIAS[..., :1] > 0}),  # Some queries see no key.
        (inputs(kv_heads=2), {"enable_gqa": True}),
        (inputs(kv_heads=1), {}),
        ([x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs()], {}),
        (normals((70, 8), (90, 8), (90, 5)), {}),
        (normals((3, 70, 8), (3, 90, 8), (3, 90, 8)), {"is_causal": True}),
        (normals((2, 3, 2, 70, 8), (1, 3, 2, 90, 8), (1, 3, 2, 90, 8)), {}),
    ],
)
def test_it_equals_pytorch(kernel, tensors, options):
    expected, actual = theirs(*tensors, **options), ours(*tensors, **options)
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert kernel.called


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_rounded_once(dtype):
    tensors = inputs(dtype=dtype)
    expected = theirs(*(x.double() for x in tensors)).to(dtype)
    torch.testing.assert_close(ours(*tensors, precision="float32"), expected)


@pytest.mark.parametrize(
    ("precision", "bound"), [("int16", 3e-4), ("int8", 2.5e-2), ("bfloat16", 5e-3)]
)
def test_the_precision_is_attentions(precision, bound):
    tensors = normals(*[(1, 2, 600, 64)] * 3)
    expected, actual = theirs(*tensors), ours(*tensors, precision=precision)
    assert 2e-6 < (actual - expected).norm() / expected.norm() < bound
    assert torch.equal(actual, torch.from_numpy(ps.attention(*tensors, precision=precision)))


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.float32, "float32"), (torch.bfloat16, "bfloat16"), (torch.float16, "int16")],
)
def test_the_default_precision_follows_the_type(kernel, dtype, precision):
    tensors = normals(*[(1, 2, 400, 64)] * 3, dtype=dtype)
    ours(*tensors)
    with accelerate():
        theirs(*tensors)
    assert [call.kwargs["precision"] for call in kernel.call_args_list] == [precision] * 2


@pytest.mark.parametrize("seed", range(60))
def test_any_layout_gets_pytorchs_strides(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 5], rng.integers(2, 6)).tolist()

    def tensor(shape):
        order = rng.permutation(len(shape) - seed % 2).tolist() + [len(shape) - 1] * (seed % 2)
        return torch.empty_permuted(shape, order).normal_()

    tensors = tensor(shape), tensor(shape), tensor([*shape[:-1], rng.choice([shape[-1]] * 2 + [3])])
    torch.testing.assert_close(ours(*tensors), theirs(*tensors), check_stride=True)


LONG_BIAS = normals((2, 1, 300, 400))[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.2},
        {"attn_mask": LONG_BIAS},
        {"attn_mask": LONG_BIAS[..., :1] > 0},
    ],
)
def test_the_backend_gives_pytorchs_results_and_gradients(kernel, dtype, options):
    def results(dtype):
        q, k, v = (x.to(dtype).requires_grad_() for x in inputs(300, 400, 2, rounded_to))
        out = theirs(
            q.transpose(1, 2).contiguous().transpose(1, 2), k, v, **options, enable_gqa=True
        )
        return out, *torch.autograd.grad(out.square().sum(), (q, k, v))

    rounded_to = dtype
    exact, expected = results(torch.float32), results(dtype)
    with accelerate("int8"):  # which training does not get
        actual = results(dtype)
    assert kernel.call_count == 1
    for mine, stock, truth in zip(actual, expected, exact, strict=True):
        assert (mine.dtype, mine.stride()) == (stock.dtype, stock.stride())
        assert (mine - truth).norm() < 1.5 * (stock - truth).norm() + 2e-6 * truth.norm()


def test_the_backend_lasts_until_its_last_handle_is_removed(kernel, recwarn):
    def precision(tensors=inputs(300, 400)):  # noqa: B008
        kernel.reset_mock()
        theirs(*tensors)
        return kernel.called and kernel.call_args.kwargs["precision"]

    first, second = accelerate("int16"), accelerate("int8")
    assert (precision(), precision(inputs(4, 4))) == ("int8", False)
    assert not precision(inputs(300, 400, dtype=torch.float64))
    second.remove()
    second.remove()
    assert precision() == "int16"
    first.remove()
    assert not precision()
    assert not recwarn


@pytest.mark.amx
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dim", [48, 64, 80, 128])
@pytest.mark.parametrize("bias", [-1e4, -1e9, None])
def test_gradients_of_rows_that_a_finite_mask_fills(isa, kernel, dtype, dim, bias):
    def gradients(dtype):
        tensors = [x.to(dtype).requires_grad_() for x in given]
        out = theirs(*tensors, attn_mask=mask.to(dtype))
        return torch.autograd.grad(out.square().sum(), tensors)

    given, mask = normals(*[(1, 3, 200, dim)] * 3, dtype=dtype), torch.zeros(200, 200, dtype=dtype)
    mask[:50] = mask[:, :50] = max(bias or -np.inf, torch.finfo(dtype).min)
    exact, expected = gradients(torch.float32), gradients(dtype)
    with accelerate():
        actual = gradients(dtype)
    assert kernel.call_count == 1
    # A score beside -1e4 is rounded to 1e-3, and now and then the other way.
    slack = 1e-4 if bias == -1e4 or dtype == torch.float16 else 2e-6
    for mine, stock, truth in zip(actual, expected, exact, strict=True):
        assert (mine - truth).norm() < 1.5 * (stock - truth).norm() + slack * truth.norm()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_functional_gradients_get_the_default_precision(kernel, mode):
    q, k, v = inputs(300, 400)
    with accelerate("bfloat16"), mode():
        torch.func.grad(lambda q: theirs(q, k, v).sum())(q)
        torch.func.vjp(theirs, q, k, v)
    assert [call.kwargs["precision"] for call in kernel.call_args_list] == ["float32"] * 2


def test_the_compiler_does_not_trace_the_backend(kernel):
    def graphs():
        def layers(q, k, v):
            for _ in range(3):
                q = theirs(q, k, v)
                torch._dynamo.graph_break()
            return q

        made = []
        torch._dynamo.reset()
        torch.compile(layers, backend=lambda graph, _: made.append(graph) or graph)(
            *inputs(300, 400)
        )
        return len(made)

    expected = graphs()
    with accelerate():
        assert graphs() == expected
    assert kernel.call_count == 3


def test_a_compiled_graph_keeps_its_strides_under_another_backend():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    x = normals((2, 30, 4, 16))[0].transpose(1, 2)
    for first, second in itertools.permutations([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        torch._dynamo.reset()
        compiled = torch.compile(lambda x: ours(x, x, x) * 2, fullgraph=True)
        for backend in first, second:
            with sdpa_kernel(backend):
                torch.testing.assert_close(compiled(x), theirs(x, x, x) * 2)


def test_one_thread_may_remove_the_backend_while_another_is_in_it():
    run_python("""
        import threading, time, torch, pysoftmax.torch
        x = torch.ones(1, 4, 150, 64)

        def attend():
            while time.monotonic() < end:
                torch.nn.functional.scaled_dot_product_attention(x, x, x)

        pysoftmax.torch.accelerate().remove()
        end = time.monotonic() + 3
        (thread := threading.Thread(target=attend)).start()
        while thread.is_alive():
            with pysoftmax.torch.accelerate():
                time.sleep(1e-4)
        """)


def test_the_backend_is_on_pytorchs_list(kernel):
    if not hasattr(torch.nn.attention, "restore_flash_attention_impl"):
        pytest.skip("this PyTorch has no such list")
    torch.nn.attention.activate_flash_attention_impl("pysoftmax")
    theirs(*inputs(300, 400))
    torch.nn.attention.restore_flash_attention_impl()
    theirs(*inputs(300, 400))
    assert kernel.call_count == 1


def test_a_wrong_precision_is_named():
    with pytest.raises(ValueError, match="precision must be one of"):
        ours(*inputs(dtype=torch.float64), precision="int4")


def with_gradients(attend):
    tensors = [x.requires_grad_() for x in inputs()]
    return torch.autograd.grad(attend(*tensors).square().sum(), tensors)


def with_a_learned_bias(attend):
    bias = BIAS.clone().requires_grad_()
    return torch.autograd.grad(attend(*inputs(), bias).square().sum(), bias)


def with_tangents(attend):
    q, k, v = (x[0] for x in inputs())
    with torch.autograd.forward_ad.dual_level():
        output = attend(torch.autograd.forward_ad.make_dual(q, q + 1), k, v)
        return torch.autograd.forward_ad.unpack_dual(output).tangent


def with_autocast(attend):
    with torch.autocast("cpu"):
        return attend(*inputs())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "job",
    [
        with_gradients,
        with_a_learned_bias,
        with_tangents,
        with_autocast,
        lambda attend: attend(*inputs(), dropout_p=0.5),
        lambda attend: attend(*inputs(dtype=torch.float64)),
        lambda attend: attend(*(x.to("meta") for x in inputs())).shape,
        lambda attend: torch.vmap(attend)(*inputs()),
        lambda attend: attend(*normals((1, 2, 70, 8), (3, 2, 90, 8), (3, 2, 90, 8))),
        lambda attend: attend(*inputs(keys=0)),
        lambda attend: attend(*inputs(queries=0)),
    ],
)
def test_what_it_cannot_serve_is_exactly_pytorchs(job):
    results = []
    for attend in (ours, theirs):
        torch.manual_seed(0)
        results.append(job(attend))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    "arguments",
    [
        inputs(kv_heads=2),
        [*inputs()[:2], inputs(dtype=torch.float16)[2]],
        [*inputs(), BIAS.long()],
        [*inputs(), BIAS[..., :50]],
        [x.numpy() for x in inputs()],
        normals((2, 70, 8), (2, 90, 9), (2, 90, 8)),
    ],
)
def test_errors_are_pytorchs(arguments):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        theirs(*arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        ours(*arguments)


@torch.no_grad()
def test_parameters_are_served_without_gradients(kernel):
    tensors = list(map(torch.nn.Parameter, inputs()))
    torch.testing.assert_close(ours(*tensors), theirs(*tensors))
    assert kernel.called


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_to_one_graph(kernel, dynamic):
    def block(attend, q, k, v):
        return attend(q * 2, k, v, is_causal=True, enable_gqa=True).view(8, -1) + 1

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    tensors = inputs(kv_heads=2)
    torch.testing.assert_close(compiled(ours, *tensors), block(theirs, *tensors))
    assert kernel.call_count == 1


@pytest.mark.parametrize("function", [ours, accelerate])
def test_docstring(function):
    run_docstring(function, pysoftmax=ps, torch=torch)


@linux_only
@native_only
def test_it_needs_no_transformers_runs_on_torchs_threads_and_survives_a_fork():
    run_python("""
        import os, signal, sys
        sys.modules["transformers"] = None
        import torch
        from pysoftmax.torch import scaled_dot_product_attention as attend
        torch.set_num_threads(3)
        x = torch.randn(1, 4, 500, 64).exp()  # which starts PyTorch's threads
        threads = os.listdir("/proc/self/task")
        expected = attend(x, x, x).numpy()
        assert os.listdir("/proc/self/task") == threads
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(not (attend(x, x, x).numpy() == expected).all())
        assert os.wait()[1] == 0
        """)
