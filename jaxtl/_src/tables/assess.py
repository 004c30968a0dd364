"""How any model will do on a target, from raw tables and its predictions."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import static_field
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.labels import read_labels
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.ratios.label_shift import LabelShift
from jaxtl._src.tables.assessing import revising
from jaxtl._src.tables.assessing.corrections import Corrections
from jaxtl._src.tables.assessing.metrics import metrics_for
from jaxtl._src.tables.assessing.outputs import PredictionShift, is_unexplained
from jaxtl._src.tables.assessing.recalibration import Recalibration, rival_label_shift
from jaxtl._src.tables.assessing.verdict import Verdict, judge
from jaxtl._src.tables.fitting.evidence import Evidence
from jaxtl._src.tables.fitting.preparing import prepare
from jaxtl._src.tables.fitting.problem import Problem, Scored
from jaxtl._src.tables.host import on_the_host
from jaxtl._src.tables.reading import predictions
from jaxtl._src.tables.reading.far_values import bounded
from jaxtl._src.tables.reading.inputs import Inputs, read_inputs
from jaxtl._src.tables.reading.outcomes import Outcome
from jaxtl._src.tables.reading.parts import read_parts
from jaxtl._src.tables.reports.changes import compare
from jaxtl._src.tables.reports.summary import Assessed, Report, findings, shares

_LEAST_KEPT = 0.1  # Of a probability, by a correction that is linear and could pass zero.
_UNEXPLAINED = (
    "the predictions moved in a way that the shift in the columns does not explain, as when "
    "the model gets a column in another spelling, unit or order"
)
_MEMORIZED = (
    "predicted_source is as good as a model's on its own training rows; if it was trained on "
    "x_source, pass rows that were held out"
)


class Assessment(Assessed, tag="jaxtl/assessment"):
    """How a model will do on a target, from :func:`assess` or an adapted fit's ``check``."""

    _recalibration: Recalibration
    _corrections: Corrections | None
    _records: tuple[tuple[str, float, float], ...] = static_field()
    _non_negative: bool = static_field()  # Whether every label and prediction was.

    @same_row_order
    def correct(self, x: Any, predicted: Any) -> np.ndarray:
        """The model's predictions at the rows of a table, corrected for the target.

        They are recalibrated on the source's rows, weighted by the ratio, and then corrected by the
        target's labels, if there were five or more. The result is laid out as ``predicted`` is.
        """
        features = self._encoder._encode(self._encoder._read("x", x))
        array = predictions.as_numbers("predicted", predicted)
        if len(features) == array.shape[1] == 1 and self.classes is not None:  # Of a single row.
            array = array.T
        order, every = (
            predictions.class_order(predicted, self._outcome.keys),
            np.ones(len(features), bool),
        )
        found = self._recalibration.apply(
            predictions.read_predicted("predicted", array, order, self._outcome, every)
        )
        least = _LEAST_KEPT * found
        if self._corrections is not None:
            found = self._corrections.apply(bounded(features, self._bounds), found)
        if self.classes is None:
            floor = np.minimum(array, 0) if self._non_negative else -np.inf
            return np.maximum(self._outcome.values(found), floor).reshape(np.shape(predicted))
        found = np.maximum(found, least)
        found /= found.sum(axis=1, keepdims=True)
        if array.shape[1] == 1:
            return found[:, self._outcome.positive].reshape(np.shape(predicted))
        found[:, order] = found.copy()
        return found.reshape(np.shape(predicted))

    def _report(self) -> Report:
        return super()._report() | {"What correct mixes": shares(self._records)}


