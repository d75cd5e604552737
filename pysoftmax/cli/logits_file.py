"""Reads the file of `pysoftmax bench --logits`."""

import csv
import json
import re
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from pysoftmax._types import Array

_TABLES = (".csv", ".tsv", ".txt")
_LIKE_A_NUMBER = re.compile(r"\W*(\d|(inf|infinity|nan|n/?a)$)", re.IGNORECASE)
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|#+\s*[,;\t])")  # but not a spreadsheet's #N/A or #NUM!


def _only_array(stored: Any, path: Path) -> Any:
    """An .npz or a JSON object gives its array a name."""
    if not hasattr(stored, "keys"):
        return stored
    if len(stored) != 1:
        raise ValueError(f"{path} must hold one array, but holds {list(stored)}")
    return next(iter(stored.values()))


def _counts(cells: list[str]) -> bool:
    return any(cells == list(map(str, range(n, n + len(cells)))) for n in (0, 1))


def _are_whole(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.lstrip("+-").isdecimal() for cell in cells)


def _are_labels(cells: list[str]) -> bool:
    return _counts(cells) or _are_whole(cells) or not any(map(_LIKE_A_NUMBER.match, cells))


def _refuse_whole_edge(edge: list[str], others: list[list[str]], name: str, path: Path) -> None:
    """Whole numbers beside decimals may be ids, years or classes."""
    if _are_whole(edge) and any("." in cell for cells in others for cell in cells):
        raise _may_be_labels(name, path)


def _may_be_labels(edge: str, path: Path) -> ValueError:
    return ValueError(f"the {edge} of {path} may be labels or logits; remove it, or write 1 as 1.0")


def _without_header(rows: list[list[str]], edge: str, path: Path) -> list[list[str]]:
    """Drop the rows at the top that are labels: words, or a count such as 0, 1, 2."""
    while len(rows) > 1:
        labels = [cell for cell in rows[0] if cell]
        counts = bool(labels) and _counts(labels)
        if not counts and any(map(_LIKE_A_NUMBER.match, labels)):
            break
        if counts and not (len(labels) > 2 and "." in "".join(rows[-1])):
            raise _may_be_labels(f"first {edge}", path)
        rows = rows[1:]
    return rows


def _read_table(path: Path) -> Array:
    stored = path.read_bytes()
    lines = stored.decode(json.detect_encoding(stored), "replace").splitlines()
    lines = [line.strip(" ") for line in lines if line.strip(" \t,;") and not _COMMENT.match(line)]
    separator = next((each for each in "\t;," if each in "".join(lines[-2:])), " ")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = [[cell.strip() for cell in row[: None if row[-1] else -1]] for row in reader]
    # pandas and R leave the corner above their row names empty.
    corner, *top = rows[0] if len(rows) > 1 else ["none"]
    has_names = not corner and (_are_labels(top) or _are_labels([row[0] for row in rows[1:]]))
    rows = [row[1:] for row in rows[1:]] if has_names else _without_header(rows, "row", path)
    if len(set(map(len, rows))) > 1:
        raise ValueError(f"the rows of {path} differ in length")
    columns = [list(column) for column in zip(*rows, strict=True)]
    if len(rows) > 1 and not has_names:
        columns = _without_header(columns, "column", path)
    if len(columns) > 1:
        _refuse_whole_edge(columns[0], columns[1:], "first column", path)
        _refuse_whole_edge(columns[-1], columns[:-1], "last column", path)
        _refuse_whole_edge([c[0] for c in columns], [c[1:] for c in columns], "first row", path)
    if separator == "," and len(columns) > 1 and not any("." in "".join(row) for row in rows):
        raise ValueError(f"{path} may have decimal commas; write numbers with points, as 1.0")
    try:
        return np.array(columns, float).T.copy()
    except ValueError as error:
        raise ValueError(
            f"{path} must be a table of numbers with decimal points: {error}"
        ) from None


def _read_json(path: Path) -> Array:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not one JSON value: {error}") from None
    rows = _only_array(stored, path)
    try:
        logits = np.array(rows)
    except ValueError:
        raise ValueError(f"the rows of {path} differ in length") from None
    # NumPy would take true for 1 among numbers.
    return logits.astype(str) if bool in map(type, np.array(rows, object).flat) else logits


def _read_numpy(path: Path) -> Array:
    with path.open("rb") as file:
        try:
            stored = np.load(file)
            stored = stored if isinstance(stored, np.ndarray) else dict(stored)
        except (ValueError, EOFError, BadZipFile):  # NumPy's message would advise unpickling
            raise ValueError(
                f"{path} is not a .npy file of numbers, or an .npz; "
                f"text needs the suffix {', '.join(_TABLES)} or .json"
            ) from None
    return np.asarray(_only_array(stored, path))


def _read(path: Path) -> tuple[Array, Any]:
    """Return the numbers, and the type to time them in. Text has none, and gets the usual one."""
    if path.suffix.lower() in _TABLES:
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
