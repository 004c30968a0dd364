"""Nyström features, which turn a linear model into a kernel one."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import filled
from jaxtl._src.inputs.padding import padded_sample
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.running.cores import core
from jaxtl._src.solvers.linear import whitening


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


def fit_kernel_features(
    x: ArrayLike,
    *,
    num_features: int,
    bandwidth: ArrayLike | None = None,
    kernel: kernels.Kernel | None = None,
    key: jax.Array | None = None,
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
    table = tables.read("x", x, center=kernel is None)
    num_features = min(checks.count("num_features", num_features), len(table.rows))
    limits.centers("num_features", num_features, num_features)
    sample = padded_sample(table.rows)
    sample = sample if kernel is None else filled(sample)
    result = boundary.run(
        kernel_features,
        sample.rows,
        sample.mask,
        kernels.choose_bandwidth(bandwidth, table, sample, kernel=kernel),
        checks.key(key),
        num_features=num_features,
    )
    return boundary.finish("fit_kernel_features", result, table, "rescale x or enable float64")


@core
def kernel_features(
    x: jax.Array, mask: jax.Array | None, bandwidth: jax.Array, key: jax.Array, *, num_features: int
) -> KernelFeatures:
    """Fits checked input."""
    return features_at(*rows.sample_rows(x, mask, num_features, key), bandwidth)


def features_at(centers: jax.Array, real: jax.Array, bandwidth: jax.Array) -> KernelFeatures:
    """The features for given centres."""
    matrix = kernels.rbf(centers, centers, bandwidth)
    root = nystrom_root(matrix, real)
    lengths = jnp.sum(jax.lax.stop_gradient(matrix @ root.T) ** 2, axis=1)
    residual = jnp.where(real, jnp.abs(lengths - jnp.diag(matrix)), 0).max()
    return KernelFeatures(
        bandwidth=bandwidth,
        info=Info(converged=jnp.isfinite(residual), num_steps=jnp.int32(1), residual=residual),
        origin=jnp.zeros(centers.shape[1]),  # Other results hold it as it is.
        _centers=centers,
        _whitening=root,
    )


def nystrom_root(matrix: jax.Array, real: jax.Array) -> jax.Array:
    """Whitens the centres' kernel matrix. A centre that is not real gives a zero feature."""
    return jnp.where(real, whitening(jnp.where(real[:, None] & real, matrix, 0)), 0)
