"""The objective of tasks that a quadratic penalty ties, in the form that Newton's method needs.

For squared loss the first step is the closed form. Later steps refine it against the rows, which
recovers what a float32 Gram matrix loses, and the last one measures the error.
"""

import functools

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.design import Design
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.models.objective import MAX_STEPS, Objective
from jaxtl._src.multitask.couplings import Coupling
from jaxtl._src.multitask.designs import TaskDesign
from jaxtl._src.multitask.inputs import Layout
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator

_REFINEMENTS = 6, 30  # With each task's Gram matrix, and with products alone.


class _Tasks(Objective):
    """``Σ_i weights_i loss_i + Σ_j ridge_j |params[..., j]|² + coupling``.

    Attributes:
        design: The rows.
        ridge: Shape ``(p,)``.
        coupling: The penalty between tasks.
        groups: An id that the tasks which are tied together have in common.
        squares: The weighted sum of squares of each column in each task, shape ``(tasks, p)``.
    """

    design: TaskDesign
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

    def invert_classes(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        curvatures = self.curvatures(params)
        inverses = jax.vmap(self.invert)(curvatures / 2)
        solve = functools.partial(jax.vmap(lambda solve, row: solve(row)), inverses)
        return solve, self.squares * curvatures.sum() / self.weights.sum()

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """The relative change in the outputs, or in the tasks' distances from their groups.

        The second sees what a task's own rows cannot, yet ignores collinear columns.
        """
        change, size = (self.mean_square(self.design.outputs(v)) for v in (step, params))
        floor = self.mean_square(self.y) if self.y.ndim > 1 else len(params)
        count = self.over_group(jnp.ones((len(self.groups), 1)))
        departure = step - jax.vmap(self.over_group)(step) / count
        drift = jnp.sum(departure**2 @ (self.squares.sum(axis=0) / self.weights.sum())) / len(count)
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

    def sees_spread(self, ranges: jax.Array) -> jax.Array:
        """False if a column varies within a task, but too little beside its distance from zero."""
        spread = ranges**2 * self.task_sums(self.weights)[:, None]
        free = spread > 1e-2 * (self.ridge + self.coupling.grip())
        return ~jnp.any(free & (spread < epsilon() * self.squares))

    def mean_square(self, outputs: jax.Array) -> jax.Array:
        return jnp.sum(outputs**2 @ self.weights) / self.weights.sum()

    def task_sums(self, values: jax.Array) -> jax.Array:
        return self.design.task_sums(values, len(self.groups))

    def over_group(self, values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, self.groups, len(values))[self.groups]


class _Squared(_Tasks):
    """Squared loss, whose Hessian has a constant inverse."""

    inverse: Partial

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        # Newton's damping offsets rounding in the gradient, which is as small as the residuals.
        misfit = self.task_sums(self.weights * self.losses(params))
        spread = self.task_sums(self.weights) * self.mean_square(self.y)
        damping = self.squares * jnp.sqrt(divide_or_zero(misfit, spread))[:, None]
        return jax.vmap(self.inverse), damping


def solve(
    layout: Layout,
    weights: jax.Array,
    ridge: jax.Array,
    coupling: Coupling,
    start: jax.Array | None,
) -> tuple[jax.Array, Info]:
    """Finds parameters of shape ``(outputs, tasks, p)``. A classifier uses any ``start``."""
    design, groups = layout.design, coupling.groups(layout.num_tasks)
    tasks = _Tasks(
        design=design,
        y=design.arrange(layout.y.by_output),
        weights=design.arrange(weights),
        free=jnp.array(True),
        ridge=ridge,
        coupling=coupling,
        groups=groups,
        squares=layout.squares(weights),
    )
    if layout.y.num_classes is None:
        params, info = _least_squares(tasks, layout, weights)
    else:
        levels, free = layout.constant_logits(weights, groups)
        problem = tasks._replace(free=free[..., None] | (not layout.fit_intercept))
        cold = layout.zeros.at[..., -1].set(levels * float(layout.fit_intercept))
        start = cold if start is None else jnp.where(start.any(), start, cold)
        params, info = newton.minimize(problem, start, layout.tol, layout.max_steps or MAX_STEPS)
    return params, info._and(tasks.is_resolved() & tasks.sees_spread(layout.ranges))


def _least_squares(tasks: _Tasks, layout: Layout, weights: jax.Array) -> tuple[jax.Array, Info]:
    groups, task, y = tasks.groups, layout.task, layout.y.columns
    mean, scale = (v[groups] for v in scaling.by_part(y, weights, groups[task], len(groups)))
    reached = tasks.over_group(layout.by_task(weights)) > 0
    mean = rows.masked(mean, reached, rows.row_shares(y, layout.mask) @ y) * float(
        layout.fit_intercept
    )
    fixed, y = (
        jax.lax.stop_gradient(tasks),
        layout.design.arrange(((y - mean[task]) / scale[task]).T),
    )
    problem = _Squared(**vars(tasks._replace(y=y)), inverse=fixed.invert(fixed.weights))
    steps = layout.max_steps or _REFINEMENTS[isinstance(layout.x, Design)]
    params, info = newton.minimize(
        problem, layout.zeros, layout.tol, steps, newton.tight, safeguard=False
    )
    return (scale.T[..., None] * params).at[..., -1].add(mean.T), info
