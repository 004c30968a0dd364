"""From raw tables to numbers."""

from __future__ import annotations

import collections
from typing import Any

import jax
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Info, Result, static_field
from jaxtl._src.inputs import frames
from jaxtl._src.tables.columns import Column, level_key, read_columns

_MOST_LEVELS = 48  # The rarer ones of a column share a feature.
_ID_SHARE, _ID_ROWS = 0.8, 20  # Text with that share of distinct values, in so many rows or more.
_LEVELLED = "text", "categories"
# Each cycle's length in days, and the span of dates beyond which it gets features.
_CYCLES = {"time of day": (1.0, 2), "day of week": (7.0, 14), "time of year": (365.2425, 365)}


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
    """

    name: str = static_field()
    kind: str | None = static_field()
    levels: tuple[str, ...] = static_field(default=())
    rare: tuple[str, ...] = static_field(default=())
    cycles: tuple[str, ...] = static_field(default=())
    fill: float = static_field(default=0.0)
    has_gaps: bool = static_field(default=False)

    @property
    def names(self) -> list[str]:
        """Of its features."""
        waves = [
            f"{self.name}: {cycle}, {wave}" for cycle in self.cycles for wave in ("sine", "cosine")
        ]
        own = [f"{self.name} = {level}" for level in self.levels] or [self.name, *waves]
        if self.rare:
            own.append(f"{self.name} is rare")
        if self.has_gaps:
            own.append(f"{self.name} is missing")
        return own

    def features(self, column: Column) -> list[np.ndarray]:
        """One array for each name."""
        missing = np.isnan(column.values)
        if self.levels:
            places = dict.fromkeys(map(level_key, self.rare), len(self.levels))
            places |= {level_key(level): i for i, level in enumerate(self.levels)}
            column = column.as_levels()
            known = np.array([*(places.get(level_key(v), -1) for v in column.levels), -1])
            codes = known[np.where(missing, -1, column.values).astype(int)]
            found = [codes == i for i in range(len(self.levels) + bool(self.rare))]
        else:
            values = np.where(missing | (self.kind is None), self.fill, column.values)
            angles = [2 * np.pi * (values / _CYCLES[cycle][0] % 1) for cycle in self.cycles]
            found = [
                values,
                *(np.where(missing, 0, f(a)) for a in angles for f in (np.sin, np.cos)),
            ]
        return found + [missing] * self.has_gaps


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

    def transform(self, table: Any) -> np.ndarray:
        """Features of shape ``(n, len(names))``, in float64 and in the columns' own units.

        Columns are matched by name, and further ones are ignored. A new level sets no feature.
        """
        return self._encode(self._read("table", table))

    def _read(self, name: str, table: Any) -> list[Column]:
        columns = matched(name, table, [code.name for code in self._codes], self._named)
        for code, column in zip(self._codes, columns, strict=True):
            _common_kind(code.name, {"the first tables": code.kind, name: column.kind})
        return columns

    def _encode(self, columns: list[Column]) -> np.ndarray:
        encoded = np.empty((len(columns[0].values), len(self.names)), order="F")
        features = (
            f
            for code, column in zip(self._codes, columns, strict=True)
            for f in code.features(column)
        )
        for i, feature in enumerate(features):
            encoded[:, i] = feature
        return encoded


def fit_table_encoder(*tables: Any) -> TableEncoder:
    """Learns how to turn tables of numbers, text, categories, booleans and dates into features.

    - Numbers and booleans stay as they are. A gap gets the median, and a feature that marks it.
    - Text and categories get a feature for each of their 48 commonest levels, and one for the rest.
      Case and spacing do not matter, and empty text is a gap.
    - Dates and durations become days. Dates also get a sine and a cosine for each of the day, the
      week and the year that they span.

    Text that differs in nearly every row, as an id or an unparsed date does, is an error. So is a
    column that is of one kind in one table and of another in the next.

    Args:
        *tables: pandas, polars or Arrow tables, or arrays: every domain that will be transformed.
            The first gives the columns, which are found by name in the others.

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
    return fit_encoder({f"table {i}": table for i, table in enumerate(tables)})[0]


def fit_encoder(tables: dict[str, Any]) -> tuple[TableEncoder, list[list[Column]]]:
    """The encoder for tables that errors call by their keys, and each one's columns."""
    (first, table), *others = tables.items()
    own, named = read_columns(first, table), frames.column_names(table) is not None
    read = [list(own.values()), *(matched(name, other, list(own), named) for name, other in others)]
    codes = (
        _code(label, dict(zip(tables, parts, strict=True)))
        for label, *parts in zip(own, *read, strict=True)
    )
    ok, steps, residual = jax.device_put((np.True_, np.int32(1), np.float32(0)))
    info = Info(converged=ok, num_steps=steps, residual=residual)
    return TableEncoder(info=info, _codes=tuple(codes), _named=named), read


def matched(name: str, table: Any, labels: list[str], named: bool) -> list[Column]:
    """A table's columns in a given order: by name if both sides have names, else by position."""
    found = frames.column_names(table)
    if named and found:
        if absent := [label for label in labels if label not in found]:
            raise ValueError(
                f"{name} has no columns {absent}; add them, or drop them from every table."
            )
        return list(read_columns(name, table, labels).values())
    columns = list(read_columns(name, table).values())
    if len(columns) != len(labels):
        raise ValueError(
            f"{name} has {len(columns)} features, not {len(labels)}; pass the same columns."
        )
    return columns


def _common_kind(label: str, kinds: dict[str, str | None]) -> str | None:
    known = {name: kind for name, kind in kinds.items() if kind}
    found = set(known.values())
    if "categories" in found and found <= {*_LEVELLED, "numbers"}:
        return "categories"
    if len(found) > 1:
        held = " but ".join(f"{kind} in {name}" for name, kind in known.items())
        raise ValueError(f"Column {label!r} holds {held}; convert it to one kind.")
    return found.pop() if found else None


def _code(label: str, parts: dict[str, Column]) -> ColumnCode:
    kind = _common_kind(label, {name: part.kind for name, part in parts.items()})
    gaps = kind is not None and any(np.isnan(part.values).any() for part in parts.values())
    code = ColumnCode(name=label, kind=kind, has_gaps=gaps)
    if kind in _LEVELLED:
        levels = _levels(label, {name: part.as_levels() for name, part in parts.items()})
        return code._replace(levels=levels[:_MOST_LEVELS], rare=levels[_MOST_LEVELS:])
    if kind is None:
        return code
    values = np.concatenate([part.values[~np.isnan(part.values)] for part in parts.values()])
    cycles = (
        name
        for name, (days, span) in _CYCLES.items()
        if kind == "dates" and np.ptp(values) > span and np.ptp(values % days) > 1e-6
    )
    return code._replace(fill=float(np.median(values)), cycles=tuple(cycles))


def _levels(label: str, parts: dict[str, Column]) -> tuple[str, ...]:
    """Commonest first."""
    counts, spellings = collections.Counter[str](), dict[str, str]()
    for name, part in parts.items():
        present = part.values[~np.isnan(part.values)].astype(int)
        if len(present) >= _ID_ROWS and len(part.levels) > _ID_SHARE * len(present):
            raise ValueError(
                f"Column {label!r} of {name} has different text in nearly every row, such as "
                f"{shown(part.levels[0])}; drop it if it is an id, or else parse it."
            )
        for level, count in zip(part.levels, np.bincount(present).tolist(), strict=True):
            counts[level_key(level)] += count
            spellings.setdefault(level_key(level), level)
    return tuple(spellings[key] for key, _ in counts.most_common())
