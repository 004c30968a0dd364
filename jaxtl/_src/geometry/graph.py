"""Undirected weighted graphs with static shapes, and the products that methods need of them."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.chunks import group_rows
from jaxtl._src.base.floats import divide_or_zero, sqrt_or_zero
from jaxtl._src.base.results import Result, over_batch, static_field
from jaxtl._src.base.tracing import array_module, is_traced, nan_unless
from jaxtl._src.inputs import checks, limits
from jaxtl._src.inputs.call import Call, reads
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.sparse import as_scipy, is_scipy
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch, placed_with

# Maps an edge's weight, the value at a node and the value at its neighbour to a term.
EdgeTerm = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_CHUNK_EDGES = 8
_DENSEST_SPARSE = 1 / 8


class Graph(Result):
    """An undirected graph with non-negative edge weights, as a pytree.

    Build one with :func:`knn_graph`, :func:`gaussian_graph`, ``from_adjacency`` or ``from_edges``.
    Directed weights ``A`` become ``(A + A.T) / 2``. An edge from a node to itself shows in
    ``to_dense`` and ``to_scipy``, and affects nothing else. Gradients reach the weights.

    Attributes:
        num_nodes: The number of nodes.
    """

    num_nodes: int = static_field()
    _loops: jax.Array
    _weights: jax.Array

    @staticmethod
    def from_adjacency(a: Any) -> Graph:
        """Builds a graph from a square matrix, dense or SciPy sparse.

        Only the non-zero entries are stored, unless the matrix is traced or mostly non-zero.

        Example:
            >>> jaxtl.Graph.from_adjacency([[0, 3], [1, 0]]).to_dense().tolist()
            [[0.0, 2.0], [2.0, 0.0]]
        """
        given, sparse = a, is_scipy(a)
        a = a if sparse else checks.numeric("a", a)
        _require_square("a", a)
        if sparse:
            a = as_scipy("a", a).tocoo()
            senders, receivers, values = a.row, a.col, checks.narrow(checks.numeric("a", a.data))
            for i in np.flatnonzero(~_is_weight(values))[:1]:
                _edge_weights(f"a[{senders[i]}, {receivers[i]}]", values[i])
        else:
            a = _edge_weights("a", a)
            if is_traced(a) or np.count_nonzero(a) > _DENSEST_SPARSE * a.size:
                padding = Padding.of(len(a), fine=True)
                return placed_with(padding.trim(dense_graph(padding(padding(a), axis=1))), given)
            senders, receivers = np.nonzero(a)
            values = a[senders, receivers]
        ends = senders.astype(np.int32), receivers.astype(np.int32)
        return placed_with(sparse_graph(*ends, values, num_nodes=a.shape[0]), given)

    @staticmethod
    def from_edges(
        senders: ArrayLike,
        receivers: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        num_nodes: int,
    ) -> Graph:
        """Builds a graph from directed edges, each adding its weight to ``A[sender, receiver]``.

        So an edge that is listed in one direction only ends up with half its weight. With no
        ``weights``, each listed pair is joined with weight 1, however it is listed.

        Example:
            >>> jaxtl.Graph.from_edges([0], [1], [3.0], num_nodes=2).to_dense().tolist()
            [[0.0, 1.5], [1.5, 0.0]]
        """
        n = checks.count("num_nodes", num_nodes)
        given = {"senders": senders, "receivers": receivers}
        given |= {} if weights is None else {"weights": weights}
        edges = {name: checks.numeric(name, v) for name, v in given.items()}
        if not any(v.size for v in edges.values()):  # No edge at all is one of weight zero.
            return Graph.from_edges([0], [0], [0.0], num_nodes=n)
        edges = {name: checks.vector(name, v) for name, v in edges.items()}
        if len({len(v) for v in edges.values()}) > 1:
            lengths = {name: len(v) for name, v in edges.items()}
            raise ValueError(f"The lengths differ, {lengths}; pass one of each for every edge.")
        first, second = (
            checks.indices(k, edges[k], n, "node ids") for k in ("senders", "receivers")
        )
        if weights is None:
            values = _once_each(first, second)
        else:
            values = _edge_weights("weights", edges["weights"])
        return placed_with(sparse_graph(first, second, values, num_nodes=n), given)

    def to_dense(self) -> jax.Array:
        """The symmetric adjacency matrix, shape ``(n, n)``."""
        fix = "pass the Graph itself, which every function takes"
        limits.entries("The adjacency matrix", (self.num_nodes, self.num_nodes), fix)
        if self._loops.ndim > 1:
            return _to_dense(self)
        graph, padding = self._padded(fine=True)
        return padding.trim(padding.trim(_to_dense(graph)), axis=1)

    def to_scipy(self) -> Any:
        """That matrix as a SciPy CSR array. It runs on the host, and has no gradient."""
        import scipy.sparse

        if is_traced(check_graph(self)):
            raise TypeError("The graph is traced; return it from jit or vmap, and convert it then.")
        loops = scipy.sparse.diags_array(fetch(self._loops))
        found = scipy.sparse.csr_array(fetch(self)._as_scipy() + loops, dtype=loops.dtype)
        found.eliminate_zeros()
        return found

    @property
    def degrees(self) -> jax.Array:
        """The total weight of each node's edges to others, shape ``(n,)``."""
        if self._loops.ndim > 1:
            return _degrees(self)
        graph, padding = self._padded()
        return padding.trim(_degrees(graph))

    def adjacency(self, f: ArrayLike, *, normalize: bool = False) -> jax.Array:
        """``A @ f``, for ``f`` of shape ``(n,)`` or ``(n, k)``.

        With ``normalize``, ``A`` is ``D^-½ A D^-½``, for degrees ``D``. A node with no edge gets 0.

        Example:
            >>> jaxtl.Graph.from_edges([0, 1], [1, 2], num_nodes=3).adjacency([1, 2, 4]).tolist()
            [2.0, 5.0, 2.0]
        """
        return self._applied(f, normalize, laplacian=False)

    def laplacian(self, f: ArrayLike, *, normalize: bool = False) -> jax.Array:
        """``L @ f``, where ``L = D - A``; with ``normalize``, ``D^-½ L D^-½``.

        Example:
            >>> jaxtl.Graph.from_edges([0, 1], [1, 2], num_nodes=3).laplacian([1, 2, 4]).tolist()
            [-1.0, -1.0, 2.0]
        """
        return self._applied(f, normalize, laplacian=True)

    def _applied(self, f: ArrayLike, normalize: bool, laplacian: bool) -> jax.Array:
        values = checks.numeric("f", f, stay=True)
        if values.ndim not in (1, 2):
            raise ValueError(f"f has shape {values.shape}; pass shape (n,) or (n, k).")
        graph, padding = check_graph(self, "f", len(values))._padded()
        static = {"normalize": checks.flag("normalize", normalize), "laplacian": laplacian}
        return padding.trim(_product(graph, padding(checks.finite("f", values)), **static))

    def _as_scipy(self) -> Any:
        """Converts the graph on the host, without its self edges."""
        import scipy.sparse

        weights, *ends = (v.ravel() for v in np.broadcast_arrays(self._weights, *self._ends()))
        real = weights != 0
        shape = self.num_nodes, self.num_nodes
        return scipy.sparse.csr_array((weights[real], (ends[0][real], ends[1][real])), shape)

    def _padded(self, fine: bool = False) -> tuple[Self, Padding]:
        """The graph with lone nodes added up to its size class, and that padding."""
        padding = Padding.of(self.num_nodes, fine=fine or isinstance(self, DenseGraph))
        return padding(self), padding

    def _padded_to(self, padding: Padding) -> Self:
        return self._replace(num_nodes=padding.size, _loops=padding(self._loops))

    def _trimmed(self, padding: Padding) -> Self:
        return self._replace(num_nodes=padding.num_rows, _loops=padding.trim(self._loops))

    def _degrees(self) -> jax.Array:
        """The total weight at each node, shape ``(n, 1)``."""
        return self._adjacency(jnp.ones((self.num_nodes, 1)))

    def _adjacency(self, f: jax.Array) -> jax.Array:
        """``A @ f`` for ``f`` of shape ``(n, k)``."""
        return self._over_edges(lambda w, _, other: w * other, f)

    def _laplacian(self, f: jax.Array) -> jax.Array:
        """``L @ f``, summed from differences: ``degrees * f - A @ f`` would lose the weak edges."""
        return self._over_edges(lambda w, own, other: w * (own - other), f)

    def _variation(self, f: jax.Array) -> jax.Array:
        """``Σ_ij A_ij |f_i - f_j|²``."""
        return self._over_edges(lambda w, own, other: w * (own - other) ** 2, f).sum()

    def _least_nearby(self, ids: jax.Array) -> jax.Array:
        """The least id among each node and those that a positive edge joins it to."""

        def across(w: jax.Array, own: jax.Array, other: jax.Array) -> jax.Array:
            return jnp.where(w > 0, other, own)

        return jnp.minimum(ids, self._over_edges(across, ids[:, None], least=True)[:, 0])

    def _components(self) -> jax.Array:
        """For each node, the lowest node that positive edges connect it to."""
        graph = jax.lax.stop_gradient(self)

        def merge(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            roots = state[0]
            lowest = graph._least_nearby(roots)
            # Moving whole trees, then skipping along them, takes about log(n) rounds on a chain.
            merged = lowest.at[roots].min(lowest)
            return merged[merged[merged]], jnp.any(lowest != roots)

        start = jnp.arange(self.num_nodes, dtype=jnp.int32), jnp.array(True)
        return jax.lax.while_loop(lambda state: state[1], merge, start)[0]

    @abc.abstractmethod
    def _over_edges(self, term: EdgeTerm, f: jax.Array, least: bool = False) -> jax.Array:
        """The sum, or the least, of the terms of each node's edges. Some may have zero weight."""

    @abc.abstractmethod
    def _off_diagonal(self) -> jax.Array:
        """The adjacency matrix without self edges."""

    @abc.abstractmethod
    def _ends(self) -> tuple[Any, Any]:
        """The two nodes of each entry of ``_weights``, as arrays that broadcast to its shape."""

    def _mean(self, axis: int) -> Self:
        raise TypeError("Graphs cannot be averaged; return to_dense() from the swept function.")


class SparseGraph(Graph, tag="jaxtl/sparse-graph"):
    """Each node's edges, in chunks of one width: gathering is far faster than scattering.

    ``_weights`` and ``_neighbors`` have a column for each chunk, and ``_owners`` is its node.
    """

    _neighbors: jax.Array
    _owners: jax.Array

    def _over_edges(self, term: EdgeTerm, f: jax.Array, least: bool = False) -> jax.Array:
        own, *others = (
            f.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for ids in (self._owners, *self._neighbors)
        )
        terms = (term(w[:, None], own, v) for w, v in zip(self._weights, others, strict=True))
        chunks = functools.reduce(jnp.minimum if least else jnp.add, terms)
        reduce = jax.ops.segment_min if least else jax.ops.segment_sum
        return reduce(chunks, self._owners, self.num_nodes, indices_are_sorted=True)

    def _off_diagonal(self) -> jax.Array:
        empty = jnp.zeros((self.num_nodes, self.num_nodes))
        return empty.at[self._owners, self._neighbors].add(self._weights)

    def _ends(self) -> tuple[Any, Any]:
        return self._owners, self._neighbors


class DenseGraph(Graph, tag="jaxtl/dense-graph"):
    """``_weights`` is the adjacency matrix, less its diagonal."""

    def _over_edges(self, term: EdgeTerm, f: jax.Array, least: bool = False) -> jax.Array:
        def one_column(column: jax.Array) -> jax.Array:
            terms = term(self._weights, column[:, None], column)
            return terms.min(axis=1) if least else terms.sum(axis=1)

        return jax.lax.map(jax.checkpoint(one_column, prevent_cse=False), f.T).T

    def _off_diagonal(self) -> jax.Array:
        return self._weights

    def _padded_to(self, padding: Padding) -> Self:
        return (
            super()._padded_to(padding)._replace(_weights=padding(padding(self._weights), axis=1))
        )

    def _trimmed(self, padding: Padding) -> Self:
        weights = padding.trim(padding.trim(self._weights), axis=1)
        return super()._trimmed(padding)._replace(_weights=weights)

    def _ends(self) -> tuple[Any, Any]:
        return np.arange(self.num_nodes)[:, None], np.arange(self.num_nodes)


def check_graph(graph: Any, name: Any = None, num_rows: int = 0) -> Graph:
    """Requires one graph, with a node for each row of the argument ``name``."""
    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph is a {type(graph).__name__}; pass a jaxtl.Graph, from knn_graph or "
            "Graph.from_adjacency."
        )
    if graph._loops.ndim > 1:
        raise ValueError("graph is a batch of graphs; pass one, and use jax.vmap for a batch.")
    if name and num_rows != graph.num_nodes:
        raise ValueError(
            f"{name} has {num_rows} rows but graph has {graph.num_nodes} nodes; "
            "pass one row for each node."
        )
    return graph


