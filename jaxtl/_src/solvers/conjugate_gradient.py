"""Matrix-free conjugate gradient that reports whether it converged."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.core.results import Info
from jaxtl._src.core.tracing import divide_or_zero, epsilon, nan_unless
from jaxtl._src.solvers.implicit import Operator

_GRADIENT_STEPS = 5000


class _State(NamedTuple):
    x: jax.Array
    residual: jax.Array
    direction: jax.Array
    norm: jax.Array  # Squared, in the preconditioner's metric.
    step: jax.Array


def conjugate_gradient(
    matvec: Operator, b: jax.Array, precondition: Operator, *, tol: float, max_steps: int
) -> tuple[jax.Array, Info]:
    """Solves a symmetric positive definite system to a relative preconditioned residual."""
    size = jnp.max(jnp.abs(b))  # Inner products of a tiny right-hand side would underflow.
    b = divide_or_zero(b, size)
    first = precondition(b)
    start = _State(jnp.zeros_like(b), b, first, jnp.vdot(b, first), jnp.int32(0))

    def unfinished(state: _State) -> jax.Array:
        return (state.norm > tol**2 * start.norm) & (state.step < max_steps)

    def iterate(state: _State) -> _State:
        product = matvec(state.direction)
        length = state.norm / jnp.vdot(state.direction, product)
        residual = state.residual - length * product
        descent = precondition(residual)
        norm = jnp.vdot(residual, descent)
        direction = descent + norm / state.norm * state.direction
        return _State(state.x + length * state.direction, residual, direction, norm, state.step + 1)

    end = jax.lax.while_loop(unfinished, iterate, start)
    residual = jnp.sqrt(jnp.abs(divide_or_zero(end.norm, start.norm)))
    x = nan_unless(~jnp.isnan(residual), size * end.x)
    return x, Info(converged=residual <= tol, num_steps=end.step, residual=residual)


def solve_for_gradient(matvec: Operator, b: jax.Array, precondition: Operator) -> jax.Array:
    """A tight solve that gives NaN on failure, since a gradient has no flag to carry."""
    x, info = conjugate_gradient(
        matvec, b, precondition, tol=epsilon() ** 0.7, max_steps=_GRADIENT_STEPS
    )
    return nan_unless(info.converged, x)
