"""For a target that is the same population through another instrument."""

from typing import Self

import numpy as np

from jaxtl._src.alignment.coral import fit_coral
from jaxtl._src.base.results import Result
from jaxtl._src.base.rows import evenly_spaced
from jaxtl._src.tables.fitting.preparing import is_measurement
from jaxtl._src.tables.reading.encoder import Pair

_ROWS = 8192


class LinearMap(Result, tag="jaxtl/linear-map"):
    """Takes some features of one table to the other's means and covariance."""

    features: np.ndarray
    mean: np.ndarray
    matrix: np.ndarray
    level: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, onto: np.ndarray, features: np.ndarray) -> Self:
        """By :func:`fit_coral`, on standardised features. They may have gaps."""
        few = (v[evenly_spaced(len(v), _ROWS)][:, features] for v in (x, onto))
        (mean, scale, first), (level, unit, second) = map(_standardized, few)
        corners = np.eye(len(features) + 1, len(features))
        moved = np.asarray(fit_coral(first, second, ridge=1.0).transform_source(corners), float)
        matrix = (moved[:-1] - moved[-1]) / scale[:, None] * unit
        return cls(features=features, mean=mean, matrix=matrix, level=level)

    def apply(self, x: np.ndarray) -> np.ndarray:
        """A gap stays one."""
        own, moved = x[:, self.features], x.copy()
        found = np.nan_to_num(own - self.mean) @ self.matrix + self.level
        moved[:, self.features] = np.where(np.isnan(own), np.nan, found)
        return moved


def aligned(pairs: list[Pair]) -> list[Pair]:
    """The columns, with the source's measurements mapped onto the target's."""
    chosen = [i for i, pair in enumerate(pairs) if is_measurement(pair)]
    if not chosen:
        raise ValueError("align is True, but no column holds measurements; leave it out.")
    source, target = (
        np.column_stack(v) for v in zip(*(pairs[i].values for i in chosen), strict=True)
    )
    moved = LinearMap.fit(source, target, np.arange(len(chosen))).apply(source)
    found = list(pairs)
    for i, values in zip(chosen, moved.T, strict=True):
        found[i] = pairs[i]._replace(source=pairs[i].source._replace(values=values))
    return found


def _standardized(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    mean, scale = np.nanmean(x, axis=0), np.nanstd(x, axis=0)
    scale = np.where(scale > 0, scale, 1)
    return mean, scale, np.nan_to_num((x - mean) / scale)
