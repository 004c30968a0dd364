"""Importance-weighted least squares."""

from __future__ import annotations

from typing import Any

import jax

from jaxtl._src.base import rows
from jaxtl._src.base.design import Design, as_design
from jaxtl._src.base.floats import unit_of
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.conditioning import Conditioning
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models import by_products
from jaxtl._src.models.linear import LinearRegressor
from jaxtl._src.solvers.least_squares import Coupling, least_squares

COLLINEAR_FIX = "the features are nearly collinear, so raise ridge or enable float64"


@public(Rows(sparse=True), check=limits.linear, fix=COLLINEAR_FIX, shardable=True)
def fit_iwls(
    x: ArrayLike,
    y: ArrayLike,
    *,
    weights: OrDefault = None,
    mask: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    fit_intercept: bool = True,
) -> LinearRegressor:
    """Importance-weighted least squares, in closed form.

    Minimises ``mean(weights * |y - x @ coef - intercept|²) + ridge * |coef|²``, which is
    scikit-learn's ``Ridge(alpha=n * ridge)`` with ``sample_weight``. A singular design gets a
    least-squares solution: the one of least norm, if the features' units are alike. Sparse
    rows, and dense ones of thousands of columns, are solved by conjugate gradient.

    Args:
        x: Shape ``(n, d)``, dense or sparse.
        y: Shape ``(n,)`` or ``(n, k)``.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and the count, and may hold NaN.
        ridge: Acts on the features as they are given.
        fit_intercept: Whether to fit an intercept, which is not penalised.

    Returns:
        A model with ``coef``, ``intercept``, ``predict(x)`` and ``info``, whose residual estimates
        the relative rounding error in ``coef``.

    Example:
        >>> model = jaxtl.fit_iwls([0.0, 1.0, 2.0], [1.0, 3.0, 0.0], weights=[1, 1, 0])
        >>> round(model.predict([3.0]).item(), 3)
        7.0
    """
    model = iwls(x.rows, y, weights * x.shares, ridge, fit_intercept)
    return model, Conditioning(ridge=ridge, refined=True)  # type: ignore[return-value]


def iwls(
    x: Any,
    y: Targets,
    weights: jax.Array,
    ridge: jax.Array,
    fit_intercept: bool = True,
    coupling: Coupling | None = None,
) -> LinearRegressor:
    """Minimises the weighted sum of squares of checked input, plus the penalties."""
    x, unit = as_design(x), unit_of(rows.masked(y.columns, weights), 0)
    solve = by_products.least_squares_by_products if isinstance(x, Design) else least_squares
    line, info = solve(x, y.columns / unit, weights, ridge, fit_intercept, coupling)
    shape = y.values.shape[1:]
    coef, level = (unit * line.coef).reshape(-1, *shape), (unit * line.level).reshape(shape)
    return LinearRegressor._of(line._replace(coef=coef, level=level + y.origin), info)
