"""Transfer component analysis."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.alignment import maps
from jaxtl._src.alignment.maps import (
    FeatureAlignment,
    FeatureMap,
    check_components,
    limit_directions,
)
from jaxtl._src.base import scaling
from jaxtl._src.base.compiling import compiled
from jaxtl._src.base.floats import divide_or_zero, sqrt_or_zero
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.models import kernel_features as nystrom
from jaxtl._src.solvers.spectral import principal_directions


def fit_tca(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    num_components: int,
    ridge: ArrayLike | None = None,
    kernel_features: int | None = None,
    bandwidth: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> FeatureAlignment:
    """Transfer component analysis: directions of high variance along which the means agree.

    With ``m`` the gap between the domains' means and ``C`` the covariance of all rows, they are the
    top solutions of ``C w = e (m m' + ridge I) w``, scaled to ``w' (m m' + ridge I) w = ridge``
    so that the features keep their units. Both domains get the same map, about the pooled mean.
    Without ``kernel_features``, standardise mixed units first.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        num_components: The width of the common space; at most the features, and the rows in all.
        ridge: Zero removes the gap, and a large value gives plain principal components. ``None``
            is the squared gap that sampling alone would give, ``trace(C) (1/n_S + 1/n_T)``.
        kernel_features: A number of Nyström features to use in place of ``x``, drawn from both
            domains as in :func:`fit_kernel_features`.
        bandwidth: Of those features.
        key: Draws their centres. ``None`` is a fixed seed.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> source, target = [[0.0, -1.0], [0.0, 1.0]], [[9.0, -1.0], [9.0, 1.0]]
        >>> fit = jaxtl.fit_tca(source, target, num_components=1, ridge=0.0)
        >>> fit.transform_target(target).round(4).tolist()
        [[-1.0], [1.0]]
    """
    source, target = tables.read_domains(x_source, x_target)
    n, d = len(source.rows) + len(target), len(source.origin)
    sizes, features = {"features": d, "rows in all": n}, None
    if kernel_features is not None:
        size = checks.count("kernel_features", kernel_features)
        limits.centers("kernel_features", min(size, n), n)
        sizes = {"kernel_features": size, "rows in all": n}
        features = nystrom.kernel_features(
            jnp.concatenate([source.rows, target]),
            None,
            kernels.choose_bandwidth(bandwidth, source, target),
            checks.key(key),
            num_features=size,
        )
    elif bandwidth is not None:
        raise ValueError("bandwidth needs kernel_features; pass both, or neither.")
    else:
        limit_directions(n, d)
    count = check_components(num_components, sizes)
    result = boundary.run(
        _tca, source.rows, target, features, checks.optional_setting("ridge", ridge), count=count
    )
    return boundary.finish("fit_tca", result, (source, source), maps.FIX)


@compiled
def _tca(
    source: jax.Array,
    target: jax.Array,
    features: nystrom.KernelFeatures | None,
    ridge: jax.Array | None,
    *,
    count: int,
) -> FeatureAlignment:
    x = jnp.concatenate([source, target])
    x = x if features is None else features._features(x)
    mean, _ = scaling.mean_and_scale(x, None)
    x = x - mean
    gap = x[: len(source)].mean(axis=0) - x[len(source) :].mean(axis=0)
    ridge = jnp.vdot(x, x) / (len(source) * len(target)) if ridge is None else ridge
    # The inverse root of I + m m' / ridge, which is I - shrink m m', makes the problem symmetric.
    total = ridge + gap @ gap
    shrink = divide_or_zero(1.0, total + sqrt_or_zero(ridge) * sqrt_or_zero(total))
    directions = principal_directions(x - jnp.outer(shrink * x @ gap, gap), count)
    both = FeatureMap.create(mean, directions - jnp.outer(shrink * gap, gap @ directions))
    both = both._replace(features=features)
    return FeatureAlignment._from_maps(both, both)
