"""Graphs from features, and scores at new points from their neighbours."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.floats import divide_or_zero, sqrt_or_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import array_module, is_traced, nan_unless
from jaxtl._src.base.warning_types import warn
from jaxtl._src.geometry import kernels, sparse_neighbors
from jaxtl._src.geometry.copies import GraphOfCopies, over_copies
from jaxtl._src.geometry.graph import Graph, dense_graph, sparse_graph
from jaxtl._src.geometry.neighbors import Neighbors, nearest
from jaxtl._src.inputs import checks, frames, limits, readers, tables
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import READERS, Call, Rows, reads
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.groups import with_copies
from jaxtl._src.inputs.padding import Padding, row_by_row
from jaxtl._src.inputs.tables import Table
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch, placed_with

_MAX_DENSE_ROWS = 15_000
_HUB_SHARE, _HUB_EDGES = 0.5, 10  # A hub is chosen by that share of rows, and that many times k.
_NARROWEST = 1e-15  # A bandwidth, in typical lengths. Its inverse square must be finite.


reads("metric")(partial(checks.choice, options=("euclidean", "cosine")))


def _read(name: str, x: ArrayLike, metric: str) -> Table:
    """Reads a table, whose rows get length one for the cosine metric."""
    cosine = READERS["metric"]("metric", metric) == "cosine"
    table = tables.read(
        name, tables.matrix(name, x, cosine), None, frames.column_names(x), center=not cosine
    )
    return _directed(table) if cosine else table


def _read_known(name: str, x: ArrayLike, call: Call) -> Table:
    table = _read(name, x, call["metric"])
    call.counted(len(table.rows))
    return table


def _read_new(name: str, x: ArrayLike, call: Call) -> Table:
    table = tables.read_like(name, x, call.table)
    return _directed(table) if call["metric"] == "cosine" else table


def _limit_rows(call: Call) -> None:
    fix = "use knn_graph, which does not hold a weight for every pair"
    limits.at_most("x", call.num_rows, "rows", _MAX_DENSE_ROWS, fix)


def knn_graph(
    x: ArrayLike,
    *,
    k: int = 10,
    bandwidth: ArrayLike | None = None,
    metric: Literal["euclidean", "cosine"] = "euclidean",
    approximate: bool = False,
    key: jax.Array | None = None,
) -> Graph:
    """Joins each row to its ``k`` nearest others, in O(n k) storage.

    The directed edges are averaged with their reverses, so an edge that only one end chose has half
    its weight. Copies of a row share their edges equally. Distances are Euclidean in the features
    as given: standardise mixed units first, or pass a width for each feature. Gradients reach the
    weights, but not the choice of neighbours.

    Args:
        x: Shape ``(n, d)``.
        k: From 1 to ``n - 1``.
        bandwidth: ``None`` gives local widths, ``exp(-4 d² / d_k²)``, where ``d_k`` is the distance
            to the choosing row's last neighbour. A number gives ``exp(-d² / (2 bandwidth²))``, and
            a sweep over it searches once; ``inf`` weighs every chosen edge 1. One width for each
            feature also rescales the search.
        metric: ``"cosine"`` first scales each row to length 1, as suits word counts. A row of zeros
            has no direction, and gets no edge. Sparse rows stay sparse, with an exact search.
        approximate: Whether to find most of the neighbours in about ``n log n`` time, rather than
            all in ``n²``. Up to 32,768 rows, or beyond ``k = 100``, the search stays exact.
        key: Draws that search. ``None`` is a fixed seed.

    Example:
        >>> jaxtl.knn_graph([0.0, 1.0, 3.0], k=1, bandwidth=jnp.inf).to_dense().tolist()
        [[0.0, 1.0, 0.0], [1.0, 0.0, 0.5], [0.0, 0.5, 0.0]]
    """
    table = _read("x", x, metric)
    n, k, padding = len(table.rows), _check_k(k, table, 1), Padding.of(len(table.rows))
    if bandwidth is not None and np.ndim(bandwidth):
        bandwidth = kernels.check_bandwidth(bandwidth, len(table.origin))
    elif bandwidth is not None:  # It may be infinite.
        bandwidth = checks.require(
            "bandwidth",
            checks.narrow(checks.numeric("bandwidth", bandwidth)),
            lambda v: v > 0,
            "pass it above 0",
        )
    key = checks.key(key) if checks.flag("approximate", approximate) else None
    (sample,) = with_copies(Sample(padding(table.rows), padding.mask(table.mask)))
    edges = neighbor_edges(sample.rows, sample.mask, bandwidth, key, k=k)
    chosen, weights = (v[:n] for v in fetch(edges))  # Their layout depends on their values.
    if not is_traced(chosen):
        _warn_of_hubs(chosen, fetch(sample.copies), table)
    if sample.copies is not None:
        return GraphOfCopies.create(sample.copies, *edges, padding)
    senders: Any = np.repeat(np.arange(n, dtype=np.int32), k)
    return placed_with(sparse_graph(senders, chosen.ravel(), weights.ravel(), num_nodes=n), edges)


@public(Rows(quadratic=True), check=_limit_rows)
def gaussian_graph(x: ArrayLike, *, bandwidth: ArrayLike | None) -> Graph:
    """Joins every pair of rows with weight ``exp(-d² / (2 bandwidth²))``, for up to 15,000 rows.

    Args:
        x: Shape ``(n, d)``.
        bandwidth: As in :func:`rbf_kernel`. Its median rule is usually too wide for propagation.

    Example:
        >>> round(jaxtl.gaussian_graph([0.0, 2.0], bandwidth=2.0).to_dense()[0, 1].item(), 4)
        0.6065
    """
    kernel = kernels.rbf(x.rows, x.rows, kernels.bandwidth_or_default(bandwidth, x))
    return dense_graph(jnp.where(jnp.eye(len(kernel), dtype=bool), 0, kernel))


@public(
    Rows(copies=True),
    check=lambda call: _check_k(call["k"], call.table, 0),
    returns=("x_new",),
    x=_read_known,
    x_new=_read_new,
    scores=readers.targets,
)
def predict_from_neighbors(
    x: ArrayLike,
    scores: ArrayLike,
    x_new: ArrayLike,
    *,
    k: int = 10,
    metric: Literal["euclidean", "cosine"] = "euclidean",
    reached: ArrayLike | None = None,
) -> jax.Array:
    """Extends scores to new points: a mean over the nearest rows, with local-width weights.

    This is the value that a point would take if :func:`knn_graph` attached it to the solved graph.
    Gradients reach the scores and the weights, but not the choice of neighbours.

    Args:
        x: The rows that have scores, shape ``(n, d)``.
        scores: Shape ``(n,)`` or ``(n, C)``.
        x_new: Shape ``(m, d)``.
        k: From 1 to ``n``.
        metric: As in :func:`knn_graph`. With ``"cosine"``, a new row of zeros gets NaN.
        reached: A fit's flags. Rows that no label reached then have no say, and a point whose
            nearest row is one of them gets NaN.

    Returns:
        Shape ``(m,)`` or ``(m, C)``.

    Example:
        >>> round(jaxtl.predict_from_neighbors([0, 2, 9], [1.0, 3.0, 8.0], [1], k=2).item(), 3)
        2.0
    """
    values = scores.columns
    if x.copies is not None:  # All of a row's copies have a say, not just the first few.
        values, _ = over_copies(values, x.copies)
    found = nearest(x.rows, x_new.rows, x.mask, k=k)
    known = rows.row_mask(x.rows, reached)[found.indices]
    weights = jnp.where(known, _local_weights(found), 0)
    shares = divide_or_zero(weights, weights.sum(axis=1, keepdims=True))
    means = nan_unless(
        known[:, 0] & x_new.keep, jnp.einsum("mk,mkc->cm", shares, values[found.indices])
    )
    return scores.origin + means.T.reshape(-1, *scores.values.shape[1:])


def _directed(table: Table) -> Table:
    """Scales the rows to length one, and masks the rows of zeros."""
    x, xp = table.rows, array_module(table.rows)
    if not table.is_sparse:
        return table._replace(
            rows=row_by_row(directions, (x,)), mask=xp.any(fetch(x) != 0, axis=1), given=None
        )
    lengths = x._replace(data=checks.narrow(xp.asarray(x.data) != 0)) @ np.ones(x.shape[1])
    found = _sparse_directions(Padding.of(len(x))(x))
    return table._replace(rows=found._replace(shape=x.shape), mask=fetch(lengths) > 0)


_sparse_directions = core(sparse_neighbors.directions)


@core
def directions(x: jax.Array) -> jax.Array:
    """Divides each row by its length."""
    x = divide_or_zero(x, jax.lax.stop_gradient(jnp.abs(x).max(axis=1, keepdims=True)))
    return divide_or_zero(x, sqrt_or_zero(jnp.vecdot(x, x))[:, None])


def _check_k(k: int, x: Table, spare: int) -> int:
    k, n = checks.count("k", k), len(x.rows)
    kept = n if x.mask is None or is_traced(x.mask) else int(x.mask.sum())
    if k > kept - spare:
        rows = "rows" if kept == n else "rows that are not zero"
        raise ValueError(
            f"k is {k} but x has {kept} {rows}; pass at most {kept - spare} neighbours."
        )
    return k


def _warn_of_hubs(chosen: Any, first: jax.Array | None, table: Table) -> None:
    choosers = np.ones(len(chosen), bool) if table.mask is None else np.asarray(table.mask)
    if first is not None:  # Copies that choose only each other make no hub.
        ids = np.asarray(first)[: len(chosen)]
        choosers = choosers & (ids[chosen] != ids[:, None]).any(axis=1)
    counts = np.bincount(chosen[choosers].ravel(), minlength=1)
    n, k = len(chosen) if table.mask is None else int(table.mask.sum()), chosen.shape[1]
    hub = int(counts.argmax())
    if counts[hub] > max(_HUB_SHARE * n, _HUB_EDGES * k):
        fix = 'drop it, or pass metric="cosine"' if table.mask is None else "drop it"
        warn(
            f"Row {hub} of x is a neighbour of {counts[hub]} of the {n} rows, so labels spread "
            f"through it to all. A row of zeros among sparse ones does this; {fix}.",
            UserWarning,
        )


def _local_weights(found: Neighbors) -> jax.Array:
    return jnp.exp(-4 * divide_or_zero(found.squared, found.squared[:, -1:]))


@core
def neighbor_edges(
    x: jax.Array,
    mask: jax.Array | None,
    bandwidth: jax.Array | None,
    key: jax.Array | None,
    *,
    k: int,
) -> tuple[jax.Array, jax.Array]:
    """Gives each row's ``k`` nearest others, and the weights of its edges to them."""
    if bandwidth is not None and bandwidth.ndim:
        if isinstance(x, SparseRows):
            raise ValueError("bandwidth has a width for each feature; for sparse rows, pass one.")
        x, bandwidth = x / bandwidth, jnp.ones(())
    found = nearest(x, None, mask, key, k=k)
    if bandwidth is None:
        weights = _local_weights(found)
    else:
        weights = jnp.exp(
            -found.squared * jnp.maximum(bandwidth / found.unit, _NARROWEST) ** -2 / 2
        )
    return found.indices, jnp.where(rows.row_mask(x, mask)[:, None], weights, 0)
