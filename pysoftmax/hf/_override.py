"""Takes the place of a method on one model, and not on its class."""

import copy
import weakref
from typing import Any, ClassVar


class Override:
    method: ClassVar[str]

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)  # A cycle would keep a deleted model's weights alive.
        # A shallow copy of the model has this same object, and may outlive the model.
        self._shallow_copy = copy.copy(model)

    @classmethod
    def install(cls, model: Any) -> None:
        """A replacement that someone else has given this model stays."""
        present = vars(model).get(cls.method)
        if present is None or (isinstance(present, Override) and not isinstance(present, cls)):
            setattr(model, cls.method, cls(model))

    @classmethod
    def uninstall(cls, model: Any) -> None:
        if type(vars(model).get(cls.method)) is cls:
            delattr(model, cls.method)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        return getattr(type(model), self.method)(model, *args, **kwargs)

    @property
    def model(self) -> Any:
        model = self._model()
        return self._shallow_copy if model is None else model

    def __reduce__(self) -> Any:
        return type(self), (self.model,), {"_shallow_copy": self._shallow_copy}
