"""Approximate nearest neighbours: a forest of random splits, refined by neighbours of neighbours.

The second part is NN-descent (Dong et al. 2011). Both take about ``n log n`` time.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks
from jaxtl._src.geometry import kernels
from jaxtl._src.solvers.fixed_point import iterate

MOST_NEIGHBORS = 100
_LEAF_ROWS = 256  # At most, and over half that.
_TREES = 4
_SPARE = 6  # Neighbours that are kept beyond those asked for.
_FOLLOWED = 12  # The neighbours of each neighbour that are tried.
_SETTLED = 0.03  # The share of the edges that a last round changes.
_MAX_ROUNDS = 12
_BLOCK_ROWS = 128

Lists = tuple[jax.Array, jax.Array]  # Each row's neighbours, and their squared distances.
Candidates = Callable[[jax.Array], jax.Array]  # From row numbers to others worth trying.


def search(x: jax.Array, keep: jax.Array, k: int, key: jax.Array) -> jax.Array:
    """``k`` kept others for each row. Halving the rows must lead to leaves of one size."""
    n, (forest_key, descent_key) = len(x), jax.random.split(key)
    own, count = jnp.arange(n, dtype=jnp.int32), k + _SPARE
    keys = jax.random.split(forest_key, _TREES)
    trees = blocks.map_items(lambda key: _tree(x, keep, key), keys, 2 * x.size)
    # In the order of one tree, near rows are near in memory too.
    order = trees[0].ravel()
    place = own.at[order].set(own)
    x, keep, trees = x[order], keep[order], place[trees]

    def from_tree(lists: Lists, leaves: jax.Array) -> tuple[Lists, None]:
        found = blocks.map_items(
            lambda leaf: _within(x[leaf], keep[leaf], leaf, count),
            leaves,
            _LEAF_ROWS * (_LEAF_ROWS + x.shape[1]),
        )
        found = found.reshape(n, count)[own.at[leaves.ravel()].set(own)]
        return _improved(x, keep, lists, lambda block: found[block]), None

    def descend(state: tuple[Lists, jax.Array]) -> tuple[tuple[Lists, jax.Array], jax.Array]:
        (ids, squared), (key, next_key) = state[0], jax.random.split(state[1])
        # Rows that chose this one are its neighbours too. Each lands in a random slot.
        slots = jax.random.randint(key, ids.shape, 0, _FOLLOWED, jnp.int32)
        choosers = jnp.full((n, _FOLLOWED), -1, jnp.int32).at[ids, slots].max(own[:, None])
        choosers = jnp.where(choosers < 0, ids[:, -1:], choosers)
        onward = jnp.hstack([ids[:, :_FOLLOWED], choosers[:, : _FOLLOWED // 3]])

        def candidates(block: jax.Array) -> jax.Array:
            near = jnp.hstack([ids[block], choosers[block]])
            return jnp.hstack([choosers[block], onward[near].reshape(len(block), -1)])

        lists = _improved(x, keep, state[0], candidates)
        fresh = jnp.all(lists[0][:, :k, None] != ids[:, None, :k], axis=2)
        better = fresh & (lists[1][:, :k] < squared[:, k - 1 : k])
        return (lists, next_key), jnp.mean(better, where=keep[:, None], dtype=float)

    empty = jnp.broadcast_to(own[:, None], (n, count)), jnp.full((n, count), jnp.inf, float)
    start = jax.lax.scan(from_tree, empty, trees)[0], descent_key
    ((ids, _), _), _ = iterate(descend, start, _SETTLED, _MAX_ROUNDS)
    return order[ids[:, :k]][place]


def _tree(x: jax.Array, keep: jax.Array, key: jax.Array) -> jax.Array:
    """Leaves of row numbers. Each node is halved across the line between two of its rows."""
    nodes = jnp.arange(len(x), dtype=jnp.int32)[None]
    while nodes.shape[1] > _LEAF_ROWS:
        key, draw = jax.random.split(key)
        real = keep[nodes].sum(axis=1, keepdims=True, dtype=jnp.int32)  # They come first.
        ends = jax.random.randint(draw, (len(nodes), 2), 0, jnp.maximum(real, 1), jnp.int32)
        first, second = x[jnp.take_along_axis(nodes, ends, axis=1)].swapaxes(0, 1)
        along = jnp.where(keep[nodes], jnp.einsum("gnd,gd->gn", x[nodes], first - second), jnp.inf)
        # Integers with the floats' order sort several times faster.
        bits = along.astype(jnp.float32).view(jnp.int32)
        ordered = jax.lax.sort_key_val(bits ^ ((bits >> 31) & 0x7FFFFFFF), nodes, is_stable=False)
        nodes = ordered[1].reshape(2 * len(nodes), -1)
    return nodes


def _within(x: jax.Array, keep: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    x = x - x[0]
    closeness = -kernels.rough_squared_distances(x, x, keep)
    return ids[jax.lax.top_k(jnp.where(jnp.eye(len(x), dtype=bool), -jnp.inf, closeness), count)[1]]


def _improved(x: jax.Array, keep: jax.Array, lists: Lists, candidates: Candidates) -> Lists:
    """The nearest of the lists and the candidates, each once."""
    count = lists[0].shape[1]

    def nearest(ids: jax.Array, squared: jax.Array, size: int) -> Lists:
        values, order = jax.lax.top_k(-squared, min(size, ids.shape[1]))
        return jnp.take_along_axis(ids, order, axis=1), -values

    def improve(block: jax.Array, ids: jax.Array, squared: jax.Array) -> Lists:
        new = candidates(block)
        known = functools.reduce(jnp.logical_or, (new == v[:, None] for v in (block, *ids.T)))
        gaps = x[block][:, None] - x[new]
        distances = jnp.where(known | ~keep[new], jnp.inf, jnp.sum(gaps * gaps, axis=2))
        new, distances = nearest(new, distances, 2 * count)
        repeated = jnp.any(jnp.tril(new[:, :, None] == new[:, None], -1), axis=2)
        distances = jnp.where(repeated, jnp.inf, distances)
        return nearest(jnp.hstack([ids, new]), jnp.hstack([squared, distances]), count)

    size = blocks.size(2 * (count + _FOLLOWED) * _FOLLOWED * x.shape[1], _BLOCK_ROWS)
    return blocks.map_rows(improve, size, jnp.arange(len(x), dtype=jnp.int32), *lists)
