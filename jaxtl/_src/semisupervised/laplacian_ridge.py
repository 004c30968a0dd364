"""A linear model whose outputs are smooth on a graph."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.compiling import compiled
from jaxtl._src.geometry.graph import Graph, check_graph
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.conditioning import vouched
from jaxtl._src.inputs.targets import Targets, read_targets
from jaxtl._src.models.iwls import COLLINEAR_FIX, iwls
from jaxtl._src.models.linear import LinearClassifier, LinearRegressor, rescale
from jaxtl._src.models.logistic import SEPARABLE_FIX, logistic, ridge_or_default
from jaxtl._src.models.logistic_objective import MAX_STEPS


def fit_laplacian_ridge(
    x: ArrayLike,
    y: ArrayLike,
    labeled: ArrayLike,
    graph: Graph,
    *,
    lam: ArrayLike,
    ridge: ArrayLike | None = None,
    num_classes: int | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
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
        lam: The strength of the graph penalty.
        ridge: Acts on the features as they are given. ``None`` is the supervised fit's default.
        num_classes: Given for classification.
        tol: As in :func:`fit_logistic`. Regression has a closed form, and needs none.
        max_steps: Likewise.

    Returns:
        A model as from :func:`fit_iwls` or :func:`fit_logistic`.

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
    model = boundary.run(
        _fit,
        *padding((table.rows, targets, known)),
        graph,
        checks.setting("lam", lam) / len(known),
        ridge,
        checks.tolerance(tol),
        max_steps=checks.count("max_steps", max_steps),
    )
    ridge = 0.5 / len(known) * bool(targets.num_classes) if ridge is None else ridge
    model = vouched(model, table, None, ridge, intercept=True)
    fix = SEPARABLE_FIX if targets.num_classes else COLLINEAR_FIX
    return boundary.finish("fit_laplacian_ridge", model, table, fix)


@compiled
def _fit(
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
    # The labels enter as weights, not as a mask, so that a sweep's folds share the energy.
    shift, scale, _ = rescale(x, None, jnp.zeros(()), True)
    z = (x - shift) / scale
    energy = z.T @ graph._laplacian(z)
    coupling = lam * (energy + energy.T)
    shares = rows.row_shares(x, labeled)
    if y.num_classes is None:
        ridge = jnp.zeros(()) if ridge is None else ridge
        return iwls(x, y, len(x) * shares, None, ridge, coupling)
    ridge = ridge_or_default(ridge, shares)
    return logistic(x, y, len(x) * shares, None, ridge, tol, coupling, max_steps=max_steps)
