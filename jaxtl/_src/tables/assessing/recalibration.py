"""Recalibrates a model's predictions for the target, with no target label."""

from typing import Any, Self

import jax
import numpy as np

from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.rows import effective_size, evenly_spaced
from jaxtl._src.ratios.label_shift import LabelShift, fit_label_shift
from jaxtl._src.tables.assessing.metrics import LEAST_PROBABILITY
from jaxtl._src.tables.fitting.evidence import some_rows
from jaxtl._src.tables.fitting.problem import Problem, Scored
from jaxtl._src.transfer.posterior_ratio import PosteriorRatio, fit_posterior_ratio

_ROWS = 4096
_EVIDENCE = 4.0  # Nats, that luck seldom gains.


class Recalibration(Result, tag="jaxtl/recalibration"):
    """Fitted on the source's rows, weighted by the ratio.

    Attributes:
        line: For a regression, the slope and the intercept.
        classifier: For classes, a correction that is linear in the log probabilities.
        label_shift: If that explains the shift as well as the ratio does. Each then counts half.
        floor: What is added to each probability, so that one of exactly zero is not certain.
    """

    line: np.ndarray | None = None
    classifier: PosteriorRatio | None = None
    label_shift: LabelShift | None = None
    floor: float = static_field(default=0.0)

    @classmethod
    def fit(cls, rows: Scored, groups: np.ndarray, key: jax.Array) -> Self:
        """Either leaves the predictions nearly as they are, unless they are clearly off."""
        used = some_rows(rows.weights, _ROWS)
        rows, groups = rows.at(used), groups[used]
        if rows.y.shape[1] == 1:
            return cls(line=_line(rows, groups))
        ruled_out = rows.predicted <= LEAST_PROBABILITY  # The floor is how often those occur.
        floor = float(ruled_out.any() * (rows.y[ruled_out].sum() + 1) / (ruled_out.sum() + 2))
        logs, ids, weights = _logs(rows.predicted, floor), rows.y.argmax(axis=1), rows.weights
        given: Any = {"weights": weights / weights.mean(), "groups": groups, "key": key}
        model = fit_posterior_ratio(logs, ids, logs, standardize=False, **given)
        return cls(classifier=model, floor=floor)

    def apply(self, predicted: np.ndarray) -> np.ndarray:
        """Columns, like those that it was fitted on."""
        if self.classifier is None:
            return np.asarray(np.polyval(np.asarray(self.line), predicted))
        logs = _logs(predicted, self.floor)
        found = np.asarray(self.classifier.predict_proba(logs, logs), float)
        if self.label_shift is None:
            return found
        return (found + np.asarray(self.label_shift.predict_proba(logs), float)) / 2


def rival_label_shift(
    problem: Problem, rows: Scored, at_target: np.ndarray, floor: float
) -> LabelShift | None:
    """A change in the classes' shares alone, if it explains the target's rows as the ratio does.

    Unlabelled rows cannot then tell whether ``y`` given ``x`` or ``x`` given ``y`` has stayed.
    """
    if rows.y.shape[1] == 1 or not problem.shift.shifted:
        return None
    (source, target), shift = problem.sides, problem.shift
    first, second = (evenly_spaced(len(side.x), _ROWS) for side in (source, target))
    if not (rows.weights[first] @ rows.y[first]).all():
        return None
    source, target, rows = source.at(first), target.at(second), rows.at(first)
    logs = _logs(rows.predicted, floor), _logs(at_target[second], floor)
    weights: Any = {"source_weights": source.weights, "target_weights": target.weights}
    fit = fit_label_shift(logs[0], rows.y.argmax(axis=1), logs[1], **weights)

    def likelihood(at_source: np.ndarray, at_target: np.ndarray) -> float:
        """Of the rows' domains, given a ratio, beyond that of a coin."""
        odds = at_source.clip(1e-9), 1 / at_target.clip(1e-9)
        pairs = zip(odds, (source, target), strict=True)
        losses = [np.average(np.log((1 + v) / 2), weights=side.weights) for v, side in pairs]
        return float(-sum(losses) * min(len(source.x), len(target.x)))

    inverse = 1 / np.asarray(fit.class_weights, float)
    own = likelihood(*(1 / (np.asarray(fit.predict_proba(v), float) @ inverse) for v in logs))
    assert shift.model is not None
    other = likelihood(shift.ratio[first], np.asarray(shift.model.ratio(target.x), float))
    return fit if fit.reliable and own > max(other - _EVIDENCE, _EVIDENCE) else None


def _logs(probabilities: np.ndarray, floor: float) -> np.ndarray:
    raised = (probabilities + floor) / (1 + floor * probabilities.shape[1])
    return np.asarray(np.log(raised.clip(LEAST_PROBABILITY)))


def _line(rows: Scored, groups: np.ndarray) -> np.ndarray:
    """Least squares, with each departure from the identity shrunk by its own uncertainty."""
    f, errors = rows.predicted[:, 0], (rows.y - rows.predicted)[:, 0]
    center, size = rows.mean(f), effective_size(np.bincount(groups, rows.weights))

    def shrunk(term: np.ndarray) -> float:
        scale = rows.mean(term**2)
        if scale < 1e-18 or not (pull := rows.mean(term * errors)):
            return 0.0
        chance = rows.mean((term * errors - pull) ** 2) / size
        return float(pull / scale * max(1 - 2 * chance / pull**2, 0))

    slope = shrunk(f - center)
    return np.array([1 + slope, shrunk(np.ones_like(f)) - slope * center])
