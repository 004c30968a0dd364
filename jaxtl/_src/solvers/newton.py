"""Newton's method for smooth convex objectives, with conjugate-gradient steps."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxtl._src.base.design import frozen, has_design
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.solvers.conjugate_gradient import conjugate_gradient, solve_for_gradient
from jaxtl._src.solvers.implicit import Operator, differentiable_root
from jaxtl._src.solvers.linear import solve_definite, whitening

_STEP_TOL = 0.05
_QUADRATIC_STEP_TOL = 1e-3
_FAR = 0.15
_STEP_ITERATIONS = 250
_SHORTEST_STEP = 1e-9
_DAMPED = 5e-3


class Convex(Protocol):
    """A pytree of data that defines a convex objective."""

    def objective(self, params: jax.Array) -> jax.Array:
        """The value to minimise, accurate relative to its own size."""

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """An approximate inverse of the Hessian, and the Hessian's diagonal."""


class Problem(Convex, Protocol):
    """A convex objective that can tell when it is solved."""

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """How much a step matters, in the units of the tolerance."""


class Direction(NamedTuple):
    """The objective's value and gradient at a point, and the Newton step from it.

    ``length`` is the share of the step to take. ``None`` leaves that to backtracking.
    """

    value: jax.Array
    gradient: jax.Array
    step: jax.Array
    length: jax.Array | None = None


DirectionRule = Callable[[Any, jax.Array], Direction]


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
    direction: DirectionRule | None = None,
) -> tuple[jax.Array, Info]:
    """Takes Newton steps until one is smaller than ``tol``. Gradients are implicit.

    For a ``quadratic`` objective this is iterative refinement: tighter steps, and no line search.
    ``direction(problem, params)`` replaces conjugate gradient.
    """
    fixed, start, tol = frozen((problem, start, tol))

    def by_conjugate_gradient(state: _State) -> Direction:
        step_tol: Any = _QUADRATIC_STEP_TOL if quadratic else _STEP_TOL
        if not quadratic and has_design(fixed):  # Its steps are dear, and far ones may be rough.
            step_tol = jnp.where(
                jnp.isfinite(state.residual) & (state.residual > _FAR), _FAR, step_tol
            )
        # A member of a batch that has finished must not hold up the others.
        return conjugate(fixed, state.params, tol=jnp.where(state.residual > tol, step_tol, 2))

    def iterate(state: _State) -> _State:
        found = direction(fixed, state.params) if direction else by_conjugate_gradient(state)
        value, gradient, step, length = found
        if quadratic:
            length = jnp.ones(())
        elif length is None:
            length = backtrack(fixed, state.params, step, value, jnp.vdot(gradient, step))
        return _State(
            params=state.params + length * step,
            residual=fixed.step_size(state.params, step),
            value=value,
            first_value=jnp.maximum(state.first_value, value),
            step=state.step + 1,
        )

    def has_minimum(state: _State) -> jax.Array:
        # An objective that falls toward zero for ever would seem to converge once it underflowed.
        return quadratic | (jnp.abs(state.value) >= epsilon() ** 3 * state.first_value)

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


def direct(problem: Any, params: jax.Array) -> Direction:
    """Factors the Hessian that ``problem.derivatives`` gives for a single row of parameters.

    It is quicker than conjugate gradient, to compile too, but needs well-scaled features.
    """
    value, gradient, hessian = problem.derivatives(params)
    return Direction(value, gradient, -solve_definite(hessian, gradient[0])[None])


def factored(problem: Any, params: jax.Array) -> tuple[Operator, jax.Array]:
    """The ``preconditioner`` of a problem that takes :func:`direct` steps."""
    hessian = problem.derivatives(params)[2]
    root = whitening(hessian)
    return lambda v: v @ root.T @ root, jnp.diag(hessian)[None]


def conjugate(
    problem: Convex, params: jax.Array, *, tol: Any = _STEP_TOL, shared: Any = None
) -> Direction:
    """Solves for the step by conjugate gradient. A ``shared`` preconditioner replaces its own."""
    (value, gradient), linear = jax.linearize(jax.value_and_grad(problem.objective), params)
    precondition, diagonal = shared or problem.preconditioner(params)
    # The damping keeps rounding errors from driving steps along flat directions.
    step, _ = conjugate_gradient(
        lambda v: linear(v)[1] + 8 * epsilon() * diagonal * v,
        -gradient,
        precondition,
        tol=tol,
        max_steps=_STEP_ITERATIONS,
    )
    return Direction(value, gradient, step)


def backtrack(
    problem: Problem, params: jax.Array, step: jax.Array, value: jax.Array, slope: jax.Array
) -> jax.Array:
    """Halves the step until the objective falls, to within its rounding error."""

    def halve(trial: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        length = trial[0] / 2
        allowed = value + 1e-4 * length * slope + 16 * epsilon() * jnp.abs(value)
        too_long = ~(problem.objective(params + length * step) <= allowed) & ~jnp.isnan(allowed)
        return length, too_long & (length > _SHORTEST_STEP)

    # The verdict is carried because vmap evaluates a loop's condition twice.
    return jax.lax.while_loop(lambda t: t[1], halve, (jnp.array(2, float), jnp.array(True)))[0]
