"""Newton's method for smooth convex objectives. How a step is solved for is an argument.

Each turn evaluates the objective, its gradient and the next step together. If the objective has
risen, that step is dropped and the last one is halved, so there is no separate line search.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.design import frozen
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.running.branches import select
from jaxtl._src.solvers.conjugate_gradient import conjugate_gradient, solve_for_gradient
from jaxtl._src.solvers.implicit import Operator, differentiable_root
from jaxtl._src.solvers.linear import diagonal_of, whitening

_STEP_TOL = 0.05
_TIGHT_STEP_TOL = 1e-3
_STEP_ITERATIONS = 250
_SHORTEST_STEP = 1e-9
_DAMPED = 5e-3


class Convex(Protocol):
    """A pytree of data that defines a convex objective."""

    def objective(self, params: jax.Array) -> jax.Array:
        """The value to minimise, accurate relative to its own size."""

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """An approximate inverse of the Hessian, and the Hessian's diagonal."""


class Step(NamedTuple):
    """The Newton step from a point.

    Attributes:
        value: The objective at the point.
        gradient: Its gradient there.
        move: The step.
        size: How much the step matters, in the units of the tolerance.
        root: The Hessian's whitening, if the rule gives it.
    """

    value: jax.Array
    gradient: jax.Array
    move: jax.Array
    size: jax.Array
    root: jax.Array | None = None


# From a problem, a point and the last step's size. That is zero for a batch's finished members.
Rule = Callable[[Any, jax.Array, jax.Array], Step]


def conjugate(
    problem: Any, params: jax.Array, last: jax.Array, *, tol: Any = _STEP_TOL, shared: Any = None
) -> Step:
    """Solves for the step by conjugate gradient. A ``shared`` preconditioner replaces its own."""
    (value, gradient), linear = jax.linearize(jax.value_and_grad(problem.objective), params)
    precondition, diagonal = shared or problem.preconditioner(params)
    # The damping keeps rounding errors from driving steps along flat directions.
    damping, tol = 8 * epsilon() * diagonal, jnp.where(last == 0, 2, tol)
    move, _ = conjugate_gradient(
        lambda v: linear(v)[1] + damping * v,
        -gradient,
        precondition,
        tol=tol,
        max_steps=_STEP_ITERATIONS,
    )
    return Step(value, gradient, move, problem.step_size(params, move))


tight = partial(conjugate, tol=_TIGHT_STEP_TOL)


def direct(problem: Any, params: jax.Array, _: jax.Array) -> Step:
    """Factors the Hessian that ``problem.derivatives`` gives with the objective and its gradient.

    It is quicker than conjugate gradient, to compile too, but needs well-scaled features.
    """
    value, gradient, hessian = problem.derivatives(params)
    root = whitening(hessian)
    move = -(root @ gradient) @ root
    return Step(value, gradient, move, problem.step_size(params, move))


def inverted(hessian: jax.Array) -> tuple[Operator, jax.Array]:
    """The ``preconditioner`` of a problem whose Hessian is at hand."""
    root = whitening(hessian)
    return lambda v: v @ root.T @ root, diagonal_of(hessian)


class Descent(NamedTuple):
    """The last point at which the objective fell, with the step from it."""

    point: jax.Array
    step: Step
    length: jax.Array  # The share of that step to try next.
    highest: jax.Array  # Of the objective's values.
    num_steps: jax.Array

    def params(self, tol: jax.Array | float) -> jax.Array:
        """Takes the last step too, unless it is still long and so has not been checked."""
        return jnp.where(self.step.size > tol, self.point, self.point + self.step.move)


def descend(
    problem: Any,
    start: jax.Array,
    tol: jax.Array | float,
    max_steps: int,
    rule: Rule = conjugate,
    *,
    safeguard: bool = True,
    root: jax.Array | None = None,
) -> tuple[Descent, Info]:
    """Takes steps until one is smaller than ``tol``. The arguments must have no gradient.

    Without the ``safeguard`` every step is kept, as suits a quadratic objective. If the rule gives
    a ``root``, pass one of its shape.
    """

    def turn(old: Descent) -> Descent:
        last, point = old.step, old.point + old.length * old.step.move
        step = rule(problem, point, jnp.where(last.size > tol, last.size, 0))
        new = Descent(point, step, one, jnp.maximum(old.highest, step.value), old.num_steps + 1)
        if not safeguard:
            return new
        allowed = 1e-4 * old.length * jnp.vdot(last.gradient, last.move) + 16 * epsilon() * jnp.abs(
            last.value
        )
        fell = (step.value <= last.value + allowed) | (old.num_steps == 0)
        return select(fell, new, old._replace(length=old.length / 2))

    def has_minimum(state: Descent) -> Any:
        # An objective that falls toward zero for ever would seem to converge once it underflowed.
        return not safeguard or jnp.abs(state.step.value) >= epsilon() ** 3 * state.highest

    def unfinished(state: Descent) -> jax.Array:
        going = (state.num_steps < max_steps) & (state.length > _SHORTEST_STEP)
        return going & (state.step.size > tol) & has_minimum(state)

    zero: Any
    one: Any
    zeros, zero, one = jnp.zeros_like(start), np.zeros((), start.dtype), np.ones((), start.dtype)
    first = Descent(
        start,
        Step(zero, zeros, zeros, jnp.inf + tol * one, root),
        one,
        zero,
        np.int32(0),  # type: ignore[arg-type]
    )
    end = jax.lax.while_loop(unfinished, turn, first)
    return end, Info(
        converged=(end.step.size <= tol) & has_minimum(end),
        num_steps=end.num_steps,
        residual=end.step.size,
    )


def minimize(
    problem: Convex,
    start: jax.Array,
    tol: jax.Array | float,
    max_steps: int,
    rule: Rule = conjugate,
    *,
    safeguard: bool = True,
) -> tuple[jax.Array, Info]:
    """The minimiser, from :func:`descend`, with implicit gradients."""
    fixed, start, tol = frozen((problem, start, tol))
    end, info = descend(fixed, start, tol, max_steps, rule, safeguard=safeguard)
    params = end.params(tol) if safeguard else end.point + end.step.move
    return nan_unless(~jnp.isnan(info.residual), differentiable_minimum(problem, params)), info


def differentiable_minimum(problem: Convex, params: jax.Array) -> jax.Array:
    """Returns the minimiser ``params``, with its derivatives in the problem's data."""
    return differentiable_root(_slope, problem, params, _inverse_hessian, (problem, params))


def _slope(params: jax.Array, problem: Convex) -> jax.Array:
    return jax.grad(problem.objective)(params)


def _inverse_hessian(hessian: Operator, b: jax.Array, at: tuple[Convex, jax.Array]) -> jax.Array:
    precondition, diagonal = at[0].preconditioner(at[1])
    u = solve_for_gradient(lambda v: hessian(v) + epsilon() * diagonal * v, b, precondition)
    # Where the damping carries a part of the answer, the Hessian did not determine it.
    return nan_unless(epsilon() * jnp.vdot(diagonal * u, u) <= _DAMPED * jnp.vdot(u, b), u)