@reads("graph")
def read_graph(_: str, value: Any, call: Call) -> Graph:
    """Reads a graph with a node for each row."""
    graph = check_graph(value, call.num_rows and next(iter(call.given)), call.num_rows)
    call.counted(graph.num_nodes)
    if isinstance(graph, DenseGraph):
        call.rows = call.rows._replace(quadratic=True)
    return graph


@reads("similarity")
def read_similarity(name: str, value: Any) -> Graph:
    """Reads a graph over tasks, or its matrix."""
    if isinstance(value, Graph):
        return check_graph(value)
    a = checks.numeric(name, value)
    _require_square(name, a)
    return dense_graph(_edge_weights(name, a))


@core
def dense_graph(a: jax.Array) -> Graph:
    """A graph from a checked matrix."""
    weights = (1 - jnp.eye(len(a))) * (a / 2 + a.T / 2)  # A product keeps any NaN.
    return DenseGraph(num_nodes=len(a), _loops=jnp.diag(a), _weights=weights)


def sparse_graph(
    senders: jax.Array, receivers: jax.Array, weights: jax.Array, *, num_nodes: int
) -> Graph:
    """A graph from checked edges. A node id of -1 makes its edge's weight NaN."""
    nodes = Padding.of(num_nodes)
    edges = nodes.scaled(len(weights))  # They stay padded, so that like graphs have like shapes.
    ends = edges((senders, receivers), nodes.size)  # Out of range, so that no node has them.
    return nodes.trim(
        _sparse_graph(*ends, edges(weights), np.int32(num_nodes - 1), num_nodes=nodes.size)
    )


