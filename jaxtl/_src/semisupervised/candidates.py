"""The methods that ``fit_semi_supervised`` mixes. Each scores every row, from some of the labels.

Class scores are on no common scale, so each method's are centred, and given a mean square of one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, far_cells, rows, scaling
from jaxtl._src.base.design import Design, as_design
from jaxtl._src.base.floats import default_tolerance, divide_or_zero, sqrt_or_zero
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.geometry.graph import Graph
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.iwls import iwls
from jaxtl._src.models.logistic import logistic
from jaxtl._src.running.cores import core
from jaxtl._src.semisupervised.class_prior import shifted
from jaxtl._src.semisupervised.clusters import k_means
from jaxtl._src.semisupervised.laplace_system import MAX_STEPS
from jaxtl._src.semisupervised.propagation import poisson, propagate
from jaxtl._src.solvers.linear import whitening

_FOR_MODELS, _FOR_GRAPH = 100, 24  # Principal components.
_POWER_STEPS = 4
_LEAST_LOG = -10.0  # A class with no label must not set the scale.

FEATURES = "the labels alone say the most"
GRAPH = "neighbours on the graph have like labels"
BOTH = "a row's label follows its neighbourhood's features"
CLUSTERS = "rows of one cluster have like labels"

Scorer = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # From the labels to train on.


class Data(NamedTuple):
    """What the methods take.

    Attributes:
        z: The standardised rows.
        components: Their principal components.
        graph: Over the rows.
        y: The labels.
        real: Which rows are not padding.
        chosen: If they are known, the places of the labelled rows.
    """

    z: Any
    components: jax.Array
    graph: Graph
    y: Targets
    real: jax.Array
    chosen: Sample | None


class Candidate(NamedTuple):
    """A method. ``prepare(data, key)`` does the work that needs no labels."""

    name: str
    assumption: str
    prepare: Callable[[Data, jax.Array], Scorer]


def candidates_for(num_classes: int | None, num_rows: int) -> list[Candidate]:
    """Lists the candidates for classes, or for values."""
    few, many = (min(v * (num_classes or 8), num_rows) for v in (1, 4))
    for_classes = [
        Candidate("propagation, with the labels' shares", GRAPH, partial(_spread, how="shares")),
        Candidate("Poisson learning", GRAPH, partial(_spread, how="poisson")),
    ]
    return [
        Candidate("supervised", FEATURES, partial(_supervised, weakness=10)),
        Candidate("supervised, weak ridge", FEATURES, partial(_supervised, weakness=300)),
        Candidate("smoothed features", BOTH, partial(_smoothed, strength=8)),
        Candidate("features smoothed far", BOTH, partial(_smoothed, strength=32)),
        Candidate("propagation", GRAPH, partial(_spread, how="plain")),
        *(for_classes if num_classes else []),
        Candidate("few clusters", CLUSTERS, partial(_clustered, count=few)),
        Candidate("many clusters", CLUSTERS, partial(_clustered, count=many)),
    ]


@core
def features(x: Any, real: jax.Array | None, key: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
    """The standardised rows; and their principal components, for models and for a graph."""
    if isinstance(x, SparseRows):
        x = Design.of(x)
    else:  # A far cell must neither set its column's scale nor be a component of its own.
        bound = far_cells.outlier_bound(Sample(x, real))
        ordinary = jnp.abs(far_cells.bulk(jax.lax.stop_gradient(x), bound)).max(axis=0)
        x = jnp.where(far_cells.is_far(x, bound), jnp.sign(x) * ordinary, x)
    z = (x - scaling.mean_and_deviation(x, real)[0]) / scaling.spread(x, real)

    def orthonormal(v: jax.Array) -> jax.Array:
        return v @ whitening(v.T @ v).T

    def components(z: Any, count: int) -> jax.Array:
        if z.shape[1] <= count:
            return z if isinstance(z, jax.Array) else z @ jnp.eye(z.shape[1])

        def step(_: Any, basis: jax.Array) -> jax.Array:
            return orthonormal(z.T @ orthonormal(rows.masked(z @ basis, real)))

        start = jax.random.normal(key, (z.shape[1], count), jnp.float32).astype(float)
        return z @ jax.lax.fori_loop(0, _POWER_STEPS, step, start)

    first = rows.masked(components(z, _FOR_MODELS), real)
    return z, first, components(first, _FOR_GRAPH)


def _supervised(data: Data, _: jax.Array, weakness: float) -> Scorer:
    return partial(_linear, data.z, data.y, data.real, data.chosen, jnp.array(weakness, float))


def _smoothed(data: Data, _: jax.Array, strength: float) -> Scorer:
    """``strength`` is ``lam`` times the mean degree."""
    z, ok = _smooth(data.components, data.graph, data.real, jnp.array(strength, float))
    model = _supervised(data._replace(z=z), _, 10)
    return lambda train: ((found := model(train))[0], found[1] & ok)


def _spread(data: Data, _: jax.Array, how: str) -> Scorer:
    return partial(_on_graph, data.graph, data.y, how=how)


def _clustered(data: Data, key: jax.Array, count: int) -> Scorer:
    members = _members(Sample(data.components, data.real), key, count=count)
    return partial(_votes, members, data.y, data.real, count=count)


def _on_one_scale(scores: jax.Array, free: jax.Array) -> jax.Array:
    scores -= scores.mean(axis=1, keepdims=True)
    return divide_or_zero(scores, sqrt_or_zero(_mean(scores**2, free).mean()))


def _mean(values: jax.Array, among: jax.Array) -> jax.Array:
    return divide_or_zero(among.astype(float) @ values, among.sum(dtype=float))


@core
def _linear(
    z: Any,
    y: Targets,
    real: jax.Array,
    chosen: Sample | None,
    weakness: jax.Array,
    train: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The ridge is the rows' total variance over ``weakness`` times the number of labels."""
    variance = jnp.sum(scaling.mean_and_deviation(z, real)[1] ** 2)
    ridge = jnp.where(variance > 0, variance, 1) / (2 * weakness * train.sum(dtype=float))
    x, own, mask = z, y, train
    if chosen is not None and not isinstance(z, Design):
        x, mask = z[chosen.rows], train[chosen.rows] & chosen.keep
        own = y._replace(values=y.values[chosen.rows])
    data = as_design(x, always=x.shape[1] > _FOR_MODELS), own, rows.row_shares(mask, mask)
    if not y.num_classes:
        model = iwls(*data, 10 * ridge)  # Squared loss is that much more curved than log loss.
        return model._affine(z), model.info.converged
    fit = logistic(*data, ridge, _tolerance())
    logs = jnp.maximum(jax.nn.log_softmax(fit._affine(z)), _LEAST_LOG)
    return _on_one_scale(logs, real & ~train), fit.info.converged


