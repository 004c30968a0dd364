"""Samples of rows: their masks, weights and groups, and subsamples of them.

A ``mask`` here is ``None`` for all rows, booleans, or floats that say what each row counts for.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import shards
from jaxtl._src.base.design import Design, as_design
from jaxtl._src.base.floats import one_if_zero
from jaxtl._src.base.sparse import SparseRows, sketch, stacked
from jaxtl._src.running.cores import core


def with_ones(x: Any) -> Any:
    """Appends a column of ones."""
    if isinstance(x, Design):
        return x._replace(ones=jnp.ones(()))
    return jax.lax.pad(x, x.dtype.type(1), ((0, 0, 0), (0, 1, 0)))


def sample_indices(
    num_rows: int, mask: jax.Array | None, size: int, key: jax.Array | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """Takes one row from each of ``size`` equal runs of the kept rows, or all if there are fewer.

    This needs no sort, never repeats a row, and treats a masked row as a deleted one.

    Returns:
        ``min(size, num_rows)`` indices, and their mask, since the rows' own may leave too few.
    """
    if mask is None:
        return _spread_ranks(num_rows, num_rows, size, key), None
    count = jnp.count_nonzero(mask).astype(jnp.int32)
    ranks = _spread_ranks(num_rows, count, size, key)
    return shards.locate(mask.astype(bool), ranks), shards.copied(ranks < count)


def _spread_ranks(num_rows: int, count: Any, size: int, key: jax.Array | None) -> jax.Array:
    steps = np.arange(min(size, num_rows) + 1, dtype=np.int32)
    runs = min(count, size) if isinstance(count, int) else count.clip(1, size)
    edges = steps * (count // runs) + steps * (count % runs) // runs
    # Multiples of the golden ratio cannot fall in step with periodic data.
    offsets: Any = (steps[1:] * 0.6180339887498949 % 1).astype(np.float32)
    if key is not None:  # In float32, so that a key picks the same rows once float64 is enabled.
        offsets = jax.random.uniform(key, offsets.shape, jnp.float32)
    lengths = (edges[1:] - edges[:-1]).astype(np.float32)
    return edges[:-1] + (offsets * lengths).astype(np.int32)


def evenly_spaced(count: int, size: int) -> np.ndarray:
    """On the host, at most ``size`` of the positions below ``count``, from the first on."""
    size = min(size, count)
    return (np.arange(size) * count // max(size, 1)).astype(np.int32)


def effective_size(weights: Any) -> Any:
    """``sum(w)² / sum(w²)``, of JAX or NumPy weights on any scale."""
    weights = weights / weights.max()
    return weights.sum() ** 2 / (weights @ weights)


def to_effective_size(weights: jax.Array) -> jax.Array:
    """Rescales weights to sum to their effective size, so that they are as noisy as plain rows."""
    weights /= weights.max()
    return weights * (weights.sum() / (weights @ weights))


def row_mask(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Which rows are kept."""
    return jnp.ones(len(x), bool) if mask is None else mask.astype(bool)


