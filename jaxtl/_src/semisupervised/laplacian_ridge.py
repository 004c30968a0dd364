"""A linear model whose outputs are smooth on a graph."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.geometry.graph import Graph, check_graph
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.conditioning import check_conditioning
from jaxtl._src.inputs.targets import Targets, read_targets
from jaxtl._src.models.iwls import COLLINEAR_FIX, iwls
from jaxtl._src.models.linear import LinearClassifier, LinearRegressor, rescale
from jaxtl._src.models.logistic import SEPARABLE_FIX, logistic, ridge_or_default
from jaxtl._src.models.logistic_objective import MAX_STEPS, class_losses
from jaxtl._src.running.cores import composite, core
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Settings, Split, Validation, powers


def fit_laplacian_ridge(
    x: ArrayLike,
    y: ArrayLike,
    labeled: ArrayLike,
    graph: Graph,
    *,
    lam: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    num_classes: int | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
    groups: Any = None,
    key: jax.Array | None = None,
) -> LinearRegressor | LinearClassifier:
    """A linear model that fits the labels and varies little along a graph's edges.

    Minimises ``mean_labelled(loss) + ridge * |coef|² + lam / n * laplacian_penalty(x @ coef,
    graph)``, with squared loss or, for classes, logistic loss. For a curved fit, pass
    :func:`fit_kernel_features` of the rows that built the graph. At ``lam = 0`` it is
    :func:`fit_iwls` or :func:`fit_logistic` on the labelled rows.

    Args:
        x: Labelled and unlabelled rows, shape ``(n, d)``.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids. Ignored where ``labeled`` is False,
            and may be NaN there.
        labeled: Booleans, shape ``(n,)``.
        graph: A :class:`Graph` with a node for each row.
        lam: The strength of the graph penalty. ``None`` chooses it by five folds of the labelled
            rows, after ``ridge`` if that is ``None`` too. ``ridge`` then acts on scaled features,
            so that units do not matter. The choice has no gradient.
        ridge: Acts on the features as they are given. ``None`` is the supervised fit's default.
        num_classes: Given for classification.
        tol: As in :func:`fit_logistic`. Regression has a closed form, and needs none.
        max_steps: Likewise.
        groups: An id for each labelled row. When ``lam`` is chosen, a group is held out whole.
        key: Draws those folds. ``None`` is a fixed seed.

    Returns:
        A model as from :func:`fit_iwls` or :func:`fit_logistic`. One that tuned itself has
        ``settings``, and in ``cv`` the held-out loss at each ``lam``.

    Example:
        >>> x, labeled = [0.0, 1.0, 2.0], [True, False, True]
        >>> graph = jaxtl.Graph.from_edges([0, 1], [1, 2], [1.0, 1.0], num_nodes=3)
        >>> round(jaxtl.fit_laplacian_ridge(x, x, labeled, graph, lam=1.5).coef.item(), 3)
        0.5
    """
    table = tables.read("x", x)
    limits.features("x", len(table.origin))
    check_graph(graph, "x", len(table.rows))
    known = checks.labeled(labeled, len(table.rows))
    targets = read_targets("y", y, len(known), known, num_classes)
    graph, padding = graph._padded()
    ridge = checks.optional_setting("ridge", ridge)
    data, tol = padding((table.rows, targets, known)), checks.tolerance(tol)
    steps = checks.count("max_steps", max_steps)
    if lam is None:
        validation = Validation.read(key, known, groups, padding, "pass lam")
        nodes = padding.mask()
        model = boundary.run(_tuned, *data, nodes, graph, ridge, tol, validation, max_steps=steps)
    else:
        lam = checks.setting("lam", lam) / len(known)
        model = boundary.run(_as_given, *data, graph, lam, ridge, tol, max_steps=steps)
        ridge = _ridge(ridge, targets, len(known))
        model = check_conditioning(model, table, None, ridge, intercept=True)
    fix = SEPARABLE_FIX if targets.num_classes else COLLINEAR_FIX
    return boundary.finish("fit_laplacian_ridge", model, table, fix)


@core
def _as_given(
    x: jax.Array,
    y: Targets,
    labeled: jax.Array,
    graph: Graph,
    lam: jax.Array,
    ridge: jax.Array | None,
    tol: jax.Array,
    *,
    max_steps: int,
) -> LinearRegressor | LinearClassifier:
    shares = rows.row_shares(x, labeled)
    ridge = _ridge(ridge, y, rows.row_count(x, labeled))
    return _solve(x, y, shares, lam * _energy(x, graph), ridge, tol, max_steps)


def _ridge(ridge: Any, y: Targets, num_rows: Any) -> Any:
    """By default, regression has none."""
    return (
        0.0 * num_rows if ridge is None and not y.num_classes else ridge_or_default(ridge, num_rows)
    )


def _energy(x: jax.Array, graph: Graph) -> jax.Array:
    """The graph penalty as a quadratic form, in the units of ``rescale``."""
    shift, scale, _ = rescale(x, None, jnp.zeros(()), True)
    z = (x - shift) / scale
    energy = z.T @ graph._laplacian(z)
    return energy + energy.T


def _solve(
    x: jax.Array,
    y: Targets,
    shares: jax.Array,
    coupling: jax.Array,
    ridge: jax.Array,
    tol: jax.Array,
    max_steps: int,
) -> LinearRegressor | LinearClassifier:
    # The labels enter as weights, not as a mask, so that folds share the energy.
    if y.num_classes is None:
        return iwls(x, y, len(x) * shares, None, ridge, coupling)
    return logistic(x, y, len(x) * shares, None, ridge, tol, coupling, max_steps=max_steps)


@composite
def _tuned(
    x: jax.Array,
    y: Targets,
    labeled: jax.Array,
    nodes: jax.Array | None,
    graph: Graph,
    ridge: jax.Array | None,
    tol: jax.Array,
    validation: Validation,
    *,
    max_steps: int,
) -> LinearRegressor | LinearClassifier:
    problem, grids, settings, splits, whole = _plan(x, y, labeled, nodes, graph, validation)

    def trial(settings: Settings, split: Split, _: None) -> tuple[None, jax.Array]:
        return None, _attempt(problem, y, settings, split, tol, max_steps=max_steps)[1]

    if ridge is None:
        settings, _ = tuning.search(trial, splits, None, settings, "ridge", grids["ridge"])
    else:
        settings["ridge"] = ridge
    settings, cv = tuning.search(trial, splits, None, settings, "lam", grids["lam"])
    model, _ = _attempt(problem, y, settings, whole, tol, max_steps=max_steps)
    return model._replace(settings=settings, cv=cv)


@core
def _plan(
    x: jax.Array,
    y: Targets,
    labeled: jax.Array,
    nodes: jax.Array | None,
    graph: Graph,
    validation: Validation,
) -> tuple[Any, ...]:
    scale, shares = scaling.spread(x, nodes), rows.row_shares(x, labeled)
    z, count, weight = x / scale, rows.row_count(x, nodes), graph._degrees().sum()
    # At this lam, the penalty is the mean squared change along an edge.
    lam = count / jnp.where(weight > 0, weight, 1)
    ridge = x.shape[1] * shares.max()
    grids = {"ridge": ridge * powers(1, -5, 6), "lam": lam * powers(5, -4)}
    splits = validation.splits(shares, y.values.astype(jnp.int32) if y.num_classes else None)
    problem = z, scale, _energy(z, graph) / count
    return problem, grids, {"ridge": ridge, "lam": lam}, splits, Split(shares, shares)


@core
def _attempt(
    problem: tuple[jax.Array, jax.Array, jax.Array],
    y: Targets,
    settings: Settings,
    split: Split,
    tol: jax.Array,
    *,
    max_steps: int,
) -> tuple[LinearRegressor | LinearClassifier, jax.Array]:
    """The model in the data's units, and its held-out loss."""
    z, scale, energy = problem
    coupling, plain = settings["lam"] * energy, y._replace(origin=0 * y.origin)
    model = _solve(z, plain, split.training, coupling, settings["ridge"], tol, max_steps)
    outputs = model._affine(z)
    if y.num_classes:
        losses = class_losses(outputs.T, y.values)
    else:
        losses = jnp.sum((outputs - y.values).reshape(len(z), -1) ** 2, axis=1)
    model = model._from_scaled(model.coef, model._level + y.origin, 0 * scale, scale, model.info)
    return model, nan_unless(model.info.converged, split.held_out @ losses)
