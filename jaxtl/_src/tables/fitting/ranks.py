"""A quick test of each column of two tables, on the host."""

import math

import numpy as np

from jaxtl._src.base.rows import effective_size
from jaxtl._src.tables.reading.inputs import Side

_FEWEST_VARYING = 5  # Rows of the smaller table. With fewer, the normal approximation fails.


def rank_test(first: Side, second: Side) -> np.ndarray:
    """Each column's p-value for a change in location or spread, adjusted for their number."""
    weights = [np.ones(len(v.x)) if v.weights is None else v.weights for v in (first, second)]
    pairs = zip((first, second), weights, strict=True)
    sizes = np.array(
        [effective_size(w if v.groups is None else np.bincount(v.groups, w)) for v, w in pairs]
    )
    contrast, found = np.append(weights[0] / weights[0].sum(), -weights[1] / weights[1].sum()), []
    for column in np.vstack([first.x, second.x]).T:
        ranks, ties = ranks_among(column, column), np.unique(column, return_counts=True)[1].max()
        scores = [abs(contrast @ v) / (v.std() + 1e-9) for v in (ranks, np.abs(ranks))]
        varies = (1 - ties / len(column)) * sizes.min() >= _FEWEST_VARYING
        found.append(math.erfc(max(scores) * varies / np.sqrt(np.sum(2 / sizes))))
    return np.minimum(2 * len(found) * np.array(found), 1)


def ranks_among(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Ranks values among others, from -1 to 1, with ties at their middle."""
    ordered = np.sort(among)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / len(among) - 1
