"""How much of the target has source rows like it, whatever the ratio."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import far_cells, rows, scaling
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.rows import Sample, standardized
from jaxtl._src.base.scaling import with_scales
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.geometry import kernels
from jaxtl._src.running.cores import composite, core
from jaxtl._src.running.devices import fetch

LOW_OVERLAP = 0.25
MOST_UNSUPPORTED = 0.05
ADVICE = "label some target rows, or fit the model too without the columns that differ"

_ROWS = 1024  # Of each domain.
_MOST_COPIES = 10  # A row that recurs more often is a discrete value, with no surroundings.


class Support(NamedTuple):
    """Two shares of the target, as :class:`ShiftDiagnostics` defines them."""

    overlap: jax.Array
    unsupported: jax.Array


@composite
def measure_overlap(source: Sample, target: Sample, *, size: int = _ROWS) -> jax.Array:
    """Among so many rows of each domain, with no pass over the others."""
    return measure_support(source.at_most(size), target.at_most(size)).overlap


def measure_support(source: Sample, target: Sample) -> Support:
    """Among some rows of each domain. The columns' ranges are those of the whole source."""
    source, target = with_scales(
        *(v._replace(groups=None, copies=None).sketched() for v in (source, target))
    )
    return _support(source, source.at_most(_ROWS), target.at_most(_ROWS))


@core
def _support(source: Sample, few: Sample, target: Sample) -> Support:
    scales, scale = source.scales, scaling.within_scale(source.scales, target.scales)
    margin = 1 + 8 / jnp.sqrt(rows.row_count(few.rows, few.mask))  # Few rows understate a range.
    outside, by_chance = _out_of_range(source, target.rows, margin * scales.deviation)
    usual = far_cells.without_far_rows(few, scales.outlier_bound).keep
    few, target = (v._replace(rows=standardized(v.rows, 0, scale)) for v in (few, target))
    squares, radius = _nearest(few, target.rows, usual)
    # Half as far again in squared distance, and the margin more, which matters with few columns.
    unlike = outside | _past_the_source(few, target, margin) | (squares > 1.5 * radius + margin**2)
    overlap, unsupported = (
        jnp.stack([squares <= radius, unlike]).astype(float) @ target.counts / target.total
    )
    # Where most rows pass by chance, the noise in that share would be magnified.
    noise = jnp.sqrt(jnp.abs(1 - by_chance) * (1 / few.total + 1 / target.total))
    excess = jnp.maximum(unsupported - by_chance * (1 + 3 * noise), 0) / jnp.maximum(
        1 - by_chance, epsilon()
    )
    return jax.lax.stop_gradient(Support(overlap, excess))


def _nearest(source: Sample, target: jax.Array, usual: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each target row's squared distance to the source, and the source's own 99th percentile."""
    n, both = len(source.rows), jnp.concatenate([source.rows, target])
    squares = kernels.rough_squared_distances(both, source.rows, source.keep)
    rounding = 16 * epsilon() * (jnp.vecdot(both, both) + 1)
    copies = squares[:n] <= rounding[:n, None]
    nearest = jnp.where(copies, jnp.inf, squares[:n]).min(axis=1)
    nearest = jnp.where(
        usual & (copies.sum(axis=1) <= _MOST_COPIES) & (nearest < jnp.inf), nearest, 0
    )
    farthest, _ = jax.lax.top_k(nearest, min(n, _ROWS // 64))
    rank = 0.01 * (
        rows.row_count(nearest, source.mask) - 1
    )  # Of the 99th percentile, from the top.
    radius = jnp.sqrt(farthest) @ jnp.maximum(
        1 - jnp.abs(jnp.arange(float(len(farthest))) - rank), 0
    )
    return squares[n:].min(axis=1) - rounding[n:], radius**2


def _past_the_source(source: Sample, target: Sample, margin: jax.Array) -> jax.Array:
    """Which target rows pass the source by so many deviations along the gap between the means.

    Among many columns, distances miss a gap that no single column shows. Each row is placed along
    the gap of the others, since with few rows its own part in it would set the domains apart.
    """
    own, other = source.shares, target.shares
    gap = other @ target.rows - own @ source.rows
    first = jnp.vecdot(source.rows, gap + own[:, None] * source.rows)
    second = jnp.vecdot(target.rows, gap - other[:, None] * target.rows)
    deviation = jnp.sqrt(own @ (first - own @ first) ** 2)
    return second > source.masked(first, -jnp.inf).max() + margin * deviation


def _out_of_range(
    source: Sample, target: jax.Array, margin: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Which target rows pass a column's range by the margin, and what share would with no shift.

    That share is of the source rows that pass the others' range, as a text with a rare word does.
    """

    def side(x: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = source.masked(x, -jnp.inf)
        top = x.max(axis=0)
        near_top = x >= top - margin
        return target > top + margin, near_top & (near_top.sum(axis=0, dtype=float) == 1)

    sides = side(source.rows, target), side(-source.rows, -target)
    outside, alone = (jnp.any(a | b, axis=1) for a, b in zip(*sides, strict=True))
    return outside, rows.row_shares(alone, source.mask) @ alone.astype(float)


def warn_if_low(overlap: jax.Array) -> None:
    """Warns of a low overlap."""
    if (overlap := fetch(overlap)) < LOW_OVERLAP:
        warn(
            f"Only {overlap:.0%} of x_target lies near a row of x_source, and weights cannot stand "
            f"in for missing rows; {ADVICE}.",
            OverlapWarning,
        )
