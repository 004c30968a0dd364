"""Convex quadratic programs over a box, with bounds on the sum of the unknowns.

The method is accelerated projected gradient with restarts and an adaptive step: one
matrix-vector product an iteration. A kernel matrix has one huge eigenvalue, near the all-ones
direction, that would force tiny steps. So steps are measured in the metric
``curvature * I + stiffness * ones``, in which projection is still a search for one number.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.core.results import Info
from jaxtl._src.core.tracing import divide_or_zero, epsilon, nan_unless, select
from jaxtl._src.solvers.conjugate_gradient import solve_for_gradient
from jaxtl._src.solvers.implicit import differentiable_root

_PROJECTION_STEPS = 100
_LOOSEST_BOUND = 0.05


class BoxQP(NamedTuple):
    """Minimise ``x @ (matrix + ridge * I) @ x / 2 + linear @ x`` over unknowns of order one.

    The constraints are ``lower <= x <= upper`` and ``|sum(x)| <= max_sum``. An unknown with equal
    bounds is absent. ``matrix`` is symmetric and positive semi-definite.
    """

    matrix: jax.Array
    ridge: jax.Array
    linear: jax.Array
    lower: jax.Array
    upper: jax.Array
    max_sum: jax.Array

    def product(self, x: jax.Array) -> jax.Array:
        """The Hessian times ``x``."""
        return x @ self.matrix + self.ridge * x  # On some CPU builds, far faster than matrix @ x.


class _State(NamedTuple):
    x: jax.Array
    product: jax.Array
    ahead: jax.Array  # The point that momentum has carried x to.
    ahead_product: jax.Array
    momentum: jax.Array
    curvature: jax.Array
    multiplier: jax.Array
    residual: jax.Array
    goal: jax.Array
    best: jax.Array  # The least residual so far.
    patience: jax.Array  # The step by which it must fall again.
    step: jax.Array


def solve_box_qp(qp: BoxQP, tol: jax.Array, max_steps: int) -> tuple[jax.Array, Info]:
    """Solves the program. Gradients are implicit, with the active constraints held.

    The residual is the root mean square of the projected gradient; over ``ridge``, it bounds the
    error in ``x``. Iteration stops when that bound is below ``tol`` or the residual is down to
    rounding error. The latter counts as converged if the bound is still useful, or if ``ridge`` is
    zero, when only the objective is well determined.
    """
    fixed, tol = jax.lax.stop_gradient((qp, tol))
    present = (fixed.lower < fixed.upper).astype(float)
    count = jnp.maximum(present.sum(), 1)
    stiffness = 2 * jnp.abs(present @ fixed.matrix @ present) / count**2
    diagonal = jnp.max(present * jnp.diag(fixed.matrix)) + fixed.ridge
    diagonal = jnp.where(diagonal == 0, 1, diagonal)

    def rms(v: jax.Array) -> jax.Array:
        return jnp.sqrt(present @ v**2 / count)

    def iterate(state: _State) -> _State:
        curvature = state.curvature
        x, shift = _project(
            fixed,
            state.ahead - (state.ahead_product + fixed.linear) / curvature,
            state.ahead.sum(),
            curvature / jnp.maximum(stiffness, epsilon() * curvature / count),
            state.multiplier / curvature,
        )
        product = fixed.product(x)
        move = x - state.ahead
        bend = move @ (product - state.ahead_product) - stiffness * move.sum() ** 2
        uphill = curvature * move @ (x - state.x) + stiffness * move.sum() * (x - state.x).sum() < 0
        old = jnp.where(uphill, 1, state.momentum)
        momentum = (1 + jnp.sqrt(1 + 4 * old**2)) / 2
        carry = (old - 1) / momentum
        rounding = 2 * epsilon() * (curvature * (1 + rms(x)) + rms(product) + rms(fixed.linear))
        # That estimate can be low, so a residual that has stopped falling gets more room.
        rounding *= jnp.where(state.step > state.patience, 8.0, 1.0)
        residual = curvature * rms(move)
        accepted = _State(
            x=x,
            product=product,
            ahead=x + carry * (x - state.x),
            ahead_product=product + carry * (product - state.product),
            momentum=momentum,
            curvature=jnp.maximum(0.95 * curvature, diagonal),
            multiplier=shift * curvature,
            residual=residual,
            goal=jnp.maximum(tol * fixed.ridge, rounding),
            best=jnp.minimum(state.best, residual),
            patience=jnp.where(residual < state.best, 2 * state.step + 100, state.patience),
            step=state.step + 1,
        )
        rejected = state._replace(curvature=2 * curvature, step=state.step + 1)
        too_long = bend > curvature * move @ move
        return select(too_long, rejected, accepted)

    zeros, zero = jnp.zeros_like(fixed.linear), jnp.zeros((), float)
    start = _State(
        x=zeros,
        product=zeros,
        ahead=zeros,
        ahead_product=zeros,
        momentum=zero + 1,
        curvature=diagonal,
        multiplier=zero,
        residual=zero + jnp.inf,
        goal=zero,
        best=zero + jnp.inf,
        patience=jnp.int32(max_steps),
        step=jnp.int32(0),
    )
    end = jax.lax.while_loop(
        lambda state: (state.residual > state.goal) & (state.step < max_steps), iterate, start
    )
    useful = (fixed.ridge == 0) | (end.residual <= jnp.maximum(tol, _LOOSEST_BOUND) * fixed.ridge)
    valid = ~jnp.isnan(end.goal + end.residual + fixed.max_sum + fixed.upper.sum())
    info = Info(
        converged=valid & useful & (end.residual <= end.goal),
        num_steps=end.step,
        residual=nan_unless(valid, end.residual),
    )
    return nan_unless(valid, _with_gradient(qp, end.x, end.multiplier)), info


def _project(
    qp: BoxQP, point: jax.Array, old_sum: jax.Array, give: jax.Array, guess: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Finds ``x = clip(point - shift)`` whose sum is ``old_sum + give * shift``, within its bounds.

    The gap between the two sides is monotone and piecewise linear in the shift, so Newton's method
    ends in a step or two from the last answer; bisection guards it.
    """
    Search = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]

    def refine(search: Search) -> Search:
        shift, low, high, _, step = search
        x = jnp.clip(point - shift, qp.lower, qp.upper)
        wanted = old_sum + give * shift
        gap = x.sum() - jnp.clip(wanted, -qp.max_sum, qp.max_sum)
        free = jnp.sum((x > qp.lower) & (x < qp.upper), dtype=float)
        slope = free + jnp.where(jnp.abs(wanted) < qp.max_sum, give, 0)
        low, high = jnp.where(gap > 0, shift, low), jnp.where(gap > 0, high, shift)
        newton = jnp.where(gap == 0, shift, shift + gap / slope)
        done = ~(jnp.abs(gap) > epsilon() * (jnp.abs(x).sum() + slope * jnp.abs(shift)))
        inside = (newton > low) & (newton < high)
        shift = jnp.where(inside, newton, jnp.where(done, shift, (low + high) / 2))
        return shift, low, high, done | (shift == low) | (shift == high), step + 1

    low, high = jnp.min(point - qp.upper), jnp.max(point - qp.lower)
    shift, *_ = jax.lax.while_loop(
        lambda search: ~search[3] & (search[4] < _PROJECTION_STEPS),
        refine,
        (jnp.clip(guess, low, high), low, high, jnp.array(False), jnp.int32(0)),
    )
    return jnp.clip(point - shift, qp.lower, qp.upper), shift


def _with_gradient(qp: BoxQP, x: jax.Array, multiplier: jax.Array) -> jax.Array:
    """Returns ``x``, differentiable as the minimiser on the face of the constraints it lies on."""
    at_lower, at_upper = x <= qp.lower, x >= qp.upper
    free = (~at_lower & ~at_upper).astype(float)
    on_sum = jnp.abs(x.sum()) >= qp.max_sum - 8 * epsilon() * (len(x) + jnp.abs(x).sum())
    share = jnp.where(on_sum, divide_or_zero(free, free.sum()), 0)

    def along_face(v: jax.Array) -> jax.Array:
        return free * v - share * (free @ v)

    corner = jnp.where(at_lower, qp.lower, jnp.where(at_upper, qp.upper, 0))
    corner += share * (jnp.sign(multiplier) * qp.max_sum - corner.sum())
    base = x + (corner - jax.lax.stop_gradient(corner))

    def stationarity(move: jax.Array) -> jax.Array:
        inside = along_face(move)
        return along_face(qp.product(base + inside) + qp.linear) + (move - inside)

    move = differentiable_root(
        stationarity,
        jnp.zeros_like(x),
        lambda hessian, b: solve_for_gradient(hessian, b, lambda v: v),
    )
    return base + along_face(move)
