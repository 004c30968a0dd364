"""How a model's own outputs moved between the tables, and whether the shift in ``x`` explains it."""

from statistics import NormalDist
from typing import Self

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.base.rows import effective_size
from jaxtl._src.tables.assessing import intervals
from jaxtl._src.tables.fitting.problem import Problem
from jaxtl._src.tables.reading.inputs import Side
from jaxtl._src.tables.reading.outcomes import Outcome

_FEWEST_VARYING = 5  # Rows of the smaller table. With fewer, the normal approximation fails.
_ALARM = 0.01
_NEGLIGIBLE = 0.1  # Standard deviations.


class PredictionShift(Result, tag="jaxtl/prediction-shift"):
    """How a model's own outputs moved.

    Attributes:
        source_mean: The mean prediction on the source. For classes it is the positive class's mean
            probability, or with no positive class a vector of each one's.
        target_mean: The same mean on the target.
        p_value: The chance of so large a change in their location or spread, if there were none.
    """

    source_mean: np.ndarray
    target_mean: np.ndarray
    p_value: np.ndarray

    @classmethod
    def of(cls, source: Side, target: Side, outcome: Outcome) -> Self:
        """Compares the outputs, as columns, in the two tables."""
        means = np.array([np.average(v.x, 0, v.weights) for v in (source, target)])
        if outcome.classes is None or outcome.positive is not None:
            means = outcome.values(means[:, outcome.positive or 0])
        return cls(
            source_mean=means[0], target_mean=means[1], p_value=rank_test(source, target).min()
        )


def rank_test(first: Side, second: Side) -> np.ndarray:
    """Each column's p-value for a change in location or spread, adjusted for their number."""
    weights = [np.ones(len(v.x)) if v.weights is None else v.weights for v in (first, second)]
    pairs = zip((first, second), weights, strict=True)
    sizes = np.array(
        [effective_size(w if v.groups is None else np.bincount(v.groups, w)) for v, w in pairs]
    )
    contrast, found = np.append(weights[0] / weights[0].sum(), -weights[1] / weights[1].sum()), []
    for column in np.vstack([first.x, second.x]).T:
        ranks, ties = _ranks(column, column), np.unique(column, return_counts=True)[1].max()
        scores = [abs(contrast @ v) / (v.std() + 1e-9) for v in (ranks, np.abs(ranks))]
        varies = (1 - ties / len(column)) * sizes.min() >= _FEWEST_VARYING
        found.append(NormalDist().cdf(-max(scores) * varies / np.sqrt(np.sum(1 / sizes))))
    return np.minimum(4 * len(found) * np.array(found), 1)


def is_unexplained(
    moved: PredictionShift, problem: Problem, predicted: tuple[np.ndarray, np.ndarray]
) -> bool:
    """Whether the outputs' location or spread is far from what the weighted source foretells."""
    if moved.p_value > _ALARM:
        return False
    column = np.abs(predicted[0].mean(axis=0) - predicted[1].mean(axis=0)).argmax()
    ranks = [_ranks(v[:, column], predicted[0][:, column]) for v in predicted]
    for source, target in ranks, map(np.abs, ranks):
        expected = intervals.from_source(source, problem)
        chance = np.hypot(expected.high - expected.low, 3 * target.std() / len(target) ** 0.5)
        gap = np.average(target, weights=problem.sides[1].weights) - expected.value
        if abs(gap) > max(chance, _NEGLIGIBLE * source.std()):
            return True
    return False


def _ranks(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """From -1 to 1, with ties at their middle."""
    ordered = np.sort(among)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / len(among) - 1
