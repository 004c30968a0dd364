"""Newton's method for smooth convex objectives, with conjugate-gradient steps."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxtl._src.core.results import Info
from jaxtl._src.core.tracing import epsilon, nan_unless
from jaxtl._src.solvers.conjugate_gradient import conjugate_gradient, solve_for_gradient
from jaxtl._src.solvers.implicit import Operator, differentiable_root

_STEP_TOL = 0.05
_QUADRATIC_STEP_TOL = 1e-3
_STEP_ITERATIONS = 250
_SHORTEST_STEP = 1e-9


class Problem(Protocol):
    """A pytree of data that defines a convex objective."""

    def objective(self, params: jax.Array) -> jax.Array:
        """The non-negative value to minimise, accurate relative to its own size."""

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """An approximate inverse of the Hessian, and the Hessian's diagonal."""

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """How much a step matters, in the units of the tolerance."""


class _State(NamedTuple):
    params: jax.Array
    residual: jax.Array
    value: jax.Array
    first_value: jax.Array
    step: jax.Array


def minimize(
    problem: Problem,
    start: jax.Array,
    tol: jax.Array | float,
    max_steps: int,
    quadratic: bool = False,
) -> tuple[jax.Array, Info]:
    """Takes Newton steps until one is smaller than ``tol``. Gradients are implicit.

    For a ``quadratic`` objective this is iterative refinement: tighter steps, and no line search.
    """
    fixed, start, tol = jax.lax.stop_gradient((problem, start, tol))

    def iterate(state: _State) -> _State:
        (value, gradient), linear = jax.linearize(jax.value_and_grad(fixed.objective), state.params)
        precondition, diagonal = fixed.preconditioner(state.params)
        # The damping keeps rounding errors from driving steps along flat directions.
        step, _ = conjugate_gradient(
            lambda v: linear(v)[1] + 8 * epsilon() * diagonal * v,
            -gradient,
            precondition,
            tol=_QUADRATIC_STEP_TOL if quadratic else _STEP_TOL,
            max_steps=_STEP_ITERATIONS,
        )
        slope = jnp.vdot(gradient, step)
        length = 1.0 if quadratic else _backtrack(fixed, state.params, step, value, slope)
        return _State(
            params=state.params + length * step,
            residual=fixed.step_size(state.params, step),
            value=value,
            first_value=jnp.maximum(state.first_value, value),
            step=state.step + 1,
        )

    def has_minimum(state: _State) -> jax.Array:
        # An objective that falls toward zero for ever would seem to converge once it underflowed.
        return quadratic | (state.value >= epsilon() ** 3 * state.first_value)

    zero = jnp.zeros((), float)
    end = jax.lax.while_loop(
        lambda state: (state.residual > tol) & has_minimum(state) & (state.step < max_steps),
        iterate,
        _State(start, zero + jnp.inf + tol, zero, zero, jnp.int32(0)),
    )

    info = Info(
        converged=(end.residual <= tol) & has_minimum(end),
        num_steps=end.step,
        residual=end.residual,
    )
    return nan_unless(~jnp.isnan(end.residual), differentiable_minimum(problem, end.params)), info


def differentiable_minimum(problem: Problem, params: jax.Array) -> jax.Array:
    """Returns the minimiser ``params``, with its derivatives in the problem's data."""
    fixed, params = jax.lax.stop_gradient((problem, params))

    def solve(hessian: Operator, b: jax.Array) -> jax.Array:
        precondition, diagonal = fixed.preconditioner(params)
        return solve_for_gradient(lambda v: hessian(v) + epsilon() * diagonal * v, b, precondition)

    return differentiable_root(jax.grad(problem.objective), params, solve)


def _backtrack(
    problem: Problem, params: jax.Array, step: jax.Array, value: jax.Array, slope: jax.Array
) -> jax.Array:
    """Halves the step until the objective falls, to within its rounding error."""

    def halve(trial: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        length = trial[0] / 2
        allowed = value + 1e-4 * length * slope + 16 * epsilon() * jnp.abs(value)
        too_long = problem.objective(params + length * step) > allowed
        return length, too_long & (length > _SHORTEST_STEP)

    # The verdict is carried because vmap evaluates a loop's condition twice.
    return jax.lax.while_loop(lambda t: t[1], halve, (jnp.array(2, float), jnp.array(True)))[0]
