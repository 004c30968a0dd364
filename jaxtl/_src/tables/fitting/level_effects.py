"""Effects of the levels that are too many to get a feature each, fitted to a mixture's residuals.

Each is its rows' mean residual, shrunk as in a model with random intercepts.
"""

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.tables.fitting.folds import FoldMasks

_SWEEPS = 4  # Over the columns, each against what the others leave.


class LevelEffects(Result, tag="jaxtl/level-effects"):
    """For each of some features that hold a level's number, a row of outputs for each number."""

    features: np.ndarray
    tables: tuple[np.ndarray, ...]

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The sum of each row's effects. Level zero has none, nor has one that was not seen."""
        ids = x[:, self.features].astype(int).T
        pairs = zip(self.tables, ids, strict=True)
        return sum((table[np.where(i < len(table), i, 0)] for table, i in pairs), np.zeros(()))


def fit_effects(
    x: np.ndarray,
    features: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    folds: FoldMasks,
) -> tuple[LevelEffects, np.ndarray]:
    """The effects, and those of each row by a fit without its fold."""
    weights = weights * folds.is_scored
    ids = x[:, features].astype(int).T

    def fit(weights: np.ndarray) -> LevelEffects:
        tables = [np.zeros((own.max() + 1, residuals.shape[1])) for own in ids]
        left = residuals - np.average(residuals, axis=0, weights=weights + 1e-300)
        for i in np.tile(np.arange(len(ids)), _SWEEPS if len(ids) > 1 else 1):
            left = left + tables[i][ids[i]]
            tables[i] = _shrunk_means(ids[i], left, weights * (ids[i] > 0))
            left = left - tables[i][ids[i]]
        return LevelEffects(features=features, tables=tuple(tables))

    return fit(weights), folds.cross_fit(lambda a, b: fit(weights * a).predict(x[b]), 0 * residuals)


def _shrunk_means(ids: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The variance between levels is that of the products of two rows of one level."""

    def by_level(terms: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(ids, column) for column in np.atleast_2d(terms.T)])

    totals, squares = by_level(weights), by_level(weights**2)
    sums = by_level(weights[:, None] * values)
    pairs = np.sum(totals**2 - squares)
    if not pairs > 1e-9 * squares.sum():
        return 0 * sums
    between = (np.sum(sums**2) - weights**2 @ np.sum(values**2, axis=1)) / pairs
    variance = np.average(np.sum(values**2, axis=1), weights=weights)
    # Less one standard error, so that levels without effects seldom seem to have any.
    between = np.clip(
        between - variance * squares.sum() / weights.sum() * np.sqrt(2 / pairs), 0, variance
    )
    return (
        between
        * sums
        * totals
        / np.maximum(between * totals**2 + (variance - between) * squares, 1e-300)
    )
