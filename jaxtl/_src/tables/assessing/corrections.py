"""Ways to correct any model's predictions by a few target labels."""

from typing import Any, Self

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.models.kernel_model import fit_kernel_model
from jaxtl._src.tables.fitting.candidates import Fitted
from jaxtl._src.tables.fitting.problem import Problem

_IMAGINED_ROWS = 2  # That keep the classes' shares as they were.
LEAST_SCORE = 0.002  # So that no class is ruled out.


class NewShares(Result, tag="jaxtl/new-shares"):
    """Each class's odds are multiplied by a factor."""

    factors: np.ndarray

    @classmethod
    def fit(cls, y: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> Self:
        """Matches the predicted count of each class to the labels', by iterative scaling."""
        found = cls(factors=np.ones(y.shape[1]))
        counts = weights @ y + _IMAGINED_ROWS * found.apply(None, predicted).mean(axis=0)
        for _ in range(50):
            totals = (weights + _IMAGINED_ROWS / len(y)) @ found.apply(None, predicted)
            found = cls(factors=found.factors * counts / totals)
        return found

    def apply(self, _: Any, predicted: np.ndarray) -> np.ndarray:
        """Corrects predicted probabilities."""
        odds = predicted.clip(LEAST_SCORE) * self.factors
        return odds / odds.sum(axis=1, keepdims=True)


class Errors(Result, tag="jaxtl/errors"):
    """A kernel model of the errors, on the features at the ``used`` places and the predictions."""

    model: Any
    used: np.ndarray

    def apply(self, x: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """The predictions, plus their expected errors."""
        features = np.hstack([predicted, x[:, self.used]])
        return predicted + np.asarray(self.model.predict(features), float)


class Corrections(Result, tag="jaxtl/corrections"):
    """Some corrections and their shares. ``None`` leaves the predictions as they are."""

    parts: tuple[Any, ...]
    shares: np.ndarray

    def apply(self, x: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Corrects the predictions at encoded rows."""
        used = [(s, part) for s, part in zip(self.shares, self.parts, strict=True) if s]
        return np.sum([s * (v.apply(x, predicted) if v else predicted) for s, v in used], axis=0)


def by_errors(problem: Problem, predicted: np.ndarray, **settings: Any) -> Fitted:
    """Fits the errors at the target's labelled rows, given predictions at all the problem's."""
    rows, known, used = problem.mixed, problem.labels > 0, np.flatnonzero(problem.mixed.plain[:-1])
    features = np.hstack([predicted, rows.x[:, used]])[known]
    folds = rows.folds.training[:, known], rows.folds.scored[:, known]
    model = fit_kernel_model(
        features,
        (rows.y - predicted)[known],
        weights=problem.labels[known],
        folds=folds,
        num_rounds=0,
        key=rows.key,
        **settings,
    )
    held_out = predicted.copy()
    held_out[known] += np.asarray(model.held_out)
    return Fitted(Errors(model=model._replace(held_out=None), used=used), held_out)


def by_new_shares(problem: Problem, predicted: np.ndarray) -> Fitted:
    """Fits new class shares to the target's labels, and cross-fits them."""

    def fit(own: np.ndarray) -> NewShares:
        return NewShares.fit(problem.rows.y[own], predicted[own], problem.labels[own])

    folds = problem.mixed.folds.among(known := problem.labels > 0)
    return Fitted(
        fit(known), folds.cross_fit(lambda a, b: fit(a).apply(None, predicted[b]), predicted)
    )
