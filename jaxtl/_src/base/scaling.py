"""Column statistics that make results independent of the features' units."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, far_cells, reductions, rows, shards
from jaxtl._src.base.design import Design, as_design
from jaxtl._src.base.floats import divide_or_zero, epsilon, sqrt_or_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.running.branches import rarely
from jaxtl._src.running.cores import core

_FARTHEST = 1e8
_CACHED = 8  # Times fewer rows than a usual block. XLA stores the terms of a CPU's reductions.


def bounds(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """An exact change of units, ``(x - shift) / scale``, that is not differentiated.

    It makes a constant column exactly zero and brings the others into [-1, 1], so that their
    squares neither overflow nor underflow. Masked rows must be finite.
    """
    x, keep = jax.lax.stop_gradient(x), rows.row_mask(x, mask)
    first = shards.first(x, None if mask is None else keep)

    def farthest(x: jax.Array, keep: jax.Array) -> jax.Array:
        return reductions.largest(jnp.abs((x - first) * keep.astype(x.dtype)[:, None]), 0)

    reach = blocks.max_rows(farthest, blocks.size(_CACHED * x.shape[1]), x, keep)
    scale = jnp.fmin(jnp.abs(first) + reach, jnp.finfo(x.dtype).max)
    return jnp.where(reach == 0, first, 0), jnp.where(reach == 0, 1, scale)


@core
def mean_and_deviation(
    x: jax.Array, mask: jax.Array | None, reach: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Each column's mean and standard deviation, exactly zero for a constant column.

    With a ``reach``, a dense table's far cells do not count toward them.
    """
    if isinstance(x, SparseRows | Design):
        return as_design(x).moments(rows.row_shares(x, mask))
    if reach is not None and x.size <= reductions.SMALL:
        return _moments(far_cells.bulk(x, reach), mask)[:2]
    mean, deviation, largest = _moments(x, mask)
    if reach is None:
        return mean, deviation
    # Leaving them out copies the rows, so for a long table it waits until one may be there.
    doubt = jnp.any((largest > reach) | ~jnp.isfinite(deviation))
    return rarely(doubt, lambda: _moments(far_cells.bulk(x, reach), mask)[:2], (mean, deviation))


def _moments(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The means, the deviations, and bounds on the columns' sizes."""
    shift, scale = bounds(x, mask)
    shares = rows.row_shares(x, mask)
    mean = shares @ x
    # Rounding must not move a constant column's mean, and only such a column has a shift.
    mean = jnp.where(shift == 0, mean, shift + (mean - jax.lax.stop_gradient(mean)))
    variance = blocks.sum_rows(
        lambda x, shares: shares @ ((x - mean) / scale) ** 2,
        blocks.size(_CACHED * x.shape[1]),
        x,
        shares,
        mode="edge",
    )
    return mean, scale * sqrt_or_zero(variance), scale


def standardized(x: jax.Array, mean: jax.Array | float, scale: jax.Array) -> jax.Array:
    """``(x - mean) / scale``, held where its fourth power is finite. Only far cells reach that."""
    if isinstance(x, SparseRows):
        return (as_design(x) - mean) / scale
    return jnp.clip((x - mean) / scale, -_FARTHEST, _FARTHEST)


def mean_and_scale(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """What standardises ``x``. A constant column has scale one."""
    mean, deviation = mean_and_deviation(x, mask)
    return mean, jnp.where(deviation == 0, 1, deviation)


def spread(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """A scale for penalties: each column's mean squared deviation over its mean absolute one.

    It is a half for any indicator, however rare. The standard deviation would blow up a rare word
    or level, and leave its noisy coefficient almost unpenalised.
    """
    mean, scale = mean_and_scale(x, mask)
    z = (as_design(x, always=True) - mean) / scale
    absolute = z.column_sums(jnp.abs, rows.row_shares(x, mask))
    if isinstance(x, SparseRows | Design):  # Its constant columns are left with rounding errors.
        absolute = jnp.where(mean_and_deviation(x, mask)[1] == 0, 0, absolute)
    return scale / jnp.where(absolute == 0, 1, absolute)


def moments(*samples: Sample, reach: jax.Array | None = None) -> list[tuple[jax.Array, jax.Array]]:
    """:func:`mean_and_deviation` of each, without the cells that are far in them all together."""
    reach = far_cells.reach_of(samples) if reach is None else reach
    return [mean_and_deviation(sample.rows, sample.counts, reach) for sample in samples]


def pooled_mean_and_scale(
    source: Sample, target: Sample, moments: Any
) -> tuple[jax.Array, jax.Array]:
    """What standardises both domains, without stacking them."""
    (a, a_spread), (b, b_spread) = moments
    share = target.total / (source.total + target.total)
    parts = jnp.stack([a_spread, b_spread, b - a])
    unit = jax.lax.stop_gradient(jnp.abs(parts).max(axis=0))  # Their squares might overflow.
    variance = jnp.stack([1 - share, share, share * (1 - share)]) @ divide_or_zero(parts, unit) ** 2
    return a + share * (b - a), jnp.where(unit == 0, 1, unit * sqrt_or_zero(variance))


def by_part(
    y: jax.Array, weights: jax.Array, parts: jax.Array, count: int
) -> tuple[jax.Array, ...]:
    """The mean and a scale, neither differentiated, of each column of ``y`` in each part.

    A problem that falls into independent parts is solved in these units, so that one on a huge
    scale does not set the others' rounding, nor their tolerance.
    """
    y, used = jax.lax.stop_gradient(y), weights.astype(bool)[:, None]
    sums = blocks.sum_by(jnp.where(used, rows.with_ones(y), 0), parts, count)
    mean = divide_or_zero(sums[:, :-1], sums[:, -1:])
    spread = jax.ops.segment_max(jnp.where(used, jnp.abs(y - mean[parts]), 0), parts, count)
    size = jnp.maximum(spread, epsilon() * jnp.abs(mean))
    return mean, jnp.where(size > 0, size, 1)


def means_and_pooled_scale(moments: Any) -> tuple[jax.Array, ...]:
    """The scale is within the domains: that of the stacked rows grows with the gap."""
    (source_mean, source_spread), (target_mean, target_spread) = moments
    scale = jnp.hypot(source_spread, target_spread) / 2**0.5
    # A feature that is constant in each domain, but not across them, gets a large finite gap.
    scale = jnp.where(scale == 0, 1e-6 * jnp.abs(source_mean - target_mean), scale)
    return source_mean, target_mean, jnp.where(scale == 0, 1, scale)
