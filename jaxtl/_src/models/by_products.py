"""Least squares on a design that is only multiplied, by conjugate gradient."""

import jax
import jax.numpy as jnp

from jaxtl._src.base.design import Design
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.linear import rescale
from jaxtl._src.models.problem import LinearProblem
from jaxtl._src.running.branches import rarely
from jaxtl._src.running.versions import uses_lapack
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.least_squares import Coupling, Line, least_squares

_REFINEMENTS = 40


def least_squares_by_products(
    x: Design,
    y: jax.Array,
    weights: jax.Array,
    ridge: jax.Array,
    fit_intercept: bool,
    coupling: Coupling | None,
) -> tuple[Line, Info]:
    """:func:`least_squares` by conjugate gradient, restarted until the outputs stop changing.

    If that fails on dense rows, as it may with a tiny ridge, they are fitted in their own span.
    """
    shift, scale = rescale(x, weights, fit_intercept)
    level = jax.lax.stop_gradient(weights @ y / weights.sum()) * float(fit_intercept)
    centered = Targets(values=y - level, origin=level, num_classes=None)
    problem = LinearProblem.create((x - shift) / scale, centered, weights, ridge, fit_intercept)
    problem, d = problem._replace(coupling=coupling), len(shift)
    fixed = jax.lax.stop_gradient(problem)
    found = newton.minimize(
        fixed, fixed.start, epsilon() ** 0.5, _REFINEMENTS, newton.tight, safeguard=False
    )

    def in_their_span() -> tuple[jax.Array, Info]:
        z = (fixed.design.entries - shift) / scale
        span = uses_lapack(lambda v: jnp.linalg.qr(v)[0])(z.T)
        line, info = least_squares(
            z @ span, fixed.y.T, fixed.weights, fixed.penalty[0], fit_intercept, fixed.coupling
        )
        coef = line.coef / line.scale[:, None]
        return jnp.vstack([span @ coef, line.level - line.shift @ coef])[
            : d + fit_intercept
        ].T, info

    if not isinstance(x.entries, tuple):
        found = rarely(~found[1].converged, in_their_span, found)
    params = newton.differentiable_minimum(problem, found[0])
    return Line(params[:, :d].T, level + params[:, d:].sum(axis=1), shift, scale), found[1]
