"""What every alignment returns: a map for each domain into a common space."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxtl._src.base import far_cells, scaling
from jaxtl._src.base.results import Info, Result, given_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import all_finite, nan_unless
from jaxtl._src.inputs import checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import Padding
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
    def create(cls, mean: jax.Array, matrix: jax.Array) -> Self:
        """``(x - mean) @ matrix``."""
        return cls(mean=mean, matrix=matrix, level=jnp.zeros(matrix.shape[1]))

    @classmethod
    def identity(cls, width: int) -> Self:
        """Leaves the rows as they are."""
        return cls(mean=jnp.zeros(width), matrix=None, level=jnp.zeros(width))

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
    def _from_maps(cls, source: Any, target: FeatureMap) -> Self:
        ok = all_finite(source, target)
        source, target = (v._replace(level=nan_unless(ok, v.level)) for v in (source, target))
        return cls(info=Info._of_formula(ok), _source=source, _target=target)

    def _placed(self, sides: tuple[tables.Table, tables.Table]) -> Self:
        """Moves each map to its own domain's coordinates."""
        columns = sides[0].columns or sides[1].columns
        source, target = (side._replace(columns=columns) for side in sides)
        return self._replace(
            _source=self._source._placed(source), _target=self._target._placed(target)
        )


def samples(source: tables.Table, target: tables.Table, fine: bool = False) -> list[Sample]:
    """Both domains, padded."""
    n, m = len(source.rows), len(target.rows)
    return [
        Padding.of(n, m, fine=fine).sample(source.rows),
        Padding.of(m, n, fine=fine).sample(target.rows),
    ]


def read_onto_target(
    x_source: ArrayLike,
    x_target: ArrayLike,
    limit: Callable[..., None],
    *,
    robust: bool,
    fine: bool = False,
) -> tuple[tuple[tables.Table, tables.Table], tuple[Sample, Sample]]:
    """For a map into the target's own space: both tables, and their padded samples.

    If ``robust``, a row with a lone far cell does not shape the map. ``limit`` is given both
    shapes, before any work.
    """
    sides, fix = tables.read_apart(x_source, x_target), "subtract an offset first"
    limit(*(side.rows.shape for side in sides))
    tables.warn_if_narrowing_loses("x_target", checks.numeric("x_target", x_target, stay=True), fix)
    source, target = (
        far_cells.without_lone_rows(v) if robust else v for v in samples(*sides, fine)
    )
    return sides, (source, target)


def limit_covariances(source: tuple[int, ...], _: tuple[int, ...]) -> None:
    """For a map that holds both domains' covariance matrices."""
    limits.features("x_source", source[1])


def onto_target(source: tables.Table, target: tables.Table) -> tuple[tables.Table, tables.Table]:
    """Where to place maps of which the target's is the identity."""
    return source, target._replace(origin=0 * target.origin)


def centered(sample: Sample) -> tuple[jax.Array, Sample]:
    """The mean, and the rows less it. Masked rows stay zero."""
    mean, _ = scaling.mean_and_scale(sample.rows, sample.counts)
    return mean, sample._replace(rows=jnp.where(sample.keep[:, None], sample.rows - mean, 0))


def check_components(value: int, sizes: dict[str, int]) -> int:
    """Requires a width of the common space that exceeds none of the named sizes."""
    count, tightest = checks.count("num_components", value), min(sizes, key=sizes.__getitem__)
    if count > sizes[tightest]:
        raise ValueError(
            f"num_components is {count} but there are only {sizes[tightest]} {tightest}; "
            f"pass at most {sizes[tightest]}."
        )
    return count


def limit_directions(num_rows: int, width: int) -> None:
    """Principal directions come from a matrix of the rows or of the features, whichever is less."""
    limits.features("x_source", min(num_rows, width))
