"""A KV cache that owns its layout and its numbers."""

import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

import numpy as np

from pysoftmax._arrays import FLOAT32, floats
from pysoftmax._attention import ScoreOptions
from pysoftmax._attention_options import NO_LIMIT
from pysoftmax._cache_call import append, attend
from pysoftmax._checks import count
from pysoftmax._core import lib
from pysoftmax._native import Core, call
from pysoftmax._stored import attributes_of, restore, twin_of
from pysoftmax._types import Array, ArrayLike, DType, Flag, Integer, Real, Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

CacheType: TypeAlias = (
    Literal["int16", "int8", "float32"] | DType | type[np.int16] | type[np.int8] | type[np.float32]
)
_NUMBER_BYTES = {"int16": 2, "int8": 1, "float32": 4}
# Of the pickled state. A new version must still load every earlier one.
_STATE_VERSION = 1
_COUNTS = ("kv_heads", "key_dim", "value_dim", "length", "first")
_OWN_ATTRIBUTES = ("_core", "_dtype", "_window")


def _type_name(dtype: Any) -> str:
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    problem = f"dtype must be one of {list(_NUMBER_BYTES)}, not {dtype!r}"
    if not isinstance(name, str):
        raise TypeError(problem)
    if name not in _NUMBER_BYTES:
        raise ValueError(problem)
    return name


def _checksum(state: dict[str, Any]) -> int:
    header = repr([state[name] for name in ("version", "dtype", "window", *_COUNTS)])
    return zlib.crc32(state["records"], zlib.crc32(header.encode()))


