"""How much of the target has source rows like it, whatever the ratio."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import far_cells, rows, scaling
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.reductions import some
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry import kernels
from jaxtl._src.inputs import checks
from jaxtl._src.running.cores import composite, core

LOW_OVERLAP = 0.25
MOST_UNSUPPORTED = 0.05
ADVICE = "label some target rows, or fit the model too without the columns that differ"

_ROWS = 1024  # Of each domain.
_MOST_COPIES = 10  # A row that recurs more often is a discrete value, with no surroundings.


class Support(NamedTuple):
    """Two shares of the target, as :class:`ShiftDiagnostics` defines them."""

    overlap: jax.Array
    unsupported: jax.Array

    @classmethod
    def full(cls) -> Self:
        """That of a sample for itself."""
        return cls(*checks.narrow(np.array([1.0, 0.0])))


@composite
def measure_overlap(source: Sample, target: Sample, *, size: int = _ROWS) -> jax.Array:
    """Among so many rows of each domain, with no pass over the others."""
    few = (v._replace(groups=None).at_most(size) for v in (source, target))
    return measure_support(*few).overlap


@composite
def measure_support(source: Sample, target: Sample) -> Support:
    """Among some rows of each domain. The columns' ranges are those of the whole source."""
    few, target = (v._replace(groups=None).at_most(_ROWS) for v in (source, target))
    reach = far_cells.reach_of((few, target))
    moments = scaling.moments(few, target, reach=reach)
    return _support(
        *jax.lax.stop_gradient((source.rows, source.counts, few, target, moments, reach))
    )


@core
def _support(
    x: jax.Array,
    counts: jax.Array | None,
    few: Sample,
    target: Sample,
    moments: list[tuple[jax.Array, jax.Array]],
    reach: jax.Array,
) -> Support:
    scale = scaling.means_and_pooled_scale(moments)[2]
    first, second = (v._replace(rows=scaling.standardized(v.rows, 0, scale)) for v in (few, target))
    squares, radius = _nearest(first, second.rows, far_cells.without_far_rows(few, reach).keep)
    margin = 1 + 8 / jnp.sqrt(rows.row_count(few.rows, few.mask))  # Few rows understate a range.
    outside, by_chance = _out_of_range(x, counts, target.rows, margin * moments[0][1])
    outside |= _past_the_source(first, second, margin)
    # Half as far again in squared distance, and the margin more, which matters with few columns.
    unlike = outside | (squares > 1.5 * radius + margin**2)
    flags = jnp.stack([squares <= radius, unlike]).astype(float)
    overlap, unsupported = flags @ rows.row_counts(unlike, target.counts) / target.total
    # Where most rows pass by chance, the noise in that share would be magnified.
    noise = jnp.sqrt(jnp.abs(1 - by_chance) * (1 / few.total + 1 / target.total))
    excess = jnp.maximum(unsupported - by_chance * (1 + 3 * noise), 0) / jnp.maximum(
        1 - by_chance, epsilon()
    )
    return Support(overlap, excess)


def _nearest(first: Sample, target: jax.Array, usual: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each target row's squared distance to the source, and the source's own 99th percentile."""
    source, real = first.rows, first.keep

    def squared_distances(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """To each source row, and their rounding error."""
        squares = kernels.rough_squared_distances(x, source, real)
        return squares, 16 * epsilon() * (jnp.vecdot(x, x)[:, None] + 1)

    squares, rounding = squared_distances(source)
    copies = squares <= rounding
    nearest = jnp.min(squares, axis=1, where=~copies, initial=jnp.inf)
    nearest = jnp.where((copies.sum(axis=1) > _MOST_COPIES) | jnp.isinf(nearest), 0, nearest)
    farthest, _ = jax.lax.top_k(jnp.where(usual, nearest, 0), min(len(real), _ROWS // 64))
    rank = 0.01 * (real.sum(dtype=float) - 1)  # Of the 99th percentile, from the top.
    radius = jnp.sqrt(farthest) @ jnp.maximum(
        1 - jnp.abs(jnp.arange(float(len(farthest))) - rank), 0
    )
    squares, rounding = squared_distances(target)
    return squares.min(axis=1) - rounding[:, 0], radius**2


def _past_the_source(source: Sample, target: Sample, margin: jax.Array) -> jax.Array:
    """Which target rows pass the source by so many deviations along the gap between the means.

    Among many columns, distances miss a gap that no single column shows. Each row is placed along
    the gap of the others, since with few rows its own part in it would set the domains apart.
    """
    gap = target.shares @ target.rows - source.shares @ source.rows
    first, second = (
        jnp.vecdot(v.rows, gap + sign * v.shares[:, None] * v.rows)
        for v, sign in ((source, 1), (target, -1))
    )
    deviation = jnp.sqrt(source.shares @ (first - source.shares @ first) ** 2)
    return second > first.max(where=source.keep, initial=-jnp.inf) + margin * deviation


def _out_of_range(
    x: jax.Array, counts: jax.Array | None, target: jax.Array, margin: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Which target rows pass a column's range by the margin, and what share would with no shift.

    That share is of the source rows that pass the others' range, as a text with a rare word does.
    """
    keep = rows.row_mask(x, counts)

    def side(x: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = jnp.where(keep[:, None], x, -jnp.inf)
        top = x.max(axis=0)
        near_top = x >= top - margin
        alone = near_top & (near_top.sum(axis=0, dtype=float) == 1)
        return target > top + margin, alone

    outside, alone = (
        some(a | b, 1) for a, b in zip(side(x, target), side(-x, -target), strict=True)
    )
    return outside, rows.row_shares(x, keep) @ alone.astype(float)
