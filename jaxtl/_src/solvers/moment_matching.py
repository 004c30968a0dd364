"""Bounded row weights that match a few feature means, by Newton's method on the dual.

The problem is to minimise ``|mean(b f) - goal|² + strength * mean(b²)`` over ``0 <= b <= cap`` with
``|mean(b) - 1| <= slack``. Its solution is an affine function of the features, clipped to the
bounds, so there is one unknown for each feature and one more, however many the rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks
from jaxtl._src.base.floats import default_tolerance, divide_or_zero, epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator

_LOOSEST_ERROR = 0.05
_HALVINGS = 24


class Moments(NamedTuple):
    """The dual problem. Its parameters are the slopes of the affine function, then its level.

    Attributes:
        features: Shape ``(n, k)``, less ``means``. Centring keeps float32 accurate.
        means: The features' means.
        gap: The goal, less ``means``.
        shares: One over the number of rows, or zero for a row that is absent.
        strength: Positive.
        cap: The bound on each weight.
        mean_weight: What the weights must average, or ``None`` to leave that free.
    """

    features: jax.Array
    means: jax.Array
    gap: jax.Array
    shares: jax.Array
    strength: jax.Array
    cap: jax.Array
    mean_weight: jax.Array | None

    def _level(self, params: jax.Array) -> jax.Array:
        return self.means @ params if self.mean_weight is None else params[-1]

    def _affine(self, params: jax.Array) -> jax.Array:
        return self.features @ params[: len(self.gap)] + self._level(params)

    def weights(self, params: jax.Array) -> jax.Array:
        """The weights that the parameters stand for."""
        t = self._affine(params)
        return jnp.where((self.shares == 0) | (t <= 0), 0, jnp.where(t >= self.cap, self.cap, t))

    def objective(self, params: jax.Array) -> jax.Array:
        """The dual, negated."""
        slopes, b = params[: len(self.gap)], self.weights(params)
        mean = 1 if self.mean_weight is None else self.mean_weight
        linear = slopes @ (self.gap + (1 - mean) * self.means) + mean * self._level(params)
        conjugate = self.shares @ (b * (self._affine(params) - b / 2))
        return conjugate - linear + self.strength * slopes @ slopes / 2

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Inverts the Hessian, to which only the rows strictly inside their bounds add."""
        t = self._affine(params)
        free = jnp.where((t > 0) & (t < self.cap), self.shares, 0)
        sums = free @ self.features
        gram = blocks.gram(self.features, free) + self.strength * jnp.eye(len(sums))
        hessian = jnp.block([[gram, sums[:, None]], [sums, free.sum() + 1 / (8 * len(free))]])
        if self.mean_weight is None:
            tie = jnp.vstack([jnp.eye(len(sums)), self.means])
            hessian = tie.T @ hessian @ tie
        return newton.inverted(hessian)

    def step(self, params: jax.Array, last: jax.Array) -> newton.Step:
        """The Newton step, taken to just past the minimum along it.

        Backtracking would stop short of the rows that are about to leave a bound, again and again.
        """
        found = newton.conjugate(self, params, last)
        t, dt, slopes = self._affine(params), self._affine(found.move), found.move[: len(self.gap)]

        def halve(_: jax.Array, ends: jax.Array) -> jax.Array:
            length = ends.mean()
            moved = jnp.clip(t + length * dt, 0, self.cap) - jnp.clip(t, 0, self.cap)
            rise = self.shares @ (moved * dt) + length * self.strength * slopes @ slopes
            return ends.at[(rise + found.gradient @ found.move > 0).astype(int)].set(length)

        return found._replace(
            move=found.move * jax.lax.fori_loop(0, _HALVINGS, halve, jnp.arange(2.0))[1]
        )

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """The root-mean-square change in the weights, with allowance for their rounding error."""
        moved = jnp.sqrt(self.shares @ (self.weights(params + step) - self.weights(params)) ** 2)
        rounding = 8 * epsilon() * jnp.sqrt(self.shares @ self._affine(params) ** 2)
        return moved / jnp.maximum(jnp.minimum(rounding, _LOOSEST_ERROR) / default_tolerance(), 1)


def match_moments(
    problem: Moments, slack: jax.Array | None, tol: jax.Array, max_steps: int
) -> tuple[jax.Array, jax.Array, Info]:
    """The weights, with implicit gradients, and the slopes. A slack of ``None`` is surely zero."""

    def solve(problem: Moments, start: jax.Array) -> tuple[jax.Array, Info]:
        return newton.minimize(problem, start, tol, max_steps, Moments.step, safeguard=False)

    mean, steps, converged = jnp.ones(()), jnp.int32(0), jnp.array(True)
    if slack is not None:  # The objective is convex in the mean, so its free optimum is clipped.
        start = problem.means / jnp.maximum(problem.means @ problem.means, epsilon())
        params, info = solve(problem, start)
        free = problem.shares @ problem.weights(params)
        mean = jnp.where(jnp.abs(free - 1) < slack, free, 1 + jnp.sign(free - 1) * slack)
        steps, converged = info.num_steps, info.converged | (slack == 0)
    problem = problem._replace(mean_weight=mean)
    params, info = solve(problem, jnp.append(0 * problem.gap, mean))
    info = info._replace(num_steps=info.num_steps + steps)._and(converged)
    # At a tiny strength, rounding leaves the mean a little off. The free weights make it up.
    weights = problem.weights(params)
    free = jnp.where(weights < problem.cap, weights, 0)
    share = divide_or_zero(mean - problem.shares @ weights, problem.shares @ free)
    weights += free * jax.lax.stop_gradient(jnp.clip(share, -_LOOSEST_ERROR, _LOOSEST_ERROR))
    return jnp.where(weights > problem.cap, problem.cap, weights), params[:-1], info
