"""What was found about a model on a target, and that in plain words, as text or HTML."""

import html
import math
import textwrap
from statistics import NormalDist
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Result, flag_field, static_field
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.evaluation.risk import RiskEstimate
from jaxtl._src.evaluation.shift import FEWEST_ROWS
from jaxtl._src.tables.assessing.metrics import METRICS
from jaxtl._src.tables.assessing.outputs import PredictionShift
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
HIGHER_IS_BETTER = "auc", "precision", "recall", "average_precision"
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
        prediction_shift: How the model's own outputs moved. It is ``None`` in a result that was
            saved before format 7.
        parts: With ``by``, the assessment of each part under its label.
        reliable: Whether the labelled rows can stand in for the target's, so that ``risk`` holds.
    """

    metrics: dict[str, RiskEstimate]
    shift: TableShift
    prediction_shift: PredictionShift | None
    parts: dict[Any, "Assessed"]
    reliable: jax.Array = flag_field()
    _encoder: TableEncoder
    _bounds: np.ndarray  # On the pull of far cells.
    _outcome: Outcome
    _counts: str = static_field()
    _num_source: float = static_field()  # Independent rows.
    _notes: tuple[str, ...] = static_field()
    _reading: tuple[str, ...] = static_field()
    _checks: tuple[str, ...] = static_field()
    _doubt: str = static_field()

    @property
    def risk(self) -> RiskEstimate:
        """The chief metric: the squared error or the error rate."""
        return self.metrics["error_rate" if "error_rate" in self.metrics else "squared_error"]

    @property
    def classes(self) -> np.ndarray | None:
        """The labels, in the order of the probabilities' columns; ``None`` for regression."""
        return self._outcome.classes

    def summary(self) -> str:
        """In plain words: the verdict, and then what shifted, the metrics and what they rest on."""
        wrap = textwrap.TextWrapper(
            _WIDTH, initial_indent="  ", subsequent_indent="    ", break_long_words=False
        ).fill
        parts = self._report().items()
        details = ("\n".join([head, *map(wrap, part)]) for head, part in parts if part)
        return textwrap.fill(self._verdict(), _WIDTH) + "\n\n" + "\n".join(details)

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each part and metric, for ``pandas.DataFrame``.

        Without ``by``, the part is ``None``. The keys are ``part``, ``metric``, ``value``, ``low``,
        ``high``, ``source_value``, ``num_labels``, ``reliable`` and ``worse``. The last says that
        the part does worse than the source beyond chance: for each metric, chance marks any of the
        parts once in twenty times.
        """
        parts = self.parts or {None: self}
        bound = NormalDist().inv_cdf(1 - ALARM / len(parts)) / NormalDist().inv_cdf(1 - ALARM)

        def record(name: str, found: RiskEstimate) -> dict[str, Any]:
            numbers = {
                key: float(getattr(found, key)) for key in ("value", "low", "high", "source_value")
            }
            value, low, high, source = numbers.values()
            gap, margin = (
                (source - value, high - value)
                if name in HIGHER_IS_BETTER
                else (value - source, value - low)
            )
            margin *= math.sqrt(
                1 + float(found.effective_sample_size) / self._num_source
            )  # The source errs too.
            return {
                "metric": name,
                **numbers,
                "num_labels": found._num_labels,
                "reliable": bool(found.reliable),
                "worse": gap > bound * margin + 1e-9,
            }

        return [
            {"part": label} | record(name, part.metrics[name])
            for label, part in parts.items()
            for name in METRICS
            if name in part.metrics
        ]

    def _verdict(self) -> str:
        """How good the model is on the target, whether to trust that, and what to do next."""
        risk, cause = self.risk, self._doubt.partition(". Label ")[0]
        first = f"On the target, the {TITLES[risk._metric].lower()} is {_figures(risk)}."
        # So many labels measure the risk to within a quarter of itself.
        variation = 2 if self.classes is None else 1 / np.clip(float(risk.value), 0.04, 0.5) - 1
        step = f"label about {round(43 * variation + 5, -1):.0f} target rows at random to settle it"
        if not risk._num_labels:
            trust = (
                f"That is not reliable, since {cause}."
                if cause
                else "The source's rows stand in well for the target's."
            )
            return f"{first} {trust} The interval assumes that y given x is unchanged, so {step}."
        if cause:
            return f"{first} That is not reliable, since {cause}. Next, {step}."
        worse = [v["part"] for v in self.to_records() if v["worse"] and v["metric"] == risk._metric]
        where = f" in {', '.join(map(str, worse))}" if self.parts else ""
        step = (
            f"It is worse than on the source{where}, so see what shifted, and consider a refit"
            if worse
            else "It is no worse than on the source beyond chance, so check again on later rows"
        )
        basis = f"it rests on {risk._num_labels:,} labelled target rows"
        return f"{first} That is reliable, since {basis}. {step}."

    def _repr_html_(self) -> str:
        cell = 'style="text-align: left; vertical-align: top"'
        rows = (
            f"<tr><th {cell}>{head}</th><td {cell}>{'<br>'.join(map(html.escape, part))}</td></tr>"
            for head, part in self._report().items()
            if part
        )
        return f"<p>{html.escape(self._verdict())}</p><table>{''.join(rows)}</table>"

    def _report(self) -> Report:
        """Lines under each heading."""
        names = [name for name in METRICS if name in self.metrics]
        error, outcome = list[str](), self._outcome
        if self.classes is not None and outcome.positive is not None:
            positive = shown(self.classes.tolist()[outcome.positive])
            rule = (
                "where it is the likeliest"
                if len(self.classes) > 2 and outcome.threshold == 0.5
                else f"at a threshold of {outcome.threshold:g}"
            )
            error.append(f"The positive class is {positive}, which is predicted {rule}.")
        for name in names:
            whose = f" of {positive}" if name in HIGHER_IS_BETTER[1:] else ""
            error.append(f"{TITLES[name]}{whose} {_figures(self.metrics[name])}.")
        moved = []
        if outputs := self.prediction_shift:
            means = (np.round(v, 3).tolist() for v in (outputs.source_mean, outputs.target_mean))
            moved.append(
                "The mean prediction went from {} to {} (p = {:.2g}).".format(
                    *means, outputs.p_value
                )
            )
        parts = [
            f"{label}: {_figures(part.risk)}." + f" Not reliable: {part._doubt}" * bool(part._doubt)
            for label, part in self.parts.items()
        ]
        if self.risk.unsupported is not None and self.risk.unsupported >= 0.005:
            error.append(f"No source row is like {float(self.risk.unsupported):.0%} of the target.")

        return {
            "Data": [self._counts, *self._reading],
            "What shifted": [*_shift(self.shift), *moved, *self._notes],
            "Candidates": [],
            EXPECTED: error,
            "By part": parts,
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
    """The fields of :class:`Assessed`, but for the two shifts."""
    labelled, owners = not np.isnan(inputs.y[1]).all(), inputs.encoder._owners
    taken = (prepared.usable if labelled else prepared.plain | prepared.trends)[: len(owners)]
    risk = next(iter(verdict.estimates.values()))
    if not (risk.reliable or verdict.causes):
        verdict = verdict.doubted(
            f"it rests on about {risk.effective_sample_size:.0f} effective rows, which are too few"
        )
    doubt = f"{', and '.join(verdict.causes)}. Label {ENOUGH_LABELS} or more target rows at random"
    if min(side.size for side in inputs.sides(inputs.y)) < FEWEST_ROWS:
        notes = [f"Not tested: that takes {FEWEST_ROWS} rows or groups of each table.", *notes]
    return {
        "metrics": verdict.metrics(source, inputs.outcome.scale),
        "reliable": jax.device_put(np.bool_(not verdict.causes)),
        "_encoder": inputs.encoder._using(np.bincount(owners, taken) > 0),
        "_bounds": np.where(taken, prepared.bounds, np.array([[0], [np.inf]])),
        "_outcome": inputs.outcome,
        "parts": {},
        "_counts": inputs.counts,
        "_num_source": float(inputs.sides(inputs.y)[0].size),
        "_notes": tuple(notes),
        "_reading": tuple(inputs.notes),
        "_checks": tuple(verdict.checks),
        "_doubt": f"{doubt} ({inputs.label_name}){other_fix}." if verdict.causes else "",
    }


def shares(records: tuple[tuple[str, float, float], ...]) -> list[str]:
    """A line for each candidate, the largest first."""
    ranked = sorted(records, key=lambda record: -record[2])
    return [f"{share:4.0%}  {name} (validation loss {loss:.4g})" for name, loss, share in ranked]


def _figures(found: RiskEstimate) -> str:
    name = found._metric
    form = ".1%" if name in _RATES else ".4g" if name.endswith("error") else ".3f"
    value, low, high, source = (
        "unknown" if np.isnan(v) else format(float(v), form)
        for v in (found.value, found.low, found.high, found.source_value)
    )
    return f"{value} ({low} to {high}), against {source} on the source"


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
