"""What ``adapt`` returns: a model in the labels' own terms, and how far to trust it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Info, static_field
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.evaluation.conformal import conformal_threshold
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.models.kernel_model import probabilities
from jaxtl._src.ratios.tuned import TunedRatio
from jaxtl._src.tables.assess import Assessment, Given, assessment
from jaxtl._src.tables.assessing import scores
from jaxtl._src.tables.assessing.outputs import PredictionShift
from jaxtl._src.tables.assessing.reference import Reference
from jaxtl._src.tables.assessing.verdict import judge
from jaxtl._src.tables.fitting.estimators import Wrapped
from jaxtl._src.tables.fitting.importance import importance
from jaxtl._src.tables.fitting.mixing import Stack, predict
from jaxtl._src.tables.fitting.noise import Noise, label_limits
from jaxtl._src.tables.fitting.preparing import Prepared, with_numbers
from jaxtl._src.tables.fitting.problem import Problem
from jaxtl._src.tables.reading.columns import Column
from jaxtl._src.tables.reading.data_rows import data_rows
from jaxtl._src.tables.reading.encoder import Pair, TableEncoder
from jaxtl._src.tables.reading.far_values import bounded
from jaxtl._src.tables.reading.inputs import Inputs
from jaxtl._src.tables.reading.parts import read_parts
from jaxtl._src.tables.reading.ranges import Ranges
from jaxtl._src.tables.reports.changes import TableShift
from jaxtl._src.tables.reports.summary import EXPECTED, Assessed, Report, findings, shares

_POOR_COVERAGE = 0.85
_OR_ALIGN = "; or if it is the same population through another instrument, pass align=True"
_ALIGNED = "only target labels can show whether aligning the source was right"
_COMPARED_ROWS = 2048


class _New(NamedTuple):
    """New rows: their features, their predictions as columns, and which are unlike any seen."""

    x: np.ndarray
    outputs: np.ndarray
    odd: np.ndarray


class AdaptedFit(Assessed, tag="jaxtl/adapted-fit"):
    """A model for the target, from :func:`adapt`. It takes tables like those it was fitted on.

    It has the ``metrics``, ``shift``, ``prediction_shift`` and ``reliable`` of an assessment.

    Attributes:
        info: Converged if the ratio and every candidate did.
    """

    info: Info
    _models: tuple[Any, ...]
    _factors: np.ndarray
    _calibration: jax.Array | None
    _ratio: TunedRatio | None
    _compared: np.ndarray  # Which features the ratio may use.
    _tested: np.ndarray | None  # The places of those that it takes; all, if this is None.
    _scores: np.ndarray  # Of held-out rows, for conformal prediction.
    _score_weights: np.ndarray
    _score_classes: np.ndarray | None
    _noise: Noise | None
    _limits: np.ndarray | None  # As from label_limits.
    _ranges: Ranges | None
    _numbered: tuple[int, ...] = static_field()
    _uncalibrated: float = static_field()  # The share of the plain scores in the probabilities.
    _power: float = static_field()  # Of the ratio, in those weights.
    _marks_target: bool = static_field()  # Whether the models take one more column, of ones.
    _records: tuple[tuple[str, float, float], ...] = static_field()
    _reference: Reference | None

    @classmethod
    def _of(
        cls,
        inputs: Inputs,
        pairs: list[Pair],
        prepared: Prepared,
        problem: Problem,
        stacks: tuple[Stack, Stack],
        shift: TableShift,
        notes: list[str],
    ) -> Self:
        """Judges the final mixture, and puts what was found into the labels' own units."""
        (source, stack), outcome, y, ratio = (
            stacks,
            inputs.outcome,
            problem.rows.y,
            problem.shift.model,
        )
        marks, aligned = bool(problem.labels.any()), pairs is not inputs.pairs
        held_out, noise = scores.held_out(problem, source, stack)
        before = np.zeros((len(prepared.target), 0))
        if marks:
            before = predict(source.models, source.factors, _marked(prepared.target, True))
        verdict = judge(problem, prepared, held_out.predicted, before, float(shift.auc))
        if aligned and not verdict.num_labels:
            verdict = verdict.doubted(_ALIGNED)
        kept, weights = scores.calibration_set(problem, verdict)
        order = np.argsort(held_out.scores[kept])  # So that their places tell of no row.
        kept, weights = kept[order], weights[order]
        used = importance(
            lambda x: predict(stack.models, stack.factors, _marked(x, marks)),
            prepared.source,
            prepared.target,
            np.append(inputs.encoder._owners, np.array(prepared.numbered, int)),
            checks.host_rng(problem.rows.key),
        )
        notes = [f"{finding}{use}." for finding, use in prepared.notes] + notes
        scored, fix = problem.scored(held_out.predicted), "" if aligned or marks else _OR_ALIGN
        by_labels = bool(verdict.num_labels and not verdict.causes)
        converged = stack.converged and (ratio is None or bool(ratio.info.converged))
        regression, labelled = outcome.classes is None, problem.weights + problem.labels > 0
        fit = cls(
            prediction_shift=None,
            **findings(inputs, prepared, verdict, scored, notes, fix),
            shift=shift._replace(_importance=used),
            info=inputs.encoder.info._and(np.bool_(converged)),
            _models=tuple(stack.models),
            _factors=stack.factors,
            _calibration=held_out.calibration,
            _ratio=ratio,
            _compared=prepared.compared,
            _tested=prepared.weighed,
            _scores=held_out.scores[kept],
            _score_weights=weights,
            _score_classes=None if regression else y[kept].argmax(axis=1),
            _noise=noise,
            _limits=label_limits(outcome.values(y[labelled, 0])) if regression else None,
            _ranges=prepared.ranges,
            _numbered=prepared.numbered,
            _uncalibrated=held_out.uncalibrated,
            _power=float(verdict.power),
            _marks_target=marks,
            _records=outcome.in_units(stack.records),
            _reference=Reference.of(
                inputs, pairs, problem, held_out.predicted, by_labels, prepared
            ),
        )
        sides = (
            v.sample(_COMPARED_ROWS, np.random.default_rng(0))
            for v in inputs.sides((prepared.source, prepared.target))
        )
        outputs = (v._replace(x=fit._columns_at(_marked(v.x, marks))) for v in sides)
        return fit._replace(prediction_shift=PredictionShift.of(*outputs, outcome))  # type: ignore[arg-type, call-arg]

    @property
    def importance(self) -> dict[str, float]:
        """Each column's share of the model's use of them, the largest first.

        That is the mean squared change in the target's predictions, when the column is taken from
        another row. It says what the model does, not what causes the label.
        """
        if self.shift._importance is None:
            raise AttributeError("importance needs a fit from after format 5; call adapt again.")
        pairs = zip(self.shift.columns, self.shift._importance.tolist(), strict=True)
        return dict(sorted(pairs, key=lambda pair: -pair[1]))

    @same_row_order
    def check(self, x: Any, y: Any = None, *, by: Any = None) -> Assessment:
        """Assesses this model on rows that came later, as :func:`assess` would.

        The shift is from the fit's own target, and a date that moves on is no part of it.

        Args:
            x: A table with the fit's columns.
            y: A label for each row, missing where it is unknown.
            by: A column's name, or a label for each row, as in :func:`assess`.
        """
        if (kept := self._reference) is None:
            raise ValueError(
                "check needs a sample of the fit's rows, which its file did not hold; call adapt "
                "again, and save the fit with keep_rows=True."
            )
        encoder, columns = self._encoder, self._encoder._read("x", x)
        rows = data_rows("x", columns)
        columns = [column.at(rows) for column in columns]
        inputs, earlier = kept.inputs(encoder, self._outcome, columns, y, rows)
        before, new = (self._features(v) for v in (earlier.columns(0), columns))
        faults, outputs = self._oddities(columns)[1], (kept.predicted, self._columns_at(new))
        given = Given(
            inputs, outputs, kept.time, checks.key(None), faults, earlier, self._columns_at(before)
        )
        found = assessment(given, read_parts(by, "x", x, rows))
        if found.reliable:  # Labels measure the error all the same.
            _warn_of(faults)
        shift = found.shift._replace(_importance=self.shift._importance)
        notes = (*found._notes, *_new_levels(encoder, columns))
        return found._replace(shift=shift, _notes=notes)._warned("check")

    @property
    def candidates(self) -> list[dict[str, Any]]:
        """Each one's ``name``, ``validation_loss`` (squared error or Brier score) and ``share``."""
        keys = "name", "validation_loss", "share"
        return [dict(zip(keys, record, strict=True)) for record in self._records]

    def predict(self, x: Any) -> np.ndarray:
        """A label for each row of a table."""
        if self.classes is not None:
            return self.classes[self._outcome.decisions(self.predict_proba(x))]
        return self._values(self._read(x))

    @property
    def predict_proba(self) -> Callable[[Any], np.ndarray]:
        """``predict_proba(x)`` gives calibrated probabilities, shape ``(n, C)``, for classes."""
        if self.classes is None:
            raise AttributeError("A regression has no predict_proba; pass classify=True to adapt.")
        return lambda x: self._read(x).outputs

    def predict_interval(self, x: Any, *, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """For a regression, bounds that hold the label with that probability on the target.

        They are weighted conformal, and infinite where too few source rows are like the new one.
        They follow the size of the errors, keep to the labels' range, and widen at odd rows.
        """
        if self.classes is not None:
            raise TypeError("A classifier has no intervals; call predict_set.")
        new = self._read(x)
        middle, threshold = self._values(new), self._threshold(new, coverage)
        if self._noise is not None:
            threshold *= self._noise.at(new.x, new.outputs[:, 0])
        threshold = self._outcome.scale * (threshold + new.odd * (2 + np.abs(new.outputs[:, 0])))
        if self._limits is None:
            return middle - threshold, middle + threshold
        _, low, high = self._limits
        return (
            np.maximum(
                middle - threshold,
                np.where(middle >= low - threshold, np.minimum(low, middle), -np.inf),
            ),
            np.minimum(
                middle + threshold,
                np.where(middle <= high + threshold, np.maximum(high, middle), np.inf),
            ),
        )

    def predict_set(self, x: Any, *, coverage: float = 0.9, by_class: bool = False) -> np.ndarray:
        """For classes, booleans of shape ``(n, C)`` that hold the label with that probability.

        The sets are weighted conformal, and always hold the likeliest class. That probability is
        over all rows, so a rare class may be left out far more often, unless it is ``by_class``.
        """
        if self.classes is None:
            raise TypeError("A regression has no sets; call predict_interval.")
        if checks.flag("by_class", by_class) and self._score_classes is None:
            raise ValueError("by_class needs a fit from after format 4; call adapt again.")
        new = self._read(x)
        among = [self._score_classes == c for c in range(len(self.classes))] if by_class else [True]
        threshold = np.column_stack([self._threshold(new, coverage, own) for own in among])
        p = new.outputs
        return (
            (1 - p <= threshold + epsilon())
            | (p == p.max(axis=1, keepdims=True))
            | new.odd[:, None]
        )

    def _report(self) -> Report:
        report = super()._report() | {"Candidates": shares(self._records)}
        if self.shift._importance is not None:
            chief = [f"{name!r} {v:.0%}" for name, v in self.importance.items() if v >= 0.02]
            report["Candidates"] += [f"They lean on {', '.join(chief[:6])}."] if chief else []
        report[EXPECTED] += self._poorly_covered()
        return report

    def _poorly_covered(self) -> list[str]:
        """The class that plain sets leave out most often, if that is far more than one in ten."""
        if self._score_classes is None or self.classes is None:
            return []
        order, weights, ids = np.argsort(self._scores), self._score_weights, self._score_classes
        threshold = self._scores[order][np.cumsum(weights[order]).searchsorted(0.9 * weights.sum())]
        totals = np.bincount(ids, weights)
        held = np.bincount(ids, weights * (self._scores <= max(threshold, 1 / 2)))
        held = np.divide(held, totals, out=np.ones(len(held)), where=totals > 0)
        line = (
            f"90% sets hold class {shown(self.classes.tolist()[held.argmin()])} in about "
            f"{held.min():.0%} of its rows; predict_set(by_class=True) holds each class in 90%."
        )
        return [line] if held.min() < _POOR_COVERAGE else []

    def _read(self, x: Any) -> _New:
        columns = self._encoder._read("x", x)
        features, (odd, faults) = self._features(columns), self._oddities(columns)
        _warn_of(faults)
        return _New(features, self._columns_at(features), odd)

    def _features(self, columns: list[Column]) -> np.ndarray:
        features = bounded(self._encoder._encode(columns), self._bounds)
        return _marked(
            with_numbers(features, self._encoder, columns, self._numbered), self._marks_target
        )

    def _oddities(self, columns: list[Column]) -> tuple[np.ndarray, list[str]]:
        if self._ranges is None:
            return np.zeros(len(columns[0].values), bool), []
        return self._ranges.check(self._encoder._codes, columns)

    def _columns_at(self, features: np.ndarray) -> np.ndarray:
        """Predicts standardised values, or calibrated probabilities."""
        outputs, outcome = predict(self._models, self._factors, features), self._outcome
        if self._calibration is None:
            return (
                outputs
                if self._limits is None
                else outputs.clip((self._limits[0] - outcome.mean) / outcome.scale)
            )
        padded = probabilities(self._calibration, Padding.of(len(outputs))(checks.narrow(outputs)))
        return scores.hedged(np.asarray(padded), outputs, self._uncalibrated)

    def _values(self, new: _New) -> np.ndarray:
        values = self._outcome.values(new.outputs[:, 0])
        return values if self._limits is None else np.maximum(values, self._limits[0])

    def _threshold(self, new: _New, coverage: float, among: Any = True) -> np.ndarray:
        own, weights = np.ones(len(new.x)), self._score_weights * among
        if not weights.any():
            return own * np.inf
        if self._ratio is not None and self._power:
            x = new.x[:, : len(self._compared)] * self._compared
            ratio = self._ratio.ratio(x if self._tested is None else x[:, self._tested])
            own = np.asarray(ratio, float) ** self._power
        found = conformal_threshold(
            self._scores, coverage=coverage, weights=weights, new_weights=own
        )
        return np.array(found, float)

    def _without_rows(self) -> Self:
        return super()._without_rows()._replace(_reference=None)

    def _unsavable(self) -> str | None:
        parts = jax.tree.leaves(self._models, lambda node: isinstance(node, Wrapped))
        if not any(isinstance(part, Wrapped) for part in parts):
            return None
        return (
            "holds scikit-learn estimators, which need pickle; fit without estimators to share it, "
            "since a pickle holds a sample of the rows too"
        )


def _warn_of(faults: list[str]) -> None:
    if faults:
        warn(f"x is unlike the rows that were fitted: {'; '.join(faults)}.", OverlapWarning)


def _new_levels(encoder: TableEncoder, columns: list[Column]) -> Iterator[str]:
    for code, column in zip(encoder._codes, columns, strict=True):
        new = (code.places(column) < 0) & ~np.isnan(column.values) if code.levels else False
        if np.any(new):
            yield f"{code.name!r} has new levels in {np.mean(new):.1%} of the rows."


def _marked(x: np.ndarray, marks: bool) -> np.ndarray:
    """With the column that tells models of both domains that these rows are the target's."""
    return np.hstack([x, np.ones((len(x), 1))]) if marks else x
