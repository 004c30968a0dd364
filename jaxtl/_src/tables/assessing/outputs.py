"""How a model's own outputs moved, and whether the shift in ``x`` explains it."""

from typing import Self

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.tables.assessing import intervals
from jaxtl._src.tables.fitting.problem import Problem
from jaxtl._src.tables.fitting.ranks import rank_test, ranks_among
from jaxtl._src.tables.reading.inputs import Side
from jaxtl._src.tables.reading.outcomes import Outcome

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


def is_unexplained(
    moved: PredictionShift, problem: Problem, predicted: tuple[np.ndarray, np.ndarray]
) -> bool:
    """Whether the outputs' location or spread is far from what the weighted source foretells."""
    if moved.p_value > _ALARM:
        return False
    column = np.abs(predicted[0].mean(axis=0) - predicted[1].mean(axis=0)).argmax()
    ranks = [ranks_among(v[:, column], predicted[0][:, column]) for v in predicted]
    for source, target in ranks, map(np.abs, ranks):
        expected = intervals.from_source(source, problem)
        chance = np.hypot(expected.high - expected.low, 3 * target.std() / len(target) ** 0.5)
        gap = np.average(target, weights=problem.sides[1].weights) - expected.value
        if abs(gap) > max(chance, _NEGLIGIBLE * source.std()):
            return True
    return False
