"""A sparse matrix's rows, or its columns, cut into chunks of one width for quick products.

Gathering is far faster than scattering, so the transpose has chunks of its own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base.sparse import SparseRows

_WIDE, _NARROW = 8, 2


def group_rows(
    groups: jax.Array, num_groups: int, size: int, order: Any = None, filled: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Deals rows into chunks of one size and one group each, whatever the groups' sizes.

    The rows' ``order`` by group spares a sort, and a bound on the ``filled`` groups spares memory.

    Returns:
        The row in each place, or -1 for padding, with a column for each chunk; and each chunk's
        group, in ascending order.
    """
    counts = jnp.zeros(num_groups, jnp.int32).at[groups].add(1)
    num_chunks = -(-counts // size)
    length = (len(groups) + (filled or num_groups) * (size - 1)) // size
    ids = jnp.arange(num_groups, dtype=jnp.int32)
    owners = jnp.repeat(ids, num_chunks, total_repeat_length=length)
    chunk = jnp.arange(length, dtype=jnp.int32) - _preceding(num_chunks)[owners]
    place = chunk * size + jnp.arange(size, dtype=jnp.int32)[:, None]
    order = jnp.pad(jnp.argsort(groups) if order is None else order, (0, 1), constant_values=-1)
    return order[jnp.where(place < counts[owners], _preceding(counts)[owners] + place, -1)], owners


def _preceding(counts: jax.Array) -> jax.Array:
    return jnp.cumsum(counts, dtype=jnp.int32) - counts


class Chunks(NamedTuple):
    """``values`` and their ``places`` have a column for each chunk, and ``owners`` is its row."""

    values: jax.Array
    places: jax.Array
    owners: jax.Array

    def product(self, v: jax.Array, size: int) -> jax.Array:
        """Multiplies by a matrix."""
        return self._total(self.values[..., None] * self._gather(v), size)

    def sums(
        self, fn: Callable[..., jax.Array], weights: jax.Array, shift: jax.Array, scale: jax.Array
    ) -> jax.Array:
        """The product of ``fn((cells - shift) / scale)`` with weights, zero cells included."""
        own = jnp.where(self.values[..., None] != 0, self._gather(weights), 0)
        terms = fn((self.values - shift[self.owners]) / scale[self.owners])[..., None] * own
        filled, count = (self._total(v, len(shift)) for v in (own, (own != 0).astype(float)))
        # In a full column the difference would be rounding error, and its factor may be huge.
        rest = jnp.where(count < (weights != 0).sum(0, dtype=float), weights.sum(0) - filled, 0)
        return self._total(terms, len(shift)) + fn(-shift / scale)[:, None] * jnp.maximum(rest, 0)

    def _gather(self, v: jax.Array) -> jax.Array:
        # A copy that XLA cannot fuse. It would otherwise compute v again for every entry.
        v = jnp.zeros_like(v).at[jnp.arange(len(v))].set(v, unique_indices=True)
        return v.at[self.places].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _total(self, terms: jax.Array, size: int) -> jax.Array:
        return jax.ops.segment_sum(terms.sum(axis=0), self.owners, size, indices_are_sorted=True)


def of(x: SparseRows) -> tuple[Chunks, Chunks]:
    """Cuts the rows into chunks, and the columns too."""
    x = jax.lax.optimization_barrier(x)  # XLA would be slow to lay out a constant itself.

    def cut(axis: int, own: jax.Array, other: jax.Array, order: jax.Array) -> Chunks:
        width = _WIDE if len(order) >= 2 * _WIDE * x._filled[axis] else _NARROW
        entries, owners = group_rows(own, x.shape[axis], width, order, x._filled[axis])
        return Chunks(jnp.where(entries < 0, 0, x.data[entries]), other[entries], owners)

    as_they_are = jnp.arange(len(x.data), dtype=jnp.int32)
    return cut(0, x._rows, x._columns, as_they_are), cut(1, x._columns, x._rows, x._by_column)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def frozen_product(own: Chunks, other: Chunks, v: jax.Array, size: int) -> jax.Array:
    """The product of constant entries. Its gradient in ``v`` gathers from the ``other`` chunks."""
    return _linear(own, v, size)


def _forward(own: Chunks, other: Chunks, v: jax.Array, size: int) -> tuple[jax.Array, Any]:
    return _linear(own, v, size), (other, v[:, :0])


def _backward(_: int, kept: tuple[Chunks, jax.Array], u: jax.Array) -> tuple[Any, ...]:
    return None, None, _linear(kept[0], u, len(kept[1]))


frozen_product.defvjp(_forward, _backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _linear(chunks: Chunks, v: jax.Array, size: int) -> jax.Array:
    return _side_by_side(size)(chunks, v)


@_linear.defjvp
def _linear_jvp(size: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _linear(*primals, size), _linear(primals[0], tangents[1], size)


@functools.lru_cache(64)
def _side_by_side(size: int) -> Any:
    """Under ``vmap`` the batch becomes more columns, so one gather serves it: five times faster."""
    product = jax.custom_batching.custom_vmap(lambda chunks, v: chunks.product(v, size))

    @product.def_vmap
    def batched(count: int, varies: Any, chunks: Chunks, v: jax.Array) -> tuple[jax.Array, bool]:
        if any(varies[0]):
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(varies))
            return jax.vmap(lambda own, v: own.product(v, size), axes)(chunks, v), True
        found = product(chunks, jnp.moveaxis(v, 0, 1).reshape(v.shape[1], -1))
        return jnp.moveaxis(found.reshape(size, count, -1), 1, 0), True

    return product
