"""What a module's class does, as far as the names and constants in its code show.

transformers keeps no list of a model's attention layers, nor of the modules that make a cache.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch


def _methods(kind: type) -> Iterator[Any]:
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.", "transformers.generation.")):
            members = (x for name, x in vars(base).items() if name != "__init__")
            yield from map(inspect.unwrap, filter(inspect.isfunction, members))


@functools.cache
def _methods_using(kind: type, name: str) -> list[Any]:
    return [f for f in _methods(kind) if inspect.isfunction(f) and name in f.__code__.co_names]


def makes_a_cache(kind: type) -> bool:
    return bool(_methods_using(kind, "DynamicCache"))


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


@functools.cache
def _find_eager_function(kind: type) -> Callable[..., Any] | None:
    found = {
        method.__globals__.get(name)
        for method in _methods_using(kind, "ALL_ATTENTION_FUNCTIONS")
        for name in method.__code__.co_names
        if name.endswith("eager_attention_forward")
    }
    return found.pop() if len(found) == 1 else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def eager_function(kind: type) -> Callable[..., Any] | None:
    """The function that it falls back on for "eager", which the registry does not hold."""
    return _find_eager_function(kind)
