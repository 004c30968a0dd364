"""A smooth convex objective plus an L1 penalty, by accelerated proximal gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.core.results import Info
from jaxtl._src.core.tracing import select
from jaxtl._src.solvers.fixed_point import iterate
from jaxtl._src.solvers.implicit import Operator


class L1(NamedTuple):
    """``Σ weights * |x - kinks|``, and a diagonal ``metric`` of about the smooth part's Hessian."""

    weights: jax.Array
    kinks: jax.Array
    metric: jax.Array

    def violation(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        """The largest entry of the least subgradient, in the metric."""
        away = jnp.abs(gradient + self.weights * jnp.sign(x - self.kinks))
        excess = jnp.where(x == self.kinks, jnp.abs(gradient) - self.weights, away)
        return jnp.max(excess / jnp.sqrt(self.metric), initial=0)


class _State(NamedTuple):
    x: jax.Array
    ahead: jax.Array  # The point that momentum has carried x to.
    age: jax.Array  # Steps since momentum last led uphill.
    curvature: jax.Array


def minimize_with_l1(
    gradient: Operator, l1: L1, start: jax.Array, tol: jax.Array | float, max_steps: int
) -> tuple[jax.Array, Info]:
    """Steps until the violation is at most ``tol``. Entries land exactly on their kinks."""

    def step(state: _State) -> tuple[_State, jax.Array]:
        stiffness, slope = state.curvature * l1.metric, gradient(state.ahead)
        point, reach = state.ahead - slope / stiffness, l1.weights / stiffness
        x = jnp.clip(l1.kinks, point - reach, point + reach)
        move, new_slope = x - state.ahead, gradient(x)
        age = jnp.where(jnp.vdot(stiffness * move, x - state.x) < 0, 0, state.age + 1)
        accepted = _State(x, x + age / (age + 3) * (x - state.x), age, 0.95 * state.curvature)
        rejected = state._replace(curvature=2 * state.curvature)
        too_long = jnp.vdot(move, new_slope - slope) > jnp.vdot(move, stiffness * move)
        violation = jnp.where(too_long, jnp.inf, l1.violation(x, new_slope))
        return select(too_long, rejected, accepted), violation

    first = _State(start, start, jnp.zeros((), float), jnp.ones((), float))
    end, info = iterate(step, first, tol, max_steps)
    return end.x, info
