"""Logistic regression on top of fixed logits, with an optional L1 penalty.

Proximal gradient finds which coefficients sit on the penalty's kinks. The objective is smooth in
the others, so Newton's method finishes the fit and supplies its gradients.
"""

import jax
import jax.numpy as jnp

from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.models.problem import LinearProblem
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.proximal import L1

_PROXIMAL_STEPS = 350  # For each Newton step that is allowed.


class PosteriorProblem(LinearProblem):
    """The objective where each parameter stays on one side of its kink, or on it.

    Those that are not ``free`` are held on their kinks.

    Attributes:
        offsets: The fixed logits, shape ``(rows, n)``.
        kinks: Where the L1 penalty is zero, shaped like the parameters.
        slopes: The L1 penalty's slope in each parameter.
    """

    offsets: jax.Array
    kinks: jax.Array
    slopes: jax.Array

    def held(self, params: jax.Array) -> jax.Array:
        """The parameters, with those that are not free on their kinks."""
        return jnp.where(self.free, params, self.kinks)

    def logits(self, params: jax.Array) -> jax.Array:
        """The corrected logits, shape ``(rows, n)``."""
        return self.offsets + self.outputs(self.held(params))

    def regularizer(self, params: jax.Array) -> jax.Array:
        """Both penalties."""
        params = self.held(params)
        return jnp.sum(params**2 @ self.penalty) + jnp.vdot(self.slopes, params - self.kinks)

    def project(self, v: jax.Array) -> jax.Array:
        """Only a column that the L1 penalty leaves alone has sum zero over the classes."""
        symmetric = self.free.all(axis=0) & ~self.slopes.any(axis=0)
        return jnp.where(symmetric, super().project(v), jnp.where(self.free, v, 0))

    def curvatures(self, params: jax.Array) -> jax.Array:
        """A source that is sure and wrong has no curvature, so the loss sets a floor."""
        floor = jnp.minimum(self.weights @ self.losses(params) / self.weights.sum(), 1)
        return jnp.maximum(super().curvatures(params), floor * self.weights / 8)


def solve(
    problem: PosteriorProblem, l1: jax.Array | None, tol: jax.Array, max_steps: int
) -> tuple[jax.Array, Info]:
    """Minimises a problem that has no slopes, plus ``Σ l1 * |params - kinks|``, if given."""
    if l1 is None:
        return newton.minimize(problem, problem.start, tol, max_steps)

    smooth, weights = jax.lax.stop_gradient((problem, l1))
    metric = smooth.weights @ smooth.design**2 + 2 * smooth.penalty
    sparse = L1(
        jax.grad(smooth.objective), weights, smooth.kinks, jnp.where(metric == 0, 1, metric)
    )
    tol = jax.lax.stop_gradient(tol)
    goal = jnp.where(weights.any(), tol * epsilon() ** 0.15, 1e30)  # No search without a penalty.
    rough, search = sparse.minimize(problem.start, goal, _PROXIMAL_STEPS * max_steps)

    signs = jnp.sign(rough - smooth.kinks)
    face = problem._replace(slopes=l1 * signs, free=(signs != 0) | (weights == 0))
    fine, polish = newton.minimize(jax.lax.stop_gradient(face), rough, tol, max_steps)
    on_face = polish.converged & jnp.all(weights * signs * (fine - smooth.kinks) >= 0)
    params = jnp.where(on_face, fine, rough)
    residual = sparse.violation(params)
    info = Info(
        converged=(residual <= tol) & (on_face | weights.any()),
        num_steps=search.num_steps + polish.num_steps,
        residual=residual,
    )
    return nan_unless(
        ~jnp.isnan(residual), face.held(newton.differentiable_minimum(face, params))
    ), info
