"""Importance-weighted least squares."""

from __future__ import annotations

from typing import Any

import jax

from jaxtl._src.base import rows
from jaxtl._src.base.design import Design, as_design
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.conditioning import check_conditioning
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.inputs.targets import Targets, read_weighted
from jaxtl._src.models.linear import LinearRegressor, rescale
from jaxtl._src.models.ridge_problem import RidgeProblem
from jaxtl._src.running.cores import core
from jaxtl._src.solvers.least_squares import least_squares

COLLINEAR_FIX = "the features are nearly collinear, so raise ridge or enable float64"


@same_row_order
@shardable
def fit_iwls(
    x: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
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
    fit_intercept = checks.flag("fit_intercept", fit_intercept)
    table, _ = tables.read("x", x, mask, center=fit_intercept, sparse=True).compacted()
    limits.linear("x", table.rows)
    data = read_weighted(table, y, weights, center=fit_intercept).padded()
    ridge = checks.setting("ridge", ridge)
    model = boundary.run(iwls, *data, ridge, fit_intercept=fit_intercept)
    model = check_conditioning(model, table, data.mask, ridge, intercept=fit_intercept, by_qr=True)
    return boundary.finish("fit_iwls", model, table, COLLINEAR_FIX)


@core
def iwls(
    x: jax.Array,
    targets: Targets,
    weights: jax.Array,
    mask: jax.Array | None,
    ridge: jax.Array,
    coupling: Any = None,
    *,
    fit_intercept: bool = True,
) -> LinearRegressor:
    """Fits checked input. A coupling is in the units of ``rescale``."""
    x, y, weights = as_design(x), targets.values, weights * rows.row_shares(x, mask)
    shift, scale, penalty = rescale(x, mask, ridge, fit_intercept)
    if isinstance(x, Design):
        shift = jax.lax.stop_gradient(x.moments(weights / weights.sum())[0]) * float(fit_intercept)
        scaled, unit = targets.rescaled()
        problem = RidgeProblem.create(
            (x - shift) / scale, scaled.values, weights, penalty, fit_intercept
        )
        params, info = problem._replace(coupling=coupling).solve()
        coef, level = unit * params[:, : len(shift)].T, unit * params[:, len(shift) :].sum(axis=1)
    else:
        data = (x - shift) / scale, y.reshape(len(y), -1), weights
        coef, level, info = least_squares(*data, penalty, scale, fit_intercept, coupling)
    coef, level = coef.reshape(-1, *y.shape[1:]), level.reshape(y.shape[1:])
    return LinearRegressor._from_scaled(coef, level + targets.origin, shift, scale, info)
