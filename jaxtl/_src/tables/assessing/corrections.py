"""Ways to correct any model's predictions by a few target labels."""

import itertools
from typing import Any, Self

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.base.rows import evenly_spaced
from jaxtl._src.geometry.centers import CROWD
from jaxtl._src.tables.fitting.candidates import Fitted, Rows
from jaxtl._src.tables.fitting.evidence import some_rows
from jaxtl._src.tables.fitting.folds import distances, explained
from jaxtl._src.tables.fitting.noise import error_curve
from jaxtl._src.tables.fitting.problem import Problem
from jaxtl._src.tables.reading.ranges import rounded

_MOST_LABELS = 320  # For the process, whose time is cubic in them.
_BLOCK_ROWS = 4096
_RARE = 0.35  # The least scale of an indicator, so that a rare one does not dominate.
_TAILS = 3  # Deviations, beyond which they are drawn in.
_ANY_USE = 0.1  # Of a feature that tells nothing in the source, beside the best one's.
# The variance of each of the process's parts, over the noise's.
_GRID = [0.3, 100], [0.01, 0.3], [0, 0.15, 1.5, 30], [0, 0.3, 3, 30]
_VARIANCES = np.array([*itertools.product(*_GRID)])
_IMAGINED_ROWS = 2  # That keep the classes' shares as they were.
_LEAST_SCORE = 0.002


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
        """Probabilities."""
        odds = predicted.clip(_LEAST_SCORE) * self.factors
        return odds / odds.sum(axis=1, keepdims=True)


