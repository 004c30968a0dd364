"""Transfer component analysis."""

from __future__ import annotations

import jax.numpy as jnp

from jaxtl._src.alignment import maps
from jaxtl._src.alignment.maps import FeatureAlignment, FeatureMap
from jaxtl._src.base import rows
from jaxtl._src.base.floats import divide_or_zero, sqrt_or_zero
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.models.kernel_features import features_at
from jaxtl._src.solvers.spectral import principal_directions


def _check(call: Call) -> None:
    sizes = {"kernel_features": call["kernel_features"]}
    if call["kernel_features"] is None:
        sizes = {"features": call.width}
        limits.features("x_source", min(call.all_rows, call.width))
        if call["bandwidth"] is not None:
            name = "bandwidth" if call.given["kernel"] is None else "kernel"
            raise ValueError(f"{name} needs kernel_features; pass both, or neither.")
    maps.check_components(call, {"rows in all": call.all_rows} | sizes)


@public(check=_check, fix=maps.FIX)
def fit_tca(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    num_components: int,
    ridge: ArrayLike | None = None,
    kernel_features: int | None = None,
    bandwidth: ArrayLike | None = None,
    kernel: kernels.Kernel | None = None,
    key: OrDefault = None,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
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
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: What each source row counts for. A weight of 2 is two copies of the row.
        target_weights: What each target row counts for.

    Returns:
        A result with ``transform_source(x)``, ``transform_target(x)`` and ``info``.

    Example:
        >>> source, target = [[0.0, -1.0], [0.0, 1.0]], [[9.0, -1.0], [9.0, 1.0]]
        >>> fit = jaxtl.fit_tca(source, target, num_components=1, ridge=0.0)
        >>> fit.transform_target(target).round(4).tolist()
        [[-1.0], [1.0]]
    """
    both, features = rows.pool(x_source, x_target), None
    if kernel_features is not None:
        width = kernels.bandwidth_or_default(bandwidth, x_source, x_target)
        features = features_at(both.at_most(kernel_features, key), width)
        both = both._replace(rows=features._features(both.rows))
    mean, (x, *_) = maps.centered(both)
    gap = jnp.concatenate([x_source.shares, -x_target.shares]) @ x
    ridge = (
        both.counts @ jnp.vecdot(x, x) / (x_source.total * x_target.total)
        if ridge is None
        else ridge
    )
    # The inverse root of I + m m' / ridge, which is I - shrink m m', makes the problem symmetric.
    total = ridge + gap @ gap
    shrink = divide_or_zero(1.0, total + sqrt_or_zero(ridge) * sqrt_or_zero(total))
    directions = principal_directions(
        both._replace(rows=x - jnp.outer(shrink * x @ gap, gap)), num_components
    )
    matrix = directions - jnp.outer(shrink * gap, gap @ directions)
    common = FeatureMap.create(x_source.origin, mean, matrix)._replace(features=features)
    return FeatureAlignment._from_maps(common, common)
