"""Correlation alignment."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.alignment import maps
from jaxtl._src.alignment.maps import FeatureAlignment, FeatureMap
from jaxtl._src.base import blocks, scaling
from jaxtl._src.base.rows import Sample
from jaxtl._src.inputs import boundary, checks
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.running.cores import core
from jaxtl._src.solvers.spectral import square_roots


def fit_coral(
    x_source: ArrayLike, x_target: ArrayLike, *, ridge: ArrayLike | None = None
) -> FeatureAlignment:
    """Correlation alignment (CORAL): gives the source the target's mean and covariance.

    The source is centred, multiplied by ``(C_S + ridge I)^-½ (C_T + ridge I)^½``, and moved to the
    target's mean. The target stays as it is. Covariances divide by ``n - 1``.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        ridge: In the features' squared units. At zero the covariances agree exactly, but new rows
            are magnified along any direction in which the source did not vary. ``None`` is
            ``d / n`` on standardised features, so units do not matter, where ``n`` is the smaller
            domain's rows. It also raises each variance by a share ``d (d - 1) / n`` of itself, so
            that correlations are matched only where the rows outnumber them.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_coral([-1.0, 0.0, 1.0], [7.0, 10.0, 13.0], ridge=0.0)
        >>> round(fit.transform_source([2.0]).item(), 3)
        16.0
    """
    sides, samples = maps.read_onto_target(
        x_source, x_target, maps.limit_covariances, robust=ridge is None
    )
    result = boundary.run(
        _coral, *samples, sides[1].origin, checks.optional_setting("ridge", ridge)
    )
    return boundary.finish("fit_coral", result, maps.onto_target(*sides), maps.FIX)


@core
def _coral(
    source: Sample, target: Sample, origin: jax.Array, ridge: jax.Array | None
) -> FeatureAlignment:
    d = source.rows.shape[1]
    (source_mean, source), (target_mean, target) = maps.centered(source), maps.centered(target)
    scale, shrinkage = jnp.ones(d), jnp.zeros(())
    if ridge is None:
        moments = [scaling.mean_and_deviation(v.rows, v.counts) for v in (source, target)]
        _, scale = scaling.pooled_mean_and_scale(source, target, moments)
        ridge = d / jnp.minimum(source.total, target.total)
        shrinkage = (d - 1) * ridge  # The correlations are that many, for each row to fix them.

    def roots(x: Sample) -> tuple[jax.Array, jax.Array]:
        covariance = blocks.gram(x.rows / scale, x.shares * x.total / jnp.maximum(x.total - 1, 1))
        return square_roots(covariance + jnp.eye(d) * (ridge + shrinkage * covariance))

    matrix = roots(source)[1] @ roots(target)[0] * scale / scale[:, None]
    moved = FeatureMap.create(source_mean, matrix)._replace(level=origin + target_mean)
    return FeatureAlignment._from_maps(moved, FeatureMap.identity(d))