@core
def _smooth(
    x: jax.Array, graph: Graph, real: jax.Array, strength: jax.Array
) -> tuple[jax.Array, jax.Array]:
    lam = divide_or_zero(strength / 2, _mean(graph._degrees()[:, 0], real))
    values = Targets(values=x, origin=jnp.zeros(x.shape[1]), num_classes=None)
    fit = propagate(graph, values, real, lam, _tolerance(), MAX_STEPS)
    return fit.scores, fit.info.converged


def _tolerance() -> jax.Array:
    return jnp.array(default_tolerance() ** 0.75, float)


@core
def _on_graph(
    graph: Graph, y: Targets, train: jax.Array, *, how: str
) -> tuple[jax.Array, jax.Array]:
    """A node that no label reaches gets even scores, or the labels' mean."""
    if how == "poisson":
        fit: Any = poisson(graph, y, train, _tolerance(), MAX_STEPS)
    else:
        fit = propagate(graph, y, train, jnp.zeros(()), _tolerance(), MAX_STEPS)
    if not y.num_classes:
        return fit.scores, fit.info.converged
    scores, free = fit.scores, fit.reached & ~train
    if how == "plain":  # With few labels, each class's scores are nearly constant.
        scores -= _mean(scores, free)
    if how == "shares":
        scores = shifted(scores, fit.reached, _mean(y.columns, train))[0]
        scores = jnp.maximum(scores - scores.max(axis=1, keepdims=True), -1)
    return _on_one_scale(jnp.where(fit.reached[:, None], scores, 0), free), fit.info.converged


@core
def _members(sample: Sample, key: jax.Array, *, count: int) -> jax.Array:
    return k_means(sample, jax.random.split(key, 4), count, jnp.array(1e-3, float), 100)[0][1]


@core
def _votes(
    members: jax.Array, y: Targets, real: jax.Array, train: jax.Array, *, count: int
) -> tuple[jax.Array, jax.Array]:
    """Each cluster's mean label, with one more row that is even, or at the mean of all."""
    values, ok = y.columns, jnp.array(True)
    prior = 1 / y.num_classes if y.num_classes else _mean(values, train)
    sums = blocks.sum_by(jnp.where(train[:, None], rows.with_ones(values), 0), members, count)
    means = ((sums[:, :-1] + prior) / (sums[:, -1:] + 1))[members]
    if y.num_classes:
        return _on_one_scale(jnp.log(means), real & ~train), ok
    return means.reshape(y.values.shape), ok
