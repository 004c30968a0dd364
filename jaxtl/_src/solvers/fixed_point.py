"""Iterates a contraction to its fixed point, with implicit gradients."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.solvers.implicit import Equation, Operator, differentiable_root

T = TypeVar("T")
Pair = tuple[jax.Array, jax.Array]

_GRADIENT_STEPS = 20_000


def iterate(
    step: Callable[[T], tuple[T, jax.Array]], start: T, tol: jax.Array | float, max_steps: int
) -> tuple[T, Info]:
    """Repeats ``state, change = step(state)`` until the change is at most ``tol``, or NaN."""

    def advance(carry: tuple[T, jax.Array, jax.Array]) -> tuple[T, jax.Array, jax.Array]:
        return *step(carry[0]), carry[2] + 1

    end, change, num_steps = jax.lax.while_loop(
        lambda carry: (carry[1] > tol) & (carry[2] < max_steps),
        advance,
        (start, jnp.array(jnp.inf, float), jnp.int32(0)),
    )
    return end, Info(converged=change <= tol, num_steps=num_steps, residual=change)


def differentiable_fixed_point(update: Equation, data: Any, point: jax.Array) -> jax.Array:
    """Returns ``point``, which ``update(point, data)`` contracts to, with derivatives in data."""
    return differentiable_root(
        lambda p, data: p - update(p, data), data, point, _neumann_series, None, _neumann_series
    )


def _neumann_series(jacobian: Operator, b: jax.Array, _: None) -> jax.Array:
    def add_term(state: Pair) -> tuple[Pair, jax.Array]:
        total, term = state[0] + state[1], state[1] - jacobian(state[1])
        return (total, term), divide_or_zero(jnp.abs(term).max(), jnp.abs(total).max())

    (u, _term), info = iterate(add_term, (jnp.zeros_like(b), b), epsilon() ** 0.8, _GRADIENT_STEPS)
    return nan_unless(info.converged, u)