def row_count(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The number of kept rows, as a float. XLA would be slow to sum a long constant mask."""
    return jnp.array(len(x), float) if mask is None else mask.sum(dtype=float)


def row_shares(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Each row's share of a mean; zero for masked rows."""
    if mask is None:
        return jnp.full(len(x), 1 / len(x), float)
    return (counts := mask.astype(float)) / counts.sum()


def masked(values: jax.Array, mask: jax.Array | None, fill: Any = 0) -> jax.Array:
    """Puts ``fill`` in the rows that are not kept."""
    if mask is None:
        return values
    return jnp.where(mask.astype(bool).reshape(-1, *[1] * (values.ndim - 1)), values, fill)


class Scales(NamedTuple):
    """A sample's column statistics, to which far cells do not count.

    Attributes:
        outlier_bound: How far from the origin a cell may lie. All of a call's samples share it.
        mean: The sample's own mean.
        deviation: Its own standard deviation, which is exactly zero for a constant column.
        pooled_mean: The mean of all the call's samples together.
        pooled_deviation: Their standard deviation.
    """

    outlier_bound: jax.Array
    mean: jax.Array
    deviation: jax.Array
    pooled_mean: jax.Array
    pooled_deviation: jax.Array

    @property
    def scale(self) -> jax.Array:
        """The pooled deviation, or 1 for a constant column."""
        return one_if_zero(self.pooled_deviation)


def standardized(x: Any, mean: jax.Array | float, scale: jax.Array) -> Any:
    """``(x - mean) / scale``, held where its fourth power is finite. Only far cells reach that."""
    if isinstance(x, SparseRows | Design):
        return (as_design(x) - mean) / scale
    return jnp.clip((x - mean) / scale, -1e8, 1e8)


class Sample(NamedTuple):
    """Rows from one distribution, as the boundary hands them to a method.

    Attributes:
        rows: Shape ``(n, d)``, less ``origin``. Masked rows are finite.
        mask: The rows that are present, or ``None`` for all.
        weights: What each row counts for, or ``None`` for one. It is zero at masked rows.
        groups: Ids below ``n``. Rows that share one are not independent draws.
        copies: For each row, the first of its copies; ``None`` if there is none, or none was
            sought.
        origin: The point that was subtracted from the rows.
        scales: The columns' statistics, if the method asked for them.
    """

    rows: jax.Array
    mask: jax.Array | None = None
    weights: jax.Array | None = None
    groups: jax.Array | None = None
    copies: jax.Array | None = None
    origin: jax.Array = None  # type: ignore[assignment]
    scales: Scales = None  # type: ignore[assignment]

    @property
    def used(self) -> jax.Array | None:
        """The weights, or failing those the mask."""
        return self.mask if self.weights is None else self.weights

    @property
    def keep(self) -> jax.Array:
        """Which rows are present."""
        return row_mask(self.rows, self.mask)

    @property
    def counts(self) -> jax.Array:
        """What each row counts for, as floats."""
        return jnp.ones(len(self.rows)) if self.used is None else self.used.astype(float)

    @property
    def total(self) -> jax.Array:
        """What the rows count for in all."""
        return row_count(self.rows, self.used)

    @property
    def shares(self) -> jax.Array:
        """Each row's share of a mean."""
        return row_shares(self.rows, self.used)

    @property
    def group_ids(self) -> jax.Array:
        """The groups, or failing those one for each row."""
        return jnp.arange(len(self.rows), dtype=jnp.int32) if self.groups is None else self.groups

    def by_group(self, values: jax.Array) -> jax.Array:
        """Sums values over each group, in ``n`` places of which the unused are zero."""
        if self.groups is None:
            return values
        return jax.ops.segment_sum(values, self.groups, len(values))

    def only(self, keep: jax.Array) -> "Sample":
        """Masks the other rows."""
        weights = None if self.weights is None else jnp.where(keep, self.weights, 0)
        return self._replace(mask=keep if self.mask is None else keep & self.mask, weights=weights)

    def grouped(self) -> "Sample":
        """Without groups, makes each set of copies a group."""
        return self._replace(groups=self.copies) if self.groups is None else self

    def sketched(self) -> "Sample":
        """Makes sparse rows a few dense columns, for what needs only rough distances."""
        if not isinstance(self.rows, SparseRows):
            return self
        return Sample(sketch(self.rows), self.mask, self.weights, self.groups)

    def at_most(self, size: int, key: jax.Array | None = None) -> "Sample":
        """Takes a subsample at :func:`sample_indices`, if there are more rows than that."""
        return self if len(self.rows) <= size and key is None else _subsample(self, key, size=size)

    def log_mean_exp(self, logs: jax.Array) -> jax.Array:
        """The logarithm of the mean of ``exp(logs)``."""
        logs = masked(logs, self.used, -jnp.inf)
        top = jax.lax.stop_gradient(logs.max())
        return top + jnp.log(self.shares @ jnp.exp(logs - top))

    def masked(self, values: jax.Array, fill: Any = 0) -> jax.Array:
        """Puts ``fill`` at the masked rows."""
        return masked(values, self.mask, fill)


@core
def _subsample(sample: Sample, key: jax.Array | None, *, size: int) -> Sample:
    indices, real = sample_indices(len(sample.rows), sample.used, size, key)
    weights, groups = sample.weights, sample.groups
    if weights is not None:
        weights = masked(shards.take(weights, indices), real)
    if groups is not None:
        places = jnp.arange(len(indices), dtype=jnp.int32)
        groups = jax.ops.segment_min(places, groups[indices], len(groups))[groups[indices]]
    rows = shards.take(sample.rows, indices)
    return sample._replace(rows=rows, mask=real, weights=weights, groups=groups, copies=None)


def pool(first: Sample, second: Sample) -> Sample:
    """Stacks two samples, which have no group in common. It keeps the first one's scales."""
    both = first._replace(rows=stacked([first.rows, second.rows]), copies=None)
    if first.mask is not None or second.mask is not None:
        both = both._replace(mask=jnp.concatenate([first.keep, second.keep]))
    if first.weights is not None or second.weights is not None:
        both = both._replace(weights=jnp.concatenate([first.counts, second.counts]))
    return both._replace(groups=pooled_groups(first, second))


def pooled_groups(first: Sample, second: Sample) -> jax.Array | None:
    """The groups of the two samples' :func:`pool`."""
    if first.groups is None and second.groups is None:
        return None
    return jnp.concatenate([first.group_ids, second.group_ids + len(first.rows)])


def distinct(*samples: Sample) -> list[Sample]:
    """Gives the weight of all copies to the first, so that no row is validated by its copy.

    The weights then sum to their effective size.
    """
    return [
        v
        if v.weights is None and v.copies is None
        else v._replace(weights=_merged(v.counts, v.copies), copies=None)
        for v in samples
    ]


@core
def _merged(counts: jax.Array, copies: jax.Array | None) -> jax.Array:
    return to_effective_size(
        counts if copies is None else jax.ops.segment_sum(counts, copies, len(counts))
    )


def entry(array: jax.Array, index: jax.Array) -> jax.Array:
    """``array[index]``, for one index that is not negative."""
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def sample_pool(first: Sample, second: Sample, size: int, key: jax.Array | None = None) -> Sample:
    """A subsample of two samples' :func:`pool`, to which each brings at most ``size`` rows."""
    return pool(first.at_most(size), second.at_most(size)).at_most(size, key)
