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
from jaxtl._src.base import rows
from jaxtl._src.base.floats import divide_or_zero, sqrt_or_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import boundary, checks, limits
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import read_domains
from jaxtl._src.models import kernel_features as nystrom
from jaxtl._src.running.cores import core
from jaxtl._src.solvers.spectral import principal_directions


def fit_tca(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    num_components: int,
    ridge: ArrayLike | None = None,
    kernel_features: int | None = None,
    bandwidth: ArrayLike | None = None,
    kernel: kernels.Kernel | None = None,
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
        kernel: Replaces their RBF, as in :func:`fit_kmm`.
        key: Draws their centres. ``None`` is a fixed seed.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> source, target = [[0.0, -1.0], [0.0, 1.0]], [[9.0, -1.0], [9.0, 1.0]]
        >>> fit = jaxtl.fit_tca(source, target, num_components=1, ridge=0.0)
        >>> fit.transform_target(target).round(4).tolist()
        [[-1.0], [1.0]]
    """
    source, target, table, padding, m = read_domains(x_source, x_target, raw=kernel is not None)
    n, d = padding.num_rows + m, len(table.origin)
    sizes, features = {"features": d, "rows in all": n}, None
    if kernel_features is not None:
        size = checks.count("kernel_features", kernel_features)
        limits.centers("kernel_features", min(size, n), n)
        sizes = {"kernel_features": size, "rows in all": n}
        width = kernels.choose_bandwidth(bandwidth, table, source, target, kernel=kernel)
        features = _features(source, target, width, checks.key(key), size=min(size, n))
    elif bandwidth is not None or kernel is not None:
        name = "bandwidth" if kernel is None else "kernel"
        raise ValueError(f"{name} needs kernel_features; pass both, or neither.")
    else:
        limit_directions(n, d)
    count = check_components(num_components, sizes)
    result = boundary.run(
        _tca, source, target, features, checks.optional_setting("ridge", ridge), count=count
    )
    return boundary.finish("fit_tca", result, (table, table), maps.FIX)


@core
def _features(
    source: Sample, target: Sample, width: jax.Array, key: jax.Array, *, size: int
) -> nystrom.KernelFeatures:
    both = rows.pool(source, target)
    return nystrom.kernel_features(both.rows, both.mask, width, key, num_features=size)


@core
def _tca(
    source: Sample,
    target: Sample,
    features: nystrom.KernelFeatures | None,
    ridge: jax.Array | None,
    *,
    count: int,
) -> FeatureAlignment:
    both = rows.pool(source, target)
    both = both if features is None else both._replace(rows=features._features(both.rows))
    mean, (x, *_) = maps.centered(both)
    gap = jnp.concatenate([source.shares, -target.shares]) @ x
    ridge = jnp.vdot(x, x) / (source.total * target.total) if ridge is None else ridge
    # The inverse root of I + m m' / ridge, which is I - shrink m m', makes the problem symmetric.
    total = ridge + gap @ gap
    shrink = divide_or_zero(1.0, total + sqrt_or_zero(ridge) * sqrt_or_zero(total))
    directions = principal_directions(x - jnp.outer(shrink * x @ gap, gap), count, both.total)
    common = FeatureMap.create(mean, directions - jnp.outer(shrink * gap, gap @ directions))
    common = common._replace(features=features)
    return FeatureAlignment._from_maps(common, common)
