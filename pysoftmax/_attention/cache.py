"""A KV cache that owns its layout and its numbers."""

import pickle
import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, overload

from pysoftmax._attention.arrays import ScoreOptions
from pysoftmax._boundary import all_or_nothing, native
from pysoftmax._boundary.convert import dtype_name, integer
from pysoftmax._stored import Stored
from pysoftmax._types import Array, ArrayLike, CacheType, Flag, Integer, No, Real, Tensor, Yes

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Counts(NamedTuple):
    kv_heads: int
    key_dim: int
    value_dim: int
    length: int
    first: int  # of the tokens that it holds after any gap


def _counts(cache: Any) -> _Counts:
    return _Counts(*native.cache_counts(self=cache))


def _checksum(state: dict[str, Any]) -> int:
    names = ["version", "dtype", "window", *_Counts._fields]
    header = repr([state[name] for name in names + ["keep_first"] * (state["version"] > 1)])
    return zlib.crc32(state["records"], zlib.crc32(header.encode()))


def _as_bytes(buffer: Any) -> bytes:
    """A cache reads its stored pages in place, so a buffer that could change is copied."""
    view = memoryview(buffer)
    return view.obj if type(view.obj) is bytes and len(view.obj) == view.nbytes else bytes(view)


class KVCache(Stored):
    """One layer's keys and values for one sequence.

    It grows by pages, and the first append fixes the number of heads and their sizes. It can be
    pickled and deep-copied. With an integer type, a token's result has the same bits in any chunks
    and any batch.

    Parameters
    ----------
    dtype : {"int16", "int8", "float32", "bfloat16", "float16"}
        "int16" is about as precise as float16, and "int8" has an error of 1 to 2%. The last two
        hold a 16-bit model's keys and values exactly.
    window : int, optional
        A query sees its own key and this many before it. Pages beyond that are freed.
    keep_first : int
        With a window, this many first tokens stay held, and visible to every later query. Models
        rely on their first tokens, so an endless chat needs about 4.

    Examples
    --------
    >>> cache = ps.KVCache()
    >>> prompt, token = np.ones((2, 100, 64)), np.ones((2, 1, 64))
    >>> cache.attend(prompt, prompt, prompt).shape
    (2, 100, 64)
    >>> cache.attend(token, token, token).shape, len(cache)
    ((2, 1, 64), 101)
    """

    _STATE_VERSION, _OWN_ATTRIBUTES = 4, ("_core", "_dtype", "_window", "_keep_first")

    def __init__(
        self, dtype: CacheType = "int16", *, window: Integer | None = None, keep_first: Integer = 0
    ) -> None:
        self._core = native.cache_new(dtype=dtype, window=window, keep_first=keep_first)
        self._keep_first = integer(keep_first, "keep_first")
        self._dtype = dtype_name(dtype, "dtype")
        self._window = None if window is None else integer(window, "window")

    @property
    def dtype(self) -> str:
        """The name of the type in which it keeps its numbers.

        Examples
        --------
        >>> ps.KVCache().dtype
        'int16'
        """
        return self._dtype

    @property
    def window(self) -> int | None:
        """How many earlier keys a query sees, or None for all.

        Examples
        --------
        >>> ps.KVCache(window=128).window
        128
        """
        return self._window

    @property
    def keep_first(self) -> int:
        """How many first tokens stay visible beyond the window.

        Examples
        --------
        >>> ps.KVCache(window=128, keep_first=4).keep_first
        4
        """
        return self._keep_first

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
        all_or_nothing(native.cache_append, locals())

    @overload
    def attend(
        self,
        q: ArrayLike,
        k: ArrayLike | None = None,
        v: ArrayLike | None = None,
        *,
        return_lse: No = False,
        **options: "Unpack[ScoreOptions]",
    ) -> Array: ...
    @overload
    def attend(
        self,
        q: ArrayLike,
        k: ArrayLike | None = None,
        v: ArrayLike | None = None,
        *,
        return_lse: Yes,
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
        return all_or_nothing(native.cache_attend, locals())

    def rewind(self, n: Integer) -> None:
        """Forget the last `n` tokens. With a window, the last 128 can always be rewound.

        Examples
        --------
        >>> cache = ps.KVCache()
        >>> cache.append(np.ones((2, 5, 8)), np.ones((2, 5, 8)))
        >>> cache.rewind(2)
        >>> len(cache)
        3
        """
        all_or_nothing(native.cache_rewind, locals())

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
        return self._twin(_core=native.cache_fork(self=self))

    def read(self) -> tuple[Array, Array]:
        """Return the keys and values that the cache still holds, as it has rounded them.

        Once a window has freed some, they are the first `keep_first` and then the latest ones.

        Returns
        -------
        k, v : ndarray of float32, shapes (Hkv, n, D) and (Hkv, n, Dv)

        Examples
        --------
        >>> cache = ps.KVCache("int8")
        >>> cache.append([[[5]]], [[[1, 0.1]]])
        >>> cache.read()[1].round(3)
        array([[[1.   , 0.102]]], dtype=float32)
        """
        return native.cache_read(self=native.cache_fork(self=self), keep_first=self._keep_first)

    def __len__(self) -> int:
        return _counts(self).length

    @property
    def nbytes(self) -> int:
        """The bytes of its pages, including those that it shares.

        Examples
        --------
        >>> ps.KVCache().nbytes
        0
        """
        return native.cache_bytes(caches=[self])

    def __repr__(self) -> str:
        window = "" if self._window is None else f", window={self._window}"
        kept = f", keep_first={self._keep_first}" if self._keep_first else ""
        return f"<KVCache({self._dtype!r}{window}{kept}) of {len(self)} tokens>"

    def _save(self) -> dict[str, Any]:
        snapshot = native.cache_fork(self=self)
        state = {"version": self._STATE_VERSION, "dtype": self._dtype, "window": self._window}
        state |= {"keep_first": self._keep_first} | _counts(snapshot)._asdict()
        state["records"] = native.cache_save(self=snapshot)
        return state | {"crc": _checksum(state)}

    def _load(self, state: dict[str, Any]) -> None:
        state = state | {"records": _as_bytes(state["records"])}
        if _checksum(state) != state["crc"]:
            raise ValueError("its checksum is wrong")
        loaded = KVCache(
            state["dtype"], window=state["window"], keep_first=state.get("keep_first", 0)
        )
        counts = [integer(state[name], name) for name in _Counts._fields]
        native.cache_load(
            self=loaded, format=state["version"], counts=counts, records=state["records"]
        )
        vars(self).update(vars(loaded))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """From protocol 5 on, the caller may take the pages out of band."""
        recipe: Any = super().__reduce_ex__(protocol)
        state = recipe[2] if len(recipe) > 2 else None
        if int(protocol) >= 5 and isinstance(state, dict) and "records" in state:
            state["records"] = pickle.PickleBuffer(state["records"])
        return recipe


def nbytes(caches: Iterable[KVCache]) -> int:
    """Return the bytes of the pages that these caches hold, with each shared page counted once.

    Examples
    --------
    >>> cache = ps.KVCache()
    >>> cache.append(np.ones((2, 500, 64)), np.ones((2, 500, 64)))
    >>> ps.nbytes([cache, cache.fork()]) == cache.nbytes
    True
    """
    if not isinstance(caches, Iterable):
        raise TypeError(f"caches must be a sequence of KVCache objects, not {caches!r}")
    return native.cache_bytes(caches=list({id(cache): cache for cache in caches}.values()))


@overload
def attend_batch(
    caches: Sequence[KVCache],
    q: ArrayLike,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    *,
    q_lengths: ArrayLike | None = None,
    return_lse: No = False,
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
    return_lse: Yes,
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

    Forks of an integer cache read the pages that they share once, and get the same bits as alone.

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
    return all_or_nothing(native.attend_batch, locals())
