"""A permutation test of two samples, by ranks, for each column and for the whole table.

The features depend on the pooled rows alone, so each relabelling costs one product. Sorting a
thousand shuffles would cost far more. Instead, ten shuffles each take a hundred random rotations.
With no shift, the true labels are then exchangeable with the others, and the test is exact.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry import kernels
from jaxtl._src.running.cores import core
from jaxtl._src.solvers.linear import whitening

_SHUFFLES, _ROTATIONS = 10, 100
_CENTERS = 64
_PAIRED_COLUMNS = 16  # Up to here, each pair's dependence is tested too.
_JOINT_FEATURES = 512  # Up to here, the columns' correlations are allowed for.


def p_values(both: Sample, num_source: int, key: jax.Array, exchangeable: bool) -> tuple[Any, Any]:
    """The table's p-value, and each column's, adjusted for their number.

    Unless the rows or groups are ``exchangeable``, the labels serve as random multipliers, which is
    exact only in large samples.
    """
    draws = _draws(key, num_rows=len(both.rows))
    units, observed, labels, count = _units(
        both, draws, num_source=num_source, exchangeable=exchangeable
    )
    return _compare(_relabelled(units, labels, count, draws), observed, d=both.rows.shape[1])


@core
def _draws(key: jax.Array, *, num_rows: int) -> jax.Array:
    return jax.random.bits(key, (max(num_rows, _ROTATIONS) * 2, _SHUFFLES + 1), jnp.uint32)


@core
def _units(
    both: Sample, draws: jax.Array, *, num_source: int, exchangeable: bool
) -> tuple[Any, ...]:
    """Each group's summed features, shuffled, the unused last; any observed gap; the labels."""
    both = jax.lax.stop_gradient(both)
    own, counts = (jnp.arange(len(both.rows), dtype=jnp.int32), both.counts)
    # One row stands for each group. Draws follow its rank, so that padding changes nothing.
    ids = both.group_ids
    first = jax.ops.segment_min(jnp.where(counts > 0, own, len(own)), ids, len(own))
    leads = first[ids] == own
    noise = draws[2 * (jnp.cumsum(leads, dtype=jnp.int32) - 1), -1]
    order = jnp.argsort(jnp.where(leads, noise // 2, np.uint32(2**31)))
    count, labels = leads.sum(dtype=jnp.int32), (leads & (own >= num_source))[order].astype(float)
    features = _features(both, counts / counts.sum(), order[:_CENTERS], leads[order[:_CENTERS]])
    units = jnp.where(leads[:, None], both.by_group(counts[:, None] * features)[ids], 0)[order]
    share = labels.sum() / count.astype(float)
    if not exchangeable:
        size = counts @ (own >= num_source).astype(float) / counts.sum()
        units *= (labels - size)[:, None]
        return units / jnp.sqrt(share * (1 - share)), units.sum(axis=0), labels, count
    return units, None, labels, count


def _features(both: Sample, shares: jax.Array, centers: jax.Array, real: jax.Array) -> jax.Array:
    """Each column's rank and squared distance from the middle rank; then joint features."""
    x = both.masked(both.rows, jnp.inf)
    ranks = blocks.map_items(lambda column: mid_ranks(column, shares), x.T, 8 * len(x)).T

    def standardized(v: jax.Array) -> jax.Array:
        v -= shares @ v
        variance = shares @ v**2
        return v * divide_or_zero(1.0, jnp.sqrt(jnp.where(variance > 1e-9, variance, 0)))

    level = standardized(ranks)
    spread = standardized(level**2 - level * (shares @ level**3))
    each, squared = jnp.hstack([level, spread]), kernels.squared_distances(level, level[centers])
    bumps = jnp.where(
        real, jnp.exp(-divide_or_zero(2 * squared, (shares @ squared).mean(where=real))), 0
    )
    i, j = np.triu_indices(x.shape[1] if x.shape[1] <= _PAIRED_COLUMNS else 0, 1)
    joint = [each if each.shape[1] <= _JOINT_FEATURES else None, bumps]
    whitened = [each if v is None else _whitened(v - shares @ v, shares) for v in joint]
    padded = jnp.pad(whitened[1], ((0, 0), (0, _CENTERS - len(centers))))
    return jnp.hstack([each, whitened[0], padded, standardized(level[:, i] * level[:, j])])


def mid_ranks(column: jax.Array, shares: jax.Array) -> jax.Array:
    """For each value, the share of the rows below it less the share above it."""
    values, shares = jax.lax.sort_key_val(column, shares)
    below = jnp.pad(jnp.cumsum(shares), (1, 0))
    left, right = (below[jnp.searchsorted(values, column, side)] for side in ("left", "right"))
    return left + right - 1


def _whitened(v: jax.Array, shares: jax.Array) -> jax.Array:
    gram = blocks.gram(v, shares)
    return v @ whitening(gram + 0.1 * jnp.trace(gram) / len(gram) * jnp.eye(len(gram))).T


@core
def _relabelled(
    units: jax.Array, labels: jax.Array, count: jax.Array, draws: jax.Array
) -> jax.Array:
    """The units' sum against each centred labelling. The first is the true one."""
    own = jnp.arange(len(labels), dtype=jnp.int32)
    centered = jnp.where(own < count, labels - labels.sum() / count.astype(float), 0)

    def family(index: jax.Array) -> jax.Array:
        keys = jnp.where(index == 0, own.astype(jnp.uint32), draws[::2][: len(own), index] // 2)
        _, shuffled = jax.lax.sort_key_val(jnp.where(own < count, keys, np.uint32(2**31)), centered)
        twice = jax.lax.dynamic_update_slice(
            jnp.pad(shuffled, (0, 2 * len(own))), shuffled, (count,)
        )
        turns = (draws[1::2][:_ROTATIONS, index] % count.astype(jnp.uint32)).astype(jnp.int32)

        def block(units: jax.Array, places: jax.Array) -> jax.Array:
            starts = turns.at[0].set(0) + places[0]
            rolled = jax.vmap(lambda i: jax.lax.dynamic_slice(twice, (i,), places.shape))(starts)
            return rolled @ units

        return blocks.sum_rows(block, blocks.size(_ROTATIONS, blocks.ROWS), units, own)

    sums = blocks.map_items(family, jnp.arange(_SHUFFLES), _ROTATIONS * len(own))
    return sums.reshape(-1, units.shape[1])


@core
def _compare(gaps: jax.Array, observed: jax.Array | None, *, d: int) -> tuple[jax.Array, jax.Array]:
    squares = (gaps if observed is None else gaps.at[0].set(observed)) ** 2
    if observed is not None:  # Weights and groups give each feature a variance of its own.
        squares = divide_or_zero(squares, squares[1:].mean(axis=0))
    level, spread, joint, bumps, pairs = jnp.split(squares, [d, 2 * d, 4 * d, 4 * d + _CENTERS], 1)
    columns = level + spread
    tests = jnp.stack([columns.max(1), joint.sum(1), bumps.sum(1), pairs.max(1, initial=0)])

    def share_as_large(values: jax.Array, among: jax.Array) -> jax.Array:
        # Ties, which discrete columns bring, must survive rounding.
        return jnp.mean(among[..., None, :] >= values[..., None] * (1 - 1e-4), axis=-1, dtype=float)

    # The least of the four p-values, against its own permutations. The next least breaks ties.
    each = share_as_large(tests, tests)
    least = each.min(axis=0) + each.mean(axis=0) / (2 * len(gaps))
    return jnp.mean(least <= least[0], dtype=float), share_as_large(columns[0], tests[0])
