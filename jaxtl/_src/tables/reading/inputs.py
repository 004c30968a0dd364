"""Checks what ``adapt`` or ``assess`` is given, and leaves out the rows that are of no use."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.inputs import checks, frames, limits
from jaxtl._src.inputs.groups import num_groups, read_groups
from jaxtl._src.inputs.labels import encode
from jaxtl._src.tables.reading.columns import Column
from jaxtl._src.tables.reading.data_rows import data_rows, left_out
from jaxtl._src.tables.reading.encoder import Levels, Pair, TableEncoder, fit_encoder, read_tables
from jaxtl._src.tables.reading.outcomes import Outcome, read_outcome, refuse_leak

_NAMES = ("source_weights", "groups"), ("target_weights", "target_groups")
_MOST_COLUMNS = 5000
LEVELS = Levels(always=8, rows=15, most=32)  # The rest get effects of their own, after the fit.
_LISTED = 12
_MOST_SITES = 100  # Each gets a model of its own.


class Side(NamedTuple):
    """One domain's features, with any survey weights and groups."""

    x: np.ndarray
    weights: np.ndarray | None
    groups: np.ndarray | None

    def sample(self, size: int, rng: np.random.Generator) -> Self:
        """Draws at most ``size`` rows, and keeps their order."""
        used = np.arange(len(self.x)) if self.weights is None else np.flatnonzero(self.weights)
        return self.at(np.sort(rng.permutation(used)[:size]))

    def at(self, rows: np.ndarray) -> Self:
        """Selects some rows."""
        weights, groups = (v if v is None else v[rows] for v in (self.weights, self.groups))
        return type(self)(self.x[rows], weights, groups)

    @property
    def size(self) -> int:
        """The number of groups, or of rows if there are no groups."""
        return len(self.x if self.groups is None else np.unique(self.groups))


class Inputs(NamedTuple):
    """Checked input. Each pair is the source's and the target's.

    Attributes:
        encoder: Fitted on both tables.
        outcome: How the labels became columns.
        pairs: The raw columns.
        y: The labels as columns; in the target, NaN where unknown.
        weights: Survey weights, or ``None``.
        groups: Ids, or ``None``.
        kept: Which of each table's rows those are.
        counts: The rows and the task, in words.
        notes: How the columns were read.
        label_name: What the caller calls the target's labels.
        sites: The id of each source row's domain, or ``None``.
        site_names: What each id stands for.
        ids: The names of the columns that are already known to number the rows.
        alone: Whether there was no target, so that the source stands in for it.
    """

    encoder: TableEncoder
    outcome: Outcome
    pairs: list[Pair]
    y: tuple[np.ndarray, np.ndarray]
    weights: tuple[Any, Any]
    groups: tuple[Any, Any]
    kept: tuple[np.ndarray, np.ndarray]
    counts: str
    notes: list[str]
    label_name: str = "y_target"
    sites: np.ndarray | None = None
    site_names: Sequence[Any] = ()
    ids: tuple[str, ...] = ()
    alone: bool = False

    def columns(self, side: int) -> list[Column]:
        """The source's for 0, and the target's for 1."""
        return [pair.target if side else pair.source for pair in self.pairs]

    def sides(self, tables: tuple[np.ndarray, ...]) -> tuple[Side, Side]:
        """Encoded tables of both domains, with their weights and groups; alone, one twice."""
        source, target = map(Side, tables, self.weights, self.groups)
        return source, source if self.alone else target

    def part(self, rows: np.ndarray) -> "Inputs":
        """Keeps only the given rows of the target."""
        y: Any
        y, weights, groups = (
            (a, b if b is None else b[rows]) for a, b in (self.y, self.weights, self.groups)
        )
        pairs = [pair._replace(target=pair.target.at(rows)) for pair in self.pairs]
        known = np.sum(~np.isnan(y[1][:, 0]))
        counts = f"This part has {rows.sum():,} target rows, with {known:,} labelled."
        return self._replace(
            pairs=pairs, y=y, weights=weights, groups=groups, counts=counts, notes=[]
        )

    def check_time(self, time: Any) -> str | None:
        """Requires the name of a column of dates or numbers."""
        codes = {pair.code.name: pair for pair in self.pairs}
        if time is None:
            return None
        if (pair := codes.get(str(time))) is None:
            raise ValueError(f"time is {shown(time)}; pass the name of one of x_source's columns.")
        if pair.code.levels or any(np.isnan(v).all() for v in pair.values):
            raise ValueError(
                f"time names {time!r}, which does not hold dates or numbers in both tables; parse "
                "it first."
            )
        return str(time)


