"""Correlation alignment."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.alignment import maps
from jaxtl._src.alignment.maps import FeatureAlignment, FeatureMap
from jaxtl._src.base import blocks, scaling
from jaxtl._src.base.floats import one_if_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Rows
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.solvers.spectral import transport_matrix


@public(Rows(separate=True), check=maps.check_onto_target, fix=maps.FIX)
def fit_coral(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    ridge: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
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
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: What each source row counts for. A weight of 2 is two copies of the row.
        target_weights: What each target row counts for.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_coral([-1.0, 0.0, 1.0], [7.0, 10.0, 13.0], ridge=0.0)
        >>> round(fit.transform_source([2.0]).item(), 3)
        16.0
    """
    (source_mean, source), (target_mean, target) = (
        maps.centered(v, ridge is None) for v in (x_source, x_target)
    )
    d = len(source_mean)
    scale, shrinkage = jnp.ones(d), 0
    if ridge is None:
        own, other = (scaling.mean_and_deviation(v.rows, v.used) for v in (source, target))
        scale = one_if_zero(scaling.pooled(own, other, source.total, target.total).deviation)
        ridge = d / jnp.minimum(source.total, target.total)
        shrinkage = (d - 1) * ridge  # type: ignore[assignment]  # The correlations are that many, for each row to fix them.

    def covariance(x: Sample) -> jax.Array:
        plain = blocks.gram(x.rows / scale, x.counts / jnp.maximum(x.total - 1, 1))
        return plain + identity * (ridge + shrinkage * plain)

    identity = jnp.eye(d)
    whitening, coloring = jax.vmap(transport_matrix)(
        jnp.stack([covariance(source), identity]), jnp.stack([identity, covariance(target)])
    )
    matrix = whitening @ coloring * scale / scale[:, None]
    return FeatureAlignment._from_maps(
        FeatureMap.create(source.origin, source_mean, matrix, target.origin + target_mean)
    )
