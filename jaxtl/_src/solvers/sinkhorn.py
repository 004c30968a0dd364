"""Sinkhorn's iteration for entropic transport, in bounded memory.

Each source row spreads its mass over the target's rows by a softmax of its similarities plus a
potential. The iteration adjusts the potential until each target row receives its own share.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.fixed_point import iterate
from jaxtl._src.solvers.implicit import Operator

NEVER = -1e30  # The potential of a padding row.
_STORED = 2**26  # Up to so many pairs, a round keeps its plan, and only rescales it.
_LONGEST_MOVE = (
    25.0  # How far the potential may move in a round, before the kept plan would underflow.
)
_GENTLE = 100.0  # The size of the similarities in a first round. Each makes them 4 times sharper.
_ROUGH = 0.03  # The error at which such a round ends.
_COARSEST = 0.01  # The most error that rounding in the similarities may excuse.


class Problem(NamedTuple):
    """The similarities are ``source @ target.T``, and the masses sum to 1 on each side."""

    source: jax.Array
    target: jax.Array
    source_masses: jax.Array
    target_masses: jax.Array

    def logits(self, block: jax.Array, potential: jax.Array) -> jax.Array:
        """The logits of where some source rows go."""
        return block @ self.target.T + jnp.where(self.target_masses > 0, potential, NEVER)

    def over_blocks(self, fn: Any) -> jax.Array:
        """Sums ``fn(rows, masses)`` over the source."""
        return blocks.sum_rows(fn, blocks.size(len(self.target)), self.source, self.source_masses)

    def objective(self, potential: jax.Array) -> jax.Array:
        """The semi-dual, with a term that fixes the potential's level."""
        level = self.target_masses @ potential
        spread = self.over_blocks(lambda x, a: a @ jax.nn.logsumexp(self.logits(x, potential), 1))
        return spread - level + level**2 / 2

    def preconditioner(self, potential: jax.Array) -> tuple[Operator, jax.Array]:
        """The Hessian is at most the target's masses."""
        return lambda v: divide_or_zero(v, self.target_masses), self.target_masses

    def receipts(self, potential: jax.Array) -> Operator:
        """What each target row receives, as a function of a move in the potential."""
        if len(self.source) * len(self.target) > _STORED:
            return lambda move: self.over_blocks(
                lambda x, a: a @ jax.nn.softmax(self.logits(x, potential + move))
            )
        logits = self.logits(self.source, potential)
        plan = jnp.exp(logits - logits.max(axis=1, keepdims=True))
        return lambda move: (self.source_masses / (plan @ jnp.exp(move))) @ plan * jnp.exp(move)


class _Round(NamedTuple):
    move: jax.Array
    ahead: jax.Array
    age: jax.Array
    error: jax.Array
    step: jax.Array


def solve(problem: Problem, tol: jax.Array, max_steps: int) -> tuple[jax.Array, Info]:
    """The potential. The residual is the mass that reaches the wrong target rows."""
    fixed, tol = jax.lax.stop_gradient((problem, tol))
    masses = fixed.target_masses
    squares = jnp.vecdot(fixed.target, fixed.target)
    ratio = divide_or_zero(
        fixed.source_masses @ jnp.vecdot(fixed.source, fixed.source), masses @ squares
    )
    size = jnp.sqrt(ratio) * (masses @ squares)
    tol = jnp.maximum(tol, jnp.minimum(epsilon() * size, _COARSEST))

    def run_round(state: tuple[jax.Array, ...]) -> tuple[tuple[jax.Array, ...], jax.Array]:
        potential, sharpness, step, _ = state
        receipts = fixed._replace(source=sharpness * fixed.source).receipts(potential)
        goal = jnp.where(sharpness < 1, _ROUGH, tol)

        def advance(old: _Round) -> tuple[_Round, jax.Array]:
            received = receipts(old.ahead)
            error = jnp.abs(received - masses).sum()
            lack = jnp.where(masses > 0, jnp.log(masses / received), 0).clip(
                -_LONGEST_MOVE, _LONGEST_MOVE
            )
            move = old.ahead + lack
            age = jnp.where(jnp.vdot(masses * lack, move - old.move) < 0, 0, old.age + 1)
            ahead = move + age / (age + 3) * (move - old.move)
            going = (jnp.abs(ahead).max() < _LONGEST_MOVE) & (old.step + 1 < max_steps)
            return _Round(move, ahead, age, error, old.step + 1), jnp.where(going, error, 0)

        zero = jnp.zeros((), float)
        end, _ = iterate(advance, _Round(0 * masses, 0 * masses, zero, zero, step), goal, max_steps)
        sharper = jnp.where(end.error <= goal, jnp.minimum(4 * sharpness, 1), sharpness)
        sharper = jnp.where(end.step < max_steps, sharper, 1)
        # Only what varies with the similarities grows with them, but the rest soon settles.
        potential = (potential + end.move) * (sharper / sharpness)
        error = jnp.where(sharpness < 1, jnp.maximum(end.error, 1), end.error)
        state = potential - masses @ potential, sharper, end.step, error
        return state, jnp.where(end.step < max_steps, error, 0)

    # This potential would be right if the two samples were alike but for their scale.
    sharpness = jnp.minimum(_GENTLE / size, 1)
    start: Any = -sharpness * jnp.sqrt(ratio) * squares / 2, sharpness, jnp.int32(0), 0 * size
    (potential, _, step, error), _ = iterate(run_round, start, tol, max_steps)
    info = Info(converged=error <= tol, num_steps=step, residual=error)
    return newton.differentiable_minimum(problem, potential), info