@core
def _sparse_graph(
    senders: jax.Array, receivers: jax.Array, weights: jax.Array, last: Any, *, num_nodes: int
) -> SparseGraph:
    weights = nan_unless((senders >= 0) & (receivers >= 0), weights)
    # The added self edge of weight zero is what fills the unused places.
    starts = jnp.pad(jnp.concatenate([senders, receivers]).clip(0), (0, 1))
    ends = jnp.pad(jnp.concatenate([receivers, senders]).clip(0), (0, 1))
    halves = jnp.pad(jnp.tile(weights / 2, 2), (0, 1))

    edge, owners = group_rows(starts[:-1], num_nodes, _CHUNK_EDGES)
    owners = jnp.minimum(owners, last)
    loops = jnp.where(starts == ends, halves, 0)
    return SparseGraph(
        num_nodes=num_nodes,
        _loops=jax.ops.segment_sum(loops, starts, num_nodes),
        _weights=(halves - loops)[edge],
        _neighbors=jnp.where(edge < 0, owners, ends[edge]),
        _owners=owners,
    )


def _once_each(senders: Any, receivers: Any) -> Any:
    """Weights that give 1 to each distinct pair, once they are averaged with their reverses."""
    xp = array_module(senders, receivers)
    pairs = xp.stack([xp.minimum(senders, receivers), xp.maximum(senders, receivers)])
    order = xp.lexsort(pairs)
    first = xp.diff(pairs[:, order], prepend=np.int32(-2)).any(axis=0)[xp.argsort(order)]
    return checks.narrow(xp.where(first, xp.where(senders == receivers, 1, 2), 0))


