"""Importance-weighted logistic regression."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.design import Design, as_design
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.conditioning import check_conditioning
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.inputs.targets import Targets, read_weighted
from jaxtl._src.models.linear import LinearClassifier, rescale
from jaxtl._src.models.logistic_objective import MAX_STEPS
from jaxtl._src.models.logistic_problem import LogisticProblem
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch

SEPARABLE_FIX = (
    "raise ridge if a hyperplane separates the rows, enable float64 if features are nearly "
    "collinear, or else raise max_steps"
)


@same_row_order
@shardable
def fit_logistic(
    x: ArrayLike,
    y: ArrayLike,
    *,
    num_classes: int,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    fit_intercept: bool = True,
    tol: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
) -> LinearClassifier:
    """Importance-weighted logistic regression for any number of classes, by Newton's method.

    Minimises ``mean(weights * nll) + ridge * |coef|²``, which is scikit-learn's
    ``LogisticRegression(C=1 / (2 * n * ridge))`` with ``sample_weight``. Two classes use a single
    logit. A class with no weighted row gets a probability near zero. Labels have no gradient.

    Args:
        x: Shape ``(n, d)``, dense or sparse.
        y: Class ids ``0..num_classes-1``, shape ``(n,)``; see :func:`encode_labels`.
        num_classes: Two or more.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and the count, and may hold NaN.
        ridge: Acts on the features as they are given. ``None`` is ``1 / (2 * n)``, or ``C = 1``.
        fit_intercept: Whether to fit intercepts, which are not penalised.
        tol: The relative change in the logits at which to stop. ``None`` suits the float type.
        max_steps: The most Newton steps to take.

    Returns:
        A model with ``coef`` of shape ``(d, num_classes)``, ``intercept``, ``logits(x)``,
        ``predict_proba(x)``, ``predict(x)`` and ``info``, whose residual is the last change.

    Example:
        >>> model = jaxtl.fit_logistic([0.0, 1.0, 4.0, 5.0], [0, 0, 1, 1], num_classes=2)
        >>> model.predict([2.0, 3.0]).tolist()
        [0, 1]
    """
    num_classes = checks.count("num_classes", num_classes, 2)
    fit_intercept = checks.flag("fit_intercept", fit_intercept)
    table, _ = tables.read("x", x, mask, center=fit_intercept, sparse=True).compacted()
    limits.linear("x", table.rows, num_classes)
    data = read_weighted(table, y, weights, num_classes).padded()
    ridge = checks.optional_setting("ridge", ridge)
    model = boundary.run(
        logistic,
        *data,
        ridge,
        checks.tolerance(tol),
        fit_intercept=fit_intercept,
        max_steps=checks.count("max_steps", max_steps),
    )
    count = len(table.rows) if data.mask is None else fetch(data.mask).sum(dtype=float)
    ridge = ridge_or_default(ridge, count)
    model = check_conditioning(model, table, data.mask, ridge, intercept=fit_intercept)
    return boundary.finish("fit_logistic", model, table, SEPARABLE_FIX)


@core
def logistic(
    x: jax.Array,
    y: Targets,
    weights: jax.Array,
    mask: jax.Array | None,
    ridge: jax.Array | None,
    tol: jax.Array | None = None,
    coupling: Any = None,
    *,
    fit_intercept: bool = True,
    max_steps: int = MAX_STEPS,
) -> LinearClassifier:
    """Fits checked input. A coupling is in the units of ``rescale``."""
    assert y.num_classes
    x, shares = as_design(x), rows.row_shares(x, mask)
    shift, scale, penalty = rescale(
        x, mask, ridge_or_default(ridge, rows.row_count(x, mask)), fit_intercept
    )
    problem = LogisticProblem.create(
        (x - shift) / scale, y.values, y.num_classes, weights * shares, penalty, fit_intercept
    )
    if coupling is not None and not isinstance(x, Design):
        coupling = jnp.pad(coupling, (0, int(fit_intercept)))
    params, info = problem._replace(coupling=coupling).solve(tol=tol, max_steps=max_steps)
    params = jnp.pad(params, ((0, 0), (0, int(not fit_intercept))))
    return LinearClassifier._from_params(params, shift, scale, info)


def ridge_or_default(ridge: Any, num_rows: Any) -> Any:
    """``None`` is scikit-learn's ``C = 1``, against the mean loss of so many rows."""
    return 0.5 / num_rows if ridge is None else ridge
