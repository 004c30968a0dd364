"""Logistic regression on top of fixed logits, with an optional L1 penalty.

Proximal gradient finds which coefficients sit on the penalty's kinks. The objective is smooth in
the others, so Newton's method finishes the fit and supplies its gradients.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.core import rows
from jaxtl._src.core.results import Info
from jaxtl._src.core.tracing import default_tolerance, divide_or_zero, epsilon, nan_unless
from jaxtl._src.models import logit_loss
from jaxtl._src.models.logistic_problem import MAX_STEPS
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import solve_blocks, whitening
from jaxtl._src.solvers.proximal import L1, minimize_with_l1

_PROXIMAL_STEPS = 20_000


class PosteriorProblem(NamedTuple):
    """The objective where each parameter stays on one side of its kink, or on it.

    Parameters have a row for each class, or one row for two, and a column for each feature.

    Attributes:
        design: Shape ``(n, p)``.
        offsets: The fixed logits, shape ``(rows, n)``.
        ids: Class ids as floats.
        weights: Shape ``(n,)``.
        ridge: Shape ``(p,)``.
        kinks: Where the L1 penalty is zero, shaped like the parameters.
        slopes: The L1 penalty's slope in each parameter.
        free: False for the parameters that are held on their kinks.
    """

    design: jax.Array
    offsets: jax.Array
    ids: jax.Array
    weights: jax.Array
    ridge: jax.Array
    kinks: jax.Array
    slopes: jax.Array
    free: jax.Array

    def held(self, params: jax.Array) -> jax.Array:
        """The parameters, with those that are not free on their kinks."""
        return jnp.where(self.free, params, self.kinks)

    def logits(self, params: jax.Array) -> jax.Array:
        """Shape ``(rows, n)``."""
        return self.offsets + params @ self.design.T

    def objective(self, params: jax.Array) -> jax.Array:
        """The weighted loss plus both penalties."""
        params = self.held(params)
        penalty = jnp.sum(params**2 @ self.ridge) + jnp.vdot(self.slopes, params - self.kinks)
        return self.weights @ logit_loss.losses(self.logits(params), self.ids) + penalty

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Inverts each class's block of the Hessian, or its diagonal if the rows are too few."""
        logits = self.logits(self.held(params))
        # A source that is sure and wrong has a slope but no curvature, so the loss sets a floor.
        floor = jnp.minimum(
            self.weights @ logit_loss.losses(logits, self.ids) / self.weights.sum(), 1
        )
        curvatures = self.weights * (logit_loss.curvatures(logits, self.ids) + epsilon() * floor)
        diagonal = curvatures @ self.design**2 + 2 * self.ridge

        def block_root(curvature: jax.Array, free: jax.Array) -> jax.Array:
            block = rows.gram(self.design, curvature) + jnp.diag(2 * self.ridge)
            return whitening(jnp.where(free & free[:, None], block, 0))

        wide = self.design.shape[1] > len(self.design)
        roots = None if wide else jax.vmap(block_root)(curvatures, self.free)
        symmetric = self.free.all(axis=0) & ~self.slopes.any(axis=0)

        def project(v: jax.Array) -> jax.Array:
            return jnp.where(
                symmetric, logit_loss.project(v, self.free), jnp.where(self.free, v, 0)
            )

        def precondition(v: jax.Array) -> jax.Array:
            if roots is None:
                return project(divide_or_zero(project(v), diagonal))
            return project(solve_blocks(roots, project(v)))

        return precondition, jnp.maximum(diagonal, floor * self.weights @ self.design**2 / 8)

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """The relative change in the logits."""
        return logit_loss.relative_change(step @ self.design.T, self.logits(params), self.weights)


def solve(problem: PosteriorProblem, l1: jax.Array | None) -> tuple[jax.Array, Info]:
    """Minimises a problem that has no slopes, plus ``Σ l1 * |params - kinks|``, if given."""
    start, tol = jnp.zeros_like(problem.kinks), default_tolerance()
    if l1 is None:
        return newton.minimize(problem, start, tol, MAX_STEPS)

    smooth, weights = jax.lax.stop_gradient((problem, l1))
    metric = smooth.weights @ smooth.design**2 + 2 * smooth.ridge
    penalty = L1(weights, smooth.kinks, jnp.where(metric == 0, 1, metric))
    gradient = jax.grad(smooth.objective)
    goal = jnp.where(weights.any(), epsilon() ** 0.75, 1e30)  # No search without a penalty.
    rough, search = minimize_with_l1(gradient, penalty, start, goal, _PROXIMAL_STEPS)

    signs = jnp.sign(rough - smooth.kinks)
    face = problem._replace(slopes=l1 * signs, free=(signs != 0) | (weights == 0))
    fine, polish = newton.minimize(jax.lax.stop_gradient(face), rough, tol, MAX_STEPS)
    on_face = polish.converged & jnp.all(weights * signs * (fine - smooth.kinks) >= 0)
    params = jnp.where(on_face, fine, rough)
    residual = penalty.violation(params, gradient(params))
    info = Info(
        converged=(residual <= tol) & (on_face | weights.any()),
        num_steps=search.num_steps + polish.num_steps,
        residual=residual,
    )
    return nan_unless(
        ~jnp.isnan(residual), face.held(newton.differentiable_minimum(face, params))
    ), info