class KVCache:
    """One layer's keys and values for one sequence.

    It grows by pages, and the first append fixes the number of heads and their sizes. It can be
    pickled and deep-copied. With an integer type, a token's result has the same bits in any chunks
    and any batch.

    Parameters
    ----------
    dtype : {"int16", "int8", "float32"}
        "int16" is more precise than float16, and "int8" has an error near 1%.
    window : int, optional
        A query sees its own key and this many before it. Pages beyond that are freed.

    Examples
    --------
    >>> cache = ps.KVCache()
    >>> prompt, token = np.ones((2, 100, 64)), np.ones((2, 1, 64))
    >>> cache.attend(prompt, prompt, prompt).shape
    (2, 100, 64)
    >>> cache.attend(token, token, token).shape, len(cache)
    ((2, 1, 64), 101)
    """

    def __init__(self, dtype: CacheType = "int16", *, window: Integer | None = None) -> None:
        self._dtype = _type_name(dtype)
        self._window = None if window is None else count(window, "window")
        left = NO_LIMIT if self._window is None else self._window
        self._core = Core(lib.ps_cache_new(_NUMBER_BYTES[self._dtype], left), lib.ps_cache_free)

    def append(self, k: ArrayLike, v: ArrayLike) -> None:
        """Add tokens.

        Parameters
        ----------
        k : array_like, shape (Hkv, n, D)
        v : array_like, shape (Hkv, n, Dv)

        Examples
        --------
        >>> cache = ps.KVCache()
        >>> cache.append(np.ones((2, 5, 64)), np.ones((2, 5, 32)))
        >>> len(cache)
        5
        """
        append(self._core, floats(k, "k"), floats(v, "v"))

    @overload
    def attend(
        self,
        q: ArrayLike,
        k: ArrayLike | None = None,
        v: ArrayLike | None = None,
        *,
        return_lse: Literal[False] = False,
        **options: "Unpack[ScoreOptions]",
    ) -> Array: ...
    @overload
    def attend(
        self,
        q: ArrayLike,
        k: ArrayLike | None = None,
        v: ArrayLike | None = None,
        *,
        return_lse: Literal[True],
        **options: "Unpack[ScoreOptions]",
    ) -> tuple[Array, Array]: ...
    @overload
    def attend(
        self,
        q: ArrayLike,
        k: ArrayLike | None = None,
        v: ArrayLike | None = None,
        *,
        return_lse: Flag,
        **options: "Unpack[ScoreOptions]",
    ) -> Any: ...
    def attend(
        self,
        q: ArrayLike,
        k: ArrayLike | None = None,
        v: ArrayLike | None = None,
        *,
        causal: Flag = True,
        scale: Real | None = None,
        mask: ArrayLike | None = None,
        softcap: Real | None = None,
        alibi_slopes: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        return_lse: Flag = False,
        out: Tensor | None = None,
    ) -> Any:
        """Append `k` and `v` if they are given, and return `attention` over all the tokens.

        Parameters
        ----------
        q : array_like, shape (H, L, D) or (1, H, L, D)
            The queries of the newest L tokens.
        k, v : array_like, optional
            As for `append`.
        causal, scale, mask, softcap, alibi_slopes, sinks, return_lse, out
            As for `attention`. The mask counts all tokens, also those that a window has freed.

        Returns
        -------
        output : ndarray, shape (H, L, Dv) or (1, H, L, Dv)
        lse : ndarray of float32
            Only with `return_lse`.

        Examples
        --------
        >>> zeros = np.zeros((1, 3, 4))
        >>> ps.KVCache().attend(zeros, zeros, [[[3], [6], [9]]]).ravel().round(3)
        array([3. , 4.5, 6. ], dtype=float32)
        """
        return attend(
            (self._core,), (), q, k, v, None, causal, scale, mask, softcap, alibi_slopes, sinks,
            return_lse, out,
        )  # fmt: skip

    def rewind(self, n: Integer) -> None:
        """Forget the last `n` tokens. With a window, those of the last call can always be rewound.

        Examples
        --------
        >>> cache = ps.KVCache()
        >>> cache.append(np.ones((2, 5, 8)), np.ones((2, 5, 8)))
        >>> cache.rewind(2)
        >>> len(cache)
        3
        """
        status = lib.ps_cache_rewind(self._core.pointer, count(n, "n"))
        if status == lib.PS_FREED:
            raise ValueError(f"can't rewind {n} tokens: the window has freed keys from before them")
        if status:
            raise ValueError(f"n must be at most the {len(self)} tokens in the cache, not {n}")

    def _forked_core(self) -> Core:
        return Core(lib.ps_cache_fork(self._core.pointer), lib.ps_cache_free)

    def fork(self) -> "KVCache":
        """Return a new cache with the same tokens. The two share pages, but not later changes.

        Examples
        --------
        >>> cache = ps.KVCache()
        >>> cache.append(np.ones((2, 5, 8)), np.ones((2, 5, 8)))
        >>> branch = cache.fork()
        >>> branch.rewind(5)
        >>> len(cache), len(branch)
        (5, 0)
        """
        return twin_of(self, _core=self._forked_core())

    def read(self) -> tuple[Array, Array]:
        """Return the keys and values that the cache still holds, as it has rounded them.

        Returns
        -------
        k, v : ndarray of float32, shapes (Hkv, n, D) and (Hkv, n, Dv)

        Examples
        --------
        >>> cache = ps.KVCache("int8")
        >>> cache.append([[[1, 0.1]]], [[[5]]])
        >>> cache.read()[0].round(3)
        array([[[1.   , 0.102]]], dtype=float32)
        """
        snapshot = self._forked_core()
        held = lib.ps_cache_count(snapshot.pointer)
        k, v = (
            np.empty((held.kv_heads, held.length - held.first, dim), FLOAT32)
            for dim in (held.key_dim, held.value_dim)
        )
        call(lib.py_cache_read, snapshot.address, k, v)
        return k, v

    def __len__(self) -> int:
        return int(lib.ps_cache_count(self._core.pointer).length)

    @property
    def nbytes(self) -> int:
        """The bytes of its pages, including those that it shares.

        Examples
        --------
        >>> ps.KVCache().nbytes
        0
        """
        return int(lib.ps_cache_count(self._core.pointer).page_bytes)

    def __repr__(self) -> str:
        window = "" if self._window is None else f", window={self._window}"
        return f"<KVCache({self._dtype!r}{window}) of {len(self)} tokens>"

    def __getstate__(self) -> dict[str, Any]:
        snapshot = self._forked_core()
        held = lib.ps_cache_count(snapshot.pointer)
        records = np.empty((held.length - held.first) * held.record_bytes, np.uint8)
        call(lib.py_cache_save, snapshot.address, records)
        state = {"version": _STATE_VERSION, "dtype": self._dtype, "window": self._window}
        state |= {name: getattr(held, name) for name in _COUNTS}
        whole = state | {"records": records.tobytes()}
        return whole | {"crc": _checksum(whole), "attributes": attributes_of(self, _OWN_ATTRIBUTES)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore(self, state, _STATE_VERSION, self._restore)

    def _restore(self, state: dict[str, Any]) -> None:
        if _checksum(state) != state["crc"]:
            raise ValueError("its checksum is wrong")
        loaded = KVCache(state["dtype"], window=state["window"])
        counts = [count(state[name], name) for name in _COUNTS]
        records = np.frombuffer(state["records"], np.uint8)
        if call(lib.py_cache_load, loaded._core.address, *counts, records):
            raise ValueError("its sizes don't agree")
        vars(self).update(vars(loaded))


@overload
def attend_batch(
    caches: Sequence[KVCache],
    q: ArrayLike,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    *,
    q_lengths: ArrayLike | None = None,
    return_lse: Literal[False] = False,
    **options: "Unpack[ScoreOptions]",
) -> Array: ...
@overload
def attend_batch(
    caches: Sequence[KVCache],
    q: ArrayLike,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    *,
    q_lengths: ArrayLike | None = None,
    return_lse: Literal[True],
    **options: "Unpack[ScoreOptions]",
) -> tuple[Array, Array]: ...
@overload
def attend_batch(
    caches: Sequence[KVCache],
    q: ArrayLike,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    *,
    q_lengths: ArrayLike | None = None,
    return_lse: Flag,
    **options: "Unpack[ScoreOptions]",
) -> Any: ...
def attend_batch(
    caches: Sequence[KVCache],
    q: ArrayLike,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    *,
    q_lengths: ArrayLike | None = None,
    causal: Flag = True,
    scale: Real | None = None,
    mask: ArrayLike | None = None,
    softcap: Real | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_lse: Flag = False,
    out: Tensor | None = None,
) -> Any:
    """Run `KVCache.attend` on many caches in one parallel call. If it fails, no cache changes.

    Parameters
    ----------
    caches : sequence of KVCache
        B distinct caches. Their types and windows may differ.
    q : array_like, shape (B, H, L, D), or with `q_lengths` (H, T, D)
    k, v : array_like, optional
        Likewise.
    q_lengths : array_like of int, shape (B,), optional
        How many of the T tokens, which lie end to end, belong to each cache. A length may be 0.
    causal, scale, mask, softcap, alibi_slopes, sinks, return_lse, out
        As for `attention`. The mask counts each cache's tokens from its first, and covers the
        longest.

    Returns
    -------
    output : ndarray, shape (B, H, L, Dv) or (H, T, Dv)
    lse : ndarray of float32
        Only with `return_lse`.

    Examples
    --------
    >>> caches, x = [ps.KVCache(), ps.KVCache()], np.ones((2, 7, 8))
    >>> ps.attend_batch(caches, x, x, x, q_lengths=[6, 1]).shape
    (2, 7, 8)
    >>> [len(cache) for cache in caches]
    [6, 1]
    """
    members = list(caches) if isinstance(caches, Iterable) else None
    if members is None or not all(isinstance(cache, KVCache) for cache in members):
        raise TypeError(f"caches must be a sequence of KVCache objects, not {caches!r}")
    cores = [cache._core for cache in members]
    if len(set(cores)) < len(cores):
        raise ValueError("caches holds one KVCache twice; each sequence needs its own")
    return attend(
        cores, (len(cores),), q, k, v, q_lengths, causal, scale, mask, softcap, alibi_slopes, sinks,
        return_lse, out,
    )  # fmt: skip
