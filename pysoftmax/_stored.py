"""What `Sampler` and `KVCache` have in common: their attributes, and how they are stored."""

from types import MemberDescriptorType
from typing import Any, ClassVar, TypeVar

_T = TypeVar("_T", bound="Stored")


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
        member = getattr(cls, name, None)
        if isinstance(member, property) and member.fset is None:
            raise AttributeError(f"a {cls.__name__}'s {name} is read-only")
        is_known = hasattr(cls, name) or name in self._OWN_ATTRIBUTES or name in vars(self)
        if Stored in cls.__bases__ and not is_known:
            raise AttributeError(f"a {cls.__name__} has no setting {name!r} that can be changed")
        super().__setattr__(name, value)

    def _restore_attributes(self, attributes: dict[str, Any]) -> None:
        """Each goes back into its slot or the instance's dict, whatever properties there are."""
        for name, value in attributes.items():
            if isinstance(getattr(type(self), name, None), MemberDescriptorType):
                object.__setattr__(self, name, value)
            else:
                vars(self)[name] = value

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
        twin._restore_attributes(vars(self) | self._added_attributes() | replaced)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = {"version": self._STATE_VERSION} | self._save()
        return state | {"attributes": self._added_attributes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind = type(self).__name__
        try:
            if (version := state["version"]) <= self._STATE_VERSION:
                self._load(state)
                self._restore_attributes(state.get("attributes", {}))
                return
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"this stored {kind} is damaged: {error}") from error
        raise ValueError(
            f"this {kind} was stored in state version {version}, but this pysoftmax reads only up "
            f"to version {self._STATE_VERSION}; upgrade it"
        )
