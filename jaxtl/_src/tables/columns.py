"""Reads a raw table's columns, each as numbers, times or levels, with gaps."""

import collections
import datetime
import decimal
import math
import numbers
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks, frames
from jaxtl._src.inputs.labels import read_labels

_KINDS: dict[str, Any] = {
    "numbers": (numbers.Real, decimal.Decimal, np.bool_),
    "text": (str, bytes),
    "dates": (datetime.date, np.datetime64),
    "durations": (datetime.timedelta, np.timedelta64),
}
_DAY = np.timedelta64(1, "D")


class Column(NamedTuple):
    """One column.

    Attributes:
        kind: ``"numbers"``, ``"dates"``, ``"durations"``, ``"text"`` or ``"categories"``; ``None``
            if every value is missing.
        values: Floats with NaN for a gap: days for times, and for levels their positions.
        levels: As first spelt, without surrounding space.
    """

    kind: str | None
    values: np.ndarray
    levels: tuple[str, ...] = ()

    def as_levels(self) -> "Column":
        """With numbers read as the names of levels."""
        if self.kind != "numbers":
            return self
        return _from_objects("categories", [None if v != v else v for v in self.values.tolist()])


def read_columns(name: str, table: Any, only: list[str] | None = None) -> dict[str, Column]:
    """A table's columns by name. An array's are named ``x0``, ``x1`` and so on."""
    if is_traced(table):
        raise TypeError(f"{name} is traced; tables are read on the host, outside jit and vmap.")
    frame, names = frames.as_frame(name, table), frames.column_names(table)
    if frame is None:
        listed = isinstance(table, list | tuple)
        array = checks.numeric(name, table) if hasattr(table, "toarray") else table
        array = np.array(array, object) if listed else np.asanyarray(array)
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} has shape {array.shape}; pass a table of rows and columns.")
        shape, parts = array.shape, list(array.T if array.ndim == 2 else [array])
    else:
        shape, parts = frame.shape, list(frame.iter_columns())
    if not math.prod(shape):
        raise ValueError(f"{name} is empty, with shape {shape}; pass at least one row and column.")
    names = names or tuple(f"x{i}" for i in range(len(parts)))
    for label, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f"{name} has {count} columns named {label!r}; rename them.")
    found = dict(zip(names, parts, strict=True))
    return {
        label: read_column(f"Column {label!r} of {name}", found[label]) for label in only or names
    }


def read_column(name: str, column: Any) -> Column:
    """Reads a narwhals series, or a 1-D array."""
    if isinstance(column, nw.Series):
        if column.dtype in (nw.Categorical, nw.Enum):
            return _from_objects("categories", _objects(name, column))
        if isinstance(column.dtype, nw.Datetime) and column.dtype.time_zone:
            column = column.dt.replace_time_zone(None)  # The local time, which habits follow.
        plain = column.dtype.is_numeric() and column.dtype != nw.Decimal
        if plain or column.dtype in (nw.Datetime, nw.Duration):
            column = frames.column_numbers(column) if plain else column.to_numpy()
    if (
        isinstance(column, np.ndarray)
        and not np.ma.is_masked(column)
        and column.dtype.kind in "biufmM"
    ):
        kind = {"M": "dates", "m": "durations"}.get(column.dtype.kind, "numbers")
        return _from_array(name, kind, np.asarray(column))
    values = _objects(name, column)
    types = set(map(type, values)) - {type(None)}
    kinds = {next((k for k, v in _KINDS.items() if issubclass(t, v)), t.__name__) for t in types}
    if len(kinds) > 1 or not kinds <= set(_KINDS):
        raise TypeError(
            f"{name} holds {' and '.join(sorted(kinds))}; the argument must be all strings, all "
            "numbers or all dates, so convert it, with a gap for what is unknown."
        )
    kind = kinds.pop() if kinds else "numbers"
    if kind == "text":
        return _from_objects(kind, values)
    dtype = {"dates": "M8[us]", "durations": "m8[us]"}.get(kind, "float64")
    return _from_array(name, kind, np.array(values, dtype))


def level_key(level: str) -> str:
    """What the spellings of one level have in common."""
    return " ".join(level.split()).casefold()


def _objects(name: str, column: Any) -> list[Any]:
    values, missing = read_labels(
        name, column.to_native() if isinstance(column, nw.Series) else column
    )
    return np.where(missing, np.array(None), values).tolist()


def _from_array(name: str, kind: str, array: np.ndarray) -> Column:
    if kind == "dates":
        array = array - np.datetime64(0, "D")
    values = np.asarray(array if kind == "numbers" else array / _DAY, float)
    for row in np.flatnonzero(np.isinf(values))[:1]:
        raise ValueError(f"{name} has {values[row]} at row {row}; make it finite, or missing.")
    return Column(None if np.isnan(values).all() else kind, values)


def _from_objects(kind: str, values: list[Any]) -> Column:
    places: dict[str, int] = {}
    levels, codes = list[str](), dict[Any, float]()
    for value in dict.fromkeys(values):
        whole = isinstance(value, float) and value.is_integer()
        level = "" if value is None else str(int(value) if whole else value).strip()
        if level and level_key(level) not in places:
            places[level_key(level)] = len(levels)
            levels.append(level)
        codes[value] = places[level_key(level)] if level else np.nan
    found = np.fromiter(map(codes.__getitem__, values), float, len(values))
    return Column(kind if levels else None, found, tuple(levels))
