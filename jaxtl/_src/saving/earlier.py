"""Parts of adapted fits that were saved before format 7. No fit makes them now."""

from typing import Any

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.tables.fitting.folds import distances

_TAILS = 3  # Deviations, beyond which a feature is drawn in.
_BLOCK_ROWS = 4096


class Coordinates(Result, tag="jaxtl/coordinates"):
    """Where a row lies among the target's, by its features and its predictions.

    Attributes:
        features: The places of those that are used.
        ends: Their least and greatest values in the target. No trend is followed past those.
        mean: Of each of them, and then of each prediction.
        scale: The scale of each.
        relevance: What multiplies each in a distance.
        curve: The errors' relative size at some predictions.
    """

    features: np.ndarray
    ends: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    relevance: np.ndarray
    curve: np.ndarray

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

    def apply(self, x: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """The predictions, plus their expected errors."""
        places = self.coordinates
        blocks = np.array_split(places.of(x, predicted), -(-len(x) // _BLOCK_ROWS))
        errors = [np.sum(places.kernels(v, self.centers) @ self.coef, axis=0) for v in blocks]
        return predicted + np.vstack(errors)


class OnLogScale(Result, tag="jaxtl/on-log-scale"):
    """``zero + factor * exp(model(x))``, with the exponent held within ``ends``."""

    model: Any
    zero: np.ndarray
    factor: np.ndarray
    ends: np.ndarray

    def predict(self, x: np.ndarray) -> np.ndarray:
        """A column of values."""
        return self.zero + self.factor * np.exp(
            np.clip(np.asarray(self.model.predict(x), float), *self.ends)
        )


class LinearMap(Result, tag="jaxtl/linear-map"):
    """Takes some features of one table to the other's means and covariance."""

    features: np.ndarray
    mean: np.ndarray
    matrix: np.ndarray
    level: np.ndarray

    def apply(self, x: np.ndarray) -> np.ndarray:
        """A gap stays one."""
        own, moved = x[:, self.features], x.copy()
        found = np.nan_to_num(own - self.mean) @ self.matrix + self.level
        moved[:, self.features] = np.where(np.isnan(own), np.nan, found)
        return moved
