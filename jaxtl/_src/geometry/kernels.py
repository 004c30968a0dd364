"""Distances, the RBF kernel, its default bandwidth, and the kernel distance between samples."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.compiling import compiled, precise
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.inputs import checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike

Kernel = Callable[[jax.Array, jax.Array], jax.Array]

_MEDIAN_ROWS = 1024
_FUSED_FEATURES = 16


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
    return rbf(table.rows, other, choose_bandwidth(bandwidth, table, other))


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
    return median_distance(tables.read("x", x).rows, None)


def squared_mmd(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    bandwidth: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """The squared maximum mean discrepancy, ``mean K_SS + mean K_TT - 2 mean K_ST``.

    This is the biased form, so it is never negative. Time is quadratic in the rows, memory linear.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        bandwidth: As in :func:`rbf_kernel`.
        weights: Multiply the source rows. They are not rescaled, so they should average 1.

    Example:
        >>> round(jaxtl.squared_mmd([0.0], [2.0], bandwidth=2.0).item(), 4)
        0.7869
    """
    source, target = tables.read_domains(x_source, x_target)
    size, fix = len(source.rows) + len(target), "pass a subsample, or compare fit_kernel_features"
    limits.pairs("squared_mmd", size, size, fix)
    weights = checks.optional_weights(weights, len(source.rows), None, allow_all_zero=True)
    return _squared_mmd(source.rows, target, choose_bandwidth(bandwidth, source, target), weights)


def choose_bandwidth(
    bandwidth: ArrayLike | None, x: tables.Table, other: jax.Array | None = None
) -> jax.Array:
    """Checks a bandwidth, or computes the default from ``x`` and any ``other`` rows."""
    if bandwidth is None:
        return _default_bandwidth(x.rows, x.rows[:0] if other is None else other, x.mask)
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

    left, right = (rows.split_rows(v.T, _FUSED_FEATURES) for v in (x, z))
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


def log_rbf(x: jax.Array, z: jax.Array, bandwidth: jax.Array) -> jax.Array:
    """The exponent of the RBF kernel."""
    if bandwidth.ndim:
        return -0.5 * squared_distances(x / bandwidth, z / bandwidth)
    return -0.5 / bandwidth**2 * squared_distances(x, z)  # A sweep shares the distances.


@compiled
def rbf(x: jax.Array, z: jax.Array, bandwidth: jax.Array) -> jax.Array:
    """The RBF kernel on checked rows."""
    return jnp.exp(log_rbf(x, z, bandwidth))


def kernel_sum(kernel: Kernel, x: jax.Array, z: jax.Array, weights: jax.Array) -> jax.Array:
    """``weights @ kernel(z, x)``, a block of ``z`` at a time."""
    size = rows.block_rows(len(x))
    blocks = rows.split_rows(z, size, "edge"), rows.split_rows(weights, size)
    return rows.sum_blocks(lambda z, w: w @ kernel(z, x), *blocks)


@compiled
def _squared_mmd(
    source: jax.Array, target: jax.Array, bandwidth: jax.Array, weights: jax.Array
) -> jax.Array:
    x = jnp.concatenate([source, target])
    signed = jnp.concatenate([weights / len(source), -rows.row_shares(target, None)])
    return jnp.maximum(signed @ kernel_sum(lambda a, b: rbf(a, b, bandwidth), x, x, signed), 0)


@compiled
def _default_bandwidth(x: jax.Array, other: jax.Array, mask: jax.Array | None) -> jax.Array:
    pooled, mask = rows.pool(x, other, mask)
    _, scale = scaling.mean_and_scale(pooled, mask)
    return scale * median_distance(pooled / scale, mask)


@compiled
def median_distance(x: jax.Array, mask: jax.Array | None, *, size: int = _MEDIAN_ROWS) -> jax.Array:
    """The median non-zero distance within a subsample of at most ``size`` kept rows."""
    sample, real = rows.sample_rows(x, mask, size)
    fixed = jax.lax.stop_gradient(sample)
    squared = jnp.where(real[:, None] & real, squared_distances(fixed, fixed), 0).ravel()
    count = jnp.sum(squared > 0)
    # Every pair appears twice, so these two ranks are the middle pair or the middle two.
    lower = _order_statistic(squared, len(squared) - count // 2 - 1)
    tied = jnp.sum(squared <= lower) > len(squared) - count // 2
    upper = jnp.where(tied, lower, jnp.min(squared, where=squared > lower, initial=jnp.inf))
    i, j = jnp.divmod(jnp.argmax(squared == jnp.stack([lower, upper])[:, None], 1), len(sample))
    middle = jnp.sum((sample[i] - sample[j]) ** 2, axis=1)
    return nan_unless(jnp.isfinite(x).all(), jnp.sqrt(jnp.where(count > 0, middle, 1)).mean())


def _order_statistic(values: jax.Array, rank: jax.Array) -> jax.Array:
    """``sort(values)[rank]`` for non-negative floats, found bit by bit: a sort is far slower."""
    width = 8 * values.dtype.itemsize
    bits = values.view(f"int{width}")

    def set_bit(step: jax.Array, found: jax.Array) -> jax.Array:
        trial = found | (1 << (width - 2 - step).astype(bits.dtype))
        return jnp.where(jnp.sum(bits < trial) <= rank, trial, found)

    return jax.lax.fori_loop(0, width - 1, set_bit, jnp.zeros((), bits.dtype)).view(values.dtype)
