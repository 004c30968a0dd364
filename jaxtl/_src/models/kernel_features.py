"""Nyström features, which turn a linear model into a kernel one."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.solvers.linear import diagonal_of, whitening


class KernelFeatures(RowFunction, tag="jaxtl/kernel-features"):
    """A feature map whose inner products approximate the RBF kernel.

    Attributes:
        bandwidth: The kernel's width, or one for each feature.
        info: Whether the centres' kernel matrix could be factored.
    """

    bandwidth: jax.Array = given_field()
    info: Info
    _centers: jax.Array = given_field()
    _whitening: jax.Array

    def transform(self, x: ArrayLike) -> jax.Array:
        """Features of shape ``(n, num_features)``."""
        return self._evaluate(KernelFeatures._features, x)

    def _features(self, x: jax.Array) -> jax.Array:
        return kernels.rbf(x, self._centers, self.bandwidth) @ self._whitening.T


@public(fix="rescale x or enable float64")
def fit_kernel_features(
    x: ArrayLike,
    *,
    num_features: int,
    bandwidth: ArrayLike | None = None,
    kernel: kernels.Kernel | None = None,
    key: OrDefault = None,
) -> KernelFeatures:
    """Nyström features: ``transform(a) @ transform(b).T`` approximates ``rbf_kernel(a, b)``.

    Args:
        x: The rows to draw centres from, shape ``(n, d)``. The draw has no gradient; the centres
            that are drawn do.
        num_features: The number of centres. More than ``n`` uses every row, giving ``n`` features.
        bandwidth: One width, or one for each feature. ``None`` is each feature's standard
            deviation times the median distance between standardised rows.
        kernel: Replaces the RBF, as in :func:`fit_kmm`.
        key: Draws the centres. ``None`` is a fixed seed.

    Returns:
        A map with ``transform(x)``, ``bandwidth`` and ``info``, whose residual is the largest error
        in the kernel's diagonal at the centres.

    Example:
        >>> x = jnp.linspace(0, 6, 50)
        >>> features = jaxtl.fit_kernel_features(x, num_features=10).transform(x)
        >>> model = jaxtl.fit_iwls(features, jnp.sin(x), ridge=1e-6)
        >>> bool(jnp.abs(model.predict(features) - jnp.sin(x)).max() < 0.02)
        True
    """
    centers = x.at_most(num_features, key)
    return features_at(centers, kernels.bandwidth_or_default(bandwidth, x))._replace(origin=None)


def features_at(centers: Sample, bandwidth: jax.Array) -> KernelFeatures:
    """The features for given centres."""
    matrix = kernels.rbf(centers.rows, centers.rows, bandwidth)
    root = nystrom_root(matrix, centers.mask)
    lengths = jnp.sum((matrix @ root.T) ** 2, axis=1)
    residual = jax.lax.stop_gradient(centers.masked(jnp.abs(lengths - diagonal_of(matrix))).max())
    return KernelFeatures(
        bandwidth=bandwidth,
        info=Info(converged=jnp.isfinite(residual), num_steps=jnp.int32(1), residual=residual),
        origin=jnp.zeros(centers.rows.shape[1]),  # Other results hold it as it is.
        _centers=centers.rows,
        _whitening=root,
    )


def nystrom_root(matrix: jax.Array, real: jax.Array | None) -> jax.Array:
    """Whitens the centres' kernel matrix. A centre that is not real gives a zero feature."""
    return rows.masked(whitening(rows.masked(rows.masked(matrix, real).T, real)).T, real).T
