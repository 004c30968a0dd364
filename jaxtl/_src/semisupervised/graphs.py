"""Graphs from features, and scores at new points from their neighbours."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.base.compiling import compiled
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.geometry import kernels
from jaxtl._src.geometry.graph import Graph, dense_graph, sparse_graph
from jaxtl._src.geometry.neighbors import Neighbors, nearest
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.targets import read_targets

_MAX_DENSE_ROWS = 15_000
_NARROWEST = 1e-15  # A bandwidth, in typical lengths. Its inverse square must be finite.


def knn_graph(x: ArrayLike, *, k: int = 10, bandwidth: ArrayLike | None = None) -> Graph:
    """Joins each row to its ``k`` nearest others, found exactly, in O(n k) storage.

    The directed edges are averaged with their reverses, so an edge that only one end chose has half
    its weight. Distances are Euclidean in the features as given: standardise mixed units first, or
    pass a width for each feature. Gradients reach the weights, but not the choice of neighbours.

    Args:
        x: Shape ``(n, d)``.
        k: From 1 to ``n - 1``.
        bandwidth: ``None`` gives local widths, ``exp(-4 d² / d_k²)``, where ``d_k`` is the distance
            to the choosing row's last neighbour. A number gives ``exp(-d² / (2 bandwidth²))``, and
            a sweep over it searches once; ``inf`` weighs every chosen edge 1. One width for each
            feature also rescales the search.

    Example:
        >>> jaxtl.knn_graph([0.0, 1.0, 3.0], k=1, bandwidth=jnp.inf).to_dense().tolist()
        [[0.0, 1.0, 0.0], [1.0, 0.0, 0.5], [0.0, 0.5, 0.0]]
    """
    table = tables.read("x", x)
    k = _check_k(k, len(table.rows), len(table.rows) - 1)
    width = None if bandwidth is None else kernels.check_bandwidth(bandwidth, table, allow_inf=True)
    return _knn_graph(table.rows, width, k=k)


def gaussian_graph(x: ArrayLike, *, bandwidth: ArrayLike | None) -> Graph:
    """Joins every pair of rows with weight ``exp(-d² / (2 bandwidth²))``, for up to 15,000 rows.

    Args:
        x: Shape ``(n, d)``.
        bandwidth: As in :func:`rbf_kernel`. Its median rule is usually too wide for propagation.

    Example:
        >>> round(jaxtl.gaussian_graph([0.0, 2.0], bandwidth=2.0).to_dense()[0, 1].item(), 4)
        0.6065
    """
    table = tables.read("x", x)
    fix = "use knn_graph, which does not hold a weight for every pair"
    limits.at_most("x", len(table.rows), "rows", _MAX_DENSE_ROWS, fix)
    return boundary.run(_gaussian_graph, table.rows, kernels.choose_bandwidth(bandwidth, table))


def predict_from_neighbors(
    x: ArrayLike, scores: ArrayLike, x_new: ArrayLike, *, k: int = 10
) -> jax.Array:
    """Extends scores to new points: a mean over the nearest rows, with local-width weights.

    This is the value that a point would take if :func:`knn_graph` attached it to the solved graph.
    Gradients reach the scores and the weights, but not the choice of neighbours.

    Args:
        x: The rows that have scores, shape ``(n, d)``.
        scores: Shape ``(n,)`` or ``(n, C)``. Leave out rows that no label reached.
        x_new: Shape ``(m, d)``.
        k: From 1 to ``n``.

    Returns:
        Shape ``(m,)`` or ``(m, C)``.

    Example:
        >>> round(jaxtl.predict_from_neighbors([0, 2, 9], [1.0, 3.0, 8.0], [1], k=2).item(), 3)
        2.0
    """
    table = tables.read("x", x)
    values = read_targets("scores", scores, len(table.rows), None)
    queries = tables.read_like("x_new", x_new, "x", table.origin, table.columns)
    k = _check_k(k, len(table.rows), len(table.rows))
    return _predict(table.rows, values.values, values.origin, queries, k=k)


def _check_k(k: int, num_rows: int, most: int) -> int:
    k = checks.count("k", k)
    if k > most:
        raise ValueError(f"k is {k} but x has {num_rows} rows; pass at most {most} neighbours.")
    return k


def _local_weights(found: Neighbors) -> jax.Array:
    return jnp.exp(-4 * divide_or_zero(found.squared, found.squared[:, -1:]))


@compiled
def _knn_graph(x: jax.Array, bandwidth: jax.Array | None, *, k: int) -> Graph:
    if bandwidth is not None and bandwidth.ndim:
        x, bandwidth = x / bandwidth, jnp.ones(())
    found = nearest(x, None, k=k)
    if bandwidth is None:
        weights = _local_weights(found)
    else:
        weights = jnp.exp(
            -found.squared * jnp.maximum(bandwidth / found.unit, _NARROWEST) ** -2 / 2
        )
    senders = jnp.repeat(jnp.arange(len(x), dtype=jnp.int32), k)
    return sparse_graph(senders, found.indices.ravel(), weights.ravel(), num_nodes=len(x))


@compiled
def _gaussian_graph(x: jax.Array, bandwidth: jax.Array) -> Graph:
    kernel = kernels.rbf(x, x, bandwidth)
    return dense_graph(jnp.where(jnp.eye(len(x), dtype=bool), 0, kernel))


@compiled
def _predict(
    x: jax.Array, scores: jax.Array, origin: jax.Array, queries: jax.Array, *, k: int
) -> jax.Array:
    found = nearest(x, queries, k=k)
    weights = _local_weights(found)
    shares = weights / weights.sum(axis=1, keepdims=True)
    return origin + jnp.einsum("mk,mk...->m...", shares, scores[found.indices])
