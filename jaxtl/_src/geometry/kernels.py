"""Distances, the RBF kernel, its default bandwidth, and the kernel distance between samples."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.floats import one_if_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.scaling import with_scales
from jaxtl._src.geometry.custom_kernel import CustomKernel, read_kernel
from jaxtl._src.geometry.custom_kernel import Kernel as Kernel
from jaxtl._src.inputs import checks, limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows, reads
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.readers import any_weights
from jaxtl._src.running.cores import core, precise
from jaxtl._src.solvers.median import middle_values

_MEDIAN_ROWS = 1024
_FUSED_FEATURES = 16
_LOG_OF_ZERO = -1e4


reads("kernel")(lambda *_: None)  # The method gets it as the bandwidth.


@reads("bandwidth")
def read_bandwidth(name: str, value: ArrayLike | None, call: Call, positive: bool = False) -> Any:
    """Reads one width, or one for each feature; or a kernel, which may have to be ``positive``."""
    if (kernel := call.given.get("kernel")) is None:
        return None if value is None else check_bandwidth(value, len(call.table.origin))
    if value is not None:
        raise ValueError("bandwidth belongs to the RBF kernel, which kernel replaces; pass one.")
    return read_kernel(kernel, call.sample(next(iter(call.tables))).rows, positive=positive)


read_positive_kernel = partial(read_bandwidth, positive=True)


def check_bandwidth(bandwidth: ArrayLike, width: int) -> jax.Array:
    """Checks one width, or one for each of so many features."""
    array = checks.numeric("bandwidth", bandwidth)
    if array.shape not in ((), (width,)):
        raise ValueError(
            f"bandwidth has shape {array.shape}; pass one number, or one for each of the "
            f"{width} features."
        )
    return checks.in_range("bandwidth", array, positive=True)


def _limit_entries(call: Call) -> None:
    limits.entries("The kernel", (call.num_rows, call.length("z")), "use fit_kernel_features")


def _limit_pairs(call: Call) -> None:
    fix = "pass a subsample, or compare fit_kernel_features"
    limits.pairs(call.name, call.all_rows, call.all_rows, fix)


@public(Rows(quadratic=True), check=_limit_entries, returns=("x", "z"))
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
    return rbf(x.rows, z.rows, bandwidth_or_default(bandwidth, x, z))


@public()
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
    return median_distance(x)


@public(check=_limit_pairs, weights=any_weights)
def squared_mmd(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    bandwidth: ArrayLike | None = None,
    kernel: Kernel | None = None,
    weights: OrDefault = None,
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
    width, x = (
        bandwidth_or_default(bandwidth, x_source, x_target),
        jnp.concatenate([x_source.rows, x_target.rows]),
    )
    signed = jnp.concatenate([weights * x_source.shares, -x_target.shares])
    return jnp.maximum(signed @ kernel_sum(partial(rbf, bandwidth=width), x, x, signed), 0)


@jax.custom_jvp
@precise
def squared_distances(x: jax.Array, z: jax.Array) -> jax.Array:
    """Squared distances, summed from differences.

    Expanding the square into a matrix product is faster, but in float32 it loses the distance
    between close rows, which is all that a narrow kernel sees.
    """

    def add(total: jax.Array, columns: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + (columns[0][:, None] - columns[1]) ** 2, None

    columns, d = (x.T, z.T), x.shape[1]
    if d < 2 * _FUSED_FEATURES:
        # With no loop left, XLA would fuse the rows' own arithmetic into the pass, where equal rows
        # round differently and reads are strided. An exact product makes it store the columns.
        columns = jax.tree.map(lambda v: np.eye(d, dtype=v.dtype) @ v, columns)
    # Unrolled, a group of features fuses into one pass; a reduction may store (n, m, d).
    return jax.lax.scan(add, jnp.zeros((len(x), len(z))), columns, unroll=_FUSED_FEATURES)[0]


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
        return jnp.where(values == 0, _LOG_OF_ZERO, jnp.log(one_if_zero(values)))
    if bandwidth.ndim:
        return -0.5 * squared_distances(x / bandwidth, z / bandwidth)
    return -0.5 / bandwidth**2 * squared_distances(x, z)  # A sweep shares the distances.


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


def bandwidth_or_default(bandwidth: Any, *samples: Sample) -> Any:
    """By default, each feature's scale times the median standardised distance in the samples."""
    return _default_bandwidth(*with_scales(*samples)) if bandwidth is None else bandwidth


@core
def _default_bandwidth(first: Sample, *other: Sample) -> jax.Array:
    few = rows.sample_pool(first, other[0], _MEDIAN_ROWS) if other else first.at_most(_MEDIAN_ROWS)
    scale = first.scales.scale
    return scale * median_distance(few._replace(rows=few.rows / scale))


def median_distance(sample: Sample, size: int = _MEDIAN_ROWS) -> jax.Array:
    """The median non-zero distance among at most ``size`` kept rows, or 1 if there is none."""
    few = sample._replace(groups=None).at_most(size)
    squared = few.masked(few.masked(squared_distances(few.rows, few.rows)).T)
    middle = middle_values(squared, jax.lax.stop_gradient(few.weights))
    return jnp.sqrt(one_if_zero(middle)).mean()
