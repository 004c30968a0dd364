"""The models that ``adapt`` tries, and how it weighs them by their held-out predictions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.rows import effective_size
from jaxtl._src.inputs import checks, tables
from jaxtl._src.inputs.groups import copy_groups
from jaxtl._src.inputs.padding import Padding, padded_sample
from jaxtl._src.models.kernel_model import NUM_FOLDS, fit_kernel_model
from jaxtl._src.tables.boosted_trees import boost
from jaxtl._src.validation.folds import kfold_masks

_STACKING_STEPS = 40
# The learners, as settings of fit_kernel_model.
LINEAR = {"num_centers": 0}
COLUMNS = {"num_rounds": 4}  # It finds the few columns that matter.
DIRECTIONS = {"num_rounds": 1, "mixing": 0.8}  # It finds combinations of many.


class Candidate(NamedTuple):
    """A fitted model. ``held_out`` has a column for each output or class."""

    name: str
    model: Any
    held_out: np.ndarray
    converged: bool = True


class Rows(NamedTuple):
    """The labelled rows: the source's, then any of the target's."""

    x: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None
    key: jax.Array
    folds: np.ndarray  # For each, the rows that it trains on.

    @classmethod
    def create(cls, x: np.ndarray, y: np.ndarray, groups: Any, key: jax.Array) -> Self:
        """Deals the folds that every learner uses. Copies of a row stay together."""
        n = len(y)
        if groups is None:
            sample = padded_sample(tables.read("x", x).rows)
            copies = copy_groups(sample, Padding.of(n)(checks.narrow(y)))
            groups = None if copies is None else np.asarray(copies)[:n]
        count = n if groups is None else len(np.unique(groups))
        folds = kfold_masks(key, n, num_folds=min(NUM_FOLDS, count), groups=groups)
        return cls(x, y, groups, key, np.asarray(folds))

    def fit(self, name: str, weights: np.ndarray, settings: dict[str, Any]) -> Candidate:
        """One of jaxtl's own learners."""
        model = fit_kernel_model(
            self.x, self.y, weights=weights, groups=self.groups, key=self.key, **settings
        )
        held_out = np.asarray(model.held_out, float)
        return Candidate(name, model._replace(held_out=None), held_out, bool(model.info.converged))

    def fit_trees(self, name: str, weights: np.ndarray) -> Candidate:
        """Boosted trees, on the same folds."""
        rng = np.random.default_rng(np.asarray(jax.random.key_data(self.key)))
        return Candidate(name, *boost(self.x, self.y, weights, self.folds, rng))

    def fit_estimator(self, name: str, weights: np.ndarray, estimator: Any) -> Candidate:
        """A scikit-learn estimator, on the same folds."""
        held_out = np.zeros_like(self.y)
        for train in self.folds:
            model = Wrapped.fit(estimator, self.x, self.y, weights * train)
            held_out[~train] = model.predict(self.x[~train])
        if not np.isfinite(held_out).all():
            raise ValueError(
                f"The estimator {name} predicted NaN or inf; leave it out of estimators."
            )
        return Candidate(name, Wrapped.fit(estimator, self.x, self.y, weights), held_out)

    def loss(self, predictions: np.ndarray, weights: np.ndarray) -> float:
        """The weighted mean squared error; for classes, the Brier score."""
        return float(np.average(np.sum((predictions - self.y) ** 2, axis=1), weights=weights))


class Wrapped(NamedTuple):
    """A user's estimator, which predicts columns as jaxtl's learners do."""

    estimator: Any
    width: int

    @classmethod
    def fit(cls, estimator: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Self:
        """Fits a copy, with the weights if it takes any."""
        from sklearn.base import clone

        used, model = weights > 0, clone(estimator)
        name = weight_argument(model) if np.ptp(weights[used]) > 0 else None
        extra = {name: weights[used] / weights[used].mean()} if name else {}
        model.fit(x[used], y[used, 0] if y.shape[1] == 1 else y[used].argmax(axis=1), **extra)
        return cls(model, y.shape[1])

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Shape ``(n, width)``."""
        if self.width == 1:
            return np.reshape(self.estimator.predict(x), (-1, 1))
        identity = np.eye(self.width)
        if hasattr(self.estimator, "predict_proba"):
            return self.estimator.predict_proba(x) @ identity[self.estimator.classes_]
        return identity[self.estimator.predict(x)]


def check_estimators(estimators: Any, classify: bool) -> list[Any]:
    """Requires scikit-learn estimators of the right kind."""
    found = list(estimators) if isinstance(estimators, list | tuple) else [estimators]
    for i, estimator in enumerate(found):
        from sklearn.base import is_classifier, is_regressor

        instance = hasattr(estimator, "get_params") and not isinstance(estimator, type)
        if not (instance and (is_classifier if classify else is_regressor)(estimator)):
            kind = "classifier" if classify else "regressor"
            raise TypeError(f"estimators[{i}] is {shown(estimator)}; pass a scikit-learn {kind}.")
    return found


def weight_argument(estimator: Any) -> str | None:
    """The keyword by which an estimator, or the last step of a pipeline, takes row weights."""
    if hasattr(estimator, "steps"):
        name, last = estimator.steps[-1]
        return (inner := weight_argument(last)) and f"{name}__{inner}"
    return (
        "sample_weight" if "sample_weight" in inspect.signature(estimator.fit).parameters else None
    )


def power_for(ratio: np.ndarray, weights: np.ndarray, share: float) -> float:
    """The highest power of the ratio that keeps a share of the rows' effective number."""
    least = share * effective_size(weights)
    powers = 1, 0.8, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1
    return next((p for p in powers if effective_size(weights * ratio**p) >= least), 0)


def stack(rows: Rows, candidates: Sequence[Candidate], weights: np.ndarray) -> np.ndarray:
    """Shares that sum to 1, by adding at each step the candidate that most lowers the loss."""
    roots = np.sqrt(weights)[:, None]
    errors = np.stack([((c.held_out - rows.y) * roots).ravel() for c in candidates])
    products, counts = errors @ errors.T, np.zeros(len(candidates))
    for _ in range(_STACKING_STEPS):
        counts[np.argmin(2 * products @ counts + np.diag(products))] += 1
    return counts / _STACKING_STEPS


def by_likelihood(losses: np.ndarray, num_rows: float) -> np.ndarray:
    """Shares for losses on a few rows, where stacking would follow their noise."""
    shares = (np.maximum(losses.min(), 1e-12) / np.maximum(losses, 1e-12)) ** (num_rows / 4)
    return shares / shares.sum()


def predict(models: Sequence[Any], factors: np.ndarray, x: np.ndarray) -> np.ndarray:
    """A mixture's columns at encoded rows."""
    used = zip(factors, models, strict=True)
    return sum((f * np.asarray(model.predict(x), float) for f, model in used if f), np.zeros(()))


def blend(candidates: Sequence[Candidate], shares: np.ndarray) -> np.ndarray:
    """The predictions of a mixture, from its candidates' held-out ones."""
    return sum(
        (share * c.held_out for share, c in zip(shares, candidates, strict=True)), np.zeros(())
    )


def cross_blend(
    rows: Rows,
    candidates: Sequence[Candidate],
    weights: np.ndarray,
    choose: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """A mixture's held-out predictions: ``choose`` gives each fold shares without its labels."""
    held_out = np.zeros_like(rows.y)
    for train in rows.folds:
        others = weights * train
        shares = choose(others) if others.any() else np.eye(len(candidates))[0]
        held_out[~train] = blend(candidates, shares)[~train]
    return held_out