@same_row_order
def assess(
    x_source: Any,
    y_source: Any,
    predicted_source: Any,
    x_target: Any,
    predicted_target: Any,
    *,
    y_target: Any = None,
    classify: bool | None = None,
    positive: Any = None,
    threshold: float = 0.5,
    by: Any = None,
    time: str | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: jax.Array | None = None,
) -> Assessment:
    """Says what shifted and how any model will do on the target, and corrects its predictions.

    Without target labels, the metrics come from the source's rows by :func:`estimate_risk`, and
    cannot see a change in ``y`` given ``x``. From twenty labels, they come from those. It runs on
    the host, not under ``jit``.

    Args:
        x_source: Rows that the model was **not trained on**, as :func:`adapt` takes them.
        y_source: A label for each. Rows with none are left out.
        predicted_source: The model's values, shape ``(n,)``; or its probabilities, shape ``(n, C)``
            in the order of the sorted classes, or ``(n,)`` for one of two. A table's columns
            may have any order if they are named for the classes.
        x_target: A table with the same columns.
        predicted_target: The model's predictions there.
        y_target: A label for each target row, missing where it is unknown. Label rows at random.
        classify: ``None`` classifies unless the labels and the predictions are a regression's.
        positive: The class that precision, recall and average precision are of, and a lone column
            of probabilities. ``None`` is the class that such a column is named for, or the second
            of two.
        threshold: The probability from which that class is predicted.
        by: The name of one of ``x_target``'s columns, or a label for each of its rows. Each part is
            then assessed against the same source too. Dates go by month.
        time: The name of a column of dates or numbers that moves on, which is then no shift.
            Dates on which the target lies after the source are found without it.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.
        groups: An id for each source row, such as a patient.
        target_groups: A group id for each target row.
        key: Draws the samples and the folds. ``None`` is a fixed seed.

    Returns:
        ``metrics``, ``shift``, ``prediction_shift``, ``parts``, ``reliable``, ``summary()``,
        ``to_records()`` and ``correct(x, predicted)``. The metrics are ``"squared_error"`` and
        ``"absolute_error"``; or ``"error_rate"``, ``"log_loss"`` and ``"brier"``, and with a
        positive class ``"auc"``, ``"precision"``, ``"recall"`` and ``"average_precision"``. Each
        has ``value``, ``low``, ``high`` and ``source_value``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift(num_source=250, num_target=250, shift=0.5)
        >>> x, y, target = data.x_source, data.y_source, data.x_target
        >>> found = jaxtl.assess(x, y, y + x[:, 0], target, data.y_target + target[:, 0])
        >>> error = found.metrics["squared_error"]
        >>> bool(error.source_value < error.value < error.high)
        True
    """
    if x_target is None:
        raise TypeError("x_target is None; pass the rows that the model is for.")
    first = predictions.as_numbers("predicted_source", predicted_source)
    second = predictions.as_numbers("predicted_target", predicted_target)
    if classify is None and (first.shape[1] > 1 or _are_of_two_classes(first, y_source)):
        classify = True
    inputs = read_inputs(
        {"x_source": x_source, "x_target": x_target},
        (y_source, y_target),
        classify,
        (source_weights, target_weights),
        (groups, target_groups),
    )
    predictions.refuse_new_classes(inputs.outcome, inputs.y[0], first.shape[1])
    positive = predictions.class_of_column(predicted_source, inputs.outcome, positive)
    outcome, kept = inputs.outcome.flagging(positive, threshold), inputs.kept
    orders = [
        predictions.class_order(v, outcome.keys) for v in (predicted_source, predicted_target)
    ]
    predicted = (
        predictions.read_predicted("predicted_source", first, orders[0], outcome, kept[0]),
        predictions.read_predicted("predicted_target", second, orders[1], outcome, kept[1]),
    )
    notes = inputs.notes + predictions.remarks(predicted[0], inputs.y[0], outcome.classes)
    memorized, inputs = (
        predictions.seem_memorized(predicted, inputs.y[0]),
        inputs._replace(notes=notes, outcome=outcome),
    )
    given = Given(
        inputs, predicted, inputs.check_time(time), checks.key(key), [_MEMORIZED] * memorized
    )
    found = assessment(given, read_parts(by, "x_target", x_target, kept[1]))
    if memorized and found.reliable:  # The target's labels measure it all the same.
        warn(f"{_MEMORIZED}.", OverlapWarning)
    return found._warned("assess")


def _are_of_two_classes(predicted: np.ndarray, y: Any) -> bool:
    """Whether the labels take two values, and the predictions could be probabilities."""
    values, missing = read_labels("y_source", y)
    return len(set(values[~missing].tolist())) == 2 and not np.any(
        np.abs(predicted - 1 / 2) > 1 / 2
    )


class Given(NamedTuple):
    """What is assessed, once it has been read.

    Attributes:
        inputs: The tables and their labels.
        predicted: The model's predictions at both, as columns.
        time: The column that moves on, if one was named.
        key: For the samples and the folds.
        faults: What is already known to be wrong, in words.
        earlier: For ``check``, the tables whose shift is reported.
        before: The predictions at the first of those.
    """

    inputs: Inputs
    predicted: tuple[np.ndarray, np.ndarray]
    time: str | None
    key: jax.Array
    faults: list[str]
    earlier: Inputs | None = None
    before: np.ndarray | None = None

    def part(self, rows: np.ndarray) -> Given:
        """Keeps only the given rows of the target."""
        predicted = self.predicted[0], self.predicted[1][rows]
        return self._replace(
            inputs=self.inputs.part(rows),
            predicted=predicted,
            earlier=self.earlier and self.earlier.part(rows),
        )


