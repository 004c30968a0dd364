"""Cluster, then label: k-means on all rows, and a vote in each cluster."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.results import Info, label_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry import neighbors
from jaxtl._src.geometry.kernels import squared_distances
from jaxtl._src.inputs import readers
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.solvers import fixed_point


class ClusterClassifier(RowFunction, tag="jaxtl/cluster-classifier"):
    """Gives each row the class of its nearest centre.

    Attributes:
        cluster_labels: The class of each cluster.
        info: How the best start ended.
    """

    cluster_labels: jax.Array = label_field()
    info: Info
    _centers: jax.Array

    @property
    def centers(self) -> jax.Array:
        """Shape ``(num_clusters, d)``, in the data's units."""
        return self.origin[..., None, :] + self._centers

    def predict(self, x: ArrayLike) -> jax.Array:
        """Class ids of shape ``(n,)``; -1 for NaN. No gradient."""
        return self._evaluate(ClusterClassifier._classes, x)

    def _classes(self, x: jax.Array) -> jax.Array:
        found = neighbors.nearest(self._centers, x, k=1)
        classes = self.cluster_labels[found.indices[:, 0]]
        return jnp.where(jnp.isnan(found.squared[:, 0]), -1, classes)


def _check(call: Call) -> None:
    if call["num_clusters"] > call.num_rows:
        raise ValueError(
            f"num_clusters is {call['num_clusters']} but x has {call.num_rows} rows; "
            "use fewer clusters."
        )


@public(check=_check, fix="raise max_steps", tol=readers.share)
def fit_cluster_labels(
    x: ArrayLike,
    y: ArrayLike,
    labeled: ArrayLike,
    *,
    num_classes: int,
    num_clusters: int,
    key: OrDefault = None,
    num_starts: int = 4,
    tol: ArrayLike = 0.0,
    max_steps: int = 1000,
) -> ClusterClassifier:
    """Runs k-means on all rows, and gives each cluster its commonest label.

    A tie goes to the class with the labelled row nearest the centre. A cluster with no label takes
    the class of the nearest that has one. Distances are Euclidean in the features as given, so
    standardise mixed units first. Only the centres have gradients, with the clusters held fixed.

    Args:
        x: Shape ``(n, d)``.
        y: Class ids, shape ``(n,)``; ignored where ``labeled`` is False, and may be NaN there.
        labeled: Booleans, shape ``(n,)``.
        num_classes: Two or more.
        num_clusters: From 1 to ``n``. A curved class needs several.
        key: A random key for the k-means++ starts. ``None`` is a fixed seed.
        num_starts: How many starts to run; the tightest clustering wins.
        tol: The share of the rows that may still change cluster when a start ends.
        max_steps: The most steps for each start.

    Returns:
        ``predict(x)``, ``centers``, ``cluster_labels`` and ``info``, whose residual is the
        number of rows that the last step moved.

    Example:
        >>> x, y, labeled = [0.0, 1.0, 8.0, 9.0], [1, 0, 0, 0], [True, False, False, True]
        >>> model = jaxtl.fit_cluster_labels(x, y, labeled, num_classes=2, num_clusters=2)
        >>> model.predict(x).tolist()
        [1, 1, 0, 0]
    """
    keys = jax.random.split(key, num_starts)
    (centers, members, squared), info, unit = k_means(x, keys, num_clusters, tol, max_steps)

    given = (y.columns > 0) & labeled[:, None]
    votes = blocks.sum_by(given.astype(float), members, num_clusters)
    closest = jax.ops.segment_min(
        jnp.where(given, squared[:, None], jnp.inf), members, num_clusters
    )
    winners = jnp.where(votes == votes.max(axis=1, keepdims=True), closest, jnp.inf).argmin(axis=1)
    voted = votes.any(axis=1)
    donors = jnp.where(voted, squared_distances(centers, centers), jnp.inf).argmin(axis=1)

    centers = _means(x.rows, members, unit * centers)
    return ClusterClassifier(cluster_labels=winners[donors], info=info, _centers=centers)


def _seed_centers(key: jax.Array, sample: Sample, num_clusters: int) -> jax.Array:
    """Greedy k-means++: of a few rows drawn by squared distance, take the one that helps most.

    The draws are in 32 bits, so that a key gives the same clusters once float64 is enabled.
    """
    x, num_draws = sample.rows, 2 + int(math.log(num_clusters))

    def add(squared: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        odds = divide_or_zero(squared, squared.max())
        drawn = x[jax.random.choice(key, len(x), (num_draws,), p=odds.astype(jnp.float32))]
        options = jnp.minimum(squared, squared_distances(drawn, x))
        best = options.sum(axis=1).argmin()
        return options[best], drawn[best]

    keys = jax.random.split(key, num_clusters)
    count = sample.keep.sum(dtype=jnp.int32)  # Padding comes last.
    first = x[jax.random.randint(keys[0], (1,), 0, count, jnp.int32)]
    squared = jnp.where(sample.keep, squared_distances(first, x)[0], 0)
    return jnp.concatenate([first, jax.lax.scan(add, squared, keys[1:])[1]])


def _means(x: jax.Array, members: jax.Array, empty: jax.Array) -> jax.Array:
    """The mean of each cluster's rows, or its row of ``empty`` if it has none."""
    sums = blocks.sum_by(rows.with_ones(x), members, len(empty))
    return jnp.where(sums[:, -1:] == 0, empty, divide_or_zero(sums[:, :-1], sums[:, -1:]))


def _one_start(
    key: jax.Array, sample: Sample, num_clusters: int, tol: jax.Array, max_steps: int
) -> tuple[tuple[jax.Array, ...], Info]:
    """The centres, and each row's cluster and squared distance from its centre."""
    x, keep = sample.rows, sample.keep

    def step(state: tuple[jax.Array, ...]) -> tuple[tuple[jax.Array, ...], jax.Array]:
        def assign(block: jax.Array) -> tuple[jax.Array, jax.Array]:
            squared = squared_distances(state[0], block)
            return squared.argmin(axis=0).astype(jnp.int32), squared.min(axis=0)

        members, squared = blocks.map_rows(assign, blocks.size(num_clusters), x)
        members, squared = jnp.where(keep, members, -1), jnp.where(keep, squared, 0)
        moved = jnp.sum(members != state[1], dtype=float)
        return (_means(x, members, state[0]), members, squared), moved

    start = (
        _seed_centers(key, sample, num_clusters),
        jnp.full(len(x), -1, jnp.int32),
        jnp.zeros(len(x)),
    )
    return fixed_point.iterate(step, start, tol * sample.total, max_steps)


def k_means(
    sample: Sample, keys: jax.Array, num_clusters: int, tol: jax.Array, max_steps: int
) -> tuple[tuple[jax.Array, ...], Info, jax.Array]:
    """The tightest of a start for each key, and the unit that it is in. It has no gradient."""
    unit = neighbors.typical_length(sample.rows)
    z, tol = jax.lax.stop_gradient(
        (sample._replace(rows=neighbors.in_units(sample.rows, unit)), tol)
    )
    runs = jax.lax.map(lambda key: _one_start(key, z, num_clusters, tol, max_steps), keys)
    best = runs[0][2].sum(axis=1).argmin()
    found, info = jax.tree.map(lambda leaf: leaf[best], runs)
    return found, info, unit
