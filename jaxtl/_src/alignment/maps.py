"""What every alignment returns: a map for each domain into a common space."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxtl._src.base import far_cells, scaling
from jaxtl._src.base.results import Info, Result, given_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.scaling import with_scales
from jaxtl._src.base.tracing import all_finite, nan_unless
from jaxtl._src.inputs import limits, tables
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.models.kernel_features import KernelFeatures

FIX = "rescale the features or enable float64"


class FeatureMap(RowFunction, tag="jaxtl/feature-map"):
    """``(features(x) - mean) @ matrix + level``, where the features may be ``x`` itself."""

    features: KernelFeatures | None = given_field(default=None)
    mean: jax.Array
    matrix: jax.Array | None
    level: jax.Array

    @classmethod
    def create(cls, origin: jax.Array, mean: jax.Array, matrix: jax.Array, level: Any = 0) -> Self:
        """Maps rows to ``(x - origin - mean) @ matrix + level``."""
        return cls(
            origin=origin, mean=mean, matrix=matrix, level=level + jnp.zeros(matrix.shape[1])
        )

    def _apply(self, x: jax.Array) -> jax.Array:
        features = x if self.features is None else self.features._features(x)
        moved = features - self.mean
        return (moved if self.matrix is None else moved @ self.matrix) + self.level


class FeatureAlignment(Result, tag="jaxtl/alignment"):
    """A map for each domain into a common space. Fit on the one, and predict on the other.

    Attributes:
        info: Whether the maps are finite. The residual is then zero, unless the fit iterates.
    """

    info: Info
    _source: Any  # A function of rows with a ``level`` and an ``_apply``, as a FeatureMap has.
    _target: FeatureMap

    def transform_source(self, x: ArrayLike) -> jax.Array:
        """Maps source rows, shape ``(n, d)``, to the common space."""
        return self._source._evaluate(type(self._source)._apply, x)

    def transform_target(self, x: ArrayLike) -> jax.Array:
        """Maps target rows, shape ``(n, d)``, to the common space."""
        return self._target._evaluate(FeatureMap._apply, x)

    @classmethod
    def _from_maps(cls, source: Any, target: FeatureMap | None = None) -> Self:
        """With no map for the target, its rows stay as they are."""
        zeros = jnp.zeros_like(source.level)
        target = target or FeatureMap(origin=zeros, mean=zeros, matrix=None, level=zeros)
        ok = all_finite(source, target)
        source, target = (v._replace(level=nan_unless(ok, v.level)) for v in (source, target))
        return cls(info=Info._of_formula(ok), _source=source, _target=target)


def centered(sample: Sample, robust: bool = False) -> tuple[jax.Array, Sample]:
    """The mean, and the rows less it. If ``robust``, a row with a lone far cell is masked."""
    if robust:
        (sample,) = with_scales(sample)
        sample = far_cells.without_far_rows(sample, far_cells.lone_bound(sample))
    mean = scaling.mean_and_deviation(sample.masked(sample.rows), sample.used).mean
    return mean, sample._replace(rows=sample.masked(sample.rows - mean))


def check_onto_target(call: Call, limit: Callable[[Call], None] = limits.square) -> None:
    """For a map into the target's own space, whose outputs have the target's offsets."""
    limit(call)
    tables.warn_if_narrowing_loses("x_target", call["x_target"].given, "subtract an offset first")


def check_components(call: Call, sizes: dict[str, int]) -> None:
    """Requires a width of the common space that exceeds none of the named sizes."""
    count, tightest = call["num_components"], min(sizes, key=sizes.__getitem__)
    if count > sizes[tightest]:
        raise ValueError(
            f"num_components is {count} but there are only {sizes[tightest]} {tightest}; "
            f"pass at most {sizes[tightest]}."
        )
