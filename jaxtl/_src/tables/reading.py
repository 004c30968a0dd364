"""Checks everything that ``adapt`` is given, and leaves out the source rows with no label."""

from typing import Any, NamedTuple

import numpy as np

from jaxtl._src.inputs import checks, frames, limits
from jaxtl._src.inputs.groups import num_groups, read_groups
from jaxtl._src.inputs.labels import encode
from jaxtl._src.tables.columns import Column
from jaxtl._src.tables.outcomes import Outcome, read_outcome, refuse_leak
from jaxtl._src.tables.table_encoder import TableEncoder, fit_encoder

_NAMES = ("source_weights", "groups"), ("target_weights", "target_groups")
_MOST_COLUMNS = 5000
_MOST_SITES = 100  # Each gets a model of its own.


class Inputs(NamedTuple):
    """Checked input. Each pair is the source's and the target's.

    Attributes:
        encoder: Fitted on both tables.
        outcome: How the labels became columns.
        columns: The raw columns.
        y: The labels as columns; in the target, NaN where unknown.
        weights: Survey weights, or ``None``.
        groups: Ids, or ``None``.
        sites: The id of each source row's domain, or ``None``.
        site_names: What each id stands for.
        alone: Whether there was no target, so that the source stands in for it.
        counts: The rows, in words.
        notes: Anything else to tell.
    """

    encoder: TableEncoder
    outcome: Outcome
    columns: tuple[list[Column], list[Column]]
    y: tuple[np.ndarray, np.ndarray]
    weights: tuple[Any, Any]
    groups: tuple[Any, Any]
    sites: np.ndarray | None
    site_names: list[Any]
    alone: bool
    counts: str
    notes: list[str]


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
    encoder, columns = fit_encoder(tables)
    source, target = columns[0], columns[-1]
    n, m = len(source[0].values), len(target[0].values)
    given = {"y_source": (labels[0], n)} | (
        {} if labels[1] is None else {"y_target": (labels[1], m)}
    )
    outcome, (y, *other) = read_outcome(given, classify)
    y_target = other[0] if other else np.full((m, y.shape[1]), np.nan)
    if check_leak:
        refuse_leak(labels[0], [code.name for code in encoder._codes], source)

    labelled = ~np.isnan(y[:, 0])
    w, v = (
        None if value is None else np.asarray(checks.weights(name[0], value, count, keep), float)
        for name, value, count, keep in zip(_NAMES, weights, (n, m), (labelled, None), strict=True)
    )
    keep = labelled if w is None else w > 0
    if w is not None or v is not None:
        given_target = ~np.isnan(y_target[:, 0])
        used = np.append(keep[labelled], (given_target if v is None else v > 0)[given_target])
        outcome, (y, *other) = read_outcome(given, classify, used)
        y_target = other[0] if other else y_target
    ids = read_groups("groups", groups[0], n, keep), read_groups("target_groups", groups[1], m)
    if (count := num_groups(np.arange(n) if ids[0] is None else ids[0], keep)) == 1:
        raise ValueError(f"x_source has {count} sample or group with a label; pass at least two.")
    site_ids, site_names = None, np.array([])
    if sites is not None:
        site_ids, site_names = encode("source_domains", sites, keep, "give every row a domain", n)
        fix = "merge the small ones, or pass them as groups"
        limits.at_most("source_domains", len(site_names), "sites", _MOST_SITES, fix)

    def kept(values: Any) -> Any:
        return values if values is None or keep.all() else values[keep]

    source = [column._replace(values=kept(column.values)) for column in source]
    left_out, known = n - int(labelled.sum()), int(np.sum(~np.isnan(y_target[:, 0])))
    counts = f"{int(labelled.sum()):,} labelled source rows"
    if left_out:
        counts += f" ({left_out:,} with no label were left out)"
    if len(tables) > 1:
        counts += f", {m:,} target rows"
    if known:
        counts += f" ({known:,} labelled)"
    extra = [name for name in names[-1] if name not in names[0]] if names[0] else []
    return Inputs(
        encoder=encoder,
        outcome=outcome,
        columns=(source, target),
        y=(kept(y), y_target),
        weights=(kept(w), v),
        groups=(kept(ids[0]), ids[1]),
        sites=kept(site_ids),
        site_names=site_names.tolist(),
        alone=len(tables) == 1,
        counts=f"{counts}, {len(source):,} columns.",
        notes=[f"Only the target has columns {extra}, which are not used."] if extra else [],
    )
