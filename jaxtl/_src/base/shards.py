"""Rows that are split across devices, as they are while a mesh of automatic axes is current.

XLA keeps sums and products over such rows local. It would gather the rows to index, stack or
block them, so here each device does that to its own.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxtl._src.base import reductions

_FEW_ROWS = 512


def axes() -> tuple[str, ...]:
    """The mesh's axes that the rows are split along."""
    return jax.sharding.get_abstract_mesh().auto_axes


def count(num_rows: int = 0) -> int:
    """Over how many devices so many rows are split."""
    devices = math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in axes())
    return 1 if num_rows % devices else devices


def by_device(x: jax.Array) -> jax.Array:
    """Shape ``(devices, rows, ...)``, with zeros as any padding."""
    x = jnp.pad(x, [(0, -len(x) % count())] + [(0, 0)] * (x.ndim - 1))
    return jax.lax.with_sharding_constraint(
        x.reshape(count(), -1, *x.shape[1:]), PartitionSpec(axes())
    )


def total(parts: jax.Array) -> jax.Array:
    """The sum of each device's part, on all of them."""
    return jax.lax.with_sharding_constraint(parts.sum(axis=0, dtype=parts.dtype), PartitionSpec())


def take(x: Any, indices: Any) -> Any:
    """``x[indices]``."""
    if count(len(x)) == 1:
        return x[indices]
    parts = by_device(jnp.asarray(x))
    owners, places = jnp.divmod(
        jnp.asarray(indices, jnp.int32).clip(0, len(x) - 1), len(x) // count()
    )
    own = jnp.arange(count(), dtype=jnp.int32)[:, None] == owners[None]
    found = jnp.where(
        own.reshape(*own.shape, *[1] * (x.ndim - 1)), parts[:, places], x.dtype.type(0)
    )
    return total(found)


def first(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The first kept row; the last row if there is none."""
    own = jnp.arange(len(x), dtype=jnp.int32)
    return take(x, own[:1] if mask is None else _first_true(mask, own)[None])[0]


def _first_true(mask: jax.Array, own: jax.Array) -> jax.Array:
    return reductions.reduce(jax.lax.min, jnp.where(mask, own, len(own) - 1), len(own) - 1, 0)


def locate(mask: jax.Array, ranks: jax.Array) -> jax.Array:
    """The position of the kept row of each rank; the last row's if there is none."""
    if count(len(mask)) == 1:
        if len(mask) <= _FEW_ROWS:  # Two products compile far sooner than a search.
            seen = jnp.tri(len(mask), dtype=float)[:-1] @ mask.astype(float)
            passed = (seen[None] <= ranks.astype(float)[:, None]).astype(float)
            return (passed @ jnp.ones_like(seen)).astype(jnp.int32)
        return jnp.searchsorted(jnp.cumsum(mask, dtype=jnp.int32)[:-1], ranks + 1)
    seen = jnp.cumsum(by_device(mask), axis=1, dtype=jnp.int32)
    before = total(seen[:, -1:] * jnp.tri(count(), k=-1, dtype=jnp.int32).T)
    passed = jax.vmap(jnp.searchsorted)(seen, ranks[None] + 1 - before[:, None])
    return total(passed).clip(max=len(mask) - 1)


def stack(first: jax.Array, second: jax.Array) -> jax.Array:
    """Both sets of rows, and perhaps some of zeros, in an order that depends on their sizes."""
    if count() == 1:
        return jnp.concatenate([first, second])
    return jnp.hstack([by_device(first), by_device(second)]).reshape(-1, *first.shape[1:])


def each(fn: Any, *arrays: jax.Array) -> jax.Array:
    """Stacks ``fn`` of each device's rows, on all of them."""
    local = jax.shard_map(
        lambda *parts: fn(*(part[0] for part in parts))[None],
        in_specs=PartitionSpec(axes()),
        out_specs=PartitionSpec(axes()),
        check_vma=False,
    )
    found = local(*map(by_device, arrays))
    return total(jnp.eye(count()).reshape(count(), -1, *[1] * (found.ndim - 1)) * found[:, None])
