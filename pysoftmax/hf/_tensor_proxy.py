"""What our cache gives a model in place of its keys or values."""

from typing import Any

import torch

from pysoftmax.hf._store import Store

_USED_ELSEWHERE = "a cache that code other than our attention uses, as in a model not accelerated"
_NOTHING = torch.empty(0, device="cpu")


class TensorProxy(torch.Tensor):  # type: ignore[misc]
    """Our attention reads the store behind it. To any other code it turns into the real tensor.

    Its layer then goes back to transformers for good, since that code will run at every step.
    """

    layer: Any
    store: Store
    side: int  # 0 for the keys, 1 for the values
    tokens: int

    @staticmethod
    def of(layer: Any, side: int, tokens: int) -> "TensorProxy":
        proxy: TensorProxy = _NOTHING.as_subclass(TensorProxy)
        proxy.layer, proxy.store = layer, layer.store
        proxy.side, proxy.tokens = side, tokens
        return proxy

    def tensor(self, reason: str | None = _USED_ELSEWHERE) -> Any:
        if vars(self.layer).get("store") is self.store:
            self.layer.revert_to_stock(reason)
        held = self.store.move_to_tensors()[self.side]
        # A full layer may have grown since, and a sliding one holds more than a step sees.
        return held[..., -self.tokens :, :] if self.store.window else held[..., : self.tokens, :]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_with_tensors(args), **_with_tensors(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.tensor().clone()

    # Models ask these of their keys in passing, and none of them needs the numbers.

    shape = property(lambda self: self.store.shape(self.side, self.tokens))
    ndim = property(lambda self: len(self.shape))
    dtype = property(lambda self: self.store.example_tensor(self.side).dtype)
    device = property(lambda self: self.store.example_tensor(self.side).device)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        example = self.store.example_tensor(self.side)
        return self if example.to(*args, **kwargs) is example else self.tensor().to(*args, **kwargs)


def _with_tensors(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_with_tensors, value))
    if type(value) is dict:
        return {name: _with_tensors(item) for name, item in value.items()}
    return value.tensor() if type(value) is TensorProxy else value
