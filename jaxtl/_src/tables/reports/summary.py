"""What was found about a model on a target, and that in plain words, as text or HTML."""

import html
import textwrap
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Result, flag_field, static_field
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.evaluation.risk import RiskEstimate
from jaxtl._src.evaluation.shift import FEWEST_ROWS
from jaxtl._src.tables.assessing.metrics import METRICS
from jaxtl._src.tables.assessing.verdict import Verdict
from jaxtl._src.tables.fitting.preparing import Prepared
from jaxtl._src.tables.fitting.problem import ENOUGH_LABELS, Scored
from jaxtl._src.tables.reading.encoder import TableEncoder
from jaxtl._src.tables.reading.inputs import Inputs
from jaxtl._src.tables.reading.outcomes import Outcome
from jaxtl._src.tables.reports.changes import ALARM, TableShift

_NAMED = 8  # Columns.
_WIDTH = 96
_UNNAMED = "a level"
_RATES = "error_rate", "precision", "recall"
TITLES = {name: name.replace("_", " ").capitalize() for name in METRICS} | {
    "squared_error": "Mean squared error",
    "absolute_error": "Mean absolute error",
    "brier": "Brier score",
    "auc": "AUC",
}
EXPECTED = "Expected on the target, with 90% intervals"
Report: TypeAlias = dict[str, list[str]]


class Assessed(Result):
    """What an assessment and an adapted fit share.

    Attributes:
        metrics: By name, each on the target, with ``value``, a 90% interval from ``low`` to
            ``high``, ``source_value`` and ``reliable``.
        shift: How the tables differ, by their own columns.
        reliable: Whether any labelled rows can stand in for the target's.
    """

    metrics: dict[str, RiskEstimate]
    shift: TableShift
    reliable: jax.Array = flag_field()
    _encoder: TableEncoder
    _bounds: np.ndarray  # On the pull of far cells.
    _outcome: Outcome
    _counts: str = static_field()
    _notes: tuple[str, ...] = static_field()
    _reading: tuple[str, ...] = static_field()
    _checks: tuple[str, ...] = static_field()
    _doubt: str = static_field()

    @property
    def risk(self) -> RiskEstimate:
        """Of the metrics, the squared error or the error rate."""
        return self.metrics["error_rate" if "error_rate" in self.metrics else "squared_error"]

    @property
    def classes(self) -> np.ndarray | None:
        """The labels, in the order of the probabilities' columns; ``None`` for regression."""
        return self._outcome.classes

    def summary(self) -> str:
        """In plain words: what shifted, how the model will do, and how far to trust that."""
        wrap = textwrap.TextWrapper(
            _WIDTH, initial_indent="  ", subsequent_indent="    ", break_long_words=False
        ).fill
        parts = self._report().items()
        return "\n".join("\n".join([head, *map(wrap, part)]) for head, part in parts if part)

    def _repr_html_(self) -> str:
        cell = 'style="text-align: left; vertical-align: top"'
        rows = (
            f"<tr><th {cell}>{head}</th><td {cell}>{'<br>'.join(map(html.escape, part))}</td></tr>"
            for head, part in self._report().items()
            if part
        )
        return f"<table>{''.join(rows)}</table>"

    def _report(self) -> Report:
        """Lines under each heading."""
        names = [name for name in METRICS if name in self.metrics]
        error = [_metric(name, self.metrics[name], self.classes) for name in names]
        if self.risk.unsupported is not None and self.risk.unsupported >= 0.005:
            error.append(f"No source row is like {float(self.risk.unsupported):.0%} of the target.")
        if not self.risk.reliable:
            error.append("These intervals cannot be relied on.")
        return {
            "Data": [self._counts, *self._reading],
            "What shifted": [*_shift(self.shift), *self._notes],
            "Candidates": [],
            EXPECTED: error,
            "Trust": [*([f"Not reliable: {self._doubt}"] if self._doubt else []), *self._checks],
        }

    def _warned(self, name: str) -> Self:
        if not self.reliable:
            warn(f"{name}'s `reliable` is False: {self._doubt}", OverlapWarning)
        return self

    def _without_rows(self) -> Self:
        """A level that few rows have is known by its hash, and the summary does not name it."""
        codes, notes = self._encoder._codes, self._notes
        changes = dict(zip(self.shift.columns, self.shift.changes, strict=True))
        for code in codes:
            for level in map(shown, (code.levels + code.rare)[code.num_common :]):
                notes = tuple(_unnamed(note, level, f"{code.name!r} has levels") for note in notes)
                if code.name in changes:
                    changes[code.name] = changes[code.name].replace(level, _UNNAMED)
        encoder = self._encoder._replace(_codes=tuple(v.anonymous(v.num_common) for v in codes))
        shift = self.shift._replace(changes=tuple(changes.values()))
        return self._replace(_encoder=encoder, _notes=notes, shift=shift)

    def _mean(self, axis: int) -> Self:
        raise TypeError(f"An {type(self).__name__} cannot be averaged; average its numbers.")


