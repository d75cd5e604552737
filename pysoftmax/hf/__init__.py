"""Attention and sampling for transformers models. Needs the `hf` extra."""

try:
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"pysoftmax.hf needs {error.name}: pip install 'pysoftmax[hf]'", name=error.name
    ) from None

from pysoftmax.hf._accelerate import accelerate, restore
from pysoftmax.hf._by_name import register
from pysoftmax.hf._cache import Cache
from pysoftmax.hf._generate import generate
from pysoftmax.hf._processor import SamplerProcessor

__all__ = ["Cache", "SamplerProcessor", "accelerate", "generate", "register", "restore"]
