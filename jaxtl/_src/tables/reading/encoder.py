"""From raw tables to numbers."""

from __future__ import annotations

import collections
import difflib
import functools
import hashlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Info, Result, static_field
from jaxtl._src.geometry.centers import CROWD
from jaxtl._src.inputs import checks, frames
from jaxtl._src.tables.reading.columns import (
    Column,
    level_key,
    read_cell,
    read_columns,
    refuse_misread,
    value_key,
)
from jaxtl._src.tables.reading.parsing import parsed

_ID_SHARE, _ID_ROWS = 0.8, 20  # Text with that share of distinct values, in so many rows or more.
_HASH = "sha256:"
_LEVELLED = "text", "categories"
# Each cycle's length in days, and the span of dates beyond which it gets features.
_CYCLES = {"time of day": (1.0, 2), "day of week": (7.0, 14), "time of year": (365.2425, 365)}


class Levels(NamedTuple):
    """Which levels of a column get a feature each. The others share one.

    Attributes:
        always: So many of the commonest do.
        rows: Further ones need so many rows.
        most: In all.
    """

    always: int
    rows: int
    most: int


class ColumnCode(Result, tag="jaxtl/column-code"):
    """How one column becomes features.

    Attributes:
        name: The column's.
        kind: As it was read.
        levels: Those that have a feature each.
        rare: Those that share one.
        cycles: For dates, those that have a sine and a cosine.
        fill: For numbers and times, what stands in a gap.
        has_gaps: Whether a feature marks the gaps.
        zone: For dates, the time zone whose clock is used.
        num_common: How many of the levels have rows enough to be named in a file.
    """

    name: str = static_field()
    kind: str | None = static_field()
    levels: tuple[str, ...] = static_field(default=())
    rare: tuple[str, ...] = static_field(default=())
    cycles: tuple[str, ...] = static_field(default=())
    fill: float = static_field(default=0.0)
    has_gaps: bool = static_field(default=False)
    zone: str | None = static_field(default=None)
    num_common: int = static_field(default=0)

    @property
    def names(self) -> list[str]:
        """The names of the column's features."""
        waves = [
            f"{self.name}: {cycle}, {wave}" for cycle in self.cycles for wave in ("sine", "cosine")
        ]
        own = [f"{self.name} = {level}" for level in self.levels] or [self.name, *waves]
        if self.rare:
            own.append(f"{self.name} is rare")
        if self.has_gaps:
            own.append(f"{self.name} is missing")
        return own

    def places(self, column: Column) -> np.ndarray:
        """Each row's position among the levels and then the rare ones; -1 if it is not there."""
        column, (alike, same) = column.as_levels(), _places_by_key(self.levels, self.rare)
        found = [
            same.get(level_key(v), alike.get(value_key(v), alike.get(_hashed(v), -1)))
            for v in column.levels
        ]
        return column.spread(np.array(found, int), -1)

    def anonymous(self, count: int) -> ColumnCode:
        """Puts a hash in place of each level after the first ``count``."""
        every = self.levels + self.rare
        every = every[:count] + tuple(map(_hashed, every[count:]))
        return self._replace(levels=every[: len(self.levels)], rare=every[len(self.levels) :])

    def conform(self, name: str, column: Column) -> Column:
        """A table's column as this one's kind."""
        if self.kind in ("numbers", "dates"):
            column = parsed(f"Column {self.name!r} of {name}", column, self.kind)
        # A file may have turned levels into numbers.
        if not (self.levels and column.kind == "numbers" and (self.places(column) >= 0).any()):
            _common_kind(self.name, {"the first tables": self.kind, name: column.kind})
        return column.in_zone(self.zone)

    def features(self, column: Column) -> np.ndarray:
        """A row for each name."""
        missing = np.isnan(column.values)
        if self.levels:
            codes = self.places(column).clip(max=len(self.levels))
            found: Any = codes == np.arange(len(self.levels) + bool(self.rare))[:, None]
        else:
            values = np.where(missing | (self.kind is None), self.fill, column.values)
            angles = [2 * np.pi * (values / _CYCLES[cycle][0] % 1) for cycle in self.cycles]
            found = [
                values,
                *(np.where(missing, 0, f(a)) for a in angles for f in (np.sin, np.cos)),
            ]
        return np.vstack([found, missing]) if self.has_gaps else np.asarray(found)


