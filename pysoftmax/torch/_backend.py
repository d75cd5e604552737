"""Our kernel in the place of PyTorch's own, beneath its dispatcher.

Autograd, autocast, tracers and compilers all sit above that place, so they need nothing from us.
"""

import contextlib
import threading
import warnings
from typing import Any

import torch

from pysoftmax.torch import _kernel

_OPERATOR = "_scaled_dot_product_flash_attention_for_cpu"
# With fewer products of a query's number and a key's, the way through Python costs what we gain.
_LEAST_PRODUCTS = 1 << 22
_LEAST_QUERIES = 8  # Reading the keys takes as long as multiplying them by this many queries.
_WIDEST_HEAD = 256  # PyTorch's matrix products are faster on wider ones.

_handles: list["Handle"] = []  # The latest decides the precision.
# The registration stays once it is made: removing it would free a kernel that another thread is in.
_libraries: list[Any] = []
_registering = threading.Lock()


class Handle:
    """What `accelerate` returns. Leaving it as a context manager removes it."""

    def __init__(self, precision: str | None) -> None:
        self.precision = precision

    def remove(self) -> None:
        """Undo the call of `accelerate` that returned this. Doing so again does nothing."""
        with contextlib.suppress(ValueError):
            _handles.remove(self)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def accelerate(precision: Any = None) -> Handle:
    """Put our kernel behind PyTorch's ``scaled_dot_product_attention``, in the whole process.

    Results keep PyTorch's types and strides. Small calls, and those that we can't take, still go to
    PyTorch's kernel, and so does the backward pass.

    Parameters
    ----------
    precision : {"float32", "int16", "int8", "bfloat16"}, optional
        As for `scaled_dot_product_attention`. A call with gradients always gets the default.

    Returns
    -------
    handle
        Its ``remove()`` undoes this call. It is also a context manager.

    Examples
    --------
    >>> x = torch.ones(1, 8, 500, 64)
    >>> with pysoftmax.torch.accelerate():
    ...     torch.nn.functional.scaled_dot_product_attention(x, x, x).shape
    torch.Size([1, 8, 500, 64])
    """
    precision = _kernel.precision_name(precision)
    with _registering:
        if not _libraries:
            _libraries.append(_replace_kernel())
    handle = Handle(precision)
    _handles.append(handle)
    return handle


def _replace_kernel() -> Any:
    stock = torch.library.get_kernel(f"aten::{_OPERATOR}", "CPU")

    # Around a graph break, the compiler would trace any Python that PyTorch calls.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _handles and _is_worth_it(*args):
            with contextlib.suppress(*_kernel.REFUSALS):
                return _attend(*args, **kwargs)
        return stock.call_boxed(keys, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(_OPERATOR, kernel, "CPU", with_keyset=True)
    return library


def _is_worth_it(q: Any, k: Any, v: Any, dropout_p: float = 0.0, *_: Any) -> bool:
    if q.ndim != 4 or k.ndim != 4:
        return False
    batch, heads, queries, size = q.shape
    products = batch * heads * max(queries, _LEAST_QUERIES) * k.shape[2] * size
    if products < _LEAST_PRODUCTS or size > _WIDEST_HEAD:
        return False
    return q.dtype == k.dtype == v.dtype and q.dtype in _kernel.OWN_PRECISION and not dropout_p


def _has_gradients(*tensors: Any) -> bool:
    # Beneath `torch.func.grad` and `vjp`, all that shows of them is that they forbid these hooks.
    is_transformed = not torch._C._autograd._saved_tensors_hooks_is_enabled()
    return (
        is_transformed or _kernel.records_gradients(*tensors) or _kernel.is_in_autograd_function()
    )


def _attend(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: float | None = None,
) -> tuple[Any, Any]:
    chosen = (
        None
        if _has_gradients(q, k, v)
        else next((handle.precision for handle in reversed(_handles)), None)
    )
    out, lse = _kernel.attend(
        q,
        k,
        v,
        attn_mask,
        causal=is_causal,
        q_offset=0,
        scale=scale,
        precision=chosen or _kernel.OWN_PRECISION[q.dtype],
        return_lse=True,
        out=torch.empty_like(q),
    )
    # PyTorch's backward pass wants it laid out by token, and 0 for a query that sees no key.
    by_token = lse.swapaxes(1, 2).copy()
    by_token[by_token == -torch.inf] = 0
    return out, torch.from_numpy(by_token).transpose(1, 2)


if hasattr(torch.nn.attention, "register_flash_attention_impl"):  # from PyTorch 2.10 on
    torch.nn.attention.register_flash_attention_impl("pysoftmax", register_fn=accelerate)
