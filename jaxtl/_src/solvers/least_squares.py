"""Weighted ridge regression that stays accurate in float32.

The normal equations are fast, and share one Gram matrix among all penalties, but they square the
design's condition number. So they are tried first, and their error is estimated. Where it is too
large, a QR factorisation of the rows takes over, which also tells a singular design from one
that is merely ill-conditioned.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxtl._src.base import blocks, rows, shards
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import all_finite, nan_unless
from jaxtl._src.running.branches import rarely, select
from jaxtl._src.running.versions import uses_lapack
from jaxtl._src.solvers.implicit import Operator, differentiable_root
from jaxtl._src.solvers.linear import eigh, invert_factor, scaled_cholesky

_LARGEST_ERROR = 0.02
_LARGEST_GRADIENT_ERROR = 1e-3
_RANK_CUTOFF = 16  # Rounding units, relative to the largest singular value.
_QR_BLOCK_ROWS = 1024


class Moments(NamedTuple):
    """Weighted means of the columns, and their scatter matrix about those means."""

    mean: jax.Array
    scatter: jax.Array


class _Solution(NamedTuple):
    coef: jax.Array
    lower: jax.Array  # With scale, a Cholesky factor of the Hessian, for gradients.
    scale: jax.Array
    error: jax.Array


def center(gram: jax.Array) -> Moments:
    """Centres the Gram matrix of a design whose last column is all ones."""
    total = gram[-1, -1]
    mean = gram[-1, :-1] / jnp.where(total == 0, 1, total)
    return Moments(mean, gram[:-1, :-1] - jnp.outer(gram[-1, :-1], mean))


def least_squares(
    x: jax.Array,
    y: jax.Array,
    weights: jax.Array,
    penalty: jax.Array,
    units: jax.Array,
    fit_intercept: bool,
    coupling: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, Info]:
    """Minimises ``sum_i weights_i |y_i - x_i @ w - b|² + sum_j penalty_j |w_j|²``.

    Args:
        x: Shape ``(n, d)``.
        y: Shape ``(n, k)``.
        weights: Shape ``(n,)``.
        penalty: Shape ``(d,)``.
        units: Shape ``(d,)``. Among equally good fits, ``w / units`` has the least norm.
        fit_intercept: Whether ``b`` is free or zero.
        coupling: A positive semi-definite ``(d, d)`` matrix, which adds ``w.T @ coupling @ w``.

    Returns:
        ``w``, ``b``, and an ``Info`` whose residual estimates the relative error of ``w``.
    """
    d = x.shape[1]
    data = jnp.concatenate([x, y], axis=1)
    gram = blocks.gram(rows.with_ones(data), weights)
    mean, scatter = center(gram) if fit_intercept else (jnp.zeros(len(gram) - 1), gram[:-1, :-1])
    xx, xy, squares = scatter[:d, :d], scatter[:d, d:], jnp.diag(gram)[:d]
    if coupling is not None:
        xx, squares = xx + coupling, squares + jnp.diag(coupling)

    first = _by_cholesky(*jax.lax.stop_gradient((xx, xy, squares, penalty)))
    fixed = jax.lax.stop_gradient((data, weights, coupling, penalty, units))
    valid = all_finite(gram, squares + penalty)
    retry = valid & ~(first.error <= epsilon() ** 0.5 / 2)
    solution = rarely(retry, lambda: _by_qr(*fixed, fit_intercept), first)

    problem = data - mean, weights, penalty, coupling
    coef = differentiable_root(_stationarity, problem, solution.coef, _inverse_hessian, solution)
    coef, error = nan_unless(valid, (coef, solution.error))
    converged = error <= _LARGEST_ERROR
    info = Info(converged=converged, num_steps=1 + retry.astype(jnp.int32), residual=error)
    return coef, mean[d:] - mean[:d] @ coef, info


def _stationarity(w: jax.Array, problem: Any) -> jax.Array:
    """From the rows: the Gram matrix's derivative would square the condition number."""
    data, weights, penalty, coupling = problem
    x, y = jnp.split(data, [len(w)], axis=1)
    pull = x.T @ (weights[:, None] * (x @ w - y))
    return pull + penalty[:, None] * w + (0 if coupling is None else coupling @ w)


def _inverse_hessian(_: Operator, b: jax.Array, solution: _Solution) -> jax.Array:
    trusted = (solution.error <= _LARGEST_GRADIENT_ERROR) | ~b.any()
    root = invert_factor(solution.lower, solution.scale)
    return nan_unless(trusted, root.T @ (root @ b))


def _probe(d: int) -> jax.Array:
    """A fixed vector that no design is likely to be orthogonal to."""
    return jnp.asarray(np.sin(np.arange(1, d + 1) ** 2.0) * 2**0.5, float)


@uses_lapack
def _by_cholesky(xx: jax.Array, xy: jax.Array, squares: jax.Array, penalty: jax.Array) -> _Solution:
    # Scaling by the uncentred squares lets the error estimate see what centring cancelled.
    lower, scale = scaled_cholesky(xx + jnp.diag(penalty), squares + penalty, jitter=0.0)
    solved = cho_solve((lower, True), jnp.column_stack([xy / scale[:, None], _probe(len(xx))]))
    inverse_norm = jnp.maximum(jnp.linalg.norm(solved[:, -1]), jnp.min(jnp.diag(lower)) ** -2)
    coef = solved[:, :-1] / scale[:, None]
    return _Solution(coef, lower, scale, epsilon() * inverse_norm)


