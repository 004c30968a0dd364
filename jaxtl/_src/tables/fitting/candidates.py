"""The models that ``adapt`` tries, each with its held-out predictions on the same folds."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtl._src.base.rows import effective_size
from jaxtl._src.inputs.checks import host_rng
from jaxtl._src.models.kernel_model import fit_kernel_model
from jaxtl._src.tables.fitting.boosted_trees import boost
from jaxtl._src.tables.fitting.estimators import Wrapped, weight_argument
from jaxtl._src.tables.fitting.evidence import Evidence
from jaxtl._src.tables.fitting.folds import FoldMasks

ROWS_FOR_TREES = 1500  # On fewer, they add under 1% to the kernels, and must be compiled.


class Fitted(NamedTuple):
    """A model. ``held_out`` has a column for each output or class."""

    model: Any
    held_out: np.ndarray
    converged: bool = True


class Rows(NamedTuple):
    """The labelled rows: the source's, then any of the target's.

    Attributes:
        x: Their features.
        y: Their labels, as columns.
        plain: The features that every model takes.
        trends: Further ones, on which the target lies beyond the source.
        folds: Those that every learner uses.
        key: For the learners' draws.
    """

    x: np.ndarray
    y: np.ndarray
    plain: np.ndarray
    trends: np.ndarray
    folds: FoldMasks
    key: jax.Array

    def features(self, with_trends: bool) -> np.ndarray:
        """Unused ones are zero, which a model ignores, so that all share their compiled shapes."""
        used = self.plain | (self.trends & with_trends)
        return self.x if used.all() else self.x * used

    def loss(self, predictions: np.ndarray, weights: np.ndarray) -> float:
        """The weighted mean squared error of the scored rows; for classes, the Brier score."""
        weights = weights * self.folds.is_scored
        return float(weights @ np.sum((predictions - self.y) ** 2, axis=1) / (weights.sum() or 1))


Learner = Callable[[Rows, np.ndarray], Fitted]


def _kernel(rows: Rows, weights: np.ndarray, with_trends: bool = False, **settings: Any) -> Fitted:
    x, folds = rows.features(with_trends), rows.folds[:2]
    model = fit_kernel_model(x, rows.y, weights=weights, folds=folds, key=rows.key, **settings)
    held_out = np.asarray(model.held_out, float)
    return Fitted(model._replace(held_out=None), held_out, bool(model.info.converged))


linear = partial(_kernel, num_centers=0)
plain_kernel = partial(_kernel, num_rounds=0)
kernel_on_columns = partial(_kernel, num_rounds=2)  # It finds the few columns that matter.
kernel_on_directions = partial(_kernel, num_rounds=1, mixing=0.8)  # And this, mixtures of many.


def trees(rows: Rows, weights: np.ndarray) -> Fitted:
    """Fits boosted trees, which stop once their held-out loss no longer falls."""
    return Fitted(*boost(rows.features(False), rows.y, weights, rows.folds[:2], host_rng(rows.key)))


def _users(name: str, estimator: Any, rows: Rows, weights: np.ndarray) -> Fitted:
    def fit(weights: np.ndarray) -> Wrapped:
        used = rows.plain | rows.trends
        return Wrapped.fit(estimator, rows.x, rows.y, weights, used | ~used.any())

    folds = rows.folds._replace(training=rows.folds.training & (weights > 0))
    held_out = folds.cross_fit(lambda a, b: fit(weights * a).predict(rows.x[b]), 0 * rows.y)
    if not np.isfinite(held_out).all():
        raise ValueError(f"The estimator {name} predicted NaN or inf; leave it out of estimators.")
    return Fitted(fit(weights), held_out)


class Candidate(NamedTuple):
    """A learner.

    Attributes:
        name: For the summary.
        learner: Fits the rows with given weights.
        weighted: Whether those hold the tempered ratio.
        safety: How much it is favoured where validation cannot reach the target.
    """

    name: str
    learner: Learner
    weighted: bool = False
    safety: float = 1.0


def candidates_for(
    rows: Rows, weights: np.ndarray, shift: Evidence, estimators: dict[str, Any], wide: bool
) -> list[Candidate]:
    """Those that suit the rows, in the order in which they are fitted."""
    # Slopes that the source barely needs are the first to fail beyond it, so within a standard
    # error the safe candidate takes the larger ridge.
    shifted, slack = shift.shifted, shift.separation * (2 / effective_size(weights)) ** 0.5
    suffix = ", weighted" if shifted else ""

    named = [
        (True, Candidate("linear", partial(linear, slack=slack), safety=2.5)),
        (
            bool(rows.trends.any()),
            Candidate("linear, with trends", partial(linear, with_trends=True)),
        ),
        (not wide, Candidate("kernel on columns", kernel_on_columns)),
        (not wide, Candidate("kernel on directions" + suffix, kernel_on_directions, weighted=True)),
        # A metric of so many columns is slow to learn. The trees find the few that matter instead.
        (wide, Candidate("kernel" + suffix, plain_kernel, weighted=True)),
        (wide or len(rows.y) >= ROWS_FOR_TREES, Candidate("boosted trees", trees)),
    ]
    for name, estimator in estimators.items():
        learner, takes_weights = partial(_users, name, estimator), bool(weight_argument(estimator))
        named += [
            (True, Candidate(name, learner)),
            (shifted and takes_weights, Candidate(name + suffix, learner, weighted=True)),
        ]
    return [candidate for wanted, candidate in named if wanted]
