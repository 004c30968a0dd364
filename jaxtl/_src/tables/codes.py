"""Far cells that look like a code for "missing", such as one 9999 among ages."""

import numpy as np

from jaxtl._src.base import far_cells
from jaxtl._src.base.rows import evenly_spaced
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.padding import padded_sample

_SAMPLE_ROWS = 256
_SUBGROUP = 0.02  # More than this share of the target's rows, and four, are no slips.
_CHANCE = 4.0  # Standard errors.


def find_codes(source: np.ndarray, target: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each column's middle, and how far from it a code lies: infinitely, if it has none.

    Far cells are real if the labels of their rows stand out too, or if they are a subgroup that
    only the target has.
    """
    few = [table[evenly_spaced(len(table), _SAMPLE_ROWS)] for table in (source, target)]
    middle = np.quantile(np.vstack(few), 0.5, axis=0, method="higher")
    samples = tuple(padded_sample(checks.narrow(table - middle)) for table in few)
    bounds = np.stack([middle, np.asarray(far_cells.reach_of(samples), float)])
    for i in np.flatnonzero(np.isfinite(bounds[1])):
        far, in_target = (is_code(table[:, i], bounds[:, i]) for table in (source, target))
        if far.any():
            real = _stands_out(y[far], y[~far])
        else:
            real = not 0 < in_target.sum() <= max(_SUBGROUP * len(target), 4)
        if real:
            bounds[1, i] = np.inf
    return bounds


def is_code(x: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Which cells are codes."""
    return np.abs(x - bounds[0]) > bounds[1]


def without_codes(x: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The rows with each code filled in as a gap is, by its column's middle."""
    return x if np.isinf(bounds[1]).all() else np.where(is_code(x, bounds), bounds[0], x)


def _stands_out(labels: np.ndarray, others: np.ndarray) -> bool:
    """Whether they differ by more than chance allows, and than the others do among themselves."""
    gap = np.abs(labels.mean(axis=0) - others.mean(axis=0))
    return bool(np.any(gap > others.std(axis=0) * max(1, _CHANCE / len(labels) ** 0.5)))
