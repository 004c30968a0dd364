"""Revises the source's mixture by a few target labels."""

from typing import Any

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.tables.assessing import corrections
from jaxtl._src.tables.assessing.corrections import Corrections
from jaxtl._src.tables.fitting import candidates
from jaxtl._src.tables.fitting.candidates import ROWS_FOR_TREES, Fitted, Learner
from jaxtl._src.tables.fitting.evidence import some_rows
from jaxtl._src.tables.fitting.mixing import Stack, Tick, mixed, predict
from jaxtl._src.tables.fitting.problem import Problem

_POOLED_ROWS = 16_384  # Of the source. More would drown the target's.
_TARGET_SHARE, _TIMES = 0.2, (3, 20)  # Of the source's weight, and as a multiple of a row's.
# Each candidate's part of the mixture, where the labels cannot tell them apart.
_PRIOR = {
    "source model": 1,
    "source model, corrected": 3,
    "source model, corrected linearly": 1.5,
    "source model, new class shares": 1,
    "kernel on directions, pooled": 2,
    "boosted trees, pooled": 3,
}
_POOLED: dict[str, Learner] = {
    "kernel on directions, pooled": candidates.kernel_on_directions,
    "boosted trees, pooled": candidates.trees,
}
NUM_STEPS = len(_POOLED)
_PRIOR_ROWS = 15  # With so many labels, half of the mixture follows the prior.


class Revised(Result, tag="jaxtl/revised"):
    """The source's mixture, at rows that may first be mapped onto the source, and corrected."""

    models: tuple[Any, ...]
    factors: np.ndarray
    onto_source: Any  # Only a fit from before format 7 has one.
    corrections: Corrections

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Predicts at encoded rows."""
        moved = x if self.onto_source is None else self.onto_source.apply(x)
        return self.corrections.apply(x, predict(self.models, self.factors, moved))


def corrected(problem: Problem, predicted: np.ndarray) -> dict[str, Fitted]:
    """The candidates that need only a model's predictions, at the problem's rows."""
    fits = {
        "source model": Fitted(None, predicted),
        "source model, corrected": corrections.by_errors(problem, predicted),
        "source model, corrected linearly": corrections.by_errors(
            problem, predicted, num_centers=0
        ),
    }
    if predicted.shape[1] > 1:
        fits["source model, new class shares"] = corrections.by_new_shares(problem, predicted)
    return fits


def by_labels(problem: Problem, fits: dict[str, Fitted]) -> Stack:
    """Mixes candidates by their held-out loss on the target's labels."""
    hedge = _PRIOR_ROWS / (_PRIOR_ROWS + np.count_nonzero(problem.labels))
    return mixed(
        problem.mixed, fits, problem.labels, hedge, np.array([_PRIOR[name] for name in fits])
    )


def with_target_labels(problem: Problem, source: Stack, tick: Tick) -> Stack:
    """Mixes corrections of the source's model with new fits. The source's rows keep its errors."""
    rows, known = problem.mixed, problem.labels > 0
    # The source's model saw none of these labels, so it is corrected as it will predict.
    predicted = np.vstack(
        [source.held_out[~known], predict(source.models, source.factors, rows.x[known])]
    )
    fits, pooled = corrected(problem, predicted), _pooled_weights(problem)
    count = len(fits)
    for name, learner in _POOLED.items():
        if learner is not candidates.trees or len(known) >= ROWS_FOR_TREES:
            fits[name] = learner(rows, pooled)
        tick()
    found = by_labels(problem, fits)
    own = Corrections(parts=tuple(found.models[:count]), shares=found.factors[:count])
    revised = Revised(
        models=tuple(source.models), factors=source.factors, onto_source=None, corrections=own
    )
    return Stack(
        found.records,
        [*found.models[count:], revised],
        np.append(found.factors[count:], own.shares.any()),
        np.where(known[:, None], found.held_out, source.held_out),
        found.converged and source.converged,
    )


def _pooled_weights(problem: Problem) -> np.ndarray:
    used, weights = some_rows(problem.weights, _POOLED_ROWS), np.zeros_like(problem.weights)
    weights[used] = problem.weights[used] / problem.weights[used].mean()
    times = np.clip(_TARGET_SHARE * len(used) / problem.labels.sum(), *_TIMES)
    return weights + times * problem.labels
