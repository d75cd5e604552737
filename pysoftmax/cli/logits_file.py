"""Reads the file of `pysoftmax bench --logits`."""

import json
import warnings
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from pysoftmax._types import Array

_SEPARATORS = {".csv": (",", "commas"), ".tsv": ("\t", "tabs"), ".txt": (None, "spaces")}


def _only_array(stored: Any, path: Path) -> Any:
    """An .npz or a JSON object gives its array a name."""
    if not hasattr(stored, "keys"):
        return stored
    if len(stored) != 1:
        raise ValueError(f"{path} must hold one array, but holds {list(stored)}")
    return next(iter(stored.values()))


def _read_table(path: Path) -> Array:
    separator, name = _SEPARATORS[path.suffix.lower()]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of an empty file, which is refused later
            # A comment would hide a row that begins with a spreadsheet's #N/A.
            table = np.loadtxt(
                path,
                delimiter=separator,
                comments=None,
                quotechar='"',
                encoding="utf-8-sig",
                ndmin=1,
            )
    except ValueError as error:
        cause = str(error).partition("; use `usecols`")[0]
        raise ValueError(
            f"{path} must be UTF-8 rows of numbers with {name} between them, "
            f"and no header or labels: {cause}"
        ) from None
    edges = {"row": table[0], "column": table[:, 0]} if table.ndim == 2 else {}
    for edge, values in edges.items():
        if len(values) > 2 and np.array_equal(values, range(len(values))):  # as pandas writes
            raise ValueError(
                f"the first {edge} of {path} counts 0, 1, 2, as labels do; "
                "remove it, or save the logits as .npy"
            )
    return table


def _read_json(path: Path) -> Array:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not one JSON value: {error}") from None
    rows = _only_array(stored, path)
    try:
        return np.array(rows)
    except ValueError:
        raise ValueError(f"the rows of {path} differ in length") from None


def _read_numpy(path: Path) -> Array:
    with path.open("rb") as file:
        try:
            stored = np.load(file)
            stored = stored if isinstance(stored, np.ndarray) else dict(stored)
        except (ValueError, EOFError, BadZipFile):  # NumPy's message would advise unpickling
            raise ValueError(
                f"{path} is not a .npy file of numbers, or an .npz; "
                f"text needs the suffix {', '.join(_SEPARATORS)} or .json"
            ) from None
    return np.asarray(_only_array(stored, path))


def _read(path: Path) -> tuple[Array, Any]:
    """Return the numbers, and the type to time them in. Text has none, and gets the usual one."""
    if path.suffix.lower() in _SEPARATORS:
        return _read_table(path), np.float32
    if path.suffix.lower() == ".json":
        return _read_json(path), np.float32
    stored = _read_numpy(path)
    return stored, stored.dtype.type if stored.dtype.char in "ef" else np.float64


def load_logits(path: str, axis: int, dtype: str | None) -> Array:
    logits, own_dtype = _read(Path(path))
    if logits.dtype.kind not in "iuf":
        raise ValueError(f"{path} must hold real numbers, and no text, flags or nulls")
    if not logits.ndim or not logits.size:
        raise ValueError(f"{path} has shape {logits.shape}; it must hold logits, (..., V)")
    masked = np.isneginf(logits).all(axis)
    with np.errstate(over="ignore"):
        logits = logits.astype(dtype or own_dtype, copy=False)
    limit = np.finfo(np.float16 if logits.itemsize == 2 else np.float32)
    if (bad := np.flatnonzero(~(masked | (abs(logits.max(axis)) <= limit.max)))).size:
        raise ValueError(
            f"row {bad[0]} of {path} holds NaN, or its maximum is not a finite {limit.dtype}"
        )
    return logits if logits.ndim > 1 or axis == 0 else logits[None]
