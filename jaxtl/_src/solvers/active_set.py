"""A :class:`BoxQP` whose matrix is nearly of low rank, by a primal-dual active-set method.

Each step guesses which unknowns lie on their bounds, and solves for the others as if the matrix
were a Nyström approximation plus a multiple of the identity. One product with the true matrix then
corrects the gradient. About ten steps do the work of hundreds of projected-gradient ones, but they
need a ridge and may cycle, so projected gradient is the fallback.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.running.branches import rarely
from jaxtl._src.solvers.box_qp import LOOSEST_BOUND, BoxQP, solve_box_qp, with_gradient
from jaxtl._src.solvers.fixed_point import iterate
from jaxtl._src.solvers.linear import jittered_whitening, whitening

_FEW_UNKNOWNS = 512  # Up to here, factoring the features costs as much as it saves.
_MAX_STEPS = 40
_ROWS_A_FEATURE = 24
_RANKS = 80, 384


class _State(NamedTuple):
    x: jax.Array
    gradient: jax.Array
    multiplier: jax.Array  # Of the bound on the sum.
    curvature: jax.Array  # Along the last step, beyond what the features account for.
    residual: jax.Array


def minimize(qp: BoxQP, tol: jax.Array, max_steps: int) -> tuple[jax.Array, Info]:
    """The solution, with implicit gradients."""
    by_projection = functools.partial(solve_box_qp, qp, tol, max_steps)
    if len(qp.linear) <= _FEW_UNKNOWNS:
        x, multiplier, info = by_projection()
    else:
        quick = _by_active_set(qp, tol, max_steps)
        x, multiplier, info = rarely(~quick[2].converged, by_projection, quick)
    return nan_unless(~jnp.isnan(info.residual), with_gradient(qp, x, multiplier)), info


def _by_active_set(qp: BoxQP, tol: jax.Array, max_steps: int) -> tuple[jax.Array, jax.Array, Info]:
    qp, tol = jax.lax.stop_gradient((qp, tol))
    present = qp.lower < qp.upper
    size = present.sum(dtype=float)
    rank = min(max(len(present) // _ROWS_A_FEATURE, _RANKS[0]), _RANKS[1])
    chosen, real = rows.sample_indices(len(present), present, rank)
    columns = jnp.where(real[:, None] & present, qp.matrix[chosen], 0)
    features = columns.T @ whitening(jnp.where(real, columns[:, chosen], 0)).T

    def rms(v: jax.Array) -> jax.Array:
        return jnp.sqrt(present.astype(float) @ v**2 / size)

    def advance(old: _State) -> tuple[_State, jax.Array]:
        pull = old.gradient + old.multiplier
        aim = old.x - pull / old.curvature
        # An unknown is bound only once it has reached its bound: the gradient may still be huge.
        low, high = (old.x <= qp.lower) & (aim <= qp.lower), (old.x >= qp.upper) & (aim >= qp.upper)
        free = present & ~low & ~high
        gram = features.T @ jnp.where(free[:, None], features, 0)
        root = jittered_whitening(gram + old.curvature * jnp.eye(len(gram)), 0.0)
        bound = jnp.where(low, qp.lower, qp.upper)
        forced = jnp.where(free, 0, bound - old.x)
        # By the Woodbury identity: the step, and how it answers a change in the multiplier.
        sides = jnp.where(free, jnp.stack([pull, jnp.ones_like(pull)]), 0)
        inner = (sides - jnp.stack([old.curvature * forced, 0 * forced])) @ features @ root.T @ root
        descent, answer = jnp.where(free, sides - inner @ features.T, 0) / old.curvature
        total = jnp.sum(old.x + forced - descent)
        allowed = jnp.clip(total + old.multiplier * answer.sum(), -qp.max_sum, qp.max_sum)
        change = divide_or_zero(total - allowed, answer.sum())
        x = jnp.where(free, old.x - descent - change * answer, bound)

        image, move, multiplier = qp.product(x), x - old.x, old.multiplier + change
        gradient, seen = image + qp.linear, move @ features
        rest = divide_or_zero(move @ (gradient - old.gradient) - seen @ seen, move @ move)
        curvature = jnp.clip(rest, qp.ridge, 4 * old.curvature)
        # It vanishes only where x is within its bounds and optimal.
        stay = curvature * (
            x - jnp.clip(x - (gradient + multiplier) / curvature, qp.lower, qp.upper)
        )
        residual = rms(stay) + jnp.abs(x.sum() - allowed) * qp.ridge / size
        rounding = (
            4 * epsilon() * (rms(image) + rms(qp.linear) + jnp.sqrt(jnp.trace(gram)) * rms(x))
        )
        goal = jnp.maximum(tol * qp.ridge, jnp.minimum(rounding, LOOSEST_BOUND * qp.ridge))
        return _State(x, gradient, multiplier, curvature, residual), residual - goal

    zeros, zero = jnp.zeros_like(qp.linear), jnp.zeros((), float)

    start = _State(zeros, qp.linear, zero, qp.ridge + zero, zero)
    end, info = iterate(advance, start, 0.0, min(max_steps, _MAX_STEPS))
    ok = info.converged & (qp.ridge > 0)
    x = end.x.clip(qp.lower, qp.upper)
    return x, end.multiplier, info._replace(converged=ok, residual=end.residual)
