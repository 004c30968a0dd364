"""The tasks' mean loss plus a norm of all their coefficients, by proximal gradient."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import scaling
from jaxtl._src.base.floats import divide_or_zero, epsilon, sqrt_or_zero, unit_of
from jaxtl._src.base.results import Info, Result, static_field
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.classifier import all_classes
from jaxtl._src.multitask import models
from jaxtl._src.multitask.designs import TaskDesign
from jaxtl._src.multitask.inputs import Layout
from jaxtl._src.objectives.losses import row_losses
from jaxtl._src.solvers import proximal
from jaxtl._src.solvers.fixed_point import differentiable_fixed_point
from jaxtl._src.solvers.linear import eigh
from jaxtl._src.solvers.spectral import shrink_singular_values
from jaxtl._src.validation.tuning import Settings, powers

MAX_STEPS = 10_000
_POWER_STEPS = 12
_UNDERSTATED = 10  # The most by which the residual that stops the steps may flatter a fit.


class Norm(NamedTuple):
    """A norm of a matrix with a column for each feature.

    Attributes:
        shrink: ``shrink(matrix, by)`` gives the proximal point, and what that took off.
        dual: The dual norm.
        by_column: Whether ``by`` may differ between the columns.
    """

    shrink: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
    dual: Callable[[jax.Array], jax.Array]
    by_column: bool


def _lengths(matrix: jax.Array) -> jax.Array:
    return sqrt_or_zero(jnp.einsum("ij,ij->j", matrix, matrix))


def _shrink_columns(matrix: jax.Array, by: jax.Array) -> tuple[jax.Array, jax.Array]:
    kept = _lengths(matrix) > by
    share = jnp.where(kept, divide_or_zero(by, _lengths(matrix)), 1)
    return matrix * (1 - share), matrix * share


def _spectral_norm(matrix: jax.Array) -> jax.Array:
    tall = matrix.T if matrix.shape[1] > len(matrix) else matrix
    return _lengths(tall @ eigh(jax.lax.stop_gradient(tall.T @ tall))[1][:, -1:])[0]


class _Problem(Result):
    """A :class:`proximal.Composite` in parameters of shape ``(outputs, tasks, p)``.

    Attributes:
        design: The rows.
        y: Class ids; or values less their task's mean, over ``unit``.
        weights: Shape ``(rows,)``.
        lam: In those units.
        squares: The weighted sum of squares of each column in each task.
        constant: The best model with no coefficients.
        free: Which of its levels may move, shape ``(outputs, tasks, 0 or 1)``.
        norm: The penalty.
        classify: Whether the loss is logistic.
    """

    design: TaskDesign
    y: jax.Array
    weights: jax.Array
    lam: jax.Array
    squares: jax.Array
    constant: jax.Array
    free: jax.Array
    norm: Norm = static_field()
    classify: bool = static_field()

    @property
    def width(self) -> int:
        return self.constant.shape[-1] - self.free.shape[-1]

    @property
    def metric(self) -> jax.Array:
        """About the Hessian's diagonal, but equal over whatever the norm mixes."""
        coef, level = jnp.split(self.squares, [self.width], axis=1)
        coef = jnp.broadcast_to(coef.max(axis=0 if self.norm.by_column else None), coef.shape)
        both = jnp.hstack([coef, level]) * (0.25 if self.classify else 2)
        return jnp.where(both > 0, both, 1)

    def image(self, x: jax.Array) -> jax.Array:
        return self.design.outputs(x)

    def loss(self, image: jax.Array) -> jax.Array:
        return self.weights @ row_losses(image, self.y)

    def slope(self, image: jax.Array) -> jax.Array:
        return jax.linear_transpose(self.image, self.constant)(jax.grad(self.loss)(image))[0]

    def inner(self, a: jax.Array, b: jax.Array, curvature: jax.Array) -> jax.Array:
        return jnp.vdot(curvature * self.metric * a, b)

    def advance(self, x: jax.Array, slope: jax.Array, curvature: jax.Array) -> tuple[Any, Any]:
        """The proximal step, and the penalty's subgradient where it lands."""
        stiffness, d = curvature * self.metric, self.width
        coef, level = jnp.split(x - slope / stiffness, [d], axis=2)
        by = self.lam / (stiffness[0, :d] if self.norm.by_column else stiffness[0, 0])
        coef, taken = (v.reshape(coef.shape) for v in self.norm.shrink(coef.reshape(-1, d), by))
        if self.classify and len(x) > 1:  # The classes' common level changes nothing.
            level -= divide_or_zero(level.sum(0, where=self.free), self.free.sum(0, dtype=float))
        level = jnp.where(self.free, level, self.constant[..., d:])
        subgradient = jnp.concatenate([stiffness[:, :d] * taken, 0 * level], axis=2)
        return jnp.concatenate([coef, level], axis=2), subgradient

    def prox(self, state: proximal.State, slope: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.advance(state.ahead, slope, state.curvature)

    def review(self, state: proximal.State, move: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The objective's subgradient, as a change in the outputs."""
        return self.residual(state, self.squares), state.notes

    def residual(self, state: proximal.State, squares: jax.Array) -> jax.Array:
        """The subgradient's size, for columns with these sums of squares in each task."""
        moving = jnp.pad(self.free, ((0, 0), (0, 0), (self.width, 0)), constant_values=True)
        excess = jnp.where(moving, self.slope(state.image) + state.notes, 0)
        scale = squares.mean(axis=0) * self.weights.sum()
        return jnp.sqrt(jnp.sum(divide_or_zero(excess**2, scale)))

    def steepest(self) -> jax.Array:
        """A curvature at which a plain step is a contraction."""
        metric = self.metric

        def multiply(_: Any, v: jax.Array) -> jax.Array:
            v = divide_or_zero(v, jnp.sqrt(jnp.vdot(metric * v, v)))
            (product,) = jax.linear_transpose(self.image, v)(self.weights * self.image(v))
            return product * (0.5 if self.classify else 2) / metric

        # A float64 draw is made from bits, which a TPU cannot do.
        draws = jax.random.normal(jax.random.key(0), self.constant.shape, jnp.float32)
        start = draws.astype(float) / jnp.sqrt(metric)
        v = jax.lax.fori_loop(0, _POWER_STEPS, multiply, start)
        return jnp.maximum(jnp.sqrt(jnp.vdot(metric * v, v)), 1)


def _pose(layout: "_JointTasks", weights: jax.Array) -> tuple[_Problem, jax.Array, jax.Array]:
    """The problem at ``lam = 1``; and the unit and the offset of its parameters."""
    own, intercept = jnp.arange(layout.num_tasks, dtype=jnp.int32), layout.fit_intercept
    sizes, classify = layout.by_task(weights), bool(layout.y.num_classes)
    y = layout.y.values if classify else layout.y.columns
    if classify:
        levels, free = layout.constant_logits(weights, own)
        unit, mean = jnp.ones(()), jnp.zeros_like(levels)
        # A task with no rows gets the level of them all.
        levels = jnp.where(sizes > 0, levels, layout.constant_logits(weights, 0 * own)[0])
    else:
        mean = scaling.by_part(y, weights, layout.task, layout.num_tasks)[0].T
        mean = jnp.where(sizes > 0, mean, (weights @ y / weights.sum())[:, None]) * float(intercept)
        y = jnp.where(weights > 0, y.T - mean[:, layout.task], 0)
        largest = unit_of(y)
        unit = unit_of(largest * jnp.sqrt(jnp.sum((y / largest) ** 2 @ weights) / sizes.sum()))
        y, levels, free = y / unit, jnp.zeros_like(mean), jnp.broadcast_to(sizes > 0, mean.shape)
    zeros = layout.zeros
    problem = _Problem(
        design=layout.design,
        y=layout.design.arrange(y),
        weights=layout.design.arrange(weights),
        lam=1 / unit,
        squares=layout.squares(weights),
        constant=zeros.at[..., -1].set(levels * float(intercept)),
        free=free[..., None][..., : int(intercept)],
        norm=layout.norm,
        classify=classify,
    )
    return problem, unit, zeros.at[..., -1].set(mean)


def _uncertain_squares(layout: Layout, weights: jax.Array, params: jax.Array, d: int) -> jax.Array:
    """The columns' sums of squares, over the rows as far as their class is in doubt.

    A far row that is classified with certainty inflates the plain sums, and so hides a residual.
    """
    p = jax.nn.softmax(all_classes(jnp.einsum("knp,np->kn", params[:, layout.task], layout.x)), 0)
    curvature = weights * (jnp.sum(p * (1 - p), axis=0) + epsilon())
    curvature = (curvature * weights.sum() / curvature.sum())[:, None]
    means = divide_or_zero(layout.by_task(curvature * layout.x), layout.by_task(curvature))
    centered = layout.x - means.at[:, d:].set(0)[layout.task] * float(layout.x.shape[1] > d)
    return layout.by_task(curvature * centered**2)


def _plain_step(x: jax.Array, problem: _Problem) -> jax.Array:
    curvature = jax.lax.stop_gradient(problem).steepest()
    return problem.advance(x, problem.slope(problem.image(x)), curvature)[0]


class _JointTasks(Layout):
    """The weighted loss plus ``lam * norm(coef)``."""

    norm: ClassVar[Norm]
    free_levels = True

    @staticmethod
    def tolerances(y: Targets, wide: bool) -> tuple[float, float]:
        return epsilon() ** 0.7, 3e-3

    def grids(self) -> Settings:
        """Goes down from the least ``lam`` that leaves no coefficient."""
        problem, unit, _ = _pose(self, self.weights)
        slope = problem.slope(problem.image(problem.constant))[..., : problem.width]
        return {
            "lam": unit * self.norm.dual(slope.reshape(-1, problem.width)) * powers(0, -12, 1.7)
        }

    def solve(self, settings: Settings, weights: jax.Array, start: Any) -> tuple[jax.Array, Info]:
        problem, unit, offset = _pose(self, weights)
        problem, cold = problem._replace(lam=settings["lam"] * problem.lam), problem.constant
        start = cold if start is None else jnp.where(start.any(), (start - offset) / unit, cold)
        fixed, start, tol = jax.lax.stop_gradient((problem, start, self.tol))
        steps = self.max_steps or MAX_STEPS
        end, info = proximal.accelerate(
            fixed, start, 0 * start, jnp.ones((), float), 1e-3, tol, steps
        )
        params = differentiable_fixed_point(_plain_step, problem, end.x)
        if self.y.num_classes:
            near = _uncertain_squares(*jax.lax.stop_gradient((self, weights, end.x)), fixed.width)
            # With no penalty, separable classes have no minimum, though the slope fades.
            info = info._and((fixed.residual(end, near) <= _UNDERSTATED * tol) & (fixed.lam > 0))
        return nan_unless(~jnp.isnan(info.residual), offset + unit * params), info


class SparseTasks(_JointTasks):
    """Tasks that use the same few features."""

    norm = Norm(_shrink_columns, lambda matrix: _lengths(matrix).max(), True)

    def model(self, fit: jax.Array, info: Info, settings: Settings) -> models.TaskModels:
        """Gives models that say which features they use."""
        kind = models.SparseClassifier if self.y.num_classes else models.SparseRegressor
        return kind(**vars(super().model(fit, info, settings)))


class LowRankTasks(_JointTasks):
    """Tasks that lie in the same few directions."""

    norm = Norm(shrink_singular_values, _spectral_norm, False)
