"""What the classes that can be pickled have in common."""

from collections.abc import Callable, Container
from types import MemberDescriptorType
from typing import Any, TypeVar

_T = TypeVar("_T")


def attributes_of(instance: object, own: Container[str]) -> dict[str, Any]:
    """Return what a subclass or a user has added."""
    slots = {
        name: getattr(instance, name)
        for cls in type(instance).__mro__
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType) and hasattr(instance, name)
    }
    return {name: value for name, value in (vars(instance) | slots).items() if name not in own}


def restore(instance: object, state: Any, newest: int, load: Callable[[Any], None]) -> None:
    """Load a state of any version up to the newest, or raise a ValueError."""
    kind = type(instance).__name__
    try:
        if (version := state["version"]) <= newest:
            load(state)
            for name, value in state.get("attributes", {}).items():
                object.__setattr__(instance, name, value)
            return
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"this stored {kind} is damaged: {error}") from error
    raise ValueError(
        f"this {kind} was stored in state version {version}, but this pysoftmax reads only up to "
        f"version {newest}; upgrade it"
    )


def twin_of(instance: _T, **own: Any) -> _T:
    """A shallow copy with these attributes replaced, made without running __init__."""
    twin = object.__new__(type(instance))
    for name, value in (attributes_of(instance, own) | own).items():
        object.__setattr__(twin, name, value)
    return twin
