"""Distances, the RBF kernel, its default bandwidth, and the kernel distance between samples."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, rows, scaling
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import all_finite, nan_unless
from jaxtl._src.geometry.custom_kernel import CustomKernel, read_kernel
from jaxtl._src.geometry.custom_kernel import Kernel as Kernel
from jaxtl._src.inputs import checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import read_domains
from jaxtl._src.inputs.padding import Padding, padded_sample
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.running.cores import composite, core, precise
from jaxtl._src.solvers.median import middle_values

_MEDIAN_ROWS = 1024
_FUSED_FEATURES = 16
_LOG_OF_ZERO = -1e4


def rbf_kernel(x: ArrayLike, z: ArrayLike, *, bandwidth: ArrayLike | None) -> jax.Array:
    """The Gaussian kernel ``exp(-|x - z|² / (2 bandwidth²))`` between two sets of rows.

    Args:
        x: Shape ``(n, d)``.
        z: Shape ``(m, d)``.
        bandwidth: One width, or one for each feature, in the data's units. ``None`` is each
            feature's standard deviation times the median distance between standardised rows,
            both taken over ``x`` and ``z`` together.

    Returns:
        Shape ``(n, m)``.

    Example:
        >>> round(jaxtl.rbf_kernel([0.0], [2.0], bandwidth=2.0).item(), 4)
        0.6065
    """
    table = tables.read("x", x)
    other = tables.read_like("z", z, "x", table.origin, table.columns)
    limits.entries("The kernel", (len(table.rows), len(other)), "use fit_kernel_features")
    left, right = (Padding.of(len(v), fine=True) for v in (table.rows, other))
    first, second = left.sample(table.rows), right.sample(other)
    kernel = rbf(first.rows, second.rows, choose_bandwidth(bandwidth, table, first, second))
    return right.trim(left.trim(kernel), axis=1)


def median_bandwidth(x: ArrayLike) -> jax.Array:
    """The median non-zero distance between rows, or 1 if all rows are equal.

    It is exact up to 1,024 rows, and taken over a fixed subsample of that size beyond. The features
    are used as they are; ``bandwidth=None`` elsewhere standardises them first.

    Args:
        x: Shape ``(n, d)``.

    Example:
        >>> jaxtl.median_bandwidth([0.0, 1.0, 3.0]).item()
        2.0
    """
    return median_distance(padded_sample(tables.read("x", x).rows))


@same_row_order
def squared_mmd(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    bandwidth: ArrayLike | None = None,
    kernel: Kernel | None = None,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """The squared maximum mean discrepancy, ``mean K_SS + mean K_TT - 2 mean K_ST``.

    This is the biased form, so it is never negative. Time is quadratic in the rows, memory linear.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        bandwidth: As in :func:`rbf_kernel`.
        kernel: Replaces the RBF, as in :func:`fit_kmm`.
        weights: Multiply the source rows. They are not rescaled, so they should average 1.

    Example:
        >>> round(jaxtl.squared_mmd([0.0], [2.0], bandwidth=2.0).item(), 4)
        0.7869
    """
    source, target, table, padding, m = read_domains(x_source, x_target, raw=kernel is not None)
    size, fix = padding.num_rows + m, "pass a subsample, or compare fit_kernel_features"
    limits.pairs("squared_mmd", size, size, fix)
    weights = checks.optional_weights(weights, padding.num_rows, None, allow_all_zero=True)
    width = choose_bandwidth(bandwidth, table, source, target, kernel=kernel)
    return _squared_mmd(source, target, width, padding(weights))


def choose_bandwidth(
    bandwidth: ArrayLike | None,
    x: tables.Table,
    *samples: Sample,
    kernel: Any = None,
    positive: bool = False,
) -> Any:
    """Checks a bandwidth for ``x``, or computes the default from the samples together.

    A ``kernel`` takes its place, and may have to be ``positive``. The samples must then be raw.
    """
    if kernel is not None:
        return read_kernel(kernel, bandwidth, samples[0].rows, positive=positive)
    if bandwidth is None:
        return default_bandwidth(samples)
    return check_bandwidth(bandwidth, x)


def check_bandwidth(bandwidth: ArrayLike, x: tables.Table, *, allow_inf: bool = False) -> jax.Array:
    """Checks one width, or one for each feature."""
    array = checks.numeric("bandwidth", bandwidth)
    if array.shape not in ((), x.origin.shape):
        raise ValueError(
            f"bandwidth has shape {array.shape}; pass one number, or one for each of the "
            f"{len(x.origin)} features."
        )
    if allow_inf and not array.ndim:
        return checks.require("bandwidth", checks.narrow(array), lambda v: v > 0, "pass it above 0")
    return checks.in_range("bandwidth", array, positive=True)


@jax.custom_jvp
@precise
def squared_distances(x: jax.Array, z: jax.Array) -> jax.Array:
    """Squared distances, summed from differences.

    Expanding the square into a matrix product is faster, but in float32 it loses the distance
    between close rows, which is all that a narrow kernel sees.
    """

    def add(total: jax.Array, columns: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        # Unrolled, a group of features fuses into one pass; a reduction may store (n, m, d).
        for a, b in zip(*columns, strict=True):
            total += (a[:, None] - b) ** 2
        return total, None

    left, right = (blocks.split(v.T, _FUSED_FEATURES) for v in (x, z))
    if len(right) == 1 and len(x) >= _FUSED_FEATURES:
        # XLA would fuse the transpose into the pass, whose strided reads then double its time.
        # A product with the identity is exact, and makes it store the columns first.
        right = jnp.eye(right.shape[1]) @ right
    return jax.lax.scan(add, jnp.zeros((len(x), len(z))), (left, right))[0]


@squared_distances.defjvp
@precise
def _squared_distances_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Automatic differentiation would store the (n, m, d) differences.
    (x, z), (dx, dz) = primals, tangents
    tangent = jnp.vecdot(x, dx)[:, None] + jnp.vecdot(z, dz) - dx @ z.T - x @ dz.T
    return squared_distances(x, z), 2 * tangent


def rough_squared_distances(x: jax.Array, z: jax.Array, real: jax.Array | bool = True) -> jax.Array:
    """By one product, with errors in proportion to the norms; infinite to rows not ``real``."""
    return jnp.vecdot(x, x)[:, None] + jnp.where(real, jnp.vecdot(z, z), jnp.inf) - 2 * x @ z.T


def log_rbf(x: jax.Array, z: jax.Array, bandwidth: jax.Array) -> jax.Array:
    """The exponent of the RBF kernel, or the log of a custom one."""
    if isinstance(bandwidth, CustomKernel):
        values = bandwidth(x, z)
        return jnp.where(values == 0, _LOG_OF_ZERO, jnp.log(jnp.where(values == 0, 1, values)))
    if bandwidth.ndim:
        return -0.5 * squared_distances(x / bandwidth, z / bandwidth)
    return -0.5 / bandwidth**2 * squared_distances(x, z)  # A sweep shares the distances.


@core
def rbf(x: jax.Array, z: jax.Array, bandwidth: jax.Array) -> jax.Array:
    """The RBF kernel, or a custom one, on checked rows."""
    if isinstance(bandwidth, CustomKernel):
        return bandwidth(x, z)
    return jnp.exp(log_rbf(x, z, bandwidth))


def kernel_sum(kernel: Kernel, x: jax.Array, z: jax.Array, weights: jax.Array) -> jax.Array:
    """``weights @ kernel(z, x)``, a block of ``z`` at a time."""
    return blocks.sum_rows(
        lambda z, w: w @ kernel(z, x), blocks.size(len(x)), z, weights, mode="edge"
    )


@core
def _squared_mmd(
    source: Sample, target: Sample, bandwidth: jax.Array, weights: jax.Array
) -> jax.Array:
    x = jnp.concatenate([source.rows, target.rows])
    signed = jnp.concatenate([weights * source.shares, -target.shares])
    return jnp.maximum(signed @ kernel_sum(lambda a, b: rbf(a, b, bandwidth), x, x, signed), 0)


@composite
def default_bandwidth(samples: tuple[Sample, ...]) -> jax.Array:
    """Each feature's scale times the median standardised distance, over one sample or two."""
    sample, scale = _standardized_subsample(samples, scaling.moments(*samples))
    return _scaled_median(sample, scale)


