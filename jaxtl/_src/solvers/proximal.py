"""Accelerated proximal gradient, with restarts and an adaptive step; and its use for L1."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxtl._src.base.results import Info
from jaxtl._src.running.branches import select
from jaxtl._src.solvers.fixed_point import iterate
from jaxtl._src.solvers.implicit import Operator


class Composite(Protocol):
    """A smooth convex function of a linear image of ``x``, plus a term with a cheap ``prox``.

    Momentum is applied to the image too, so a step computes it once. ``notes`` is whatever else the
    problem wants carried from one accepted step to the next.
    """

    def image(self, x: jax.Array) -> jax.Array:
        """A linear function of ``x``."""

    def slope(self, image: jax.Array) -> jax.Array:
        """The smooth part's gradient in ``x``."""

    def inner(self, a: jax.Array, b: jax.Array, curvature: jax.Array) -> jax.Array:
        """The metric in which steps are taken. It grows with ``curvature``."""

    def prox(self, state: "State", slope: jax.Array) -> tuple[jax.Array, Any]:
        """The proximal step from ``state.ahead``, and new notes."""

    def review(self, state: "State", move: jax.Array) -> tuple[jax.Array, Any]:
        """How far from solved ``state.x`` is, after a step of ``move``, and new notes."""


class State(NamedTuple):
    """The solver's state. ``ahead`` is the point that momentum has carried ``x`` to."""

    x: jax.Array
    image: jax.Array
    ahead: jax.Array
    ahead_image: jax.Array
    momentum: jax.Array
    curvature: jax.Array
    notes: Any
    step: jax.Array


def accelerate(
    problem: Composite,
    start: jax.Array,
    notes: Any,
    curvature: jax.Array,
    least_curvature: jax.Array | float,
    tol: jax.Array | float,
    max_steps: int,
) -> tuple[State, Info]:
    """Steps until the problem's review is at most ``tol``."""

    def step(old: State) -> tuple[State, jax.Array]:
        slope = problem.slope(old.ahead_image)
        x, notes = problem.prox(old, slope)
        image, move = problem.image(x), x - old.ahead
        error, notes = problem.review(old._replace(x=x, image=image, notes=notes), move)
        uphill = problem.inner(move, x - old.x, old.curvature) < 0
        before = jnp.where(uphill, 1, old.momentum)
        momentum = (1 + jnp.sqrt(1 + 4 * before**2)) / 2
        carry = (before - 1) / momentum
        accepted = State(
            x=x,
            image=image,
            ahead=x + carry * (x - old.x),
            ahead_image=image + carry * (image - old.image),
            momentum=momentum,
            curvature=jnp.maximum(0.95 * old.curvature, least_curvature),
            notes=notes,
            step=old.step + 1,
        )
        rejected = old._replace(curvature=2 * old.curvature, step=old.step + 1)
        bend = jnp.vdot(move, problem.slope(image) - slope)
        too_long = bend > problem.inner(move, move, old.curvature)
        return select(too_long, (rejected, jnp.array(jnp.inf, float)), (accepted, error))

    image, one = problem.image(start), jnp.ones((), float)
    first = State(start, image, start, image, one, curvature, notes, jnp.int32(0))
    return iterate(step, first, tol, max_steps)


class L1(NamedTuple):
    """A smooth function with the given ``gradient``, plus ``Σ weights * |x - kinks|``.

    ``metric`` is about the diagonal of the smooth part's Hessian.
    """

    gradient: Operator
    weights: jax.Array
    kinks: jax.Array
    metric: jax.Array

    def minimize(self, start: jax.Array, tol: jax.Array, max_steps: int) -> tuple[jax.Array, Info]:
        """Steps until the violation is at most ``tol``. Entries land exactly on their kinks."""
        end, info = accelerate(self, start, None, jnp.ones((), float), 0.0, tol, max_steps)
        return end.x, info

    def violation(self, x: jax.Array) -> jax.Array:
        """The largest entry of the least subgradient, in the metric."""
        gradient = self.gradient(x)
        away = jnp.abs(gradient + self.weights * jnp.sign(x - self.kinks))
        excess = jnp.where(x == self.kinks, jnp.abs(gradient) - self.weights, away)
        return jnp.max(excess / jnp.sqrt(self.metric), initial=0)

    def image(self, x: jax.Array) -> jax.Array:
        """The point itself."""
        return x

    def slope(self, image: jax.Array) -> jax.Array:
        """The gradient."""
        return self.gradient(image)

    def inner(self, a: jax.Array, b: jax.Array, curvature: jax.Array) -> jax.Array:
        """A multiple of the diagonal metric."""
        return jnp.vdot(curvature * self.metric * a, b)

    def prox(self, state: State, slope: jax.Array) -> tuple[jax.Array, None]:
        """Soft thresholding toward the kinks."""
        stiffness = state.curvature * self.metric
        point, threshold = state.ahead - slope / stiffness, self.weights / stiffness
        return jnp.clip(self.kinks, point - threshold, point + threshold), None

    def review(self, state: State, move: jax.Array) -> tuple[jax.Array, None]:
        """The violation."""
        return self.violation(state.image), None
