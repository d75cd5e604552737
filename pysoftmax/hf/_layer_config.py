"""The config that an accelerated attention layer sees."""

from typing import Any

from pysoftmax.hf import _attention, _layer_code, _models


class LayerConfig:
    """The model's own config, which others may share, with our attention's name in it."""

    model_config: Any
    _our_names: dict[str, str]

    def __init__(self, config: Any, layer: type, precision: str) -> None:
        replaced = ["sdpa", _models.NAME]
        # An eager function from outside transformers may compute anything.
        if _models.is_stock(_layer_code.eager_function(layer)):
            replaced.append("eager")
        vars(self).update(
            model_config=config.model_config if isinstance(config, LayerConfig) else config,
            _our_names={stock: _attention.name_for(stock, precision) for stock in replaced},
        )

    @property
    def _attn_implementation(self) -> Any:
        stock = self.model_config._attn_implementation
        return self._our_names.get(stock, stock)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "model_config":  # as while it is being unpickled
            raise AttributeError(name)
        return getattr(self.model_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.model_config, name, value)
