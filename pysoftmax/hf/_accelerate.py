"""`accelerate`, which leaves a model's config alone and changes what its attention layers see.

So the model goes on making the masks of its stock attention, and that attention can take any call.
"""

from typing import Any, TypeVar

import torch
import transformers

from pysoftmax.hf import _default_cache, _layer_code, _loss, _stock_processors
from pysoftmax.hf._layer_config import LayerConfig, config_for
from pysoftmax.hf._log import left_to_stock
from pysoftmax.torch._kernel import precision_name

_Model = TypeVar("_Model")


def accelerate(model: _Model, precision: Any = None) -> _Model:
    """Run a model's attention, default cache, logits processors and loss on our kernels.

    The model is then used as before. Whatever we can't serve, such as gradients, dropout or a
    model's own kind of attention, runs on transformers' code, and a log line says so.

    Parameters
    ----------
    model : transformers.PreTrainedModel
        Or any module that holds one, such as a PEFT model. It is changed in place.
    precision : {"int16", "int8", "float32", "bfloat16"}, optional
        The type of the cache, and the `precision` of attention without one. By default a float32
        model gets "int16", and a 16-bit model a cache of its own type.
        A type of NumPy's or torch's may stand for its name.

    Returns
    -------
    The same model.

    Examples
    --------
    >>> model = pysoftmax.hf.accelerate(model)
    >>> model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5).shape
    torch.Size([1, 8])
    """
    precision = precision_name(precision)
    modules = _modules_of(model)
    served = serve_layers(modules, precision)
    for module in modules:
        if not served.isdisjoint(module.modules()):
            _default_cache.install(module, precision)
        _stock_processors.install(module)
        _loss.install(module)
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, and return the model. One that was not accelerated is left as it is.

    Examples
    --------
    >>> model = pysoftmax.hf.restore(pysoftmax.hf.accelerate(model))
    """
    for module in _modules_of(model):
        if isinstance(config := vars(module).get("config"), LayerConfig):
            module.config = config.model_config
        for part in (_default_cache, _stock_processors, _loss):
            part.uninstall(module)
    return model


def _modules_of(model: Any) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, such as a pipeline's .model, not {type(model)}"
        )
    return list(model.modules())


def serve_layers(modules: list[Any], precision: str | None) -> set[Any]:
    """Give our attention to those of a model's modules that can take it, and return them."""
    layers = [module for module in modules if _layer_code.calls_the_interface(type(module))]
    served = set(filter(_can_serve, layers))
    for layer in served:
        layer.config = config_for(layer, precision)
    left = {type(layer).__name__ for layer in layers if layer not in served}
    if left or not served:
        left_to_stock(f"the attention of {', '.join(sorted(left)) or type(modules[0]).__name__}")
    return served


def _can_serve(layer: Any) -> bool:
    has_config = hasattr(vars(layer).get("config"), "_attn_implementation")
    is_model = isinstance(layer, transformers.PreTrainedModel)  # whose config has to stay its own
    return has_config and not is_model and not _layer_code.singles_out_sdpa(type(layer))
