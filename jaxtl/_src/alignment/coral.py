"""Correlation alignment."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.alignment import maps
from jaxtl._src.alignment.maps import FeatureAlignment, FeatureMap
from jaxtl._src.base import rows, scaling
from jaxtl._src.base.compiling import compiled
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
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
            ``d / min(n_source, n_target)`` on standardised features, so units do not matter.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> fit = jaxtl.fit_coral([-1.0, 0.0, 1.0], [7.0, 10.0, 13.0], ridge=0.0)
        >>> round(fit.transform_source([2.0]).item(), 3)
        16.0
    """
    source, target = tables.read_apart(x_source, x_target)
    limits.features("x_source", len(source.origin))
    tables.warn_if_narrowing_loses(
        "x_target", checks.numeric("x_target", x_target), "subtract an offset first"
    )
    result = boundary.run(
        _coral, source.rows, target.rows, target.origin, checks.optional_setting("ridge", ridge)
    )
    unmoved = target._replace(origin=jnp.zeros_like(target.origin))
    return boundary.finish("fit_coral", result, (source, unmoved), maps.FIX)


@compiled
def _coral(
    source: jax.Array, target: jax.Array, origin: jax.Array, ridge: jax.Array | None
) -> FeatureAlignment:
    d = source.shape[1]
    source_mean, target_mean = (scaling.mean_and_scale(x, None)[0] for x in (source, target))
    source, target = source - source_mean, target - target_mean
    scale = jnp.ones(d)
    if ridge is None:
        _, scale = scaling.mean_and_scale(jnp.concatenate([source, target]), None)
        ridge = jnp.array(d / min(len(source), len(target)))

    def roots(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        covariance = rows.gram(x / scale, jnp.full(len(x), 1 / max(len(x) - 1, 1), float))
        return square_roots(covariance + ridge * jnp.eye(d))

    matrix = roots(source)[1] @ roots(target)[0] * scale / scale[:, None]
    moved = FeatureMap.create(source_mean, matrix)._replace(level=origin + target_mean)
    return FeatureAlignment._from_maps(moved, FeatureMap.create(jnp.zeros(d), jnp.eye(d)))