def _require_square(name: str, a: Any) -> None:
    if a.ndim != 2 or a.shape[0] != a.shape[1] or not a.shape[0]:
        raise ValueError(f"{name} has shape {a.shape}; pass a square adjacency matrix.")


def _is_weight(values: Any) -> Any:
    return checks.is_finite(values) & (values >= 0)


def _edge_weights(name: str, array: Any) -> Any:
    fix = "edge weights must be finite and non-negative"
    return checks.require(name, checks.narrow(array), _is_weight, fix)


@core
def _degrees(graph: Graph) -> jax.Array:
    return over_batch(lambda g: g._degrees()[:, 0], graph._loops.ndim - 1)(graph)


@core
def _product(graph: Graph, f: jax.Array, *, normalize: bool, laplacian: bool) -> jax.Array:
    factor = divide_or_zero(1.0, sqrt_or_zero(graph._degrees())) if normalize else 1
    apply = graph._laplacian if laplacian else graph._adjacency
    return (factor * apply(factor * f.reshape(len(f), -1))).reshape(f.shape)


@core
def _to_dense(graph: Graph) -> jax.Array:
    batch_axes = graph._loops.ndim - 1
    return over_batch(lambda g: g._off_diagonal() + jnp.diag(g._loops), batch_axes)(graph)
