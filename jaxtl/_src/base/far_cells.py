"""Cells that a wide gap parts from the rest of their column, so that they must not set its scale.

Rows are taken about an origin amid them. Going outward from the bulk of a subsample, each value may
be followed by one four times as far, or more if the tail is long. A column's reach is the first
such limit that no value meets, so a long tail lies within it, and a lone value or subgroup beyond.
"""

import jax
import jax.numpy as jnp

from jaxtl._src.base import reductions, rows
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.running.cores import composite, core

_SAMPLE_ROWS = 512  # Of all the tables together.
_BULK = 0.9  # The share of a column's values that are never far.
_MOST_OF_A_TABLE = 0.25  # The share of any one table that may be far.
_LONE = 0.002  # The share of the rows that far cells may have, beyond one, and be no subgroup.
_LEAST_VARYING = 10  # With fewer rows off its origin, a column has no scale to judge by.
_NARROW_TABLE = 16  # Features. More give more false alarms, and make any one cell matter less.


@core
def reach_of(samples: tuple[Sample, ...]) -> jax.Array:
    """How far from the origin each column's cells may lie. It has no gradient.

    In sparse rows, most cells that are not zero are rare, and none is taken to be far.
    """
    if isinstance(samples[0].rows, SparseRows):
        return jnp.full(samples[0].rows.shape[1], jnp.inf)
    samples = jax.lax.stop_gradient(samples)
    few = [rows.sample_rows(v.rows, v.mask, _SAMPLE_ROWS // len(samples)) for v in samples]
    sizes = jnp.vstack([jnp.where(real[:, None] & (x != 0), abs(x), jnp.inf) for x, real in few])
    # Positive floats have the order of their bits, which sort several times faster.
    sizes = (
        jax.lax.sort(sizes.T.astype(jnp.float32).view(jnp.int32)).view(jnp.float32).astype(float)
    )
    following = jnp.pad(sizes[:, 1:], ((0, 0), (0, 1)), constant_values=jnp.inf)
    # Running counts, as one product: of the values, and of the distinct ones.
    steps = jnp.stack([sizes < jnp.inf, following > sizes]).astype(float)
    counts = steps @ jnp.tri(sizes.shape[1], dtype=float).T
    (seen, distinct), (varying, levels) = counts, counts[..., -1:]
    # A sparse column that was scaled in each domain has two zeros, and their gap is not its scale.
    beyond_bulk = (seen > _BULK * (varying - 1)) & (2 * distinct >= levels)
    usual = reductions.least(jnp.where(beyond_bulk, sizes, jnp.inf), 1)[:, None]
    limits = sizes * jnp.maximum(4, 2 * sizes / usual) * max(1, len(sizes) / _NARROW_TABLE) ** 0.5
    at_gap = (sizes >= usual) & (following > limits) & (varying >= _LEAST_VARYING)
    reach = reductions.least(jnp.where(at_gap, limits, jnp.inf), 1)
    for x, real in few:  # Much of a small table can be a small part of the whole.
        excess = real.astype(float) @ (is_far(x, reach).astype(float) - _MOST_OF_A_TABLE)
        reach = jnp.where(excess > 0, jnp.inf, reach)
    return reach


@core
def lone_reach(samples: tuple[Sample, ...], reach: jax.Array) -> jax.Array:
    """``reach``, but infinite in a column whose far cells are enough to be a subgroup."""
    if isinstance(samples[0].rows, SparseRows):
        return reach
    counts = sum(v.keep.astype(float) @ is_far(v.rows, reach).astype(float) for v in samples)
    total = sum(rows.row_count(v.rows, v.mask) for v in samples)
    return jnp.where(counts <= 1 + _LONE * total, reach, jnp.inf)


def is_far(x: jax.Array, reach: jax.Array) -> jax.Array:
    """Which cells lie beyond their column's reach."""
    return jnp.abs(x) > reach


def bulk(x: jax.Array, reach: jax.Array) -> jax.Array:
    """What to take a scale from, and never to fit: each far cell counts as lying at the origin."""
    return jnp.where(is_far(x, reach), 0, x)


def without_far_rows(sample: Sample, reach: jax.Array) -> Sample:
    """Masks the rows that have a far cell. If that is most of them, they are no exception."""
    far = reductions.some(is_far(sample.rows, reach), 1)
    return sample.only(~far | (sample.shares @ far.astype(float) > 0.5))


@composite
def without_lone_rows(sample: Sample) -> Sample:
    """Masks each row with a lone far cell, for a method whose whole result is a scale."""
    return _masked(sample, lone_reach((sample,), reach_of((sample,))))


@core
def _masked(sample: Sample, reach: jax.Array) -> Sample:
    near = without_far_rows(sample, reach)
    return near._replace(rows=jnp.where(near.keep[:, None], near.rows, 0))
