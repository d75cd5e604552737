"""The config that an accelerated attention layer sees."""

import copy
import functools
from typing import Any, ClassVar

import torch

from pysoftmax.hf import _attention, _layer_code


class LayerConfig:
    """The model's own config, which others may share, with our attention's name in it.

    Each one is of a subclass of that config's class, and has the very same dict of attributes.
    """

    __slots__ = "__dict__", "__weakref__", "model_config"
    model_config: Any
    _our_names: ClassVar[dict[str, str]]  # by the name of the attention that each stands in for

    def __setstate__(self, state: dict[str, Any]) -> None:
        config = state["model_config"]
        kind: Any = type(config)
        object.__setattr__(self, "model_config", config)
        object.__setattr__(self, "__dict__", vars(config))
        object.__setattr__(self, "__class__", _subclass(kind, *state["_our_names"].items()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return LayerConfig, (), {"model_config": self.model_config, "_our_names": self._our_names}

    def __copy__(self) -> Any:
        return _view_of(copy.copy(self.model_config), self._our_names)

    def __eq__(self, other: Any) -> Any:
        return self.model_config == (
            other.model_config if isinstance(other, LayerConfig) else other
        )

    @property
    def _attn_implementation(self) -> Any:
        # A config's own way to its attributes is slow, and each layer asks at every call.
        read: Any = getattr if torch.compiler.is_compiling() else object.__getattribute__
        stock = read(self, "_attn_implementation_internal")
        return type(self)._our_names.get(stock, stock)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_attn_implementation"):  # A new model writes back what it has read.
            value = next((stock for stock, ours in self._our_names.items() if ours == value), value)
        setattr(self.model_config, name, value)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """transformers calls a config's class to learn its defaults."""
        return object.__new__(cls) if cls is LayerConfig else cls.__bases__[1](*args, **kwargs)


@functools.cache
def _subclass(kind: type, *names: tuple[str, str]) -> Any:
    # transformers makes each subclass a dataclass, which would get an __eq__ of its own.
    members = {"__slots__": (), "_our_names": dict(names), "__eq__": LayerConfig.__eq__}
    return type(kind.__name__, (LayerConfig, kind), members)


def config_for(layer: Any, precision: str | None) -> Any:
    config = layer.config.model_config if isinstance(layer.config, LayerConfig) else layer.config
    names = {stock: _attention.name_for(stock, precision) for stock in _attention.MASKS}
    # An eager function from outside transformers may compute anything.
    if not _layer_code.is_stock(_layer_code.eager_function(type(layer))):
        del names["eager"]
    return _view_of(config, names)


def _view_of(config: Any, names: dict[str, str]) -> Any:
    view = LayerConfig()
    view.__setstate__({"model_config": config, "_our_names": names})
    return view
