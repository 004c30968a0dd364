"""Convex quadratic programs over a box, with bounds on the sum of the unknowns.

The method is accelerated proximal gradient, whose ``prox`` is a projection, with one
matrix-vector product an iteration. A kernel matrix has one huge eigenvalue, near the all-ones
direction, that would force tiny steps. So steps are measured in the metric
``curvature * I + stiffness * ones``, in which projection is still a search for one number.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base.floats import divide_or_zero, epsilon, one_if_zero
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.solvers import proximal
from jaxtl._src.solvers.conjugate_gradient import solve_for_gradient
from jaxtl._src.solvers.fixed_point import Pair
from jaxtl._src.solvers.implicit import differentiable_root
from jaxtl._src.solvers.linear import diagonal_of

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
        return self.matrix @ x + self.ridge * x


class _Notes(NamedTuple):
    multiplier: jax.Array  # Of the bound on the sum.
    residual: jax.Array
    goal: jax.Array
    best: jax.Array  # The least residual so far.
    patience: jax.Array  # The step by which it must fall again.


class _Descent(NamedTuple):
    """The program as a :class:`proximal.Composite`. The linear term is part of the ``prox``."""

    qp: BoxQP
    present: jax.Array
    size: jax.Array
    stiffness: jax.Array
    tol: jax.Array

    def image(self, x: jax.Array) -> jax.Array:
        return self.qp.product(x)

    def slope(self, image: jax.Array) -> jax.Array:
        return image

    def inner(self, a: jax.Array, b: jax.Array, curvature: jax.Array) -> jax.Array:
        return curvature * a @ b + self.stiffness * jnp.sum(a) * jnp.sum(b)

    def prox(self, state: proximal.State, slope: jax.Array) -> tuple[jax.Array, _Notes]:
        curvature = state.curvature
        x, shift = _project(
            self.qp,
            state.ahead - (slope + self.qp.linear) / curvature,
            jnp.sum(state.ahead),
            curvature / jnp.maximum(self.stiffness, epsilon() * curvature / self.size),
            state.notes.multiplier / curvature,
        )
        return x, state.notes._replace(multiplier=shift * curvature)

    def review(self, state: proximal.State, move: jax.Array) -> tuple[jax.Array, _Notes]:
        def rms(v: jax.Array) -> jax.Array:
            return jnp.sqrt(self.present @ v**2 / self.size)

        notes, residual = state.notes, state.curvature * rms(move)
        terms = state.curvature * (1 + rms(state.x)) + rms(state.image) + rms(self.qp.linear)
        # That estimate can be low, so a residual that has stopped falling gets more room.
        rounding = 2 * epsilon() * terms * jnp.where(state.step > notes.patience, 8.0, 1.0)
        goal = jnp.maximum(self.tol * self.qp.ridge, rounding)
        patience = jnp.where(residual < notes.best, 2 * state.step + 100, notes.patience)
        best = jnp.minimum(notes.best, residual)
        return residual - goal, _Notes(notes.multiplier, residual, goal, best, patience)


def solve_box_qp(qp: BoxQP, tol: jax.Array, max_steps: int) -> tuple[jax.Array, Info]:
    """Finds the solution, with implicit gradients.

    The residual is the root mean square of the projected gradient; over ``ridge``, it bounds the
    error in ``x``. Iteration stops when that bound is below ``tol`` or the residual is down to
    rounding error. The latter counts as converged if the bound is still useful, or if ``ridge`` is
    zero, when only the objective is well determined.
    """
    fixed, tol = jax.lax.stop_gradient((qp, tol))
    present = (fixed.lower < fixed.upper).astype(float)
    count = jnp.maximum(jnp.sum(present), 1)
    stiffness = 2 * jnp.abs(present @ fixed.matrix @ present) / count**2
    diagonal = jnp.max(present * diagonal_of(fixed.matrix)) + fixed.ridge
    diagonal = one_if_zero(diagonal)

    zero, never = jnp.zeros((), float), jnp.array(jnp.inf, float)
    state, _ = proximal.accelerate(
        _Descent(fixed, present, count, stiffness, tol),
        jnp.zeros_like(fixed.linear),
        _Notes(zero, never, zero, never, jnp.int32(max_steps)),
        diagonal,
        least_curvature=diagonal,
        tol=0.0,
        max_steps=max_steps,
    )
    end = state.notes
    useful = (fixed.ridge == 0) | (end.residual <= jnp.maximum(tol, _LOOSEST_BOUND) * fixed.ridge)
    valid = ~jnp.isnan(end.goal + end.residual + fixed.max_sum + jnp.sum(fixed.upper))
    info = Info(
        converged=valid & useful & (end.residual <= end.goal),
        num_steps=state.step,
        residual=nan_unless(valid, end.residual),
    )
    return nan_unless(valid, _with_gradient(qp, state.x, end.multiplier)), info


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
        gap = jnp.sum(x) - jnp.clip(wanted, -qp.max_sum, qp.max_sum)
        free = jnp.sum(((x > qp.lower) & (x < qp.upper)).astype(float))
        slope = free + jnp.where(jnp.abs(wanted) < qp.max_sum, give, 0)
        low, high = jnp.where(gap > 0, shift, low), jnp.where(gap > 0, high, shift)
        newton = jnp.where(gap == 0, shift, shift + gap / slope)
        done = ~(jnp.abs(gap) > epsilon() * (jnp.sum(jnp.abs(x)) + slope * jnp.abs(shift)))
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
    on_sum = jnp.abs(jnp.sum(x)) >= qp.max_sum - 8 * epsilon() * (len(x) + jnp.sum(jnp.abs(x)))
    share = jnp.where(on_sum, divide_or_zero(free, jnp.sum(free)), 0)

    corner = jnp.where(at_lower, qp.lower, jnp.where(at_upper, qp.upper, 0))
    corner += share * (jnp.sign(multiplier) * qp.max_sum - jnp.sum(corner))
    base = x + (corner - jax.lax.stop_gradient(corner))

    move = differentiable_root(
        _stationarity,
        (qp, base, (free, share)),
        jnp.zeros_like(x),
        lambda hessian, b, _: solve_for_gradient(hessian, b, lambda v: v),
    )
    return base + _along_face(move, free, share)


def _along_face(v: jax.Array, free: jax.Array, share: jax.Array) -> jax.Array:
    return free * v - share * (free @ v)


def _stationarity(move: jax.Array, data: tuple[BoxQP, jax.Array, Pair]) -> jax.Array:
    qp, base, face = data
    inside = _along_face(move, *face)
    return _along_face(qp.product(base + inside) + qp.linear, *face) + (move - inside)