def _unnamed(note: str, level: str, opening: str) -> str:
    rest = note.removeprefix(opening)
    return note if rest == note else opening + rest.replace(level, _UNNAMED)


def findings(
    inputs: Inputs,
    prepared: Prepared,
    verdict: Verdict,
    source: Scored,
    notes: list[str],
    other_fix: str = "",
) -> dict[str, Any]:
    """The fields of :class:`Assessed`, but for the shift."""
    labelled, owners = not np.isnan(inputs.y[1]).all(), inputs.encoder._owners
    taken = (prepared.usable if labelled else prepared.plain | prepared.trends)[: len(owners)]
    doubt = f"{', and '.join(verdict.causes)}. Label {ENOUGH_LABELS} or more target rows at random"
    if min(side.size for side in inputs.sides(inputs.y)) < FEWEST_ROWS:
        notes = [f"Not tested: that takes {FEWEST_ROWS} rows or groups of each table.", *notes]
    return {
        "metrics": verdict.metrics(source, inputs.outcome.scale),
        "reliable": jax.device_put(np.bool_(not verdict.causes)),
        "_encoder": inputs.encoder._using(np.bincount(owners, taken) > 0),
        "_bounds": np.where(taken, prepared.bounds, np.array([[0], [np.inf]])),
        "_outcome": inputs.outcome,
        "_counts": inputs.counts,
        "_notes": tuple(notes),
        "_reading": tuple(inputs.notes),
        "_checks": tuple(verdict.checks),
        "_doubt": f"{doubt} ({inputs.label_name}){other_fix}." if verdict.causes else "",
    }


def shares(records: tuple[tuple[str, float, float], ...]) -> list[str]:
    """A line for each candidate, the largest first."""
    ranked = sorted(records, key=lambda record: -record[2])
    return [f"{share:4.0%}  {name} (validation loss {loss:.4g})" for name, loss, share in ranked]


def _metric(name: str, found: RiskEstimate, classes: np.ndarray | None) -> str:
    form = ".1%" if name in _RATES else ".4g" if name.endswith("error") else ".3f"
    value, low, high, source = (
        "unknown" if np.isnan(v) else format(float(v), form)
        for v in (found.value, found.low, found.high, found.source_value)
    )
    title = TITLES[name]
    if classes is not None and name in ("precision", "recall"):
        title += f" of {shown(classes.tolist()[1])}"
    return f"{title} {value} ({low} to {high}); {source} on the source."


def _shift(shift: TableShift) -> list[str]:
    p, auc = float(shift.p_value), float(shift.auc)
    if p > ALARM:
        return [f"No shift beyond chance (p = {p:.2g})."]
    lines = [f"The tables differ (p = {p:.2g}); a classifier tells them apart with AUC {auc:.2f}."]
    changed = shift._ranked()[: np.sum(np.asarray(shift.column_p_values) <= ALARM)]
    for i in changed[:_NAMED]:
        use = "" if shift._importance is None else f" (importance {shift._importance[i]:.0%})"
        lines.append(f"{shift.columns[i]!r}{use}: {shift.changes[i]}.")
    return lines + ([f"And {len(changed) - _NAMED} more columns."] if changed[_NAMED:].size else [])
