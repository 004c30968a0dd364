"""Values spread over a graph: label propagation, Poisson learning, and smoothed rows."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info, Result, row_field
from jaxtl._src.base.tracing import array_module, is_traced, nan_unless
from jaxtl._src.base.warning_types import UnreachedWarning, warn
from jaxtl._src.geometry.graph import Graph
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.targets import Targets, read_targets
from jaxtl._src.models.classifier import likeliest, over_classes
from jaxtl._src.running.devices import fetch
from jaxtl._src.semisupervised import laplace_system
from jaxtl._src.semisupervised.class_prior import against_collapse, shifted


class NodeScores(Result, tag="jaxtl/node-scores"):
    """A value at each node of a graph.

    Attributes:
        scores: Shaped like ``y``; for classes, ``(n, C)``.
        reached: Whether a path of positive edges joins each node to a label.
        info: How conjugate gradient ended.
    """

    scores: jax.Array = row_field()
    reached: jax.Array = row_field()
    info: Info

    def _mean(self, axis: int) -> Self:
        return super()._mean(axis)._replace(reached=self.reached.all(axis))


class NodeLabels(NodeScores, tag="jaxtl/node-labels"):
    """Class scores at each node of a graph.

    Attributes:
        offsets: What ``labels`` adds to each class's scores. They are zero unless propagation
            collapsed. ``None`` in a result that was saved before format 4.
    """

    offsets: jax.Array | None

    @property
    def labels(self) -> jax.Array:
        """The class of the highest score plus offset, or -1 where no label reaches."""
        xp = array_module(self.scores, self.reached)
        offsets = 0 if self.offsets is None else xp.asarray(self.offsets)[..., None, :]
        best = xp.asarray(over_classes(likeliest, xp.asarray(self.scores) + offsets))
        return jax.device_put(xp.where(xp.asarray(self.reached), best, -1))


def warn_of_unreached(call: Call, fit: Any, tied: Any = False) -> None:
    """Warns of the rows that no label bears on."""
    if count := np.sum(~fetch(fit.reached)[: call.num_rows]):
        warn(
            f"{count} of {call.num_rows} rows are in components of the graph with no label, so "
            "their `reached` is False; label a row in each, or add edges that join them.",
            UnreachedWarning,
        )
    if fetch(tied):
        call.fix = "tied scores keep the shares from class_prior, so check it, or add edges"


@public(report=warn_of_unreached, fix=laplace_system.FIX)
def fit_label_propagation(
    graph: Graph,
    y: ArrayLike,
    labeled: ArrayLike,
    *,
    lam: ArrayLike,
    num_classes: int | None = None,
    class_prior: ArrayLike | None = None,
    tol: OrDefault = None,
    max_steps: int = laplace_system.MAX_STEPS,
) -> NodeScores:
    """The smoothest scores on a graph that stay near the labels.

    Minimises ``Σ_labelled |f_i - y_i|² + lam * Σ_ij A_ij |f_i - f_j|²``. Classes are one-hot
    columns. With about one label a class, prefer :func:`fit_poisson_learning`.

    With few labels or many dimensions, the scores are nearly the same at every unlabelled node, and
    a slight lead would give one class nearly all of them. ``labels`` then adds ``offsets``, which
    give every class the same mean score there.

    Args:
        graph: A :class:`Graph` over the labelled and unlabelled rows.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids. Ignored where ``labeled`` is False,
            and may be NaN there.
        labeled: Booleans, shape ``(n,)``.
        lam: Zero clamps the labelled nodes, which gives the harmonic solution.
        num_classes: Given for classification.
        class_prior: Each class's share of the rows, if you know it. A constant is added to each
            class's scores, so that ``labels`` has those shares. The constants have no gradient.
        tol: The estimated relative error at which to stop. ``None`` suits the float type.
        max_steps: The most conjugate-gradient steps to take.

    Returns:
        ``scores``, ``reached``, ``info``, whose residual is that estimate, and for classes
        ``labels``. Nodes that no label reaches get label -1 and scores of zero, or in regression
        the labels' mean, with an :class:`UnreachedWarning`.

    Example:
        >>> chain = jaxtl.Graph.from_edges([0, 1], [1, 2], [1.0, 1.0], num_nodes=3)
        >>> y, labeled = [1.0, jnp.nan, 3.0], [True, False, True]
        >>> print(jaxtl.fit_label_propagation(chain, y, labeled, lam=0).scores)
        [1. 2. 3.]
    """
    fit = propagate(graph, y, labeled, lam, tol, max_steps)
    if num_classes and class_prior is None:
        return fit._replace(offsets=against_collapse(fit.scores, y, labeled, fit.reached))
    return _with_prior(fit, class_prior)


@public(report=warn_of_unreached, fix=laplace_system.FIX)
def fit_poisson_learning(
    graph: Graph,
    y: ArrayLike,
    labeled: ArrayLike,
    *,
    num_classes: int,
    class_prior: ArrayLike | None = None,
    tol: OrDefault = None,
    max_steps: int = laplace_system.MAX_STEPS,
) -> NodeLabels:
    """Classifies by treating labels as sources and sinks, which holds up at one label a class.

    In each connected component it solves ``L U = B`` with ``Σ degree_i U_i = 0``. A labelled row of
    ``B`` is its one-hot label less the component's mean one, and the other rows are zero. A
    component whose labels all agree takes that class. Scores are not probabilities.

    Args:
        graph: A :class:`Graph` over the labelled and unlabelled rows.
        y: Class ids, shape ``(n,)``; ignored where ``labeled`` is False, and may be NaN there.
        labeled: Booleans, shape ``(n,)``.
        num_classes: Two or more.
        class_prior: As in :func:`fit_label_propagation`.
        tol: As in :func:`fit_label_propagation`.
        max_steps: The most conjugate-gradient steps to take.

    Returns:
        ``scores``, ``labels``, ``reached`` and ``info``, as from :func:`fit_label_propagation`.

    Example:
        >>> graph = jaxtl.knn_graph([0.0, 1.0, 3.0, 4.0], k=2)
        >>> labeled = [True, False, False, True]
        >>> jaxtl.fit_poisson_learning(graph, [0, 0, 0, 1], labeled, num_classes=2).labels.tolist()
        [0, 0, 1, 1]
    """
    return _with_prior(poisson(graph, y, labeled, tol, max_steps), class_prior)


def _with_prior(fit: NodeScores, prior: jax.Array | None) -> Any:
    """Shifts the scores to any prior. Also says whether only ties kept them from it."""
    if prior is None:
        return fit
    scores, matched = shifted(fit.scores, fit.reached, prior)
    return fit._replace(scores=scores, info=fit.info._and(matched)), fit.info.converged & ~matched


def _read_values(name: str, value: ArrayLike, call: Call) -> Targets:
    count = call.counted(sum(checks.numeric(name, value, stay=True).shape[:1]))
    return read_targets(name, value, count, None)


def smooth(x: ArrayLike, graph: Graph, *, lam: ArrayLike) -> jax.Array:
    """Pulls each row toward its neighbours: the solution of ``(I + lam * L) z = x``.

    That is label propagation at ``lam / 2``, with every row labelled. Gradients reach the rows, the
    edge weights and ``lam``. Under a transformation, a solve that fails gives NaN.

    Args:
        x: Shape ``(n,)`` or ``(n, d)``. The result is dense, so reduce wide sparse rows first.
        graph: A :class:`Graph` with a node for each row.
        lam: Zero leaves the rows as they are. A large value gives each component its mean.

    Example:
        >>> jaxtl.smooth([0.0, 3.0], jaxtl.Graph.from_edges([0], [1], num_nodes=2), lam=1).round()
        Array([1., 2.], dtype=float32)
    """
    fit = _smoothed(x, graph, lam)
    return nan_unless(fit.info.converged, fit.scores) if is_traced(fit) else fit.scores


@public(name="smooth", fix="lower lam, or enable float64", x=_read_values)
def _smoothed(
    x: ArrayLike, graph: Graph, lam: ArrayLike, mask: ArrayLike | None = None
) -> NodeScores:
    real, tol = rows.row_mask(x.values, mask), checks.tolerance("tol", None)
    return propagate(graph, x, real, lam / 2, tol, laplace_system.MAX_STEPS)


def component_sums(values: jax.Array, components: jax.Array) -> jax.Array:
    """For each node, the sum over its component."""
    return jax.ops.segment_sum(values, components, len(components))[components]


def propagate(
    graph: Graph, y: Targets, labeled: jax.Array, lam: jax.Array, tol: jax.Array, max_steps: int
) -> NodeScores:
    """:func:`fit_label_propagation` of checked input."""
    components, settings = graph._components(), (lam, tol, max_steps)
    reached = component_sums(labeled.astype(float), components) > 0
    if y.num_classes:
        fit = _smooth(graph, y.columns, labeled, reached, *settings)
        return NodeLabels(**vars(fit), offsets=jnp.zeros(y.num_classes))
    values = y.columns
    mean, scale = (v[components] for v in scaling.by_part(values, labeled, components, len(values)))
    fit = _smooth(graph, (values - mean) / scale, labeled, reached, *settings)
    overall = rows.row_shares(values, labeled) @ values
    scores = jnp.where(reached[:, None], mean + scale * fit.scores, overall)
    return fit._replace(scores=scores.reshape(y.values.shape) + y.origin)


def _smooth(
    graph: Graph,
    y: jax.Array,
    labeled: jax.Array,
    reached: jax.Array,
    lam: jax.Array,
    tol: jax.Array,
    max_steps: int,
) -> NodeScores:
    keep = labeled[:, None]
    f, info = laplace_system.solve(
        graph, jnp.where(keep, y, 0), labeled, reached, lam, tol, max_steps
    )
    # The exact solution lies in the labels' range, so clipping can only remove error.
    low, high = y.min(0, where=keep, initial=jnp.inf), y.max(0, where=keep, initial=-jnp.inf)
    fixed, clipped = jax.lax.stop_gradient((f, jnp.where(reached[:, None], f.clip(low, high), f)))
    return NodeScores(scores=clipped + (f - fixed), reached=reached, info=info)


def poisson(
    graph: Graph, y: Targets, labeled: jax.Array, tol: jax.Array, max_steps: int
) -> NodeLabels:
    """:func:`fit_poisson_learning` of checked input."""
    components, degrees = graph._components(), graph._degrees()

    def mean(values: jax.Array, weights: jax.Array) -> jax.Array:
        total = component_sums(weights, components)
        return component_sums(divide_or_zero(weights, total) * values, components)

    known, targets = labeled[:, None].astype(float), y.columns
    shares = mean(targets, known)
    # Holding one labelled node of each component at zero makes the solution unique.
    nodes = jnp.arange(len(labeled), dtype=jnp.int32)
    first = jax.ops.segment_min(jnp.where(labeled, nodes, len(labeled)), components, len(labeled))
    ground, reached = first[components] == nodes, first[components] < len(labeled)
    sources = (known - ground[:, None].astype(float)) * (targets - shares)
    u, info = laplace_system.solve(graph, sources, ground, reached, jnp.zeros(()), tol, max_steps)
    # Where a component has one class, its scores are all zero, and this picks that class.
    present = shares > 0
    tie_break = jnp.where(present & (present.sum(axis=1, keepdims=True) == 1), epsilon() ** 2, 0)
    scores = u - mean(u, degrees) + tie_break
    return NodeLabels(scores=scores, reached=reached, info=info, offsets=jnp.zeros(y.num_classes))
