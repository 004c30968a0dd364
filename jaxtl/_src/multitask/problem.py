"""The multi-task objective, in the form that Newton's method needs.

For squared loss the first step is the closed form. Later steps refine it against the rows, which
recovers what a float32 Gram matrix loses, and the last one measures the error.
"""

import functools

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info, Result
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.models.logistic_objective import MAX_STEPS, LogisticObjective, best_constant
from jaxtl._src.multitask.couplings import Coupling
from jaxtl._src.multitask.designs import Design, TallDesign, WideDesign
from jaxtl._src.objectives.losses import one_hot
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator

_REFINEMENTS = 6


class _Tasks(Result):
    """``Σ_i weights_i loss_i + Σ_j ridge_j |params[..., j]|² + coupling``.

    Attributes:
        design: The rows.
        weights: Shape ``(rows,)``.
        ridge: Shape ``(p,)``.
        coupling: The penalty between tasks.
        groups: An id that the tasks which are tied together have in common.
        squares: The weighted sum of squares of each column in each task, shape ``(tasks, p)``.
    """

    design: Design
    weights: jax.Array
    ridge: jax.Array
    coupling: Coupling
    groups: jax.Array
    squares: jax.Array

    def outputs(self, params: jax.Array) -> jax.Array:
        return self.design.outputs(params)

    def regularizer(self, params: jax.Array) -> jax.Array:
        return jnp.sum(params**2 @ self.ridge) + self.coupling.penalty(params)

    def invert(self, weights: jax.Array) -> Partial:
        return self.design.invert(weights, self.ridge, self.coupling, len(self.groups))

    def relative_change(
        self, params: jax.Array, step: jax.Array, floor: jax.Array | int
    ) -> jax.Array:
        """The relative change in the outputs, or in the tasks' distances from their groups.

        The second sees what a task's own rows cannot, yet ignores collinear columns.
        """
        change, size = (self.mean_square(self.design.outputs(v)) for v in (step, params))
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

    def sees_spread(self, x: jax.Array, task: jax.Array, weights: jax.Array) -> jax.Array:
        """False if a column varies within a task, but too little beside its distance from zero."""
        both = jnp.where(weights[:, None] > 0, jax.lax.stop_gradient(jnp.hstack([x, -x])), -jnp.inf)
        high, low = jnp.split(jax.ops.segment_max(both, task, len(self.groups)), 2, axis=1)
        spread = jnp.maximum(high + low, 0) ** 2 * self.task_sums(self.weights)[:, None]
        free = spread > 1e-2 * (self.ridge + self.coupling.grip())
        return ~jnp.any(free & (spread < epsilon() * self.squares))

    def mean_square(self, outputs: jax.Array) -> jax.Array:
        return jnp.sum(outputs**2 @ self.weights) / self.weights.sum()

    def task_sums(self, values: jax.Array) -> jax.Array:
        return self.design.task_sums(values, len(self.groups))

    def over_group(self, values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, self.groups, len(values))[self.groups]


class _Squared(_Tasks):
    """Squared loss against ``y``, shape ``(outputs, rows)``. Its Hessian has a constant inverse."""

    y: jax.Array
    inverse: Partial

    def losses(self, params: jax.Array) -> jax.Array:
        return jnp.sum((self.outputs(params) - self.y) ** 2, axis=0)

    def objective(self, params: jax.Array) -> jax.Array:
        return self.weights @ self.losses(params) + self.regularizer(params)

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        # Newton's damping offsets rounding in the gradient, which is as small as the residuals.
        misfit = self.task_sums(self.weights * self.losses(params))
        spread = self.task_sums(self.weights) * self.mean_square(self.y)
        damping = self.squares * jnp.sqrt(divide_or_zero(misfit, spread))[:, None]
        return jax.vmap(self.inverse), damping

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        return self.relative_change(params, step, self.mean_square(self.y))


class _Logistic(_Tasks, LogisticObjective):
    def invert_classes(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        curvatures = self.curvatures(params)
        inverses = jax.vmap(self.invert)(curvatures / 2)
        solve = functools.partial(jax.vmap(lambda solve, row: solve(row)), inverses)
        return solve, self.squares * curvatures.sum() / self.weights.sum()

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        return self.relative_change(params, step, len(params))


def solve(
    x: jax.Array,
    y: jax.Array,
    task: jax.Array,
    weights: jax.Array,
    ridge: jax.Array,
    coupling: Coupling,
    tol: jax.Array | None,
    *,
    num_tasks: int,
    num_classes: int | None,
    fit_intercept: bool,
    max_steps: int | None,
    wide: bool,
) -> tuple[jax.Array, Info]:
    """Finds parameters of shape ``(outputs, tasks, p)``. Any column of ones is last in ``x``."""
    design: Design
    if wide:
        design = WideDesign.create(x, task, num_tasks, coupling)
    else:
        design = TallDesign.create(x, task.clip(0), num_tasks)
    tasks = _Tasks(
        design=design,
        weights=design.arrange(weights),
        ridge=ridge,
        coupling=coupling,
        groups=coupling.groups(num_tasks),
        squares=jax.lax.stop_gradient(
            jax.ops.segment_sum(weights[:, None] * x**2, task, num_tasks)
        ),
    )
    if num_classes is None:
        params, info = _least_squares(
            tasks, design.arrange(y.reshape(len(y), -1).T), tol, max_steps
        )
    else:
        params, info = _logistic(
            tasks, design.arrange(y), num_classes, fit_intercept, tol, max_steps
        )
    return params, info._replace(
        converged=info.converged & tasks.is_resolved() & tasks.sees_spread(x, task, weights)
    )


def _least_squares(
    tasks: _Tasks, y: jax.Array, tol: jax.Array | None, max_steps: int | None
) -> tuple[jax.Array, Info]:
    fixed = jax.lax.stop_gradient(tasks)
    problem = _Squared(**vars(tasks), y=y, inverse=fixed.invert(fixed.weights))
    start = jnp.zeros((len(y), *tasks.squares.shape))
    # The last step is taken too. Rows that outnumber the features leave residuals, and with them
    # rounding error that a tighter tolerance would only chase.
    usual = epsilon() ** 0.5 * (10 if isinstance(tasks.design, TallDesign) else 1)
    goal = usual if tol is None else tol
    return newton.minimize(problem, start, goal, max_steps or _REFINEMENTS, quadratic=True)


def _logistic(
    tasks: _Tasks,
    ids: jax.Array,
    num_classes: int,
    fit_intercept: bool,
    tol: jax.Array | None,
    max_steps: int | None,
) -> tuple[jax.Array, Info]:
    totals = jax.vmap(tasks.task_sums)(one_hot(ids, num_classes).astype(float) * tasks.weights)
    levels, free = jax.vmap(best_constant, out_axes=1)(tasks.over_group(totals.T))
    start = jnp.zeros((len(levels), *tasks.squares.shape))
    start = start.at[..., -1].set(levels * float(fit_intercept))
    problem = _Logistic(**vars(tasks), ids=ids, free=free[..., None] | (not fit_intercept))
    goal = epsilon() ** 0.5 if tol is None else tol
    return newton.minimize(problem, start, goal, max_steps or MAX_STEPS)
