"""A transformers cache made of `KVCache`s.

A layer hands its new keys and values to the cache, and passes what it gets back to the attention
function. What it gets here is no tensor but a `Stored`, which only our attention can read.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from transformers.cache_utils import CacheLayerMixin

import pysoftmax as ps
from pysoftmax._types import Precision
from pysoftmax.hf._operators import detached
from pysoftmax.hf._threads import on_torch_threads


class _Missing(ValueError, AttributeError):
    """A refusal that `hasattr` understands."""


def _refuse(need: str, error: type[ValueError] = ValueError) -> NoReturn:
    raise error(
        f"this model can't use pysoftmax.hf.Cache, since it {need}; use transformers' own cache"
    )


def _unreadable(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        'pysoftmax.hf.Cache can be read only by the "pysoftmax" attention. Call '
        'pysoftmax.hf.register() and model.set_attn_implementation("pysoftmax"). If you have, this '
        "model works on its cached keys itself, and needs transformers' own cache"
    )


class Stored:
    """Stands for all the keys, or all the values, of a layer."""

    def __init__(self, caches: list[ps.KVCache], new: Any) -> None:
        self.caches, self.new_tokens = caches, new.shape[2]
        self.shape = torch.Size((*new.shape[:2], len(caches[0]), new.shape[3]))
        self.dtype, self.device, self.ndim = new.dtype, new.device, new.ndim
        self.was_read = False

    def to(self, *_: Any, **__: Any) -> "Stored":
        return self

    contiguous = to
    __torch_function__ = classmethod(_unreadable)
    __getitem__ = __add__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _unreadable

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _unreadable()


def _window_of(module: Any) -> int | None:
    """The tokens that transformers' own cache would keep for this layer."""
    config = getattr(module, "config", None)
    kinds, layer = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    slides = not kinds or (layer is not None and kinds[layer % len(kinds)] == "sliding_attention")
    return getattr(config, "sliding_window", None) if slides else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def check(module: Any, q: Any, k: Any, v: Any, mask: Any) -> None:
    if not isinstance(k, Stored) or not isinstance(v, Stored) or k.caches is not v.caches:
        _unreadable()
    # A later layer may share these keys, and keep only its last queries, as Gemma 4's do.
    if k.new_tokens != q.shape[2] and not k.was_read:
        _refuse("stores keys that are not its queries' own, as cross-attention does")
    k.was_read = True
    if (window := _window_of(module)) and (forgotten := k.shape[2] - k.new_tokens - window) >= 0:
        shown = torch.tensor(True) if mask is None else mask[..., -1, forgotten]
        if (shown if shown.dtype == torch.bool else shown > -1e4).any():
            _refuse("leaves its sliding window to the cache, and not to its mask")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(q: Any, k: Any, v: Any, options: dict[str, Any], with_weights: bool) -> tuple[Any, Any]:
    dtype = torch.float32 if q.dtype == torch.float64 else q.dtype
    output = q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3], dtype=dtype)
    on_torch_threads(ps.attend_batch, k.caches, detached(q), out=output.transpose(1, 2), **options)
    weights = None
    if with_weights:
        keys = np.stack([on_torch_threads(cache.read)[0] for cache in k.caches])
        weights = torch.from_numpy(
            on_torch_threads(ps.attention_weights, detached(q), keys, **options)
        ).to(q.dtype)
    return output.to(q.dtype), weights


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    is_sliding, is_croppable, device = False, True, torch.device("cpu")
    keys = values = property(_unreadable, _unreadable)

    def __init__(self, dtype: Precision) -> None:
        self._dtype = dtype
        self.caches: list[ps.KVCache] = []  # one for each row of the batch

    def __getattr__(self, name: str) -> Any:
        _refuse(f"needs a cache layer with {name}", _Missing)

    @property
    def is_initialized(self) -> bool:
        return bool(self.caches)

    def lazy_initialization(self, key_states: Any, *_: Any) -> None:
        self.caches = [ps.KVCache(self._dtype) for _ in range(len(key_states))]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        if key_states.ndim != 4 or key_states.shape[:3] != value_states.shape[:3]:
            _refuse("caches something other than keys and values for each head")
        if not self.caches:
            self.lazy_initialization(key_states)
        if len(key_states) != len(self.caches):
            raise ValueError(
                f"this pysoftmax.hf.Cache holds {len(self.caches)} sequences, but the batch has "
                f"{len(key_states)}"
            )
        keys, values = detached(key_states), detached(value_states)
        for row, cache in enumerate(self.caches):
            on_torch_threads(cache.append, keys[row], values[row])
        return Stored(self.caches, keys), Stored(self.caches, values)

    def get_seq_length(self) -> int:
        return len(self.caches[0]) if self.caches else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length

    def reset(self) -> None:
        self.caches = []

    def crop(self, tokens: int) -> None:
        """A negative number is how many to drop, and a positive one how many to keep."""
        tokens, length = operator.index(tokens), self.get_seq_length()
        for cache in self.caches:
            cache.rewind(min(-tokens, length) if tokens <= 0 else max(length - tokens, 0))

    def _keep_rows(self, rows: Sequence[int]) -> None:
        self.caches = [self.caches[row].fork() for row in rows]

    def batch_select_indices(self, indices: Any) -> None:
        if self.caches:
            self._keep_rows(torch.arange(len(self.caches))[indices].tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._keep_rows([row for row in range(len(self.caches)) for _ in range(repeats)])


# Models and libraries take any other kind of cache for a static one.
class Cache(transformers.DynamicCache):  # type: ignore[misc]
    """A cache that is written in place, and that the "pysoftmax" attention reads.

    It serves padded batches, sliding windows, beams and assisted generation. A model that can't use
    it raises a ValueError.

    Parameters
    ----------
    dtype : {"int16", "int8", "float32"}
        As for `KVCache`.

    Examples
    --------
    >>> pysoftmax.hf.register()
    >>> model.set_attn_implementation("pysoftmax")
    >>> ids, cache = torch.tensor([[1, 2, 3]]), pysoftmax.hf.Cache(dtype="int16")
    >>> model.generate(ids, cache=cache, max_new_tokens=5).shape
    torch.Size([1, 8])
    """

    def __init__(self, dtype: Precision = "int16") -> None:
        ps.KVCache(dtype)  # Refuse a bad type before the model runs.
        super().__init__()
        self.layer_class_to_replicate = functools.partial(_Layer, dtype)

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if layer_idx and not (self.layers and self.layers[0].caches):  # which gives the length
            self._other_state()
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def _other_state(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("has layers with a state other than keys and values")

    has_previous_state = get_conv_state = update_conv_state = _other_state
    get_recurrent_state = update_recurrent_state = _other_state
    get_compression_tail = update_compressed_states = update_indexer = _other_state


def refuse_second_segment(model: Any, model_kwargs: dict[str, Any]) -> None:
    """Whisper hands the caller's cache to each of its loops, and never empties it in between."""
    if hasattr(model, "generate_with_fallback"):
        for argument in model_kwargs.values():
            cache = getattr(argument, "self_attention_cache", argument)
            if isinstance(cache, Cache) and cache.get_seq_length():
                raise ValueError(
                    f"{type(model).__name__} would decode this segment on top of an earlier one, "
                    "which is still in the pysoftmax.hf.Cache; pass no cache"
                )
