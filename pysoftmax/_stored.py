"""What `Sampler` and `KVCache` have in common: their attributes, and how they are stored."""

from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any, ClassVar, Generic, TypeVar

_T = TypeVar("_T")


class ReadOnly(Generic[_T]):
    """Like a property, but a subclass may have an attribute of its own by the same name."""

    def __init__(self, fget: Callable[[Any], _T]) -> None:
        self.fget, self.__doc__ = fget, fget.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        return self if instance is None else self.fget(instance)  # type: ignore[return-value]


class Stored:
    """An object whose state is in C, and which is pickled with a version."""

    # A new version must still load every earlier one.
    _STATE_VERSION: ClassVar[int]
    _OWN_ATTRIBUTES: ClassVar[tuple[str, ...]]

    def _save(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        """A misspelt setting would be ignored. Only a subclass may add attributes."""
        cls = type(self)
        if Stored in cls.__bases__ and name not in self._OWN_ATTRIBUTES and name not in vars(self):
            if not hasattr(cls, name):
                raise AttributeError(
                    f"a {cls.__name__} has no setting {name!r} that can be changed"
                )
            if isinstance(getattr(cls, name), ReadOnly):
                raise AttributeError(f"a {cls.__name__}'s {name} is read-only")
        super().__setattr__(name, value)

    def _added_attributes(self) -> dict[str, Any]:
        slots = {
            name: getattr(self, name)
            for cls in type(self).__mro__
            for name, member in vars(cls).items()
            if isinstance(member, MemberDescriptorType) and hasattr(self, name)
        }
        both = vars(self) | slots
        return {name: value for name, value in both.items() if name not in self._OWN_ATTRIBUTES}

    def _twin(self: _T, **replaced: Any) -> _T:
        """A shallow copy, made without running __init__."""
        twin = object.__new__(type(self))
        for name, value in (vars(self) | self._added_attributes() | replaced).items():  # type: ignore[attr-defined]
            object.__setattr__(twin, name, value)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = {"version": self._STATE_VERSION} | self._save()
        return state | {"attributes": self._added_attributes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind = type(self).__name__
        try:
            if (version := state["version"]) <= self._STATE_VERSION:
                self._load(state)
                for name, value in state.get("attributes", {}).items():
                    object.__setattr__(self, name, value)
                return
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"this stored {kind} is damaged: {error}") from error
        raise ValueError(
            f"this {kind} was stored in state version {version}, but this pysoftmax reads only up "
            f"to version {self._STATE_VERSION}; upgrade it"
        )
