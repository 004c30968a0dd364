"""A neighbour graph in which the copies of a row share their edges equally.

A search breaks ties by row order. Among more copies than ``k``, the first few would be everyone's
neighbours, and only their labels would count.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.geometry.graph import Graph, sparse_graph
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.running.branches import any_in_batch
from jaxtl._src.running.cores import core


class GraphOfCopies(Graph, tag="jaxtl/graph-of-copies"):
    """Each set of copies is a clique, and an edge between two sets is spread over all their pairs.

    ``_weights`` is that of each node's edges within its clique. No clique is stored edge by edge.
    """

    _first: jax.Array  # Each node's first copy.
    _between: Graph  # The edges between sets, as the search found them.

    @classmethod
    def create(
        cls, first: jax.Array, chosen: jax.Array, weights: jax.Array, padding: Padding
    ) -> Self:
        """From each row's chosen neighbours and their weights, all padded."""
        within, between = _split(first, chosen, weights)
        first, chosen, within, between = padding.trim((first, chosen, within, between))
        graph, n = from_neighbors(chosen, between), padding.num_rows
        return cls(num_nodes=n, _loops=graph._loops, _weights=within, _first=first, _between=graph)

    def _adjacency(self, f: jax.Array) -> jax.Array:
        def shared() -> jax.Array:
            mean, sizes = over_copies(f, self._first)
            across = over_copies(self._between._adjacency(mean), self._first)[0]
            return across + self._weights[:, None] * (sizes * mean - f)

        return self._if_any(shared, lambda: self._between._adjacency(f))

    def _laplacian(self, f: jax.Array) -> jax.Array:
        def shared() -> jax.Array:
            mean, sizes = over_copies(f, self._first)
            across = over_copies(self._between._laplacian(mean), self._first)[0]
            return across + self._pull(sizes) * (f - mean)

        return self._if_any(shared, lambda: self._between._laplacian(f))

    def _variation(self, f: jax.Array) -> jax.Array:
        mean, sizes = over_copies(f, self._first)
        return self._between._variation(mean) + 2 * jnp.sum(self._pull(sizes) * (f - mean) ** 2)

    def _pull(self, sizes: jax.Array) -> jax.Array:
        """How strongly the edges draw each node to the mean of its copies."""
        degrees = over_copies(self._between._degrees(), self._first)[0]
        return degrees + self._weights[:, None] * sizes

    def _if_any(self, shared: Callable[[], jax.Array], plain: Callable[[], jax.Array]) -> jax.Array:
        """Traced rows may turn out to have no copies."""
        copied = jnp.any(self._first != jnp.arange(self.num_nodes, dtype=jnp.int32))
        return jax.lax.cond(any_in_batch(copied), shared, plain)

    def _least_nearby(self, ids: jax.Array) -> jax.Array:
        least = self._between._least_nearby(ids)
        return jax.ops.segment_min(least, self._first, self.num_nodes)[self._first]

    def _off_diagonal(self) -> jax.Array:
        spread = over_copies(self._between._off_diagonal(), self._first)[0]
        clique = (self._first == self._first[:, None]) & ~jnp.eye(self.num_nodes, dtype=bool)
        return jnp.where(clique, self._weights, over_copies(spread.T, self._first)[0])

    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        return self._between._edges()  # Copies are drawn at one place.

    def _padded_edges(self, nodes: Padding) -> dict[str, Any]:
        lone = np.arange(self.num_nodes, nodes.size, dtype=np.int32)
        return {
            "_weights": nodes(self._weights),
            "_first": np.append(self._first, lone),
            "_between": self._between._padded_to(nodes),
        }


def from_neighbors(chosen: Any, weights: Any) -> Graph:
    """The graph of each row's chosen neighbours, shape ``(n, k)``."""
    n, k = chosen.shape
    senders: Any = np.repeat(np.arange(n, dtype=np.int32), k)
    return sparse_graph(senders, chosen.ravel(), weights.ravel(), num_nodes=n)


def over_copies(f: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean of ``f``, shape ``(n, k)``, over each row's copies; and their number."""
    sizes = jax.ops.segment_sum(jnp.ones((len(f), 1)), first, len(f))[first]
    return f[first] + jax.ops.segment_sum(f - f[first], first, len(f))[first] / sizes, sizes


@core
def _split(first: jax.Array, chosen: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weight of an edge in each row's clique, and the weights of its other edges."""
    copy = first[chosen] == first[:, None]
    total, sizes = over_copies(jnp.sum(weights, axis=1, where=copy, keepdims=True), first)
    return (total / jnp.maximum(sizes - 1, 1))[:, 0], jnp.where(copy, 0, weights)
