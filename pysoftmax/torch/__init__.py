"""PyTorch's attention, on pysoftmax's kernels. Needs torch, and not transformers."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"pysoftmax.torch needs {error.name}: pip install torch", name=error.name
    ) from None

from pysoftmax.torch._backend import accelerate
from pysoftmax.torch._sdpa import scaled_dot_product_attention

__all__ = ["accelerate", "scaled_dot_product_attention"]
