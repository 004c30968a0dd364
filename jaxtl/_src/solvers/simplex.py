"""Maximum-likelihood mixing proportions, by a primal-dual interior-point method.

The components may be nearly equal, as wide Gaussians are. EM and projected gradient then take many
thousands of steps; this takes a few dozen, each of which factors one small matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.fixed_point import Pair, iterate
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import as_diagonal, whitening
from jaxtl._src.solvers.newton import differentiable_minimum

_BARRIER_DECAY = 0.1
_TO_BOUNDARY = 0.98


def best_mixture(
    log_likelihoods: jax.Array, shares: jax.Array, tol: jax.Array | float, max_steps: int
) -> tuple[jax.Array, Info]:
    """Maximises ``shares @ log(likelihoods @ w)`` over the simplex. Gradients are implicit.

    The residual is the most by which a component's mean likelihood, relative to the mixture's,
    exceeds 1. It bounds the distance to the maximum value.
    """
    top = jax.lax.stop_gradient(log_likelihoods.max(axis=1, keepdims=True))
    likelihoods = jnp.exp(log_likelihoods - top)
    fixed, fixed_shares, tol = jax.lax.stop_gradient((likelihoods, shares, tol))
    size = fixed.shape[1]

    def excess(w: jax.Array) -> jax.Array:
        return fixed / (fixed @ w)[:, None] - 1  # Centred, so that float32 holds the differences.

    def step(point: Pair) -> tuple[Pair, jax.Array]:
        w, slack = point
        gains = fixed_shares @ excess(w)
        hessian = blocks.gram(excess(w), fixed_shares)
        barrier = _BARRIER_DECAY * jnp.maximum(w @ slack, w @ jnp.abs(gains)) / size
        barrier = jnp.maximum(barrier, _BARRIER_DECAY**2 * tol / size)
        # The Hessian is singular along w. A constant cures that, and a move of sum zero ignores it.
        root = whitening(hessian + jnp.diag(slack / w) + w @ jnp.diag(hessian))
        ascent, ones = root @ (gains + barrier / w - size * barrier), root.sum(axis=1)
        move = (ascent - ones * (ones @ ascent) / (ones @ ones)) @ root
        w, slack = _advance(w, move), _advance(slack, (barrier - slack * (w + move)) / w)
        w = w / w.sum()
        return (w, slack), jnp.maximum(jnp.max(fixed_shares @ excess(w)), w @ slack)

    uniform = jnp.full(size, 1 / size, float)
    spread = jnp.maximum(uniform @ jnp.abs(fixed_shares @ excess(uniform)), tol)
    (w, slack), info = iterate(step, (uniform, jnp.full(size, spread)), tol, max_steps)
    w = differentiable_minimum(_Barrier(likelihoods, shares, w * slack), w)
    return nan_unless(~jnp.isnan(info.residual), w), info


def _advance(v: jax.Array, move: jax.Array) -> jax.Array:
    """Takes as much of the move as keeps ``v`` positive."""
    return v + move / jnp.maximum(jnp.max(-move / v) / _TO_BOUNDARY, 1)


class _Barrier(NamedTuple):
    """A smooth problem with the same minimum, whose barrier holds the unused components at zero."""

    likelihoods: jax.Array
    shares: jax.Array
    barrier: jax.Array

    def objective(self, w: jax.Array) -> jax.Array:
        return w.sum() - self.shares @ jnp.log(self.likelihoods @ w) - self.barrier @ jnp.log(w)

    def preconditioner(self, w: jax.Array) -> tuple[Operator, jax.Array]:
        hessian = blocks.gram(self.likelihoods / (self.likelihoods @ w)[:, None], self.shares)
        return newton.inverted(hessian + as_diagonal(self.barrier / w**2))
