"""Distances, the RBF kernel, its default bandwidth, and the kernel distance between samples."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import any_in_batch, nan_unless, select
from jaxtl._src.geometry.custom_kernel import CustomKernel, read_kernel
from jaxtl._src.geometry.custom_kernel import Kernel as Kernel
from jaxtl._src.inputs import checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import read_domains
from jaxtl._src.inputs.outliers import without_outliers
from jaxtl._src.inputs.padding import Padding, padded_sample
from jaxtl._src.running.cores import compiled, intensive, precise, staged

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
    source, target, table, padding, m, _ = read_domains(
        x_source, x_target, tame=False, raw=kernel is not None
    )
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
        return default_bandwidth(without_outliers(*samples))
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
    """The exponent of the RBF kernel, or the log of a custom one."""
    if isinstance(bandwidth, CustomKernel):
        values = bandwidth(x, z)
        return jnp.where(values == 0, _LOG_OF_ZERO, jnp.log(jnp.where(values == 0, 1, values)))
    if bandwidth.ndim:
        return -0.5 * squared_distances(x / bandwidth, z / bandwidth)
    return -0.5 / bandwidth**2 * squared_distances(x, z)  # A sweep shares the distances.


@intensive
def rbf(x: jax.Array, z: jax.Array, bandwidth: jax.Array) -> jax.Array:
    """The RBF kernel, or a custom one, on checked rows."""
    if isinstance(bandwidth, CustomKernel):
        return bandwidth(x, z)
    return jnp.exp(log_rbf(x, z, bandwidth))


def kernel_sum(kernel: Kernel, x: jax.Array, z: jax.Array, weights: jax.Array) -> jax.Array:
    """``weights @ kernel(z, x)``, a block of ``z`` at a time."""
    size = rows.block_rows(len(x))
    blocks = rows.split_rows(z, size, "edge"), rows.split_rows(weights, size)
    return rows.sum_blocks(lambda z, w: w @ kernel(z, x), *blocks)


@intensive
def _squared_mmd(
    source: Sample, target: Sample, bandwidth: jax.Array, weights: jax.Array
) -> jax.Array:
    x = jnp.concatenate([source.rows, target.rows])
    signed = jnp.concatenate([weights * source.shares, -target.shares])
    return jnp.maximum(signed @ kernel_sum(lambda a, b: rbf(a, b, bandwidth), x, x, signed), 0)


@staged
def default_bandwidth(samples: tuple[Sample, ...]) -> jax.Array:
    """Each feature's scale times the median standardised distance, over one sample or two."""
    return _scaled_median(*_standardized_subsample(samples, scaling.moments(*samples)))


@compiled
def _standardized_subsample(samples: tuple[Sample, ...], moments: Any) -> tuple[Sample, jax.Array]:
    _, scale = scaling.pooled_mean_and_scale(samples[0], samples[-1], [moments[0], moments[-1]])
    if len(samples) > 1:
        few = rows.sample_pool(samples[0], samples[1], _MEDIAN_ROWS)
    else:
        few = samples[0]._replace(groups=None).at_most(_MEDIAN_ROWS)
    return few._replace(rows=few.rows / scale), scale


@intensive
def _scaled_median(sample: Sample, scale: jax.Array) -> jax.Array:
    return scale * median_distance(sample)


class _Bracket(NamedTuple):
    """Two thresholds about the median, and the pairs at or above each."""

    low: jax.Array
    high: jax.Array
    surplus: jax.Array
    lack: jax.Array
    above_low: jax.Array
    above_high: jax.Array
    rose: jax.Array


@intensive
def median_distance(sample: Sample, *, size: int = _MEDIAN_ROWS) -> jax.Array:
    """The median non-zero distance among at most ``size`` kept rows."""
    few = sample._replace(groups=None).at_most(size)
    x, w = jax.lax.stop_gradient((few.rows, few.weights))
    squared = jnp.where(few.keep[:, None] & few.keep, squared_distances(x, x), 0)
    if squared.dtype != jnp.float32:  # A TPU cannot read the bits of a float64.
        squared = divide_or_zero(squared, squared.max()).astype(jnp.float32)
    # Stored once behind a branch. Computed again for each use, an
    # entry might be rounded differently.
    bits = jax.lax.cond(
        any_in_batch(x[0, 0] == x[0, 0]),
        lambda: squared.view(jnp.int32),
        lambda: jnp.zeros_like(squared, jnp.int32),
    )

    def amount(pairs: jax.Array) -> jax.Array:
        return pairs.sum(dtype=jnp.int32) if w is None else w @ pairs.astype(float) @ w

    def narrow(old: _Bracket) -> _Bracket:
        share = jnp.where(old.lack > 0, old.surplus / (old.surplus + old.lack), 0.5)
        trial = old.low + (share * (old.high - old.low).astype(float)).astype(jnp.int32)
        trial = trial.clip(old.low + 1, old.high - 1)
        above = amount(bits >= trial)
        excess, rise = (
            (2 * above - positive).astype(float) - 0.5 * (w is None),
            2 * above > positive,
        )
        damping = jnp.where(rise == old.rose, 0.5, 1)  # The Illinois rule, so that both ends move.
        raised = old._replace(low=trial, surplus=excess, lack=old.lack * damping, above_low=above)
        lowered = old._replace(
            high=trial, lack=-excess, surplus=old.surplus * damping, above_high=above
        )
        return select(rise, raised, lowered)._replace(rose=rise)

    def is_wide(ends: _Bracket) -> jax.Array:
        several = (w is not None) | (ends.above_low - ends.above_high > 2)
        return several & (ends.high - ends.low > 1)

    # The lower of the two middle values, by false position on the bits: a sort is far slower.
    positive, most = amount(bits > 0), np.iinfo(np.int32).max
    half, least = positive.astype(float), jnp.min(bits, where=bits > 0, initial=most)
    start = _Bracket(least, bits.max() + 2, half, half, positive, 0 * positive, jnp.array(True))
    end = jax.lax.while_loop(is_wide, narrow, start)
    lower = jnp.max(bits, where=bits < end.high, initial=0)
    following = jnp.min(bits, where=bits > lower, initial=most)
    middles = jnp.stack([lower, jnp.where(2 * end.above_high < positive, lower, following)])
    i = jax.vmap(lambda v: (bits == v).any(axis=1).argmax())(middles)
    j = (bits[i] == middles[:, None]).argmax(axis=1)
    middle = jnp.where(positive > 0, jnp.sum((few.rows[i] - few.rows[j]) ** 2, axis=1), 1)
    return nan_unless(jnp.isfinite(sample.rows).all(), jnp.sqrt(middle).mean())
