"""Reads a raw table's columns, each as numbers, times or levels, with gaps."""

import collections
import datetime
import decimal
import itertools
import math
import numbers
import re
import unicodedata
import zoneinfo
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks, frames
from jaxtl._src.inputs.labels import read_labels
from jaxtl._src.inputs.sparse import is_sparse

_KINDS: dict[str, Any] = {
    "numbers": (numbers.Real, decimal.Decimal, np.bool_),
    "text": (str, bytes),
    "dates": (datetime.date, np.datetime64),
    "durations": (datetime.timedelta, np.timedelta64),
}
_DAY = np.timedelta64(1, "D")
_SECONDS, _TICKS = 86_400, 864e7  # In a day. A tick is coarser than the rounding of a date.
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class Column(NamedTuple):
    """One column.

    Attributes:
        kind: ``"numbers"``, ``"dates"``, ``"durations"``, ``"text"`` or ``"categories"``; ``None``
            if every value is missing.
        values: Floats with NaN for a gap: days for times, and for levels their positions.
        levels: In their commonest spelling, without surrounding space.
        zone: That of the first date that has one.
        offsets: With a zone, how many days each date's clock is ahead of UTC; NaN if it has none.
        unread: How many cells of text became gaps, among numbers or dates.
        mixed: Whether text came mixed with numbers.
    """

    kind: str | None
    values: np.ndarray
    levels: tuple[str, ...] = ()
    zone: str | None = None
    offsets: np.ndarray | None = None
    unread: int = 0
    mixed: bool = False

    @property
    def counts(self) -> np.ndarray:
        """The rows at each level."""
        present = self.values[~np.isnan(self.values)].astype(int)
        return np.bincount(present, minlength=len(self.levels))

    def spread(self, by_level: Any, gap: Any) -> np.ndarray:
        """For each row, its level's entry."""
        return np.append(by_level, gap)[np.nan_to_num(self.values, nan=-1).astype(int)]

    def at(self, rows: np.ndarray) -> "Column":
        """Selects some rows, and drops the levels that only the others have."""
        offsets = None if self.offsets is None else self.offsets[rows]
        found = self._replace(values=self.values[rows], offsets=offsets)
        if not self.levels:
            return found
        held = found.counts > 0
        levels = tuple(itertools.compress(self.levels, held))
        values = found.spread(np.cumsum(held) - 1, np.nan)
        return found._replace(kind=self.kind if levels else None, values=values, levels=levels)

    def in_zone(self, zone: str | None) -> "Column":
        """Dates by the clock there, which habits follow; failing a zone, each by its own."""
        values, plain = self.values, self._replace(zone=None, offsets=None)
        if self.offsets is None or (place := _time_zone(zone)) is None:
            return plain
        utc = values - self.offsets
        quarters, ids = np.unique(np.nan_to_num(utc * 96 + 1e-6) // 1, return_inverse=True)
        times = ((_EPOCH + datetime.timedelta(minutes=15 * q)).astimezone(place) for q in quarters)
        offsets = np.array([time.utcoffset() for time in times], "m8[s]")[ids] / _DAY
        moved = values + np.nan_to_num(offsets - self.offsets)
        return plain._replace(values=np.round(moved * _TICKS) / _TICKS)

    def as_levels(self) -> "Column":
        """Reads any numbers as the names of levels."""
        if self.kind != "numbers":
            return self
        return from_objects("categories", [None if v != v else v for v in self.values.tolist()])


def read_columns(name: str, table: Any, only: list[str] | None = None) -> dict[str, Column]:
    """A table's columns by name. An array's are named ``x0``, ``x1`` and so on."""
    if is_traced(table):
        raise TypeError(f"{name} is traced; tables are read on the host, outside jit and vmap.")
    frame, names = frames.as_frame(name, table), frames.column_names(table)
    if frame is None:
        listed = isinstance(table, list | tuple)
        array = checks.numeric(name, table) if is_sparse(table) else table
        array = np.array(array, object) if listed else np.asanyarray(array)
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} has shape {array.shape}; pass a table of rows and columns.")
        shape, parts = array.shape, list(array.T if array.ndim == 2 else [array])
    else:
        shape, parts = frame.shape, list(frame.iter_columns())
    if not math.prod(shape):
        raise ValueError(f"{name} is empty, with shape {shape}; pass at least one row and column.")
    refuse_misread(name, table)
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
            return from_objects("categories", _objects(name, column))
        if isinstance(column.dtype, nw.Datetime) and (zone := column.dtype.time_zone):
            clocks = column, column.dt.convert_time_zone("UTC")
            own, utc = (read_column(name, v.dt.replace_time_zone(None)) for v in clocks)
            return _zoned(own, zone, np.round((own.values - utc.values) * _SECONDS) / _SECONDS)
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
    if kinds == {"numbers", "text"}:  # Perhaps numbers with a few cells of "?".
        return from_objects("text", values)._replace(mixed=True)
    if len(kinds) > 1 or not kinds <= set(_KINDS):
        raise TypeError(
            f"{name} holds {' and '.join(sorted(kinds))}; the argument must be all strings, all "
            "numbers or all dates, so convert it, with a gap for what is unknown."
        )
    kind = kinds.pop() if kinds else "numbers"
    if kind == "text":
        return from_objects(kind, values)
    if kind == "dates":
        return from_dates(values)
    return _from_array(name, kind, np.array(values, "m8[us]" if kind == "durations" else float))