def _hashed(level: str) -> str:
    if level.startswith(_HASH):
        return level
    return _HASH + hashlib.sha256(value_key(level).encode()).hexdigest()[:16]


@functools.lru_cache(1024)
def _places_by_key(levels: tuple[str, ...], rare: tuple[str, ...]) -> list[dict[str, int]]:
    known = [*enumerate(levels + rare)][::-1]
    return [{key(v): i for i, v in known} for key in (value_key, level_key)]


class Pair(NamedTuple):
    """One column in both domains."""

    code: ColumnCode
    source: Column
    target: Column

    @property
    def unfinished_cycles(self) -> list[str]:
        """The features of those that the source does not go round once."""
        days = self.source.values[~np.isnan(self.source.values)]
        short = [v for v in self.code.cycles if not len(days) or np.ptp(days) < _CYCLES[v][0]]
        return [name for name in self.code.names[1:] if any(f": {v}, " in name for v in short)]

    @property
    def values(self) -> tuple[np.ndarray, ...]:
        """The values in each domain, with a level as its place in the code."""
        if not self.code.levels:
            return self.source.values, self.target.values
        return tuple(np.where(np.isnan(v.values), np.nan, self.code.places(v)) for v in self[1:])


class TableEncoder(Result, tag="jaxtl/table-encoder"):
    """Turns tables like those that it was fitted on into numbers. It runs on the host.

    Attributes:
        info: Always converged: nothing is iterated.
    """

    info: Info
    _codes: tuple[ColumnCode, ...]
    _named: bool = static_field()  # Or else the columns are known by their positions.

    @property
    def names(self) -> tuple[str, ...]:
        """The features' names, such as ``"age"``, ``"sex = Male"`` and ``"age is missing"``."""
        return tuple(name for code in self._codes for name in code.names)

    @property
    def _owners(self) -> np.ndarray:
        """For each feature, the place of its column."""
        return np.repeat(np.arange(len(self._codes)), [len(code.names) for code in self._codes])

    def transform(self, table: Any) -> np.ndarray:
        """Features of shape ``(n, len(names))``, in float64 and in the columns' own units.

        Columns are matched by name, and further ones are ignored. A new level sets no feature.
        A dict or a pandas Series is one row.
        """
        return self._encode(self._read("table", table))

    def _without_rows(self) -> Self:
        """The levels that have a feature stay, since they are in its ``names``."""
        return self._replace(_codes=tuple(v.anonymous(len(v.levels)) for v in self._codes))

    def _using(self, used: np.ndarray) -> Self:
        """Forgets what it knows of the columns that no model takes."""
        pairs = zip(self._codes, used, strict=True)
        blank = {"fill": 0.0, "num_common": 0}
        return self._replace(_codes=tuple(v if own else v._replace(**blank) for v, own in pairs))

    def _read(self, name: str, table: Any) -> list[Column]:
        labels = [code.name for code in self._codes]
        if (cells := frames.as_row(table, labels if self._named else [])) is None:
            columns = matched(name, table, labels, self._named)
        else:
            _require(name, labels, cells)
            columns = [
                read_cell(f"Column {code.name!r} of {name}", cells[code.name], bool(code.levels))
                for code in self._codes
            ]
        return [code.conform(name, v) for code, v in zip(self._codes, columns, strict=True)]

    def _encode(self, columns: Sequence[Column]) -> np.ndarray:
        pairs = zip(self._codes, columns, strict=True)
        return np.vstack([code.features(column) for code, column in pairs], dtype=float).T


