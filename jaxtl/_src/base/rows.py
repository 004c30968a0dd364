"""Samples of rows: their masks, weights and groups, and subsamples of them.

A ``mask`` here is ``None`` for all rows, booleans, or floats that say what each row counts for.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import reductions, shards
from jaxtl._src.base.design import Design
from jaxtl._src.base.reductions import count_true, largest
from jaxtl._src.base.sparse import SparseRows, sketch
from jaxtl._src.running.cores import core


def with_ones(x: Any) -> Any:
    """Appends a column of ones."""
    if isinstance(x, Design):
        return x._replace(ones=jnp.ones(()))
    return jnp.pad(x, ((0, 0), (0, 1)), constant_values=1)


def sample_indices(
    num_rows: int, mask: jax.Array | None, size: int, key: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Takes one row from each of ``size`` equal runs of the kept rows, or all if there are fewer.

    This needs no sort, never repeats a row, and treats a masked row as a deleted one.

    Returns:
        ``min(size, num_rows)`` indices, and which of them are real: the mask may leave too few.
    """
    count = num_rows if mask is None else count_true(mask.astype(bool))
    ranks, real = _spread_ranks(num_rows, count, size, key)
    return ranks if mask is None else shards.locate(mask.astype(bool), ranks), real


def _spread_ranks(
    num_rows: int, count: Any, size: int, key: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    steps = np.arange(min(size, num_rows) + 1, dtype=np.int32)
    runs, div = jnp.clip(count, 1, size).astype(jnp.int32), jax.lax.div
    whole = div(jnp.int32(count), runs)
    edges = steps * whole + div(steps * (count - whole * runs), runs)
    if key is None:  # Multiples of the golden ratio cannot fall in step with periodic data.
        offsets = jnp.asarray(steps[1:] * 0.6180339887498949 % 1)
    else:  # In float32, so that a key picks the same rows once float64 is enabled.
        offsets = jax.random.uniform(key, (len(steps) - 1,), jnp.float32)
    ranks: Any = edges[:-1] + (offsets * jnp.diff(edges).astype(offsets.dtype)).astype(jnp.int32)
    return ranks, jnp.asarray(steps[:-1]) < count


def sample_rows(
    x: jax.Array, mask: jax.Array | None, size: int, key: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The rows at :func:`sample_indices`, and which of them are real."""
    indices, real = sample_indices(len(x), mask, size, key)
    return shards.take(x, indices), real


def evenly_spaced(count: int, size: int) -> np.ndarray:
    """On the host, at most ``size`` of the positions below ``count``, from the first on."""
    size = min(size, count)
    return (np.arange(size) * count // max(size, 1)).astype(np.int32)


def effective_size(weights: Any) -> Any:
    """``sum(w)² / sum(w²)``, of JAX or NumPy weights on any scale."""
    weights = weights / (largest(weights) if isinstance(weights, jax.Array) else weights.max())
    return weights.sum() ** 2 / (weights @ weights)


def row_mask(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Which rows are kept."""
    return jnp.ones(len(x), bool) if mask is None else mask.astype(bool)


def row_counts(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """What each row counts for, as floats."""
    return jnp.ones(len(x)) if mask is None else mask.astype(float)


def row_count(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The number of kept rows, as a float. XLA would be slow to sum a long constant mask."""
    if mask is None:
        return jnp.array(len(x), float)
    return count_true(mask).astype(float) if mask.dtype == bool else reductions.total(mask)


def row_shares(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Each row's share of a mean; zero for masked rows."""
    return row_counts(x, mask) / row_count(x, mask)


class Sample(NamedTuple):
    """Rows from one distribution.

    Attributes:
        rows: Shape ``(n, d)``.
        mask: The rows that are present, or ``None`` for all.
        weights: What each counts for, or ``None`` for one. It is zero wherever the mask is False.
        groups: Ids below ``n``. Rows that share one are not independent draws.
    """

    rows: jax.Array
    mask: jax.Array | None = None
    weights: jax.Array | None = None
    groups: jax.Array | None = None

    @property
    def counts(self) -> jax.Array | None:
        """The weights, or failing those the mask."""
        return self.mask if self.weights is None else self.weights

    @property
    def keep(self) -> jax.Array:
        """Which rows are present."""
        return row_mask(self.rows, self.mask)

    @property
    def total(self) -> jax.Array:
        """What the rows count for in all."""
        return row_count(self.rows, self.counts)

    @property
    def shares(self) -> jax.Array:
        """Each row's share of a mean."""
        return row_shares(self.rows, self.counts)

    @property
    def group_ids(self) -> jax.Array:
        """The groups, or failing those one for each row."""
        return jnp.arange(len(self.rows), dtype=jnp.int32) if self.groups is None else self.groups

    def by_group(self, values: jax.Array) -> jax.Array:
        """Sums values over each group, in ``n`` places of which the unused are zero."""
        return (
            values if self.groups is None else jax.ops.segment_sum(values, self.groups, len(values))
        )

    def only(self, keep: jax.Array) -> "Sample":
        """With the other rows masked."""
        keep &= self.keep
        weights = None if self.weights is None else jnp.where(keep, self.weights, 0)
        return self._replace(mask=keep, weights=weights)

    def sketched(self) -> "Sample":
        """With sparse rows as a few dense columns, for what needs only rough distances."""
        return self._replace(rows=sketch(self.rows)) if isinstance(self.rows, SparseRows) else self

    def at_most(self, size: int) -> "Sample":
        """A fixed subsample, if there are more rows than that."""
        return self if len(self.rows) <= size else _subsample(self, size=size)


@core
def _subsample(sample: Sample, *, size: int) -> Sample:
    indices, real = sample_indices(len(sample.rows), sample.counts, size)
    weights = None
    if sample.weights is not None:
        weights = jnp.where(real, shards.take(sample.weights, indices), 0)
    groups = None
    if sample.groups is not None:
        first = jnp.full(len(sample.rows), size, jnp.int32)
        places = jnp.arange(size, dtype=jnp.int32)
        groups = first.at[sample.groups[indices]].min(places)[sample.groups[indices]]
    return Sample(shards.take(sample.rows, indices), real, weights, groups)


def pool(first: Sample, second: Sample) -> Sample:
    """Stacks two samples, which have no group in common."""

    def stack(field: str, read: Callable[[Sample], jax.Array], offset: int = 0) -> jax.Array | None:
        if getattr(first, field) is None and getattr(second, field) is None:
            return None
        return jnp.concatenate([read(first), read(second) + offset if offset else read(second)])

    return Sample(
        jnp.concatenate([first.rows, second.rows]),
        stack("mask", lambda sample: sample.keep),
        stack("weights", lambda sample: row_counts(sample.rows, sample.counts)),
        stack("groups", lambda sample: sample.group_ids, len(first.rows)),
    )


def sample_pool(first: Sample, second: Sample, size: int, key: jax.Array | None = None) -> Sample:
    """:func:`sample_indices` of the samples' :func:`pool`, which is never built."""
    kept = [row_mask(v.rows, v.counts) for v in (first, second)]
    split, rest = map(count_true, kept)
    ranks, real = _spread_ranks(len(first.rows) + len(second.rows), split + rest, size, key)
    places = shards.locate(kept[0], ranks), shards.locate(kept[1], ranks - split)

    def pick(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(ranks < split, shards.take(a, places[0]).T, shards.take(b, places[1]).T).T

    few = Sample(pick(first.rows, second.rows), real)
    if first.weights is None and second.weights is None:
        return few
    weights = pick(*(row_counts(v.rows, v.counts) for v in (first, second)))
    return few._replace(weights=jnp.where(real, weights, 0))
