"""The multi-task objective, in the form that Newton's method needs.

For squared loss the first step is the closed form. Later steps refine it against the rows, which
recovers what a float32 Gram matrix loses, and the last one measures the error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxtl._src.core.results import Info
from jaxtl._src.core.tracing import divide_or_zero, epsilon, nan_unless
from jaxtl._src.models import logit_loss
from jaxtl._src.models.logistic_problem import MAX_STEPS
from jaxtl._src.multitask.couplings import Coupling
from jaxtl._src.multitask.designs import Design, TallDesign, WideDesign
from jaxtl._src.objectives.losses import one_hot
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator

_REFINEMENTS = 6


class _Problem(NamedTuple):
    """``Σ_i weights_i loss_i + Σ_j ridge_j |params[..., j]|² + coupling``.

    Attributes:
        design: The rows.
        y: Values of shape ``(outputs, rows)``, or class ids of shape ``(rows,)``.
        weights: Shape ``(rows,)``.
        ridge: Shape ``(p,)``.
        coupling: The penalty between tasks.
        groups: An id that the tasks which are tied together have in common.
        squares: The weighted sum of squares of each column in each task, shape ``(tasks, p)``.
        free: For classes, which parameters are fitted, shape ``(outputs, tasks, 1)``.
        inverse: For squared loss, whose Hessian is constant, its approximate inverse.
    """

    design: Design
    y: jax.Array
    weights: jax.Array
    ridge: jax.Array
    coupling: Coupling
    groups: jax.Array
    squares: jax.Array
    free: jax.Array | None = None
    inverse: Partial | None = None

    def objective(self, params: jax.Array) -> jax.Array:
        outputs = self.design.outputs(params)
        if self.free is None:
            losses = jnp.sum((outputs - self.y) ** 2, axis=0)
        else:
            losses = logit_loss.losses(outputs, self.y)
        penalty = jnp.sum(params**2 @ self.ridge) + self.coupling.penalty(params)
        return self.weights @ losses + penalty

    def invert(self, weights: jax.Array) -> Partial:
        return self.design.invert(weights, self.ridge, self.coupling, len(self.groups))

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        outputs, free = self.design.outputs(params), self.free
        if free is None:
            # Newton's damping offsets rounding in the gradient, which is as small as the residuals.
            misfit = self.task_sums(self.weights * jnp.sum((outputs - self.y) ** 2, axis=0))
            spread = self.task_sums(self.weights) * self.mean_square(self.y)
            assert self.inverse is not None
            return jax.vmap(self.inverse), self.squares * jnp.sqrt(divide_or_zero(misfit, spread))[
                :, None
            ]
        curvatures = self.weights * logit_loss.curvatures(outputs, self.y)
        inverses = jax.vmap(self.invert)(curvatures / 2)

        def precondition(v: jax.Array) -> jax.Array:
            solved = jax.vmap(lambda solve, row: solve(row))(inverses, logit_loss.project(v, free))
            return logit_loss.project(solved, free)

        return precondition, self.squares * curvatures.sum() / self.weights.sum()

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """The relative change in the outputs, or in the tasks' distances from their groups.

        The second sees what a task's own rows cannot, yet ignores collinear columns.
        """
        change, size = (self.mean_square(self.design.outputs(v)) for v in (step, params))
        floor = self.mean_square(self.y) if self.free is None else len(params)
        count = self.over_group(jnp.ones((len(self.groups), 1)))
        apart = step - jax.vmap(self.over_group)(step) / count
        drift = jnp.sum(apart**2 @ (self.squares.sum(axis=0) / self.weights.sum())) / len(count)
        relative = divide_or_zero(jnp.maximum(change, drift), jnp.maximum(size, floor))
        return nan_unless(jnp.isfinite(size), jnp.sqrt(relative))

    def is_resolved(self) -> jax.Array:
        """False if a task has too few rows, and what settles the rest is lost in rounding.

        The direction that they leave open involves two columns or more.
        """
        counts = self.task_sums((self.weights > 0).astype(float))
        p, grip = self.squares.shape[1], self.coupling.grip()
        second = jax.lax.top_k(self.squares, min(2, p))[0].min(axis=1)
        faint = (counts < p) & (grip[:, 0] + self.ridge[0] < epsilon() ** 1.5 * second)
        adrift = (counts == 0) & (
            grip[:, -1] + self.ridge[-1] < epsilon() ** 1.5 * self.squares[:, -1].max()
        )
        return ~jnp.any((grip[:, 0] > 0) & (faint | adrift))

    def mean_square(self, outputs: jax.Array) -> jax.Array:
        return jnp.sum(outputs**2 @ self.weights) / self.weights.sum()

    def task_sums(self, values: jax.Array) -> jax.Array:
        return self.design.task_sums(values, len(self.groups))

    def over_group(self, values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, self.groups, len(values))[self.groups]


def solve(
    x: jax.Array,
    y: jax.Array,
    task: jax.Array,
    weights: jax.Array,
    ridge: jax.Array,
    coupling: Coupling,
    *,
    num_tasks: int,
    num_classes: int | None,
    fit_intercept: bool,
) -> tuple[jax.Array, Info]:
    """Finds parameters of shape ``(outputs, tasks, p)``. Any column of ones is last in ``x``."""
    extra = 0 if coupling.agreement is None else len(coupling.agreement.design)
    design: Design
    if x.shape[1] > len(x) + extra + 1:
        design = WideDesign.create(x, task, num_tasks, coupling)
    else:
        design = TallDesign.create(x, task.clip(0), num_tasks)
    problem = _Problem(
        design,
        design.arrange(y if num_classes else y.reshape(len(y), -1).T),
        design.arrange(weights),
        ridge,
        coupling,
        coupling.groups(num_tasks),
        jax.lax.stop_gradient(jax.ops.segment_sum(weights[:, None] * x**2, task, num_tasks)),
    )
    if num_classes is None:
        params, info = _least_squares(problem)
    else:
        params, info = _logistic(problem, num_classes, fit_intercept)
    return params, info._replace(converged=info.converged & problem.is_resolved())


def _least_squares(problem: _Problem) -> tuple[jax.Array, Info]:
    fixed = jax.lax.stop_gradient(problem)
    problem = problem._replace(inverse=fixed.invert(fixed.weights))
    start = jnp.zeros((len(problem.y), *problem.squares.shape))
    # The last step is taken too. Rows that outnumber the features leave residuals, and with them
    # rounding error that a tighter tolerance would only chase.
    tol = epsilon() ** 0.5 * (10 if isinstance(problem.design, TallDesign) else 1)
    return newton.minimize(problem, start, tol, _REFINEMENTS, quadratic=True)


def _logistic(problem: _Problem, num_classes: int, fit_intercept: bool) -> tuple[jax.Array, Info]:
    totals = jax.vmap(problem.task_sums)(
        one_hot(problem.y, num_classes).astype(float) * problem.weights
    )
    levels, free = jax.vmap(logit_loss.best_constant, out_axes=1)(problem.over_group(totals.T))
    start = (
        jnp.zeros((len(levels), *problem.squares.shape))
        .at[..., -1]
        .set(levels * float(fit_intercept))
    )
    problem = problem._replace(free=free[..., None] | (not fit_intercept))
    return newton.minimize(problem, start, epsilon() ** 0.5, MAX_STEPS)