def fit_table_encoder(*tables: Any, max_levels: int = 512) -> TableEncoder:
    """Learns how to turn tables of numbers, text, categories, booleans and dates into features.

    - Numbers and booleans stay as they are. A gap gets the median, and a feature that marks it.
    - Text and categories get a feature for each level. Beyond the 48 commonest, those of one row
      share a feature. Case, spacing and the form of accents do not matter, and empty text is a gap.
    - Dates and durations become days. Dates also get a sine and a cosine for each of the day, the
      week and the year that they span, by the clock of the first table's time zone.
    - Text that holds numbers or ISO dates is read as those, and cells such as ``"?"`` as gaps.

    Text with two readings, such as ``"1,200"`` or ``"03/04/2024"``, is an error. So is text that
    differs in nearly every row, as an id does, and a column whose kind changes between tables.

    Args:
        *tables: pandas, polars or Arrow tables, or arrays: every domain that will be transformed.
            The first gives the columns, which are found by name in the others.
        max_levels: The most levels of one column that get a feature each.

    Returns:
        An encoder with ``transform(table)`` and ``names``.

    Example:
        >>> encoder = jaxtl.fit_table_encoder([[1.0, "Male"], [None, " male"], [5.0, "Female"]])
        >>> encoder.names
        ('x0', 'x0 is missing', 'x1 = Male', 'x1 = Female')
        >>> encoder.transform([[None, "FEMALE"]]).tolist()
        [[3.0, 1.0, 0.0, 1.0]]
    """
    if not tables:
        raise TypeError("fit_table_encoder got no table; pass one for each domain.")
    kept = Levels(always=48, rows=2, most=checks.count("max_levels", max_levels))
    read = read_tables({f"table {i}": table for i, table in enumerate(tables)})
    return fit_encoder(read, frames.column_names(tables[0]) is not None, kept)[0]


def read_tables(tables: dict[str, Any]) -> dict[str, dict[str, Column]]:
    """For tables that errors call by their keys, each one's copy of the first one's columns."""
    (first, table), *others = tables.items()
    own, named = read_columns(first, table), frames.column_names(table) is not None
    return {first: own} | {
        name: dict(zip(own, matched(name, other, list(own), named), strict=True))
        for name, other in others
    }


def fit_encoder(
    tables: dict[str, dict[str, Column]], named: bool, kept: Levels
) -> tuple[TableEncoder, list[list[Column]]]:
    """The encoder for tables that have been read, and each one's columns."""
    parts = {
        label: _alike(label, {name: columns[label] for name, columns in tables.items()})
        for label in next(iter(tables.values()))
    }
    for label, columns in parts.items():
        _refuse_ids(label, columns)
    return encoder_of(parts, named, kept)


def encoder_of(
    parts: dict[str, dict[str, Column]], named: bool, kept: Levels
) -> tuple[TableEncoder, list[list[Column]]]:
    """Fits the encoder, given each column in each table."""
    codes, columns = zip(*(_code(label, own, kept) for label, own in parts.items()), strict=True)
    encoder = TableEncoder(info=Info._exact(), _codes=codes, _named=named)
    return encoder, [*map(list, zip(*columns, strict=True))]


def matched(name: str, table: Any, labels: list[str], named: bool) -> list[Column]:
    """A table's columns in a given order: by name if both sides have names, else by position."""
    found = frames.column_names(table)
    if named and found:
        refuse_misread(name, table)
        _require(name, labels, set(found))
        return list(read_columns(name, table, labels).values())
    columns = list(read_columns(name, table).values())
    if len(columns) != len(labels):
        raise ValueError(
            f"{name} has {len(columns)} features, not {len(labels)}; pass the same columns."
        )
    return columns


