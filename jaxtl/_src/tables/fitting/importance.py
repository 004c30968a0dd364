"""Which of the user's columns drive a model."""

from collections.abc import Callable

import numpy as np

_ROWS = 512  # For each column, at most.
_ALL_ROWS = 16_384
_BATCH = 2048


def importance(
    predict: Callable[[np.ndarray], np.ndarray],
    source: np.ndarray,
    target: np.ndarray,
    owners: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each column's share of the mean squared change in the target's predictions.

    A column is changed by taking it from a random row of either table, so one that is constant in
    the target counts too. ``owners`` gives the column of each encoded feature.
    """
    num_columns = owners.max() + 1
    count = int(np.clip(_ALL_ROWS // num_columns, 4, _ROWS))
    rows = target[rng.permutation(len(target))[:_BATCH]]
    before, ids = predict(rows), rng.integers(len(rows), size=_ALL_ROWS)
    givers = [rng.integers(len(x), size=_ALL_ROWS // 2) for x in (source, target)]

    def swap(column: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Changed rows, their places and their weights. Large changes are drawn most often."""
        own = np.flatnonzero(owners == column)
        donors = np.vstack([source[:, own][givers[0]], target[:, own][givers[1]]])
        sizes = np.linalg.norm(donors - rows[:, own][ids], axis=1)
        odds = sizes / (sizes.sum() or 1) + (sizes > 0) / max(np.count_nonzero(sizes), 1) + 1e-15
        chosen = rng.choice(_ALL_ROWS, count, p=odds / odds.sum())
        swapped = rows[ids[chosen]]
        swapped[:, own] = donors[chosen]
        return swapped, ids[chosen], odds.sum() / odds[chosen] * (sizes[chosen] > 0)

    changes = []
    for columns in np.array_split(np.arange(num_columns), -(-num_columns // (_BATCH // count))):
        swapped, places, weights = map(np.concatenate, zip(*map(swap, columns), strict=True))
        squares = np.sum((predict(swapped) - before[places]) ** 2, axis=1)
        changes += [*(weights * squares).reshape(len(columns), count).mean(axis=1)]
    found = np.array(changes) + 1e-30
    return found / found.sum()
