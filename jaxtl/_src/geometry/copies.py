"""A neighbour graph in which the copies of a row share their edges equally.

A search breaks ties by row order. Among more copies than ``k``, the first few would be everyone's
neighbours, and only their labels would count.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.geometry.graph import Graph, sparse_graph
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.running.cores import core


class GraphOfCopies(Graph, tag="jaxtl/graph-of-copies"):
    """Each set of copies is a clique, and an edge between two sets is spread over all their pairs.

    ``_weights`` is that of each node's edges within its clique. No clique is stored edge by edge.
    """

    _first: jax.Array  # Each node's first copy, which stands for its set.
    _sizes: jax.Array  # How many copies it has, itself included.
    _pulls: jax.Array  # How strongly the edges draw it to their mean.
    _between: Graph  # The edges between the sets.

    @classmethod
    def create(
        cls, first: jax.Array, chosen: jax.Array, weights: jax.Array, padding: Padding
    ) -> Self:
        """From each row's first copy, its chosen neighbours and their weights, all padded."""
        first, (edges, own) = padding.trim((first, _merge(first, chosen, weights)))
        graph = sparse_graph(*(v.ravel() for v in edges), num_nodes=padding.num_rows)
        sizes: Any = {"num_nodes": graph.num_nodes, "_loops": graph._loops}
        return cls(_first=first, _between=graph, **sizes, **own)

    def _spread(self, totals: jax.Array) -> jax.Array:
        """Each node's share of its set's total."""
        return totals[self._first] / self._sizes[:, None]

    def _means(self, f: jax.Array) -> jax.Array:
        """Each set's mean, at its first node."""
        return jax.ops.segment_sum(f, self._first, len(f)) / self._sizes[:, None]

    def _adjacency(self, f: jax.Array) -> jax.Array:
        means = self._means(f)
        within = self._weights[:, None] * (self._sizes[:, None] * means[self._first] - f)
        return self._spread(self._between._adjacency(means)) + within

    def _degrees(self) -> jax.Array:
        return (self._pulls - self._weights)[:, None]

    def _laplacian(self, f: jax.Array) -> jax.Array:
        means = self._means(f)
        within = self._pulls[:, None] * (f - means[self._first])
        return self._spread(self._between._laplacian(means)) + within

    def _variation(self, f: jax.Array) -> jax.Array:
        means = self._means(f)
        within = jnp.sum(self._pulls @ (f - means[self._first]) ** 2)
        return self._between._variation(means) + 2 * within

    def _least_nearby(self, ids: jax.Array) -> jax.Array:
        return jnp.minimum(ids, self._between._least_nearby(ids)[self._first])

    def _off_diagonal(self) -> jax.Array:
        clique = (self._first == self._first[:, None]) & ~jnp.eye(self.num_nodes, dtype=bool)
        across = self._spread(self._spread(self._between._off_diagonal()).T)
        return jnp.where(clique, self._weights, across)

    def _as_scipy(self) -> Any:
        import scipy.sparse

        n, diagonal = self.num_nodes, scipy.sparse.diags_array
        members = scipy.sparse.csr_array((np.ones(n), (np.arange(n), self._first)), (n, n))
        shares = diagonal(1 / self._sizes) @ members
        cliques = diagonal(self._weights) @ (members @ members.T - diagonal(np.ones(n)))
        return shares @ self._between._as_scipy() @ shares.T + cliques

    def _padded_to(self, padding: Padding) -> Self:
        lone = np.arange(self.num_nodes, padding.size, dtype=np.int32)
        return (
            super()
            ._padded_to(padding)
            ._replace(
                _weights=padding(self._weights),
                _sizes=padding(self._sizes, 1),
                _pulls=padding(self._pulls),
                _first=np.append(self._first, lone),
                _between=padding(self._between),
            )
        )


def over_copies(f: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean of ``f``, shape ``(n, k)``, over each row's copies; and their number."""
    sums = jax.ops.segment_sum(jnp.column_stack([f, jnp.ones(len(f))]), first, len(f))[first]
    return sums[:, :-1] / sums[:, -1:], sums[:, -1]


@core
def _merge(first: jax.Array, chosen: jax.Array, weights: jax.Array) -> tuple[Any, Any]:
    """The edges between sets, as senders, receivers and weights; and the fields for each row."""
    senders, receivers = jnp.broadcast_arrays(first[:, None], first[chosen])
    between = jnp.where(senders == receivers, 0, weights)
    degrees = between.sum(axis=1).at[chosen].add(between) / 2
    means, sizes = over_copies(jnp.column_stack([(weights - between).sum(axis=1), degrees]), first)
    within = means[:, 0] / jnp.maximum(sizes - 1, 1)
    own = {"_weights": within, "_sizes": sizes, "_pulls": means[:, 1] + within * sizes}
    return (senders, receivers, between), own