def _by_qr(
    data: jax.Array,
    weights: jax.Array,
    coupling: jax.Array | None,
    penalty: jax.Array,
    units: jax.Array,
    fit_intercept: bool,
) -> _Solution:
    d = len(penalty)
    triangle = _compress_rows(data, weights, fit_intercept)
    if coupling is not None:
        triangle = _absorb_coupling(triangle, coupling)
    norms = jnp.linalg.norm(triangle[:d, :d], axis=0)
    norms = jnp.where(norms == 0, 1, norms)
    left, values, right = uses_lapack(jnp.linalg.svd)(triangle[:d, :d] / norms)
    resolved = (values > _RANK_CUTOFF * epsilon() * values[0])[:, None]
    targets = jnp.where(resolved, left.T @ triangle[:d, d:], 0)

    null, least_norm = _null_space(right, resolved[:, 0], jnp.log(norms * units))
    design = jnp.where(resolved, values[:, None] * right, 0)
    found = _solve_compressed(design, targets, null, least_norm, norms, penalty / norms**2)
    # Values that fade into rounding error, with no gap, are real directions that it has hidden.
    relative, unsettled = values / values[0], null**2 @ (penalty / norms**2) < 50 * values**2
    faint = (relative < epsilon() ** 0.5) & resolved[:, 0]
    hidden = faint.any() & jnp.any((relative > epsilon() / 2) & ~resolved[:, 0] & unsettled)
    return found._replace(error=jnp.where(hidden, 1, found.error))


@uses_lapack
def _absorb_coupling(triangle: jax.Array, coupling: jax.Array) -> jax.Array:
    """Adds rows whose Gram matrix is the coupling, less the directions that are rounding error."""
    scale = jnp.sqrt(jnp.abs(jnp.diag(coupling)))
    values, vectors = jnp.linalg.eigh(divide_or_zero(coupling, jnp.outer(scale, scale)))
    root = vectors * jnp.sqrt(jnp.where(values > 4 * epsilon() * values[-1], values, 0))
    added = jnp.pad(root.T * scale, ((0, 0), (0, len(triangle) - len(scale))))
    return jnp.linalg.qr(jnp.concatenate([triangle, added]), mode="r")


def _null_space(
    directions: jax.Array, resolved: jax.Array, log_units: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A basis for the last, unresolved, directions, and for each an equation for the least norm.

    Both have zero rows in place of the resolved directions.
    """
    log_units -= jnp.median(log_units)
    # Rotate the basis so that each direction involves features of like units, and like penalty.
    null = jnp.where(resolved[:, None], 0, directions)
    mixing = (null * log_units) @ null.T - jnp.diag(jnp.where(resolved, 1e3, 0.0))
    null = jnp.where(resolved[:, None], 0, eigh(mixing)[1].T @ null)
    # The clip stops mixed units from magnifying the rounding error in a direction.
    equations = null * jnp.exp(-2 * jnp.clip(log_units, -2.3, 2.3))
    return null, divide_or_zero(equations, jnp.linalg.norm(equations, axis=1, keepdims=True))


@uses_lapack
def _solve_compressed(
    design: jax.Array,
    targets: jax.Array,
    null: jax.Array,
    least_norm: jax.Array,
    norms: jax.Array,
    penalty: jax.Array,
) -> _Solution:
    """Solves for one penalty, given a square design whose columns were divided by ``norms``."""
    d = len(penalty)
    # An equation is firm if the penalty is too weak to settle its direction, and faint otherwise.
    firmness = jnp.where(null**2 @ penalty < epsilon(), 1, 0.1 * epsilon() ** 0.5)
    scale = jnp.sqrt(1 + penalty)
    data_rows = jnp.column_stack([(design + firmness[:, None] * least_norm) / scale, targets])
    penalty_rows = jnp.eye(d, data_rows.shape[1]) * (jnp.sqrt(penalty) / scale)[:, None]
    # Householder QR is most accurate with the heaviest row of each column on the diagonal.
    stacked = select((penalty > 1)[:, None], (penalty_rows, data_rows), (data_rows, penalty_rows))
    upper = jnp.linalg.qr(jnp.concatenate(stacked), mode="r")[:d]
    solved = solve_triangular(upper[:, :d], jnp.column_stack([upper[:, d:], _probe(d)]))
    scale *= norms
    error = epsilon() * jnp.linalg.norm(solved[:, -1])
    return _Solution(solved[:, :-1] / scale[:, None], upper[:, :d].T, scale, error)


def _compress_rows(data: jax.Array, weights: jax.Array, fit_intercept: bool) -> jax.Array:
    """The triangle ``R`` with ``R.T @ R`` equal to the weighted scatter, by blockwise QR."""
    width = data.shape[1] + fit_intercept
    size = blocks.size(width, max(_QR_BLOCK_ROWS, 4 * width))
    if fit_intercept:  # Starting from a row makes a column exactly zero if it is constant.
        data -= shards.first(data, weights == weights.max())
        data -= blocks.sum_rows(lambda x, w: w @ x, size, data, weights) / weights.sum()
        # The mean's rounding would give collinear columns a direction, so it is projected out too.
        data = jnp.pad(data, ((0, 0), (1, 0)), constant_values=1)

    @uses_lapack
    def compress(x: jax.Array) -> jax.Array:
        def absorb(triangle: jax.Array, block: jax.Array) -> tuple[jax.Array, None]:
            return jnp.linalg.qr(jnp.concatenate([triangle, block]), mode="r"), None

        start = jnp.zeros((width, width))
        return blocks.sized(
            lambda count: jax.lax.scan(absorb, start, blocks.split(x, count))[0], size, len(x)
        )

    weighted = jnp.sqrt(weights)[:, None] * data
    if shards.count(len(data)) == 1:
        triangle = compress(weighted)
    else:
        parts = shards.each(compress, weighted)
        triangle = uses_lapack(lambda v: jnp.linalg.qr(v, mode="r"))(parts.reshape(-1, width))
    return triangle[1:, 1:] if fit_intercept else triangle
