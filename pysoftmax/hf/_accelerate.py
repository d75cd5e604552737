"""`accelerate`, which leaves a model's config alone and changes what its attention layers see.

So the model goes on making the masks of its stock attention, and that attention can take any call.
"""

from typing import Any, TypeVar

import torch
import transformers

from pysoftmax.hf import _default_cache, _layer_code
from pysoftmax.hf._layer_config import LayerConfig
from pysoftmax.hf._log import left_to_stock
from pysoftmax.torch._kernel import check_precision

_Model = TypeVar("_Model")


def accelerate(model: _Model, precision: str = "int16") -> _Model:
    """Give a model our attention, and our cache wherever transformers would make its default one.

    The model is then used as before. Whatever we can't serve, such as gradients, dropout or a
    model's own kind of attention, runs on transformers' code, and a log line says so.

    Parameters
    ----------
    model : transformers.PreTrainedModel
        Or any module that holds one, such as a PEFT model. It is changed in place.
    precision : {"int16", "int8", "float32"}
        The type of the cache, and the `precision` of attention without one.

    Returns
    -------
    The same model.

    Examples
    --------
    >>> model = pysoftmax.hf.accelerate(model)
    >>> model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5).shape
    torch.Size([1, 8])
    """
    check_precision(precision)
    root: Any = model
    if not isinstance(root, torch.nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, such as a pipeline's .model, not {type(model)}"
        )
    layers = [module for module in root.modules() if _layer_code.calls_the_interface(type(module))]
    served = set(filter(_can_serve, layers))
    for layer in served:
        layer.config = LayerConfig(layer.config, type(layer), precision)
    for module in root.modules():
        if not served.isdisjoint(module.modules()):
            _default_cache.install(module, precision)

    left = {type(layer).__name__ for layer in layers if layer not in served}
    if left or not served:
        left_to_stock(f"the attention of {', '.join(sorted(left)) or type(model).__name__}")
    return model


def _can_serve(layer: Any) -> bool:
    has_config = hasattr(vars(layer).get("config"), "_attn_implementation")
    is_model = isinstance(layer, transformers.PreTrainedModel)  # whose config has to stay its own
    return has_config and not is_model and not _layer_code.singles_out_sdpa(type(layer))
