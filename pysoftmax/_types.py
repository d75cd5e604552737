"""The types of arguments, for people and type checkers."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = DType | type | str
Shape: TypeAlias = tuple[int, ...]

Integer: TypeAlias = int | np.integer[Any]
Real: TypeAlias = float | int | np.floating[Any] | np.integer[Any]
Flag: TypeAlias = bool | np.bool_
No: TypeAlias = Literal[False]
Yes: TypeAlias = Literal[True]


class SupportsArray(Protocol):
    def __array__(self) -> Any: ...


class SupportsDLPack(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


class SupportsBuffer(Protocol):
    """A memoryview or an array.array."""

    def tobytes(self) -> bytes: ...


class NestedNumbers(Protocol):
    """A list, tuple or range, at any depth. A str is none: it can only contain a str."""

    def __len__(self) -> int: ...
    def __contains__(self, item: object, /) -> bool: ...
    def __iter__(self) -> Iterator["ArrayLike"]: ...
    def index(self, item: Any, /) -> int: ...


Tensor: TypeAlias = Array | SupportsDLPack
ArrayLike: TypeAlias = Tensor | SupportsArray | SupportsBuffer | NestedNumbers | Real
Allowed: TypeAlias = ArrayLike | Sequence[ArrayLike | None] | None
# A scalar for one row and an array for a batch, which only the input's shape decides.
PerRow: TypeAlias = Any

Axis: TypeAlias = Integer | Sequence[Integer] | None
Size: TypeAlias = Integer | Sequence[Integer]
Window: TypeAlias = Sequence[Integer | None] | Array
Precision: TypeAlias = (
    Literal["int16", "int8", "float32", "bfloat16"] | DType | type[np.int16 | np.int8 | np.float32]
)
CacheType: TypeAlias = Precision | Literal["float16"] | type[np.float16]
Isa: TypeAlias = Literal["amx", "avx512", "avx2", "neon", "portable"]


# To name numpy.random's classes would be to import it, which takes longer than all of pysoftmax.
class NumPyGenerator(Protocol):
    """A Generator or a RandomState."""

    def standard_normal(self) -> Any: ...


class NumPySeedSource(Protocol):
    """A SeedSequence or a BitGenerator."""

    def spawn(self, n_children: int, /) -> Any: ...


Seed: TypeAlias = Integer | Sequence[int] | Array | NumPyGenerator | NumPySeedSource | None
