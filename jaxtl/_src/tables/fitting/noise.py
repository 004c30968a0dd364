"""How large a regression's errors are at each row, and where its labels end."""

from typing import Any, Self

import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.tables.fitting.candidates import ROWS_FOR_TREES, Rows, kernel_on_directions, trees

_EDGES = 0.1, 0.3, 0.5, 0.7, 0.85, 0.95  # Of the predictions, as shares of the rows.
_PRIOR_ROWS = 8  # Of the usual error, in each bin.
_ATOM = 0.02  # The share of the labels at an end that shows it to be a limit.


class Noise(Result, tag="jaxtl/noise"):
    """The mean absolute error: a curve in the prediction, times a factor from the features.

    Attributes:
        knots: Predictions.
        sizes: The curve at each.
        model: Of the factor, less one.
        share: How far that model is believed.
    """

    knots: np.ndarray
    sizes: np.ndarray
    model: Any
    share: np.ndarray

    @classmethod
    def fit(cls, rows: Rows, held_out: np.ndarray, weights: np.ndarray) -> tuple[Self, np.ndarray]:
        """Also gives the size at each row, by a fit without its fold."""
        weights = weights * rows.folds.is_scored
        f, errors = held_out[:, 0], np.abs(held_out - rows.y)[:, 0]

        def without(_: np.ndarray, scored: np.ndarray) -> np.ndarray:
            others = weights * ~scored
            return np.interp(
                f[scored], *error_curve(f, errors, others if others.any() else weights)
            )

        sizes = rows.folds.cross_fit(without, np.ones(len(f)))
        excess = np.minimum(errors / sizes, 5) - 1
        excess -= np.average(excess, weights=weights)
        learner = trees if len(f) >= ROWS_FOR_TREES else kernel_on_directions
        model, guess, _ = learner(rows._replace(y=excess[:, None]), weights)
        share = np.clip(weights * excess @ guess / (weights @ guess**2 + 1e-12), 0, 1)
        knots, curve = error_curve(f, errors, weights)
        return cls(knots=knots, sizes=curve, model=model, share=share), sizes * _factor(
            share * guess
        )

    def at(self, x: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """The expected size of the error at encoded rows."""
        factor = _factor(self.share * np.asarray(self.model.predict(x), float)) if self.share else 1
        return np.interp(predictions, self.knots, self.sizes) * factor


def _factor(excess: np.ndarray) -> np.ndarray:
    return np.clip(1 + excess[:, 0], 1 / 4, 4)


def error_curve(
    f: np.ndarray, errors: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Through the means of some bins. If it rises at its end, it goes on rising."""
    f, errors, weights = (
        v[weights > 0] for v in (f, errors, weights / weights[weights > 0].mean())
    )
    bins = np.unique(np.searchsorted(np.quantile(f, _EDGES), f), return_inverse=True)[1]
    usual, totals = np.average(errors, weights=weights) + 1e-9, np.bincount(bins, weights)
    knots = np.bincount(bins, weights * f) / totals
    sizes = (np.bincount(bins, weights * errors) + _PRIOR_ROWS * usual) / (totals + _PRIOR_ROWS)
    span, rise = knots[-1] - knots[len(knots) // 2], max(sizes[-1] - sizes[len(knots) // 2], 0)
    return np.append(knots, knots[-1] + 3 * span), np.append(sizes, sizes[-1] + 3 * rise)


def label_limits(y: np.ndarray) -> np.ndarray:
    """A floor for predictions, and two ends for the intervals about predictions between them.

    An end is a value that many labels pile up at, or for positive labels half the least. Only
    positive labels with a long upper tail, as prices have, put a floor under predictions.
    """
    y = np.where(np.abs(y) < 1e-12 * np.abs(y).max(), 0, y)  # Standardising rounds a zero.
    low, middle, high = np.quantile(y, [0, 0.5, 1])
    piled = [np.sum(y == end) >= max(3, _ATOM * len(y)) for end in (low, high)]
    first = low if piled[0] else low / 2 if low >= 0 else -np.inf
    skewed = low >= 0 and high - middle > 3 * (middle - low) and low < middle / 2
    return np.array([first if skewed else -np.inf, first, high if piled[1] else np.inf])
