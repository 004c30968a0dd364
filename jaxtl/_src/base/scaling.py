"""The one scaler: column statistics that make results independent of the features' units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, far_cells, rows, shards
from jaxtl._src.base.design import Design, as_design
from jaxtl._src.base.floats import divide_or_zero, epsilon, one_if_zero, sqrt_or_zero
from jaxtl._src.base.rows import Sample, Scales
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.running.cores import core

_CACHED = 8  # Times fewer rows than a usual block. XLA stores the terms of a CPU's reductions.


def with_scales(*samples: Sample) -> tuple[Sample, ...]:
    """Gives one sample, or two that share an origin, their ``scales``, unless they have them."""
    if samples[0].scales is not None:
        return samples
    found = _scales(*(Sample(v.rows, v.mask, v.weights) for v in samples))
    return tuple(v._replace(scales=own) for v, own in zip(samples, found, strict=True))


@core
def _scales(*samples: Sample) -> list[Scales]:
    bound = far_cells.outlier_bound(*samples)
    each = [mean_and_deviation(v.rows, v.used, bound) for v in samples]
    both = each[0] if len(samples) == 1 else pooled(*each, *(v.total for v in samples))  # type: ignore[arg-type]
    return [Scales(bound, *own, *both) for own in each]


class Moments(NamedTuple):
    """Each column's mean, and its standard deviation, which is exactly zero if it is constant."""

    mean: jax.Array
    deviation: jax.Array


def mean_and_deviation(x: Any, mask: jax.Array | None, bound: jax.Array | None = None) -> Moments:
    """The moments of the kept rows. A dense table's cells beyond any ``bound`` do not count."""
    shares = rows.row_shares(x, mask)
    if isinstance(x, SparseRows | Design):
        return Moments(*as_design(x).moments(shares))

    def near(x: jax.Array) -> jax.Array:
        return x if bound is None else far_cells.bulk(x, bound)

    def about_first(x: jax.Array, shares: jax.Array) -> tuple[jax.Array, jax.Array]:
        gaps = near(x) - first  # So that a constant column's mean is exact.
        return shares @ gaps, shares @ jnp.abs(gaps)

    def squares(x: jax.Array, shares: jax.Array) -> jax.Array:
        return shares @ ((near(x) - mean) / unit) ** 2

    first, size = near(shards.first(x, mask)), blocks.size(_CACHED * x.shape[1])
    offset, extent = blocks.sum_rows(about_first, size, x, shares)
    # Squares in this unit neither overflow nor underflow.
    mean, unit = first + offset, one_if_zero(jax.lax.stop_gradient(extent))
    return Moments(
        mean, unit * sqrt_or_zero(blocks.sum_rows(squares, size, x, shares, mode="edge"))
    )


def pooled(first: Moments, second: Moments, n: jax.Array, m: jax.Array) -> Moments:
    """The moments of ``n`` rows and ``m`` more together."""
    share, gap = m / (n + m), second.mean - first.mean
    unit = one_if_zero(jax.lax.stop_gradient(first.deviation + second.deviation + jnp.abs(gap)))
    own, other, gap_squared = ((v / unit) ** 2 for v in (first.deviation, second.deviation, gap))
    variance = own + share * (other - own + (1 - share) * gap_squared)
    return Moments(first.mean + share * gap, unit * sqrt_or_zero(variance))


def within_scale(source: Moments | Scales, target: Moments | Scales) -> jax.Array:
    """The deviation within the domains. That of the stacked rows grows with their gap."""
    larger = jax.lax.stop_gradient(jnp.maximum(source.deviation, target.deviation))
    own, other = (v.deviation / one_if_zero(larger) for v in (source, target))
    # A feature that is constant in each domain, but not across them, gets a large finite gap.
    constant = one_if_zero(1e-6 * jnp.abs(source.mean - target.mean))
    return jnp.where(larger == 0, constant, larger * jnp.sqrt(one_if_zero(own**2 + other**2) / 2))


def spread(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """A scale for penalties: each column's mean squared deviation over its mean absolute one.

    It is a half for any indicator, however rare. The standard deviation would blow up a rare word
    or level, and leave its noisy coefficient almost unpenalised.
    """
    mean, deviation = mean_and_deviation(x, mask)
    z = (as_design(x, always=True) - mean) / one_if_zero(deviation)
    absolute = z.column_sums(jnp.abs, rows.row_shares(x, mask))
    return one_if_zero(divide_or_zero(deviation, absolute))


def by_part(
    y: jax.Array, weights: jax.Array, parts: jax.Array, count: int
) -> tuple[jax.Array, ...]:
    """The mean and a scale, neither differentiated, of each column of ``y`` in each part.

    A problem that falls into independent parts is solved in these units, so that one on a huge
    scale does not set the others' rounding, nor their tolerance.
    """
    y = jax.lax.stop_gradient(y)
    sums = blocks.sum_by(rows.masked(rows.with_ones(y), weights), parts, count)
    mean = divide_or_zero(sums[:, :-1], sums[:, -1:])
    spread = jax.ops.segment_max(rows.masked(jnp.abs(y - mean[parts]), weights), parts, count)
    return mean, one_if_zero(jnp.maximum(spread, epsilon() * jnp.abs(mean)))
