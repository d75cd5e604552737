"""We read only memory that a tensor owns, and leave PyTorch's state as it should be."""

from types import SimpleNamespace

import numpy as np
import pytest

import pysoftmax as ps

from helpers import native_only, run_python

torch = pytest.importorskip("torch")


def two_tensor(job, x):
    from torch.testing._internal.two_tensor import TwoTensor

    job(TwoTensor(x, x.clone())[:, -1])


def fake(job, x):
    with torch._subclasses.FakeTensorMode() as mode:
        job(mode.from_tensor(x)[:, -1])


def distributed(job, x):
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        job(DTensor.from_local(x, init_device_mesh("cpu", (1,)), [Replicate()])[:, -1])
    finally:
        torch.distributed.destroy_process_group()


def with_storage_of(size):
    def run(job, x):
        view = x[:, -1]
        x.untyped_storage().resize_(size)
        job(view)

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "job",
    [
        ps.softmax,
        lambda t: ps.softmax([t, t]),
        lambda t: ps.softmax(np.zeros(t.shape, np.float32), out=t),
        lambda t: ps.attention(t, t, t),
        lambda t: ps.greedy(t),
    ],
)
@pytest.mark.parametrize(
    "holder",
    [
        two_tensor,
        fake,
        distributed,
        with_storage_of(0),
        with_storage_of(100),
        lambda job, x: torch.func.functionalize(lambda t: job((t + 1)[:, -1]))(x),
        lambda job, x: torch.vmap(job)(x),
        lambda job, x: job(torch._efficientzerotensor(x.shape, dtype=x.dtype)[:, -1]),
    ],
)
def test_a_tensor_without_memory_of_its_own_is_refused(holder, job, dtype):
    with pytest.raises(TypeError, match="tensor"):
        holder(job, torch.zeros(4, 5, 8, dtype=dtype))


def test_a_bare_capsule_is_refused_since_nothing_vouches_for_it():
    with pytest.raises(TypeError, match="x must hold real numbers"):
        ps.softmax(torch.utils.dlpack.to_dlpack(torch.zeros(3)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_subclass_with_memory_of_its_own_is_read_and_written(dtype):
    x = torch.zeros(2, 4, dtype=dtype).as_subclass(type("Named", (torch.Tensor,), {}))
    for each in x, torch.nn.Parameter(torch.zeros(2, 4, dtype=dtype), requires_grad=False):
        assert ps.softmax(each, out=each) is each
        assert (each == 0.25).all()
    assert ps.softmax(SimpleNamespace(__dlpack__=x.__dlpack__))[0, 0] == 0.25


@pytest.mark.parametrize(
    "write",
    [
        lambda t: ps.softmax(t, out=t),
        lambda t: ps.logsumexp(np.ones((3, 2), np.float32), out=t[0]),
        lambda t: ps.attention(t, t, t, out=t),
        lambda t: ps.KVCache().attend(t, t, t, out=t),
    ],
)
def test_autograd_learns_that_we_wrote_to_a_tensor(write):
    weights, saved = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3)
    loss = (weights * saved).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@torch.inference_mode()
def test_an_inference_tensor_can_be_written():
    x = torch.zeros(4)
    assert ps.softmax(x, out=x)[0] == 0.25


@native_only
def test_threads_that_start_in_our_call_keep_their_subnormal_numbers():
    run_python("""
        import numpy as np, torch
        from pysoftmax.torch import scaled_dot_product_attention as attend
        torch.set_num_threads(2)
        x = torch.from_numpy(np.ones((1, 4, 500, 64), np.float32))
        attend(x, x, x)
        assert (torch.full((1 << 18,), 1e-39) * 1.5).numpy().all()
        """)