def read_cell(name: str, cell: Any, is_level: bool) -> Column:
    """Reads one row's value. A level may be any object, such as an interval from ``pandas.cut``."""
    if np.ndim(cell):
        raise ValueError(
            f"{name} holds several values; pass one row as a dict, or many as a table."
        )
    if is_level and not frames.is_missing(cell):
        return from_objects("categories", [cell])
    return read_column(name, np.array([cell], object))


def from_dates(values: list[Any]) -> Column:
    """Makes a column of dates, in which ``None`` is a gap."""
    zones = [v.tzinfo if isinstance(v, datetime.datetime) else None for v in values]
    pairs = [*zip(values, zones, strict=True)]
    clocks = np.array([v.replace(tzinfo=None) if zone else v for v, zone in pairs], "M8[us]")
    offsets = np.array([v.utcoffset() if zone else None for v, zone in pairs], "m8[s]") / _DAY
    return _zoned(_from_array("", "dates", clocks), str(next(filter(None, zones), "")), offsets)


def _zoned(column: Column, zone: str, offsets: np.ndarray) -> Column:
    """Names the zone as its place, or failing that by the first offset, such as "+09:00"."""
    known = offsets[~np.isnan(offsets)]
    if not len(known):
        return column
    if _time_zone(zone) is None:
        hours, minutes = divmod(round(abs(known[0]) * _SECONDS / 60), 60)
        zone = f"{'-' if known[0] < 0 else '+'}{hours:02}:{minutes:02}"
    return column._replace(zone=zone, offsets=offsets)


def level_key(level: str) -> str:
    """What the spellings of one level have in common."""
    return unicodedata.normalize("NFC", " ".join(level.split()).casefold())


def value_key(level: str) -> str:
    """What a level keeps when a file turns "02134" into a number, or ``True`` into 1."""
    key = level_key(level)
    whole = re.fullmatch(r"0*(\d+)(\.0*)?", key)
    return whole[1] if whole else {"true": "1", "false": "0"}.get(key, key)


def _time_zone(name: str | None) -> datetime.tzinfo | None:
    if name is None:
        return None
    if offset := re.search(r"[+-]\d\d:\d\d$", name):
        return datetime.datetime.strptime(offset[0], "%z").tzinfo
    try:
        return zoneinfo.ZoneInfo(
            name.split("zoneinfo/")[-1].removesuffix("')").replace("tzutc()", "UTC")
        )
    except (zoneinfo.ZoneInfoNotFoundError, ValueError):
        return None


def _objects(name: str, column: Any) -> list[Any]:
    cells = np.fromiter(column.to_list(), object) if isinstance(column, nw.Series) else column
    values, missing = read_labels(name, cells)
    return np.where(missing, np.array(None), values).tolist()


def _from_array(name: str, kind: str, array: np.ndarray) -> Column:
    if kind == "dates":
        array = array - np.datetime64(0, "D")
    values = np.asarray(array if kind == "numbers" else array / _DAY, float)
    for row in np.flatnonzero(np.isinf(values))[:1]:
        raise ValueError(f"{name} has {values[row]} at row {row}; make it finite, or missing.")
    return Column(None if np.isnan(values).all() else kind, values)


def from_objects(kind: str, values: list[Any]) -> Column:
    """Makes a column of levels, in which ``None`` is a gap."""
    spellings, keys = dict[str, collections.Counter[str]](), dict[Any, str]()
    for value, count in collections.Counter(values).items():
        whole = isinstance(value, float) and value.is_integer()
        level = "" if value is None else str(int(value) if whole else value).strip()
        keys[value] = level_key(level)
        if level:
            spellings.setdefault(keys[value], collections.Counter())[level] += count
    places = {key: i for i, key in enumerate(spellings)}
    codes = {value: places.get(key, np.nan) for value, key in keys.items()}
    found = np.fromiter(map(codes.__getitem__, values), float, len(values))
    levels = tuple(own.most_common(1)[0][0] for own in spellings.values())
    return Column(kind if levels else None, found, levels)


_SEPARATORS = ";\t|,"
_UNNAMED = re.compile(r"Unnamed: \d+|_duplicated_\d+|")  # As pandas, polars and Arrow have it.


def refuse_misread(name: str, table: Any) -> None:
    """Refuses a table whose columns ran together, or whose title was taken for its header."""
    names, frame = frames.column_names(table), frames.as_frame(name, table)
    if not names or frame is None or not len(frame):
        return
    index = nw.maybe_get_index(frame)
    # pandas makes an index of the cells that have no name above them.
    spilled = index is not None and index.nlevels > 1 and not any(index.names)
    for mark in _SEPARATORS if len(names) == 1 else ():
        if mark in names[0] and (mark in str(frame.item(0, 0)) or (spilled and mark != ",")):
            raise ValueError(
                f"{name} has just one column, {shown(names[0])}; read its file with sep={mark!r}."
            )
    if all(map(_UNNAMED.fullmatch, names[1:])) and (names[1:] or spilled):
        raise ValueError(
            f"{name} has no column name but {shown(names[0])}, which may be a title; read its file "
            "with header= set to the line that has the names."
        )
