"""Each way into our attention, beside stock, under PyTorch's modes, transforms and tracers."""

import contextlib
import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")
hf = pytest.importorskip("pysoftmax.hf")

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.overrides import BaseTorchFunctionMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import pysoftmax.torch  # noqa: E402

from tiny_models import counted_calls, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
STOCK = torch.nn.functional.scaled_dot_product_attention


class Attending(torch.nn.Module):
    def __init__(self, attend, scale=lambda size: None):
        super().__init__()
        self.attend, self.scale = attend, scale

    def forward(self, x):
        q = x.unflatten(-1, (2, 16)).transpose(1, 2)
        out = self.attend(q, q.flip(2), q.sin(), is_causal=True, scale=self.scale(q.shape[-1]))
        return out.transpose(1, 2).reshape(x.shape)


class Decoding(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.requires_grad_(False)

    def forward(self, x):
        return self.model(inputs_embeds=x, use_cache=not torch.compiler.is_exporting()).logits


def within(context):
    def run(f, x):
        with context():
            return f(x)

    return run


def recorded(record):
    """A graph must give the result for an input that it was not recorded on."""
    return lambda f, x: record(f, x.flip(1))(x)


def gradient(wrap):
    def run(f, x):
        return torch.autograd.grad(wrap(f)(x.requires_grad_()).square().mean(), x)[0]

    return run


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, backend="aot_eager", fullgraph=True)


def checkpointed(reentrant):
    def run(f, x):
        checkpoint(f, x.requires_grad_(), use_reentrant=reentrant).square().mean().backward()
        return x.grad

    return run


def flops(f, x):
    with FlopCounterMode(display=False) as counter:
        return f(x), counter.get_total_flops()


def faked(f, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        result = f(mode.from_tensor(x))
    return result.shape, result.stride()


def tangent(f, x):
    with (
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        forward_ad.dual_level(),
    ):
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Subclass(torch.Tensor):
    pass


MODES = {
    "eager": lambda f, x: f(x),
    "no_grad": within(torch.no_grad),
    "inference_mode": within(torch.inference_mode),
    "autocast": within(lambda: torch.autocast("cpu")),
    "default device": within(lambda: torch.device("cpu")),
    "function mode": within(BaseTorchFunctionMode),
    "dispatch mode": within(Watching),
    "flop counter": flops,
    "fake tensors": faked,
    "subclass": lambda f, x: f(x.as_subclass(Subclass)).as_subclass(torch.Tensor),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "func.grad": lambda f, x: torch.func.grad(lambda y: f(y).square().mean())(x),
    "forward gradients": tangent,
    "backward": gradient(lambda f: f),
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "make_fx": recorded(lambda f, x: make_fx(f)(x)),
    "make_fx before dispatch": recorded(lambda f, x: make_fx(f, pre_dispatch=True)(x)),
    "jit.trace": recorded(lambda f, x: torch.jit.trace(f, x, check_trace=False)),
    "export": recorded(lambda f, x: torch.export.export(f, (x,)).module()),
    "compile": lambda f, x: compiled(f)(x),
    "compile, backward": gradient(compiled),
    "compile, vmap, backward": gradient(lambda f: lambda x: compiled(torch.vmap(f))(x[None])),
}
ALWAYS_OURS = {"eager", "no_grad", "inference_mode", "default device", "function mode", "compile"}
TRAINING = [mode for mode in MODES if "backward" in mode or "checkpoint" in mode]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", ["drop-in", "backend", "model"])
def test_it_gives_what_stock_does(way, mode):
    precision = "int8" if mode in TRAINING else "float32"  # Gradients must not depend on it.
    stock = ours = Attending(STOCK)
    if way == "drop-in":
        ours = Attending(
            lambda *args, **kwargs: pysoftmax.torch.scaled_dot_product_attention(
                *args, **kwargs, precision=precision
            )
        )
    elif way == "model":
        stock = Decoding(tiny("llama", "sdpa", num_hidden_layers=1))
        ours = hf.accelerate(copy.deepcopy(stock), precision)
    x = torch.randn(1, 600, 32, generator=torch.Generator().manual_seed(0))
    try:
        expected = MODES[mode](stock, x.clone())
    except Exception as error:
        assert way == "model", error  # noqa: PT017
        pytest.skip(f"the stock model fails too, with {type(error).__name__}")
    backend = (
        pysoftmax.torch.accelerate(precision) if way == "backend" else contextlib.nullcontext()
    )
    with backend, counted_calls() as calls:
        actual = MODES[mode](ours, x.clone())
    size = float(expected.abs().max()) if torch.is_tensor(expected) else 10
    error = (2e-2 if mode == "autocast" else 2e-5) * size
    torch.testing.assert_close(actual, expected, atol=error, rtol=0)
    assert calls or mode not in ALWAYS_OURS


def test_a_compiled_call_takes_a_scale_from_numpy():
    x, scale = torch.randn(1, 9, 32), lambda size: 1 / np.sqrt(size)
    ours = Attending(pysoftmax.torch.scaled_dot_product_attention, scale)
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(ours, backend="aot_eager")(x), Attending(STOCK, scale)(x)
    )


@torch.no_grad()
def test_the_backend_reaches_torchscript():
    layer, x = torch.nn.MultiheadAttention(64, 2).eval(), torch.randn(400, 1, 64)
    expected = layer(x, x, x, need_weights=False)[0]
    with pysoftmax.torch.accelerate(), counted_calls() as calls:
        actual = torch.jit.script(layer)(x, x, x, need_weights=False)[0]
    torch.testing.assert_close(actual, expected)
    assert calls