class Coordinates(Result, tag="jaxtl/coordinates"):
    """Where a row lies among the target's, by its features and its predictions.

    Attributes:
        features: The places of those that are used.
        ends: Their least and greatest values in the target. No trend is followed past those.
        mean: Of each of them, and then of each prediction.
        scale: Likewise.
        relevance: What multiplies each in a distance.
        curve: The errors' relative size at some predictions.
    """

    features: np.ndarray
    ends: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    relevance: np.ndarray
    curve: np.ndarray

    @classmethod
    def fit(cls, problem: Problem, predicted: np.ndarray, target: np.ndarray) -> Self:
        """From the source's labels, and none of the target's."""
        rows, weights = problem.rows, problem.weights * problem.rows.folds.is_scored
        few, known = target[evenly_spaced(len(target), _BLOCK_ROWS)], predicted[problem.labels > 0]
        features = np.flatnonzero(problem.mixed.plain[: few.shape[1]] & (np.ptp(few, axis=0) > 0))
        few, some = few[:, features], some_rows(weights, _BLOCK_ROWS)
        low, high = few.min(axis=0), few.max(axis=0)
        indicator = np.all((few == low) | (few == high), axis=0)
        scale = np.maximum(few.std(axis=0), _RARE * (high - low) * indicator)
        spread = np.sqrt(known.var(axis=0).sum()) + 1e-3
        told = np.array([explained(rows.x[some, i], rows.y[some]) for i in features])
        use = np.sqrt(told / (told.max(initial=0) or 1)) + _ANY_USE
        curve = np.ones((2, 1))
        if rows.y.shape[1] == 1:
            curve = np.stack(
                error_curve(predicted[:, 0], np.abs(predicted - rows.y)[:, 0], weights)
            )
            curve[1] /= np.interp(np.median(known), *curve)
        return cls(
            features=features,
            ends=rounded(np.stack([low, high])),
            mean=np.append(few.mean(axis=0), known.mean(axis=0)),
            scale=np.append(scale, np.full(known.shape[1], spread)),
            relevance=np.sqrt(np.append(use / use.sum(), np.full(known.shape[1], 1 / 2))),
            curve=curve,
        )

    def of(self, x: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """The standardised features, and then predictions."""
        z = (np.hstack([x[:, self.features].clip(*self.ends), predicted]) - self.mean) / self.scale
        z[:, : len(self.features)] = _TAILS * np.arcsinh(z[:, : len(self.features)] / _TAILS)
        return np.asarray(z)

    def kernels(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """A constant; linear in the predictions; linear in the features; and Laplace in both."""
        d, near = len(self.features), np.exp(-distances(a * self.relevance, b * self.relevance) / 2)
        linear = a[:, d:] @ b[:, d:].T, a[:, :d] @ b[:, :d].T / max(d, 1)
        return np.stack([np.ones_like(near), *linear, near])


class Process(Result, tag="jaxtl/process"):
    """A Gaussian process on the errors, averaged over its variances by their likelihood."""

    coordinates: Coordinates
    centers: np.ndarray  # Means of the labelled rows, and then the slopes of the linear parts.
    coef: np.ndarray  # For each kernel, centre and output.

    @classmethod
    def fit(
        cls, places: Coordinates, x: np.ndarray, y: np.ndarray, f: np.ndarray, weights: np.ndarray
    ) -> Self:
        """The noise's level is integrated out. ``f`` is the model's predictions."""
        few = evenly_spaced(len(y), _MOST_LABELS)
        centers, errors = places.of(x[few], f[few]), (y - f)[few]
        covariances = np.tensordot(_VARIANCES, places.kernels(centers, centers), 1)
        covariances += np.diag(np.interp(f[few, 0], *places.curve) ** 2 / weights[few])
        coefs = np.linalg.solve(covariances, errors[None])
        misfits = np.log(np.sum(coefs * errors, axis=(1, 2)) + 1e-30)
        volumes = np.log(np.linalg.cholesky(covariances).diagonal(axis1=1, axis2=2)).sum(axis=1)
        logs = -max(y.shape[1] - 1, 1) * (len(errors) * misfits / 2 + volumes)
        shares = np.exp(logs - np.logaddexp.reduce(logs))
        coef = np.tensordot(shares * _VARIANCES.T, coefs, 1)
        # The rows must not be kept, so each part is projected onto centres that are none of them.
        d, gaps = len(places.features), distances(*[centers * places.relevance] * 2)
        near = centers[np.argsort(gaps, axis=1)[:, : 3 * CROWD]]
        means = 2 * near[:, :CROWD].mean(axis=1) - near.mean(axis=1)  # As in neighbor_means.
        slopes = np.vstack([centers[:, :d].T @ coef[2], centers[:, d:].T @ coef[1]]).T
        kept = np.vstack([means, slopes / (np.abs(slopes).max() or 1)])
        own = places.kernels(kept, kept)
        own += 1e-9 * (np.trace(own, axis1=1, axis2=2) + 1e-9)[:, None, None] * np.eye(len(kept))
        coef = np.linalg.solve(own, places.kernels(kept, centers) @ coef)
        return cls(coordinates=places, centers=kept, coef=coef)

    def apply(self, x: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """The predictions, plus their expected errors."""
        places = self.coordinates
        blocks = np.array_split(places.of(x, predicted), -(-len(x) // _BLOCK_ROWS))
        errors = [np.sum(places.kernels(v, self.centers) @ self.coef, axis=0) for v in blocks]
        return predicted + np.vstack(errors)


class Corrections(Result, tag="jaxtl/corrections"):
    """Some corrections and their shares. ``None`` leaves the predictions as they are."""

    parts: tuple[NewShares | Process | None, ...]
    shares: np.ndarray

    def apply(self, x: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """At encoded rows."""
        used = [(s, part) for s, part in zip(self.shares, self.parts, strict=True) if s]
        return np.sum([s * (v.apply(x, predicted) if v else predicted) for s, v in used], axis=0)


def by_process(problem: Problem, predicted: np.ndarray, target: np.ndarray) -> Fitted:
    """``predicted`` is for the problem's rows, and ``target`` holds all the target's features."""
    places, (x, y, *_) = Coordinates.fit(problem, predicted, target), problem.rows

    def fit(own: np.ndarray) -> Process:
        return Process.fit(places, x[own], y[own], predicted[own], problem.labels[own])

    return _cross_fitted(fit, problem.mixed, problem.labels > 0, predicted)


def by_new_shares(problem: Problem, predicted: np.ndarray) -> Fitted:
    """For classes."""

    def fit(own: np.ndarray) -> NewShares:
        return NewShares.fit(problem.rows.y[own], predicted[own], problem.labels[own])

    return _cross_fitted(fit, problem.mixed, problem.labels > 0, predicted)


def _cross_fitted(fit: Any, rows: Rows, known: np.ndarray, predicted: np.ndarray) -> Fitted:
    folds = rows.folds.among(known)
    return Fitted(
        fit(known), folds.cross_fit(lambda a, b: fit(a).apply(rows.x[b], predicted[b]), predicted)
    )
