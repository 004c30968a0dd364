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
from jaxtl._src.tables.fitting.log_scale import OnLogScale, zero_of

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
        to_beat: The least held-out loss so far.
    """

    x: np.ndarray
    y: np.ndarray
    plain: np.ndarray
    trends: np.ndarray
    folds: FoldMasks
    key: jax.Array
    to_beat: float = np.inf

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
kernel_on_columns = partial(_kernel, num_rounds=2)  # It finds the few columns that matter.
kernel_on_directions = partial(_kernel, num_rounds=1, mixing=0.8)  # And this, mixtures of many.


def kernel_on_log_scale(rows: Rows, weights: np.ndarray, zero: float) -> Fitted:
    """Its factor makes the mean prediction the mean label, which an exponential alone would not."""
    y = np.log(np.maximum(rows.y - zero, rows.y[weights > 0].min() - zero))
    model, logs, converged = kernel_on_directions(rows._replace(y=y), weights)
    ends = np.array([y[weights > 0].min(), y[weights > 0].max()])
    guesses, weights = np.exp(logs.clip(*ends)), weights * rows.folds.is_scored

    def factor(weights: np.ndarray) -> np.ndarray:
        return (weights @ np.exp(y) + 1e-12) / (weights @ guesses + 1e-12)

    own = rows.folds.scored.T @ np.array([factor(weights * ~v) for v in rows.folds.scored])
    model = OnLogScale(model=model, zero=np.array(zero), factor=factor(weights), ends=ends)
    return Fitted(model, zero + own * guesses, converged)


def trees(rows: Rows, weights: np.ndarray, with_trends: bool = False) -> Fitted:
    """Past the end of a trend, they hold its last level."""
    x, rng = rows.features(with_trends), host_rng(rows.key)
    return Fitted(*boost(x, rows.y, weights, rows.folds[:2], rng, rows.to_beat))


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
    rows: Rows, weights: np.ndarray, shift: Evidence, estimators: dict[str, Any]
) -> list[Candidate]:
    """Those that suit the rows, in the order in which they are fitted."""
    # Slopes that the source barely needs are the first to fail beyond it, so within a standard
    # error the safe candidate takes the larger ridge.
    shifted, slack = shift.shifted, shift.separation * (2 / effective_size(weights)) ** 0.5
    suffix, zero = ", weighted" if shifted else "", zero_of(rows.y[weights > 0])
    long, trending = len(rows.y) >= ROWS_FOR_TREES, bool(rows.trends.any())
    named = [
        (True, Candidate("linear", partial(linear, slack=slack), safety=2.5)),
        (shifted, Candidate("linear, weighted", linear, weighted=True)),
        (trending, Candidate("linear, with trends", partial(linear, with_trends=True))),
        (True, Candidate("kernel on columns", kernel_on_columns)),
        (True, Candidate("kernel on directions" + suffix, kernel_on_directions, weighted=True)),
        (
            zero is not None,
            Candidate("kernel on a log scale", partial(kernel_on_log_scale, zero=zero or 0)),
        ),
        (long, Candidate("boosted trees", trees)),
        (
            long and trending,
            Candidate("boosted trees, with trends", partial(trees, with_trends=True)),
        ),
    ]
    for name, estimator in estimators.items():
        learner, takes_weights = partial(_users, name, estimator), bool(weight_argument(estimator))
        named += [
            (True, Candidate(name, learner)),
            (shifted and takes_weights, Candidate(name + suffix, learner, weighted=True)),
        ]
    return [candidate for wanted, candidate in named if wanted]
