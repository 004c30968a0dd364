"""Rows that are not independent draws: the user's groups, and exact copies."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows, shards
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.labels import encode
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch

_ROUNDS = 12  # Each settles at least three quarters of the rows that are left.
_LEAST_DISTINCT = 20  # Fewer distinct rows are the levels of a discrete variable.


def read_groups(name: str, value: Any, num_rows: int, mask: Any = None) -> Any:
    """Ids below ``num_rows``, from ids of any type. Masked rows may have none."""
    if value is None:
        return None
    if is_traced(value):
        ids = checks.vector(name, jnp.asarray(value), num_rows)
        return _first_copy(ids[:, None], jnp.ones(num_rows, bool))
    known = None if mask is None or is_traced(mask) else mask
    return encode(name, value, known, "give every row a group", num_rows)[0].clip(0)


def num_groups(groups: Any, mask: Any) -> int | None:
    """How many groups have a kept row; ``None`` if that is traced."""
    if is_traced(groups, mask):
        return None
    groups, mask = fetch((groups, mask))
    return len(np.unique(np.asarray(groups)[slice(None) if mask is None else np.asarray(mask)]))


def with_copies(*samples: Sample) -> list[Sample]:
    """Gives one sample, or a source and a target, their ``copies``, unless there are none."""
    dense = [Sample(v.rows, v.mask, groups=v.groups).sketched() for v in samples]
    if not is_traced(dense) and not any(fetch([*map(_repeats, dense)])):
        return [*samples]
    found = _dependent_copies(*dense) if dense[1:] else [_first_copy(dense[0].rows, dense[0].keep)]
    return [v._replace(copies=own) for v, own in zip(samples, found, strict=True)]


def copy_groups(sample: Sample, y: jax.Array) -> jax.Array | None:
    """One table's groups; failing those, its sets of rows that are copies in ``x`` and ``y``."""
    if sample.groups is not None or (first := sample.copies) is None:
        return sample.groups
    own = sample.group_ids
    differs = jnp.any((y != y[first]).reshape(len(y), -1), axis=1)
    # Equal rows that often differ in y are independent draws of a discrete x.
    many = jnp.sum(sample.keep & (first == own)) >= 3 * _LEAST_DISTINCT
    return jnp.where(many & (20 * differs.sum() <= jnp.sum(first != own)), first, own)


@core
def _dependent_copies(source: Sample, target: Sample) -> list[jax.Array]:
    """For each row of each domain, the first of its copies that are not independent draws."""
    both, n = rows.pool(source, target), len(source.rows)
    own = jnp.arange(len(both.rows), dtype=jnp.int32)
    first, in_source = _first_copy(both.rows, both.keep), own < n
    sides = jnp.stack([in_source, ~in_source], axis=1) & both.keep[:, None]
    sizes = jax.ops.segment_sum(sides.astype(jnp.int32), first, len(own))
    # A value that both domains hold is a discrete one, whose rows are independent draws. If many
    # are, then so are the rest.
    each = shards.take(sizes, first)
    shared, repeated = each.all(axis=1), each.sum(axis=1) > 1
    discrete = (4 * shared.sum() > repeated.sum()) | (jnp.sum(sizes > 0, axis=0) < _LEAST_DISTINCT)
    independent = shared | jnp.where(in_source, discrete[0], discrete[1])
    if both.groups is not None:
        grouped = jnp.where(in_source, source.groups is not None, target.groups is not None)
        independent |= grouped & (both.groups[first] != both.groups)
    first = jnp.where(independent, own, first)
    return [first[:n], first[n:] - n]


@core
def _repeats(sample: Sample) -> jax.Array:
    return jnp.any(
        _first_copy(sample.rows, sample.keep) != jnp.arange(len(sample.rows), dtype="i4")
    )


@core
def _first_copy(x: jax.Array, keep: jax.Array) -> jax.Array:
    """For each kept row, the first that equals it, by a hash table: a sort would be slower."""
    x, n, own = jax.lax.stop_gradient(x), len(x), jnp.arange(len(x), dtype=jnp.int32)
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = jnp.where(x == 0, 0, x).astype(jnp.float32).view(jnp.uint32)
    else:
        bits = x.astype(jnp.uint32)
    odd = np.random.default_rng(0).integers(2**32, size=x.shape[1], dtype=np.uint32) | 1
    codes = jnp.sum(_mixed(bits) * odd, axis=1, dtype=jnp.uint32)

    def settle(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        first, pending, step = state
        slots = jax.lax.rem(_mixed(codes + step), np.uint32(2 * n)).astype(jnp.int32)
        found = shards.take(jax.ops.segment_min(jnp.where(pending, own, n), slots, 2 * n), slots)
        same = pending & jnp.all(shards.take(x, found) == x, axis=1)
        return jnp.where(same, found, first), pending & ~same, step + 1

    start: tuple[jax.Array, ...] = own, keep, jnp.uint32(0)
    return jax.lax.while_loop(lambda s: s[1].any() & (s[2] < _ROUNDS), settle, start)[0]


def _mixed(bits: jax.Array) -> jax.Array:
    for factor in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ (bits >> 16)) * np.uint32(factor)
    return bits ^ (bits >> 16)