def read_inputs(
    tables: dict[str, Any],
    labels: tuple[Any, Any],
    classify: bool | None,
    weights: tuple[Any, Any] = (None, None),
    groups: tuple[Any, Any] = (None, None),
    sites: Any = None,
    check_leak: bool = True,
) -> Inputs:
    """Reads one table, or a source and a target, which errors call by their keys."""
    names = [frames.column_names(table) or () for table in tables.values()]
    if (
        check_leak
        and nw.dependencies.is_into_series(labels[0])
        and (label := getattr(labels[0], "name", None)) in names[0]
        and label not in names[-1]
    ):
        raise ValueError(
            f"Column {label!r} of x_source is y_source itself; drop it from the features."
        )
    first, table = next(iter(tables.items()))
    for width in getattr(table, "shape", ())[1:2]:
        fix = "reduce them first, or use fit_covariate_shift"
        limits.at_most(first, width, "columns", _MOST_COLUMNS, fix)
    read = read_tables(tables)
    rows = {name: data_rows(name, [*own.values()]) for name, own in read.items()}
    read = {name: {k: v.at(rows[name]) for k, v in own.items()} for name, own in read.items()}
    encoder, columns = fit_encoder(read, bool(names[0]), LEVELS)
    source, target, alone = columns[0], columns[-1], len(tables) == 1
    in_source, in_target = rows[first], [*rows.values()][-1]
    n, m = len(in_source), len(in_target)
    given = {"y_source": (labels[0], in_source)}
    given |= {} if labels[1] is None else {"y_target": (labels[1], in_target)}
    outcome, (y, *other) = read_outcome(given, classify)
    y_target = other[0] if other else np.full((m, y.shape[1]), np.nan)
    if check_leak:
        by_name = {code.name: v for code, v in zip(encoder._codes, source, strict=True)}
        refuse_leak(outcome, y[in_source], by_name)

    labelled = ~np.isnan(y[:, 0])
    present: Any = labelled, in_target
    w, v = (
        None if value is None else np.asarray(checks.weights(name[0], value, len(own), own), float)
        for name, value, own in zip(_NAMES, weights, present, strict=True)
    )
    keep = labelled if w is None else w > 0
    if w is not None or v is not None:
        given_target = ~np.isnan(y_target[:, 0])
        used = np.append(keep[labelled], (given_target if v is None else v > 0)[given_target])
        outcome, (y, *other) = read_outcome(given, classify, used)
        y_target = other[0] if other else y_target
    ids = read_groups("groups", groups[0], n, keep)
    target_ids = read_groups("target_groups", groups[1], m, in_target)
    if (count := num_groups(np.arange(n) if ids is None else ids, keep)) == 1:
        raise ValueError(f"x_source has {count} sample or group with a label; pass at least two.")
    site_ids, site_names = None, np.array([])
    if sites is not None:
        site_ids, site_names = encode("source_domains", sites, keep, "give every row a domain", n)
        fix = "merge the small ones, or pass them as groups"
        limits.at_most("source_domains", len(site_names), "sites", _MOST_SITES, fix)

    def kept(values: Any, rows: np.ndarray = keep) -> Any:
        return values if values is None or rows.all() else values[rows]

    source = [column._replace(values=kept(column.values, keep[in_source])) for column in source]
    target, in_target, v = (source, keep, w) if alone else (target, in_target, v)
    counts = f"{labelled.sum():,} labelled source rows"
    if unlabelled := np.sum(in_source & ~labelled):
        counts += f" ({unlabelled:,} with no label were left out)"
    if not alone:
        counts += f", {in_target.sum():,} target rows"
    if known := np.sum(~np.isnan(y_target[:, 0])):
        counts += f" ({known:,} labelled)"
    extra = [name for name in names[-1] if name not in names[0]] if names[0] else []
    return Inputs(
        encoder=encoder,
        outcome=outcome,
        pairs=[*map(Pair, encoder._codes, source, target)],
        y=(kept(y), kept(y_target, in_target)),
        weights=(kept(w), kept(v, in_target)),
        groups=(kept(ids), kept(target_ids, in_target)),
        kept=(keep, in_target),
        sites=kept(site_ids),
        site_names=site_names.tolist(),
        alone=alone,
        counts=f"{counts}, {len(source):,} columns. {_task(outcome, y[keep])}",
        notes=[note for name, own in rows.items() for note in left_out(name, own)]
        + _how_read(encoder, columns)
        + [f"Only the target has columns {extra}, which are not used."] * bool(extra),
    )


def _task(outcome: Outcome, y: np.ndarray) -> str:
    if outcome.classes is None:
        return "The task is regression."
    pairs = zip(outcome.classes.tolist(), y.mean(axis=0), strict=True)
    return f"The task is classification: {_listed([f'{shown(c)} ({p:.0%})' for c, p in pairs])}."


def _how_read(encoder: TableEncoder, tables: list[list[Column]]) -> list[str]:
    """A line for each kind of column, and for those with gaps or with cells that were not read."""
    lines = {kind: list[str]() for kind in ("Numbers", "Dates", "Durations", "Levels", "Empty")}
    gaps, unread = lines.setdefault("With gaps", []), lines.setdefault("Text taken as gaps", [])
    for code, *parts in zip(encoder._codes, *tables, strict=True):
        label, count = repr(code.name), len(code.levels + code.rare)
        kind = "Levels" if count else (code.kind or "empty").capitalize()
        lines[kind].append(f"{label} ({count:,})" if count else label)
        if code.has_gaps:
            gaps.append(f"{label} ({sum(np.isnan(v.values).sum() for v in parts):,})")
        if count := sum(part.unread for part in parts):
            unread.append(f"{label} ({count:,})")
    return [f"{kind}: {_listed(labels, 100)}." for kind, labels in lines.items() if labels]


def _listed(items: list[str], most: int = _LISTED) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if items[most:] else "")
