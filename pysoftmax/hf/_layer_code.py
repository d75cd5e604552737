"""What a module's class does, as far as the names and constants in its code show.

transformers keeps no list of a model's attention layers, nor of the modules that make a cache.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Where the classes that every model inherits from are defined.
_COMMON = "torch.", "transformers.generation.", "transformers.modeling_utils"


def _methods(kind: type) -> Iterator[Any]:
    for base in kind.__mro__:
        if not base.__module__.startswith(_COMMON):
            members = (x for name, x in vars(base).items() if name != "__init__")
            yield from map(inspect.unwrap, filter(inspect.isfunction, members))


@functools.cache
def _methods_using(kind: type, name: str) -> list[Any]:
    return [f for f in _methods(kind) if inspect.isfunction(f) and name in f.__code__.co_names]


def is_stock(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("transformers.models.")


def makes_a_cache(kind: type) -> bool:
    return bool(_methods_using(kind, "DynamicCache"))


def masks_its_window(kind: type) -> bool:
    makers = "create_sliding_window_causal_mask", "create_chunked_causal_mask"
    return any(_methods_using(kind, maker) for maker in makers)


def calls_the_interface(kind: type) -> bool:
    """Whether it looks its attention function up by name, in transformers' registry."""
    return bool(_methods_using(kind, "ALL_ATTENTION_FUNCTIONS"))


def singles_out_sdpa(kind: type) -> bool:
    """Such a layer, or a helper of its, may prepare other arguments under another name."""
    methods = _methods_using(kind, "config")
    named = (
        method.__globals__.get(name) for method in methods for name in method.__code__.co_names
    )
    for function in (*methods, *filter(inspect.isfunction, named)):
        code = function.__code__
        groups = (c if isinstance(c, tuple | frozenset) else [c] for c in code.co_consts)
        if "_attn_implementation" in code.co_names and any("sdpa" in group for group in groups):
            return True
    return False


def eager_function(kind: type) -> Callable[..., Any] | None:
    """The function that it falls back on for "eager", which the registry does not hold."""
    place = _place_of_eager_function(kind)
    return getattr(sys.modules[place[0]], place[1]) if place else None


# The compiler can't trace this search. It takes strings as constants, but not a function.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _place_of_eager_function(kind: type) -> tuple[str, ...]:
    found = {
        (method.__module__, name)
        for method in _methods_using(kind, "ALL_ATTENTION_FUNCTIONS")
        for name in method.__code__.co_names
        if name.endswith("eager_attention_forward")
        and hasattr(sys.modules.get(method.__module__), name)
    }
    return found.pop() if len(found) == 1 else ()
