"""Nearest neighbours among sparse rows of length one, by their inner products."""

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, chunks, rows
from jaxtl._src.base.floats import divide_or_zero, sqrt_or_zero
from jaxtl._src.base.sparse import SparseRows, compacted
from jaxtl._src.base.tracing import all_finite, nan_unless

_BLOCK_ROWS = 32
_BLOCK_ENTRIES = 2**25


def directions(x: SparseRows) -> SparseRows:
    """Each row over its length."""
    data = divide_or_zero(x.data, jax.lax.stop_gradient(x._row_maxima(jnp.abs(x.data)))[x._rows])
    return x._replace(data=divide_or_zero(data, sqrt_or_zero(x._row_sums(data**2))[x._rows]))


def search(
    x: SparseRows, queries: SparseRows, own: jax.Array, mask: jax.Array | None, k: int
) -> tuple[jax.Array, jax.Array]:
    """For each query, ``k`` kept rows other than its ``own``, and their squared distances."""
    if x._filled[1] + queries._filled[1] < x.shape[1]:
        (x, queries), _ = compacted([x, queries])
    by_row, ids = chunks.of(x)[0], jnp.arange(len(x), dtype=jnp.int32)

    def block(asked: jax.Array, own: jax.Array) -> tuple[jax.Array, jax.Array]:
        places = queries._rows - asked[0]
        dense = jnp.zeros((x.shape[1], len(asked)))
        dense = dense.at[queries._columns, places].add(queries.data, wrap_negative_indices=False)
        barred = ~rows.row_mask(ids, mask) | (ids == own[:, None])
        cosines, found = jax.lax.top_k(jnp.where(barred, -2, by_row.product(dense, len(x)).T), k)
        return found, jnp.maximum(2 - 2 * cosines, 0)

    width = max(x.shape[1], len(by_row.owners))
    size = blocks.size(width, max(1, min(_BLOCK_ROWS, _BLOCK_ENTRIES // width)))
    asked = jnp.arange(len(queries), dtype=jnp.int32)
    found, squared = blocks.map_rows(jax.checkpoint(block), size, asked, own)
    return found, nan_unless(all_finite(x.data, queries.data), squared)
