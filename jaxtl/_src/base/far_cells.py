"""Cells that a wide gap parts from the rest of their column, so that they must not set its scale.

Rows are taken about an origin amid them. Going outward from the bulk of a subsample, each value may
be followed by one four times as far, or more if the tail is long. A column's outlier bound is the
first such limit that no value meets, so a long tail lies within it, and a lone value or a subgroup
lies beyond.
"""

import functools

import jax
import jax.numpy as jnp

from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.running.cores import core

_SAMPLE_ROWS = 512  # Of all the tables together.
_BULK = 0.9  # The share of a column's values that are never far.
_MOST_OF_A_TABLE = 0.25  # The share of any one table that may be far.
_LONE = 0.002  # The share of the rows that far cells may have, beyond one, and be no subgroup.
_LEAST_VARYING = 10  # With fewer rows off its origin, a column has no scale to judge by.
_NARROW_TABLE = 16  # Features. More give more false alarms, and make any one cell matter less.


@core
def outlier_bound(*samples: Sample) -> jax.Array:
    """How far from the origin each column's cells may lie. It has no gradient.

    In sparse rows, most cells that are not zero are rare, and none is taken to be far.
    """
    if isinstance(samples[0].rows, SparseRows):
        return jnp.full(samples[0].rows.shape[1], jnp.inf, float)
    few = [Sample(v.rows, v.mask).at_most(_SAMPLE_ROWS // len(samples)) for v in samples]
    parts = [jnp.abs(jax.lax.stop_gradient(v.masked(v.rows))) for v in few]
    sizes = jnp.concatenate(parts).T.astype(jnp.float32)
    # Positive floats have the order of their bits, which sort several times faster.
    sizes = jax.lax.sort(jnp.where(sizes == 0, jnp.inf, sizes).view(jnp.int32))
    sizes = sizes.view(jnp.float32).astype(float)
    following = jnp.pad(sizes[:, 1:], ((0, 0), (0, 1)), constant_values=jnp.inf)
    varying = jnp.sum(sizes < jnp.inf, axis=1, keepdims=True, dtype=float)
    distinct = jnp.cumsum(following > sizes, axis=1, dtype=float)
    # A sparse column that was scaled in each domain has two zeros, and their gap is not its scale.
    seen = jnp.arange(1, sizes.shape[1] + 1, dtype=float)
    beyond_bulk = (seen > _BULK * (varying - 1)) & (2 * distinct >= distinct[:, -1:])
    usual = jnp.where(beyond_bulk, sizes, jnp.inf).min(axis=1, keepdims=True)
    limits = sizes * jnp.maximum(4, 2 * sizes / usual) * max(1, len(sizes) / _NARROW_TABLE) ** 0.5
    at_gap = (sizes >= usual) & (following > limits) & (varying >= _LEAST_VARYING)
    bound = jnp.where(at_gap, limits, jnp.inf).min(axis=1)
    # Much of a small table can be a small part of the whole.
    shares = (v.shares @ (x > bound).astype(float) for v, x in zip(few, parts, strict=True))
    return jnp.where(functools.reduce(jnp.maximum, shares) > _MOST_OF_A_TABLE, jnp.inf, bound)


def lone_bound(*samples: Sample) -> jax.Array:
    """The samples' bound, but infinite in a column whose far cells are enough to be a subgroup."""
    bound = samples[0].scales.outlier_bound
    if isinstance(samples[0].rows, SparseRows):
        return bound
    excess = (v.keep.astype(float) @ (is_far(v.rows, bound).astype(float) - _LONE) for v in samples)
    return jnp.where(functools.reduce(jnp.add, excess) <= 1, bound, jnp.inf)


def is_far(x: jax.Array, bound: jax.Array) -> jax.Array:
    """Which cells lie beyond their column's bound."""
    return jnp.abs(x) > bound


def bulk(x: jax.Array, bound: jax.Array) -> jax.Array:
    """What to take a scale from, and never to fit: each far cell counts as lying at the origin."""
    return jnp.where(is_far(x, bound), 0, x)


def without_far_rows(sample: Sample, bound: jax.Array) -> Sample:
    """Masks the rows that have a far cell. If that is most of them, they are no exception."""
    far = is_far(sample.rows, bound).any(axis=1)
    return sample.only(~far | (sample.shares @ far.astype(float) > 0.5))
