"""Least squares on a design that is only multiplied, in the form that Newton's method needs."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxtl._src.base.design import Design, by_diagonal
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info, Result
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.running.branches import rarely
from jaxtl._src.running.versions import uses_lapack
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.least_squares import least_squares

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
    coupling: Any = None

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

    def solve(self) -> tuple[jax.Array, Info]:
        """Conjugate gradient, restarted until the outputs stop changing.

        If that fails on dense rows, as it may with a tiny ridge, they are factored instead.
        """
        fixed = jax.lax.stop_gradient(self)
        found = newton.minimize(fixed, fixed.start, epsilon() ** 0.5, _REFINEMENTS, quadratic=True)
        if not isinstance(self.design.entries, tuple):
            found = rarely(~found[1].converged, fixed._in_the_rows_span, found)
        return newton.differentiable_minimum(self, found[0]), found[1]

    def _in_the_rows_span(self) -> tuple[jax.Array, Info]:
        """The penalty must be even."""
        design, intercept = self.design, self.design.ones is not None
        x = (design.entries - design.shift) / design.scale  # type: ignore[operator]
        span = uses_lapack(lambda v: jnp.linalg.qr(v)[0])(x.T)
        z, units = x @ span, jnp.ones(span.shape[1])
        coupling = None if self.coupling is None else self.coupling.matrix(z)
        terms = self.weights, self.penalty[0] * units, units, intercept, coupling
        coef, level, info = least_squares(z, self.y.T, *terms)
        return jnp.vstack([span @ coef, level])[: design.shape[1]].T, info

    def losses(self, params: jax.Array) -> jax.Array:
        """Each row's squared error."""
        return jnp.sum((params @ self.design.T - self.y) ** 2, axis=0)

    def objective(self, params: jax.Array) -> jax.Array:
        """The value to minimise."""
        value = self.weights @ self.losses(params) + jnp.sum(params**2 @ self.penalty)
        return value if self.coupling is None else value + self.coupling.value(params)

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
