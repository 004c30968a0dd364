"""Importance-weighted logistic regression."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base.design import as_design
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.conditioning import Conditioning
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.linear import LinearClassifier, rescale
from jaxtl._src.models.objective import MAX_STEPS
from jaxtl._src.models.problem import LinearProblem
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.least_squares import Coupling, penalty_for

SEPARABLE_FIX = (
    "raise ridge if a hyperplane separates the rows, enable float64 if features are nearly "
    "collinear, or else raise max_steps"
)


@public(Rows(sparse=True), check=limits.linear, fix=SEPARABLE_FIX, shardable=True)
def fit_logistic(
    x: ArrayLike,
    y: ArrayLike,
    *,
    num_classes: int,
    weights: OrDefault = None,
    mask: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    fit_intercept: bool = True,
    tol: OrDefault = None,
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
    ridge = ridge_or_default(ridge, x.total)
    model = logistic(x.rows, y, weights * x.shares, ridge, tol, max_steps, fit_intercept)
    return model, Conditioning(ridge=ridge)  # type: ignore[return-value]


def logistic(
    x: Any,
    y: Targets,
    weights: jax.Array,
    ridge: jax.Array,
    tol: jax.Array,
    max_steps: int = MAX_STEPS,
    fit_intercept: bool = True,
    coupling: Coupling | None = None,
) -> LinearClassifier:
    """Minimises the weighted sum of log losses of checked input, plus the penalties."""
    shift, scale = rescale(x := as_design(x), weights if coupling is None else None, fit_intercept)
    problem = LinearProblem.create(
        (x - shift) / scale, y, weights, penalty_for(ridge, scale), fit_intercept
    )
    params, info = newton.minimize(
        problem._replace(coupling=coupling), problem.start, tol, max_steps
    )
    params = params if fit_intercept else jnp.pad(params, ((0, 0), (0, 1)))
    return LinearClassifier._from_params(params, shift, scale, info)


def ridge_or_default(ridge: Any, num_rows: Any) -> Any:
    """``None`` is scikit-learn's ``C = 1``, against the mean loss of so many rows."""
    return 0.5 / num_rows if ridge is None else ridge
