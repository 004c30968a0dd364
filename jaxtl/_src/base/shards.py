"""Rows that are split across devices, as they are while a mesh of automatic axes is current.

XLA keeps sums and products over such rows local. It would gather the rows to index or
block them, so here each device does that to its own.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec


def axes() -> tuple[str, ...]:
    """The mesh's axes that the rows are split along."""
    return jax.sharding.get_abstract_mesh().auto_axes


def count(num_rows: int = 0) -> int:
    """Over how many devices so many rows are split."""
    devices = math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in axes())
    return 1 if num_rows % devices else devices


def by_device(x: jax.Array) -> jax.Array:
    """Reshapes to ``(devices, rows, ...)``, with zeros as any padding."""
    x = jnp.pad(x, [(0, -len(x) % count())] + [(0, 0)] * (x.ndim - 1))
    return jax.lax.with_sharding_constraint(
        x.reshape(count(), -1, *x.shape[1:]), PartitionSpec(axes())
    )


def copied(x: jax.Array) -> jax.Array:
    """Keeps an array whole on every device."""
    return jax.lax.with_sharding_constraint(x, PartitionSpec()) if axes() else x


def total(parts: jax.Array) -> jax.Array:
    """The sum of each device's part, on all of them."""
    return copied(parts.sum(axis=0, dtype=parts.dtype))


def take(x: Any, indices: Any) -> Any:
    """``x[indices]``, for indices that are not negative."""
    if count(len(x)) == 1 or np.ndim(indices) > 1:
        return jnp.asarray(x).at[indices].get(mode="clip", wrap_negative_indices=False)
    parts = by_device(jnp.asarray(x))
    owners, places = jnp.divmod(
        jnp.asarray(indices, jnp.int32).clip(0, len(x) - 1), len(x) // count()
    )
    own = jnp.arange(count(), dtype=jnp.int32)[:, None] == owners[None]
    found = jnp.where(
        own.reshape(*own.shape, *[1] * (x.ndim - 1)), parts[:, places], x.dtype.type(0)
    )
    return total(found)


def first(x: jax.Array, flags: jax.Array | None) -> jax.Array:
    """The first row whose flag, or weight, is the largest."""
    if flags is None and count(len(x)) == 1:
        return x[0]
    own = jnp.arange(len(x), dtype=jnp.int32)
    place = own[0] if flags is None else own.min(where=flags == flags.max(), initial=len(x) - 1)
    return take(x, place[None])[0]


def locate(mask: jax.Array, ranks: jax.Array) -> jax.Array:
    """The position of the kept row of each rank; the last row's if there is none."""
    if count(len(mask)) == 1:
        return jnp.searchsorted(jnp.cumsum(mask, dtype=jnp.int32)[:-1], ranks + 1)
    seen = jnp.cumsum(by_device(mask), axis=1, dtype=jnp.int32)
    before = total(seen[:, -1:] * jnp.tri(count(), k=-1, dtype=jnp.int32).T)
    passed = jax.vmap(jnp.searchsorted)(seen, ranks[None] + 1 - before[:, None])
    return total(passed).clip(max=len(mask) - 1)