def assessment(
    given: Given, parts: dict[Any, np.ndarray], whole: Assessment | None = None
) -> Assessment:
    """Assesses the target and its parts. A part corrects predictions as the ``whole`` does."""
    inputs, predicted, time, key, faults, earlier, before = given
    compared, outputs = (
        earlier or inputs,
        (predicted[0] if before is None else before, predicted[1]),
    )
    moved = PredictionShift.of(*compared.sides(outputs), inputs.outcome)
    with on_the_host():
        prepared = prepare(inputs, inputs.pairs, time, key)
        shift = Evidence.of(*inputs.sides(prepared.for_ratio), key)
        problem = Problem.of(inputs, prepared, shift, key, trains=False)
        both = np.vstack([predicted[0], predicted[1][problem.known]])
        rows, n, usable = problem.scored(both), len(predicted[0]), _MEMORIZED not in faults
        recalibration = whole._recalibration if whole else Recalibration(line=np.array([1.0, 0.0]))
        if usable and not whole:
            weighted = rows._replace(weights=problem.calibration_weights[:n])
            recalibration = Recalibration.fit(weighted, problem.groups[:n], key)
        rival = (
            rival_label_shift(problem, rows, predicted[1], recalibration.floor) if usable else None
        )
        recalibration = recalibration._replace(label_shift=rival)
        corrections, records = (whole._corrections, whole._records) if whole else (None, ())
        if problem.labels.any() and not whole:
            stack = revising.by_labels(
                problem, revising.corrected(problem, recalibration.apply(both))
            )
            corrections = Corrections(parts=tuple(stack.models), shares=stack.factors)
            records = inputs.outcome.in_units(stack.records)
        # Blank columns keep the risk's compiled shapes.
        # With a trend, later predictions are like no earlier ones.
        features = [_as_features(v, inputs.outcome) * (not prepared.moving) for v in predicted]
        if (
            usable
            and not earlier
            and is_unexplained(moved, problem.with_features(*(0 * v for v in features)), predicted)
        ):
            faults = [*faults, _UNEXPLAINED]
        tested = compare(compared, prepared, key)
        verdict = judge(
            problem.with_features(*features), prepared, both, predicted[1], float(tested.auc)
        )
    if not verdict.num_labels:
        verdict = (_or_label_shift(verdict, rival, rows) if rival else verdict).doubted(*faults)
    notes = [f"{finding}." for finding, _ in prepared.notes]
    if earlier:  # A bounded sample lacks rare levels, which the fit itself knows.
        notes = [f"{name!r} moves on." for name in prepared.moving]
    found = Assessment(
        **findings(inputs, prepared, verdict, rows, notes + [f"Note that {v}." for v in faults]),
        shift=tested,
        prediction_shift=moved,
        _non_negative=not np.any(np.vstack([*inputs.y, *predicted]) < inputs.outcome.zero),
        _recalibration=whole._recalibration if whole else recalibration,
        _corrections=corrections,
        _records=records,
    )
    return found._replace(
        parts={label: assessment(given.part(own), {}, found) for label, own in parts.items()}
    )


def _as_features(predicted: np.ndarray, outcome: Outcome) -> np.ndarray:
    """What a loss depends on most: the positive class's probability, or else the highest output."""
    return (
        predicted.max(axis=1, keepdims=True)
        if outcome.positive is None
        else predicted[:, [outcome.positive]]
    )


def _or_label_shift(verdict: Verdict, fit: LabelShift, rows: Scored) -> Verdict:
    """Widens each interval to hold the value that a change in the classes' shares would give."""
    assert rows.outcome.classes is not None
    estimates = dict(verdict.estimates)
    for prior in map(np.asarray, (fit.prior, *_extremes(fit))):
        moved = rows._replace(
            weights=rows.weights * (rows.y @ (prior / np.asarray(fit.source_prior)))
        )
        for name, metric in metrics_for(rows.outcome).items():
            estimates[name] = estimates[name].spanning(*[moved.mean(metric.terms(moved))] * 2)
    i = int(np.argmax(np.asarray(fit.prior) - np.asarray(fit.source_prior)))
    note = (
        "A change in the classes' shares alone would explain the shift too: "
        f"{shown(rows.outcome.classes.tolist()[i])} from {fit.source_prior.tolist()[i]:.0%} to "
        f"{fit.prior.tolist()[i]:.0%}. The intervals allow for it, and correct goes halfway."
    )
    return verdict._replace(estimates=estimates, checks=[*verdict.checks, note])


def _extremes(fit: LabelShift) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest change in the shares that their intervals allow."""
    low, high, rose = *map(np.asarray, (fit.low, fit.high)), np.greater(fit.prior, fit.source_prior)
    return np.where(rose, low, high), np.where(rose, high, low)
