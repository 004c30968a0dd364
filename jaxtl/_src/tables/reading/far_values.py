"""Bounds the pull of far cells that the labels do not bear out, such as one 9999 among ages.

A few such cells may be a code for "missing" or real large values, and nothing tells which. So no
model is fitted on their rows, and each pulls a prediction as far as the column's last ordinary
value on its side does. The order of the values is kept.
"""

import numpy as np

from jaxtl._src.base import far_cells
from jaxtl._src.base.rows import Sample, evenly_spaced
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.padding import Padding

_SAMPLE_ROWS = 256
_SUBGROUP = 0.02  # More than this share of the target's rows, and four, are no slips.
_ENOUGH = 8  # Source rows.
_CHANCE = 4.0  # Standard errors.


def find_bounds(source: np.ndarray, target: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The middle of each column's ordinary range, and its half-width; infinite if none is needed.

    Far cells keep their whole pull if the source has enough to learn from, if the labels of their
    rows stand out too, or if they are a subgroup that only the target has.
    """
    few = [table[evenly_spaced(len(table), _SAMPLE_ROWS)] for table in (source, target)]
    middle = np.quantile(np.vstack(few), 0.5, axis=0, method="higher")
    paddings = [Padding.of(len(table)) for table in few]
    samples = (
        Sample(p(checks.narrow(v - middle)), p.mask()) for v, p in zip(few, paddings, strict=True)
    )
    limits, n = np.asarray(far_cells.outlier_bound(*samples), float), len(source)
    bounds = np.stack([np.zeros_like(limits), np.full_like(limits, np.inf)])
    for i in np.flatnonzero(np.isfinite(limits)):
        offsets = np.append(source[:, i], target[:, i]) - middle[i]
        far = np.abs(offsets) > limits[i]
        if far[:n].any():
            doubtful = far[:n].sum() < _ENOUGH and not _stands_out(y[far[:n]], y[~far[:n]])
        else:
            doubtful = 0 < far.sum() <= max(_SUBGROUP * len(target), 4)
        if doubtful:
            low, high = (
                np.max(v[~far]) if np.any(v > limits[i]) else limits[i] for v in (-offsets, offsets)
            )
            bounds[:, i] = middle[i] + (high - low) / 2, (high + low) / 2
    return bounds


def is_beyond(x: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Which cells are far, beyond any rounding of the bounds."""
    return np.abs(x - bounds[0]) > 1.001 * bounds[1]


def bounded(x: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The rows, with each column held to its ordinary range."""
    middle, half_width = bounds
    return x if np.isinf(half_width).all() else x.clip(middle - half_width, middle + half_width)


def _stands_out(labels: np.ndarray, others: np.ndarray) -> bool:
    """Whether they differ by more than chance allows, and than the others do among themselves."""
    gap = np.abs(labels.mean(axis=0) - others.mean(axis=0))
    return bool(np.any(gap > others.std(axis=0) * max(1, _CHANCE / len(labels) ** 0.5)))
