"""Matrix-free conjugate gradient that reports whether it converged."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.solvers.implicit import Operator

_GRADIENT_STEPS = 5000


class _State(NamedTuple):
    x: jax.Array
    residual: jax.Array
    direction: jax.Array
    norm: jax.Array  # Squared, in the preconditioner's metric.
    error: jax.Array
    step: jax.Array


def conjugate_gradient(
    matvec: Operator,
    b: jax.Array,
    precondition: Operator,
    *,
    tol: jax.Array | float,
    max_steps: jax.Array | int,
    error: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
) -> tuple[jax.Array, Info]:
    """Solves a symmetric positive definite system until its error is at most ``tol``.

    That is ``error(x, precondition(residual))``; by default, the relative preconditioned residual.
    """
    # Without this scaling, inner products could overflow or underflow.
    largest = jnp.max(jnp.abs(b))
    b = divide_or_zero(b, largest)
    first = precondition(b)
    stretch = jnp.sqrt(jnp.max(jnp.abs(first)))
    size, b, first = largest * stretch, divide_or_zero(b, stretch), divide_or_zero(first, stretch)
    first_norm = jnp.vdot(b, first)

    def measure(x: jax.Array, descent: jax.Array, norm: jax.Array) -> jax.Array:
        if error is None:
            return jnp.sqrt(jnp.abs(divide_or_zero(norm, first_norm)))
        return error(size * x, size * descent)

    def unfinished(state: _State) -> jax.Array:
        representable = state.norm > epsilon() ** 4 * first_norm
        return (state.error > tol) & representable & (state.step < max_steps)

    def iterate(state: _State) -> _State:
        product = matvec(state.direction)
        length = state.norm / jnp.vdot(state.direction, product)
        x, residual = state.x + length * state.direction, state.residual - length * product
        descent = precondition(residual)
        norm = jnp.vdot(residual, descent)
        direction = descent + norm / state.norm * state.direction
        return _State(x, residual, direction, norm, measure(x, descent, norm), state.step + 1)

    x = jnp.zeros_like(b)
    start = _State(x, b, first, first_norm, measure(x, first, first_norm), jnp.int32(0))
    end = jax.lax.while_loop(unfinished, iterate, start)
    info = Info(converged=end.error <= tol, num_steps=end.step, residual=end.error)
    return nan_unless(~jnp.isnan(end.error), size * end.x), info


def solve_for_gradient(matvec: Operator, b: jax.Array, precondition: Operator) -> jax.Array:
    """A tight solve that gives NaN on failure, since a gradient has no flag to carry."""
    x, info = conjugate_gradient(
        matvec, b, precondition, tol=epsilon() ** 0.7, max_steps=_GRADIENT_STEPS
    )
    return nan_unless(info.converged, x)
