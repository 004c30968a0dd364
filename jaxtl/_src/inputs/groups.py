"""Rows that are not independent draws: the user's groups, and exact copies."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.reductions import count_true, some
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import is_traced, off_host
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.labels import encode
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch

_HASHED_COLUMNS = 32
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


def distinct(source: Sample, target: Sample) -> tuple[Sample, Sample, jax.Array | None]:
    """Samples to validate on, where a held-out row must not be predicted by its own copy.

    The first of each set of copies takes their weight. The weights then sum to their effective
    size, so that a summed loss is as noisy as that of so many plain rows.

    Returns:
        Both samples, and the source's groups; failing those, any sets of copies.
    """
    if not (is_traced(source, target) or _may_repeat(source) or _may_repeat(target)):
        return *_evened(source, target), source.groups
    return _merged(source, target)


def copy_groups(sample: Sample, y: jax.Array) -> jax.Array | None:
    """One table's groups; failing those, its sets of rows that are copies in ``x`` and ``y``."""
    if sample.groups is not None or not (is_traced(sample, y) or _may_repeat(sample)):
        return sample.groups
    return _copies(sample, y)


def first_copies(sample: Sample) -> jax.Array | None:
    """For each row, the first that equals it; ``None`` if each is known to be the only one."""
    if not _may_repeat(sample):
        return None
    return _first_copy(jax.lax.stop_gradient(sample.rows), sample.keep)


@core
def _copies(sample: Sample, y: jax.Array) -> jax.Array:
    own = jnp.arange(len(y), dtype=jnp.int32)
    first = _first_copy(jax.lax.stop_gradient(sample.rows), sample.keep)
    differs = jnp.any((y != y[first]).reshape(len(y), -1), axis=1)
    # Equal rows that often differ in y are independent draws of a discrete x.
    many = jnp.sum(sample.keep & (first == own)) >= 3 * _LEAST_DISTINCT
    return jnp.where(many & (20 * differs.sum() <= jnp.sum(first != own)), first, own)


def _may_repeat(sample: Sample) -> bool:
    """A quick test on the host, which spares most calls the search and its compilation."""
    if is_traced(sample):
        return True
    if off_host(sample):
        return bool(fetch(_repeats(sample)))
    x = np.asarray(sample.rows)[:, :: -(-sample.rows.shape[1] // _HASHED_COLUMNS)]
    bits = (x + 0.0).astype(np.float32, copy=False).view(np.uint32)
    codes = np.einsum("nd,d->n", bits, _odd_numbers(x.shape[1], np.uint64))
    codes = np.sort(codes if sample.mask is None else codes[np.asarray(sample.mask)])
    return bool(np.any(codes[1:] == codes[:-1]))


@core
def _repeats(sample: Sample) -> jax.Array:
    return some(
        _first_copy(sample.rows, sample.keep) != jnp.arange(len(sample.rows), dtype=jnp.int32)
    )


def _evened(*samples: Sample) -> tuple[Sample, Sample]:
    def even(sample: Sample) -> Sample:
        w = sample.weights
        return sample if w is None else sample._replace(weights=to_effective_size(w))

    return even(samples[0]), even(samples[1])


@core
def to_effective_size(weights: jax.Array) -> jax.Array:
    """Rescales weights to sum to their effective sample size."""
    return weights * (rows.effective_size(weights) / weights.sum())


@core
def _merged(source: Sample, target: Sample) -> tuple[Sample, Sample, jax.Array]:
    both, n = rows.pool(source, target), len(source.rows)
    own = jnp.arange(len(both.rows), dtype=jnp.int32)
    first = _first_copy(jax.lax.stop_gradient(both.rows), both.keep)
    sides = jnp.stack([own < n, own >= n], axis=1) & both.keep[:, None]
    sizes = jax.ops.segment_sum(sides.astype(jnp.int32), first, len(own))
    # A value that both domains hold is a discrete one, whose rows are independent draws. If many
    # are, then so are the rest.
    shared, repeated = (sizes > 0).all(axis=1)[first], sizes.sum(axis=1)[first] > 1
    discrete = (4 * count_true(shared) > count_true(repeated)) | (
        count_true(sizes > 0, 0) < _LEAST_DISTINCT
    )
    apart = shared | jnp.where(own < n, discrete[0], discrete[1])
    if both.groups is not None:
        apart |= jnp.where(own < n, source.groups is not None, target.groups is not None) & (
            both.groups[first] != both.groups
        )
    first = jnp.where(apart, own, first)
    weights = jax.ops.segment_sum(rows.row_counts(own, both.counts), first, len(own))
    merged = _evened(source._replace(weights=weights[:n]), target._replace(weights=weights[n:]))
    return *merged, first[:n] if source.groups is None else source.groups


@core
def _first_copy(x: jax.Array, keep: jax.Array) -> jax.Array:
    """For each kept row, the first that equals it, by a hash table: a sort would be slower."""
    n, own = len(x), jnp.arange(len(x), dtype=jnp.int32)
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = jnp.where(x == 0, 0, x).astype(jnp.float32).view(jnp.uint32)
    else:
        bits = x.astype(jnp.uint32)
    codes = jnp.sum(_mixed(bits) * _odd_numbers(x.shape[1], np.uint32), axis=1, dtype=jnp.uint32)

    def settle(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        first, pending, step = state
        slots = (_mixed(codes + step) % (2 * n)).astype(jnp.int32)
        found = jnp.full(2 * n, n, jnp.int32).at[slots].min(jnp.where(pending, own, n))[slots]
        same = pending & ~some(x[found] != x, 1)
        return jnp.where(same, found, first), pending & ~same, step + 1

    start: tuple[jax.Array, ...] = own, keep, jnp.uint32(0)
    return jax.lax.while_loop(lambda s: some(s[1]) & (s[2] < _ROUNDS), settle, start)[0]


def _mixed(bits: jax.Array) -> jax.Array:
    for factor in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ (bits >> 16)) * np.uint32(factor)
    return bits ^ (bits >> 16)


def _odd_numbers(count: int, dtype: Any) -> np.ndarray:
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=count, dtype=dtype) | 1
