"""Attention and sampling for transformers models. Needs the `hf` extra."""

try:
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"pysoftmax.hf needs {error.name}: pip install 'pysoftmax[hf]'", name=error.name
    ) from None

from pysoftmax.hf import _hooks
from pysoftmax.hf._accelerate import accelerate
from pysoftmax.hf._attention import register
from pysoftmax.hf._cache import Cache
from pysoftmax.hf._generate import generate
from pysoftmax.hf._processor import SamplerProcessor

__all__ = ["Cache", "SamplerProcessor", "accelerate", "generate", "register"]

# Now, since `model.generate(custom_generate=generate)` may be the first call of anything here.
_hooks.install()