@core
def _standardized_subsample(samples: tuple[Sample, ...], moments: Any) -> tuple[Sample, jax.Array]:
    _, scale = scaling.pooled_mean_and_scale(samples[0], samples[-1], [moments[0], moments[-1]])
    samples = tuple(sample._replace(groups=None) for sample in samples)
    if len(samples) > 1 and sum(len(sample.rows) for sample in samples) > _MEDIAN_ROWS:
        few = rows.sample_pool(samples[0], samples[1], _MEDIAN_ROWS)
    else:
        few = functools.reduce(rows.pool, samples).at_most(_MEDIAN_ROWS)
    return few._replace(rows=few.rows / scale), scale


@core
def _scaled_median(sample: Sample, scale: jax.Array) -> jax.Array:
    return scale * median_distance(sample)


@core
def median_distance(sample: Sample, *, size: int = _MEDIAN_ROWS) -> jax.Array:
    """The median non-zero distance among at most ``size`` kept rows."""
    few = sample._replace(groups=None).at_most(size)
    x, weights = jax.lax.stop_gradient((few.rows, few.weights))
    squared = jnp.where(few.keep[:, None] & few.keep, squared_distances(x, x), 0)
    middle = _at_pairs(few.rows, squared, middle_values(squared, weights))
    return nan_unless(all_finite(sample.rows), jnp.sqrt(jnp.where(middle > 0, middle, 1)).mean())


@jax.custom_jvp
def _at_pairs(x: jax.Array, squared: jax.Array, values: jax.Array) -> jax.Array:
    """Some of the squared distances between rows, with their derivatives in the rows."""
    return values


@_at_pairs.defjvp
def _at_pairs_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, squared, values = primals
    i, j = jnp.unravel_index(
        jnp.abs(squared.reshape(-1, 1) - values[None]).argmin(0), squared.shape
    )
    return _at_pairs(*primals), 2 * jnp.sum((x[i] - x[j]) * (tangents[0][i] - tangents[0][j]), 1)
