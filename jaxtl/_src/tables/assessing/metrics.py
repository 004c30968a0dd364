"""The usual metrics, each as a term for every row, whose weighted mean is the metric.

For a mean loss the terms are the losses. For the others they are the metric plus
each row's influence on it, so that whatever estimates a mean estimates these too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxtl._src.base.rows import effective_size
from jaxtl._src.tables.fitting.problem import Scored
from jaxtl._src.tables.reading.outcomes import Outcome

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
    """The Brier score. For two classes it is the second's alone, as is usual."""
    return np.sum(_errors(rows) ** 2, axis=1) / (2 if rows.y.shape[1] == 2 else 1)


def _share(rows: Scored, hits: np.ndarray, among: np.ndarray) -> np.ndarray:
    total = rows.mean(among) or 1
    share = rows.mean(hits * among) / total
    return share + among * (hits - share) / total


def _auc(rows: Scored) -> np.ndarray:
    ids, positive = rows.ranks, rows.positive

    def below(kind: np.ndarray) -> np.ndarray:
        totals = np.bincount(ids, rows.weights * kind)
        return (np.cumsum(totals) - totals / 2)[ids] / (totals.sum() or 1)

    first = _share(rows, below(~positive), positive)
    return first + _share(rows, 1 - below(positive), ~positive) - rows.mean(first)


def _average_precision(rows: Scored) -> np.ndarray:
    """A row counts for itself, and in the precision at each positive row that scores less."""
    ids, positive = rows.ranks, rows.positive
    hits, flagged = (np.bincount(ids, rows.weights * v)[::-1].cumsum()[::-1] for v in (positive, 1))
    precision = hits / np.maximum(flagged, 1e-300)
    pulls = np.bincount(ids, rows.weights * positive) / np.maximum(flagged, 1e-300)
    moves = positive * pulls.cumsum()[ids] - (pulls * precision).cumsum()[ids]
    return _share(rows, precision[ids], positive) + moves / (rows.mean(positive) or 1)


def _positives(rows: Scored) -> dict[str, np.ndarray]:
    return {"rows of the positive class": rows.positive}


METRICS = {
    "squared_error": Metric(lambda v: _errors(v)[:, 0] ** 2, degree=2),
    "absolute_error": Metric(lambda v: np.abs(_errors(v)[:, 0]), degree=1),
    "error_rate": Metric(
        lambda v: 1.0 * (v.outcome.decisions(v.predicted) != v.y.argmax(axis=1)), 1
    ),
    "log_loss": Metric(_log_loss),
    "brier": Metric(_brier, 2),
    "auc": Metric(_auc, 1, needs=lambda v: _positives(v) | {"rows of another class": ~v.positive}),
    "precision": Metric(
        lambda v: _share(v, v.positive, v.flagged),
        1,
        needs=lambda v: {"rows predicted to be positive": v.flagged},
    ),
    "recall": Metric(lambda v: _share(v, v.flagged, v.positive), 1, needs=_positives),
    "average_precision": Metric(_average_precision, 1, needs=_positives),
}


def metrics_for(outcome: Outcome) -> dict[str, Metric]:
    """The metrics that suit the labels. The first is the risk."""
    items = [*METRICS.items()]
    if outcome.classes is None:
        return dict(items[:2])
    found = dict(items[2 : 5 if outcome.positive is None else None])
    return (
        found | {"brier": METRICS["brier"]._replace(most=1)} if len(outcome.classes) == 2 else found
    )
