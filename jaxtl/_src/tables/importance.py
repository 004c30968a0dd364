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

    def some(x: np.ndarray, count: int) -> np.ndarray:
        return x[rng.integers(len(x), size=count)]

    rows = some(target, count)
    donors = np.vstack([some(source, count // 2), some(target, count - count // 2)])
    changes = []
    for columns in np.array_split(
        np.arange(num_columns), -(-num_columns * count // (_BATCH - count))
    ):
        swapped = np.where((np.append(-1, columns)[:, None] == owners)[:, None], donors, rows)
        outputs = predict(swapped.reshape(-1, len(owners))).reshape(len(swapped), -1)
        changes += [*np.mean((outputs[1:] - outputs[0]) ** 2, axis=1)]
    found = np.array(changes) + 1e-30
    return found / found.sum()
