"""Least squares on a design that is only multiplied, in the form that Newton's method needs."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxtl._src.base.design import Design, by_diagonal
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info, Result
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.models.linear import rescale
from jaxtl._src.running.branches import rarely
from jaxtl._src.running.versions import uses_lapack
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.least_squares import Coupling, Line, least_squares

_REFINEMENTS = 40


class RidgeProblem(Result):
    """``Σ_i weights_i |y_i - outputs_i|² + Σ_j penalty_j |params[:, j]|²``, plus any coupling.

    Attributes:
        design: With any column of ones last.
        y: Shape ``(k, n)``.
        weights: Shape ``(n,)``.
        penalty: Shape ``(p,)``.
        start: The best constant model.
        coupling: As in a logistic problem.
    """

    design: Design
    y: jax.Array
    weights: jax.Array
    penalty: jax.Array
    start: jax.Array
    coupling: Coupling | None = None

    @classmethod
    def create(
        cls, x: Design, y: jax.Array, weights: jax.Array, penalty: jax.Array, intercept: bool = True
    ) -> Self:
        """For values of shape ``(n,)`` or ``(n, k)``."""
        y, penalty = y.reshape(len(y), -1).T, jnp.broadcast_to(penalty, x.shape[1:])
        start = jnp.zeros((len(y), x.shape[1]))
        if intercept:
            x, penalty = x._replace(ones=jnp.ones(())), jnp.pad(penalty, (0, 1))
            start = jnp.column_stack([start, divide_or_zero(y @ weights, weights.sum())])
        return cls(design=x, y=y, weights=weights, penalty=penalty, start=start)

    def losses(self, params: jax.Array) -> jax.Array:
        """Each row's squared error."""
        return jnp.sum((params @ self.design.T - self.y) ** 2, axis=0)

    def objective(self, params: jax.Array) -> jax.Array:
        """The value to minimise."""
        value = self.weights @ self.losses(params) + jnp.sum(params**2 @ self.penalty)
        return (
            value if self.coupling is None else value + self.coupling.value(self.design @ params.T)
        )

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """About the inverse of the Hessian's diagonal, and that diagonal."""
        added = 0 if self.coupling is None else self.coupling.curvature()
        return by_diagonal(self.design, 2 * self.weights[None] + added, 2 * self.penalty)

    invert_classes = preconditioner

    def project(self, v: jax.Array) -> jax.Array:
        """Every parameter is free."""
        return v

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """The largest RMS change in an output, relative to its labels."""
        change, size = (v**2 @ self.weights for v in (step @ self.design.T, self.y))
        return nan_unless(jnp.isfinite(change).all(), jnp.sqrt(divide_or_zero(change, size).max()))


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
    problem = RidgeProblem.create((x - shift) / scale, y - level, weights, ridge, fit_intercept)
    problem, d = problem._replace(coupling=coupling), len(shift)
    fixed = jax.lax.stop_gradient(problem)
    found = newton.minimize(
        fixed, fixed.start, epsilon() ** 0.5, _REFINEMENTS, newton.tight, safeguard=False
    )

    def in_their_span() -> tuple[jax.Array, Info]:
        z = (fixed.design.entries - shift) / scale  # type: ignore[operator]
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
