"""The usual metrics, each as a term for every row, whose weighted mean is the metric.

For a mean loss the terms are the losses. For AUC, precision and recall they are the metric plus
each row's influence on it, so that whatever estimates a mean estimates these too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxtl._src.base.rows import effective_size
from jaxtl._src.tables.fitting.problem import Scored

LEAST_PROBABILITY = 1e-13


class Metric(NamedTuple):
    """How one is computed.

    Attributes:
        terms: For each row.
        most: Its upper bound.
        degree: The power of the labels' unit that it is in.
        needs: The kinds of row that it is a share of, by what a message calls them.
    """

    terms: Callable[[Scored], np.ndarray]
    most: float = np.inf
    degree: int = 0
    needs: Callable[[Scored], dict[str, np.ndarray]] = lambda _: {}

    def scarcest(self, rows: Scored) -> tuple[float, str]:
        """The effective number of the kind that it has fewest of, and that kind."""
        kinds = self.needs(rows) or {"rows": np.ones(len(rows.y), bool)}
        weights = {kind: rows.weights * own for kind, own in kinds.items()}
        return min((float(effective_size(w)) if w.any() else 0.0, k) for k, w in weights.items())


def _errors(rows: Scored) -> np.ndarray:
    return rows.predicted - rows.y


def _log_loss(rows: Scored) -> np.ndarray:
    return -np.log(np.sum(rows.predicted * rows.y, axis=1).clip(LEAST_PROBABILITY, 1))


def _brier(rows: Scored) -> np.ndarray:
    """For two classes, that of the second alone, as is usual."""
    return np.sum(_errors(rows) ** 2, axis=1) / (2 if rows.y.shape[1] == 2 else 1)


def _share(rows: Scored, hits: np.ndarray, among: np.ndarray) -> np.ndarray:
    total = rows.mean(among) or 1
    share = rows.mean(hits * among) / total
    return share + among * (hits - share) / total


def _auc(rows: Scored) -> np.ndarray:
    ids, positive = np.unique(rows.predicted[:, 1], return_inverse=True)[1], rows.positive

    def below(kind: np.ndarray) -> np.ndarray:
        totals = np.bincount(ids, rows.weights * kind)
        return (np.cumsum(totals) - totals / 2)[ids] / (totals.sum() or 1)

    first = _share(rows, below(~positive), positive)
    return first + _share(rows, 1 - below(positive), ~positive) - rows.mean(first)


_SECOND = "rows of the second class"
METRICS = {
    "squared_error": Metric(lambda v: _errors(v)[:, 0] ** 2, degree=2),
    "absolute_error": Metric(lambda v: np.abs(_errors(v)[:, 0]), degree=1),
    "error_rate": Metric(lambda v: 1.0 * (v.predicted.argmax(axis=1) != v.y.argmax(axis=1)), 1),
    "log_loss": Metric(_log_loss),
    "brier": Metric(_brier, 2),
    "auc": Metric(
        _auc, 1, needs=lambda v: {_SECOND: v.positive, "rows of the first class": ~v.positive}
    ),
    "precision": Metric(
        lambda v: _share(v, v.positive, v.flagged),
        1,
        needs=lambda v: {"rows predicted to be of the second class": v.flagged},
    ),
    "recall": Metric(
        lambda v: _share(v, v.flagged, v.positive), 1, needs=lambda v: {_SECOND: v.positive}
    ),
}


def metrics_for(width: int) -> dict[str, Metric]:
    """For labels of so many columns. The first is the risk."""
    items = [*METRICS.items()]
    if width == 2:
        return dict(items[2:]) | {"brier": METRICS["brier"]._replace(most=1)}
    return dict(items[:2] if width == 1 else items[2:5])