def _require(name: str, labels: list[str], found: Collection[str]) -> None:
    if not (absent := [label for label in labels if label not in found]):
        return
    others = {level_key(label): label for label in found if label not in labels}
    fix = "add them, or drop them from every table"
    for near in difflib.get_close_matches(level_key(absent[0]), others, 1, cutoff=0.75):
        fix = f"if its {others[near]!r} is {absent[0]!r}, rename it"
    raise ValueError(f"{name} has no columns {absent}; {fix}.")


def _common_kind(label: str, kinds: dict[str, str | None]) -> str | None:
    known = {name: kind for name, kind in kinds.items() if kind}
    found = set(known.values())
    if "categories" in found and found <= {*_LEVELLED, "numbers"}:
        return "categories"
    if len(found) > 1:
        held = " but ".join(f"{kind} in {name}" for name, kind in known.items())
        raise ValueError(f"Column {label!r} holds {held}; convert it to one kind.")
    return found.pop() if found else None


def _alike(label: str, parts: dict[str, Column]) -> dict[str, Column]:
    """One column of each table, with its text parsed if that gives them all one kind."""
    kinds = {part.kind for part in parts.values()}
    if "categories" in kinds:
        return parts
    found = {k: parsed(f"Column {label!r} of {k}", v) for k, v in parts.items()}
    if "categories" in {part.kind for part in found.values()}:
        return {k: v._replace(kind="categories") if v.levels else v for k, v in parts.items()}
    if plain := {part.kind for part in found.values()} & {"numbers", "dates"}:
        expected = "numbers" if "numbers" in kinds else plain.pop()
        found = {k: parsed(f"Column {label!r} of {k}", v, expected) for k, v in found.items()}
    if all(part.kind != "text" for part in found.values()):
        return found
    for name, part in parts.items():
        if part.mixed:
            raise TypeError(
                f"Column {label!r} of {name} holds numbers and text; convert it to one kind, with "
                "a gap for what is unknown."
            )
    return parts


def _code(label: str, parts: dict[str, Column], kept: Levels) -> tuple[ColumnCode, list[Column]]:
    kind = _common_kind(label, {name: part.kind for name, part in parts.items()})
    zone = next((part.zone for part in parts.values() if part.zone), None)
    columns = [part.in_zone(zone) for part in parts.values()]
    gaps = kind is not None and any(np.isnan(column.values).any() for column in columns)
    code = ColumnCode(name=label, kind=kind, has_gaps=gaps, zone=zone)
    if kind in _LEVELLED:
        columns = [column.as_levels() for column in columns]
        levels, counts = _levels(columns)
        own = min(max(kept.always, sum(count >= kept.rows for count in counts)), kept.most)
        common = sum(count >= CROWD for count in counts)
        code = code._replace(levels=levels[:own], rare=levels[own:], num_common=common)
    elif kind is not None:
        values = np.concatenate([v.values[~np.isnan(v.values)] for v in columns])
        cycles = (
            name
            for name, (days, span) in _CYCLES.items()
            if kind == "dates" and np.ptp(values) > span and np.ptp(values % days) > 1e-6
        )
        code = code._replace(fill=float(np.median(values)), cycles=tuple(cycles))
    return code, columns


def _refuse_ids(label: str, parts: dict[str, Column]) -> None:
    for name, part in parts.items():
        if part.levels and _ID_ROWS <= part.counts.sum() < len(part.levels) / _ID_SHARE:
            raise ValueError(
                f"Column {label!r} of {name} has different text in nearly every row, such as "
                f"{shown(part.levels[0])}; drop it if it is an id, or else parse it."
            )


def _levels(parts: list[Column]) -> tuple[tuple[str, ...], list[int]]:
    """Commonest first, with their counts."""
    counts, spellings = collections.Counter[str](), dict[str, str]()
    for part in parts:
        for level, count in zip(part.levels, part.counts.tolist(), strict=True):
            counts[value_key(level)] += count
            spellings.setdefault(value_key(level), level)
    return tuple(spellings[key] for key, _ in counts.most_common()), [*counts.values()]
