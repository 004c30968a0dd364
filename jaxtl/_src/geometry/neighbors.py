"""Exact nearest neighbours, a block of rows at a time.

A matrix product gives distances quickly, but with errors in proportion to the rows' norms. So it
only bounds them from below, for a shortlist whose distances are then summed from differences.
Where the bounds cannot rule out every other row, the block is searched again by differences alone.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.geometry import approximate, sparse_neighbors
from jaxtl._src.geometry.kernels import squared_distances
from jaxtl._src.inputs.padding import size_class
from jaxtl._src.running.branches import any_in_batch
from jaxtl._src.running.cores import core

_SPARE_CANDIDATES = 5
_BLOCK_ROWS = 128
_ALWAYS_EXACT = 32_768
_DIRECT_FEATURES = 4  # Up to here, differences cost no more than the product.
_FARTHEST = 1e15  # In typical units. Outliers are moved in to here, so that squares stay finite.


class Neighbors(NamedTuple):
    """Each query's nearest rows, nearest first.

    Attributes:
        indices: Shape ``(m, k)``.
        squared: Squared distances, in multiples of ``unit``; NaN for a bad query or any bad row.
        unit: A typical length, whose square may not fit in a float.
    """

    indices: jax.Array
    squared: jax.Array
    unit: jax.Array


@core
def nearest(
    x: Any, queries: Any, mask: jax.Array | None = None, key: jax.Array | None = None, *, k: int
) -> Neighbors:
    """Finds ``k`` kept rows of ``x`` for each query. With none, ``k`` others for each row.

    The rows should be about an origin amid them. Gradients reach the distances. With a ``key``, the
    search among the rows themselves is approximate, if they are many enough for that to be quicker.
    """
    own = (
        jnp.arange(len(x), dtype=jnp.int32)
        if queries is None
        else jnp.full(len(queries), -1, jnp.int32)
    )
    queries = x if queries is None else queries
    if isinstance(x, SparseRows):  # Which have length one.
        return Neighbors(*sparse_neighbors.search(x, queries, own, mask, k), jnp.ones(()))
    finite = jnp.isfinite(x).all() & jnp.isfinite(queries).all(axis=1, keepdims=True)
    unit = typical_length(x)
    x, queries = in_units(x, unit), in_units(queries, unit)
    fixed, keep = jax.lax.stop_gradient((x, queries)), rows.row_mask(x, mask)
    if key is None or len(x) <= _ALWAYS_EXACT or k > approximate.MOST_NEIGHBORS:
        indices = _search(*fixed, own, keep, k)
    else:  # At the size class under a transformation too, so that the trees are the same.
        extra = 0, size_class(len(x)) - len(x)
        padded = jnp.pad(fixed[0], (extra, (0, 0))), jnp.pad(keep, extra)
        indices = approximate.search(*padded, k, key)[: len(x)].clip(max=len(x) - 1)
    measure = jax.checkpoint(lambda block, ids: _distances(block, x, ids))
    squared = blocks.map_rows(measure, blocks.size(k * x.shape[1]), queries, indices)
    return Neighbors(indices, nan_unless(finite, squared), unit)


def typical_length(x: jax.Array) -> jax.Array:
    """A power of two, so that dividing by it is exact."""
    sizes = jnp.abs(jax.lax.stop_gradient(x)).max(axis=1)
    return 2 ** jnp.trunc(jnp.nan_to_num(jnp.mean(jnp.log2(sizes), where=sizes > 0)))


def in_units(x: jax.Array, unit: jax.Array) -> jax.Array:
    """Rows whose squared distances neither overflow nor underflow."""
    return jnp.clip(x / unit, -_FARTHEST, _FARTHEST)


def _distances(queries: jax.Array, x: jax.Array, indices: jax.Array) -> jax.Array:
    differences = queries[:, None] - x[indices]
    return jnp.einsum("mkd,mkd->mk", differences, differences)


def _search(x: jax.Array, queries: jax.Array, own: jax.Array, keep: jax.Array, k: int) -> jax.Array:
    n, d = x.shape
    size = min(n, k + 1 + _SPARE_CANDIDATES)
    unreal = jnp.where(keep, 0, jnp.finfo(x.dtype).max / 4)
    discount = 1 - (4 + 2 * math.sqrt(d)) * epsilon()
    extended = jnp.column_stack([-2 * x, discount * jnp.vecdot(x, x) + unreal]).T

    def search_block(block: jax.Array, own: jax.Array) -> jax.Array:
        def rank(shortlist: jax.Array) -> tuple[jax.Array, jax.Array]:

            barred = (shortlist == own[:, None]) | ~keep[shortlist]
            squared = jnp.where(barred, jnp.inf, _distances(block, x, shortlist))
            order, farthest = _smallest(squared, k)
            return jnp.take_along_axis(shortlist, order, axis=1), farthest

        def by_differences() -> jax.Array:
            return rank(_smallest(squared_distances(block, x) + unreal, size)[0])[0]

        if d <= _DIRECT_FEATURES or size == n:
            return by_differences()
        shortlist, cutoff = _smallest(rows.with_ones(block) @ extended, size)
        found, farthest = rank(shortlist)
        cutoff = jnp.maximum(cutoff + discount * jnp.vecdot(block, block), 0)
        is_unsure = jnp.any(farthest * (1 - epsilon() ** 0.6) > cutoff)  # Ties raise none.
        return jax.lax.cond(any_in_batch(is_unsure), by_differences, lambda: found)

    return blocks.map_rows(search_block, blocks.size(n, _BLOCK_ROWS), queries, own)


def _smallest(values: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The columns of the ``size`` smallest values in each row, and the largest of those values."""
    best, columns = jax.lax.top_k(-values, size)
    return columns, -best.min(axis=1)  # A slice would make jaxlib 0.10 sort whole rows instead.
