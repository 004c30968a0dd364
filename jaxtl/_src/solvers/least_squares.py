"""Weighted ridge regression that stays accurate in float32.

One pass over the rows gives the normal equations, which every ridge shares. They square the
design's condition number, so their error is estimated. Where it is too large, the same pass is made
again in the eigenvectors of the first. Those columns are nearly orthogonal, so no digits are lost,
and a singular design can be told from one that is merely ill-conditioned.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxtl._src.base import blocks, shards
from jaxtl._src.base.floats import divide_or_zero, epsilon, one_if_zero, unit_of
from jaxtl._src.base.results import Info
from jaxtl._src.base.rows import evenly_spaced, masked
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.running.branches import rarely
from jaxtl._src.running.versions import uses_lapack
from jaxtl._src.solvers.implicit import Operator, differentiable_root
from jaxtl._src.solvers.linear import (
    as_diagonal,
    diagonal_of,
    eigh,
    jittered_whitening,
    rounding_jitter,
    scaled_cholesky,
    whitening,
)

_LARGEST_ERROR = 0.02
_LARGEST_GRADIENT_ERROR = 1e-3
_RANK_CUTOFF = 16  # Rounding units, relative to the largest singular value.
_LARGEST_PENALTY = 1e30  # For a unit ridge; it keeps a feature in tiny units from overflowing.
_LIKE_UNITS = 10  # Times the usual one. Beyond, units would magnify a null direction's rounding.
_SAMPLE_ROWS = 64


class Coupling(Protocol):
    """A convex quadratic penalty on a model's outputs at the rows."""

    def value(self, outputs: jax.Array) -> jax.Array:
        """The penalty of outputs of shape ``(n, k)``."""

    def matrix(self, z: jax.Array) -> jax.Array:
        """Its quadratic form in the coefficients of some dense columns."""

    def curvature(self) -> jax.Array:
        """About what it adds to the loss's curvature at each row, shape ``(1, n)``."""


class Line(NamedTuple):
    """The function ``(x - shift) / scale @ coef + level``."""

    coef: jax.Array
    level: jax.Array
    shift: jax.Array
    scale: jax.Array


class Moments(NamedTuple):
    """Weighted means of the columns, and their scatter matrix about those means."""

    mean: jax.Array
    scatter: jax.Array


def center(gram: jax.Array) -> Moments:
    """Centres the Gram matrix of a design whose last column is constant."""
    sums = gram[-1, :-1]
    mean = divide_or_zero(sums, gram[-1, -1])
    return Moments(mean, gram[:-1, :-1] - sums[:, None] * mean)


def penalty_for(ridge: jax.Array, scale: jax.Array) -> jax.Array:
    """The ridge on each column, once it is divided by its scale."""
    return ridge * jnp.minimum(scale**-2, _LARGEST_PENALTY)


class _Problem(NamedTuple):
    """The columns are ``(x - shift) / scale``, and ``ones`` is 1 for an intercept or else 0."""

    x: jax.Array
    y: jax.Array
    weights: jax.Array
    shift: jax.Array
    scale: jax.Array
    ones: float
    coupling: Coupling | None

    def moments(self, basis: jax.Array | None = None) -> tuple[Moments, jax.Array]:
        """The moments of ``y`` and of the columns in a basis, and the uncentred squares."""

        def turned(x: jax.Array) -> jax.Array:
            z = (x - self.shift) / self.scale
            return z if basis is None else z @ basis

        def columns(x: jax.Array, y: jax.Array) -> jax.Array:
            return jnp.concatenate([turned(x), y, jnp.full((len(x), 1), self.ones, float)], axis=1)

        gram, d = blocks.gram(self.x, self.weights, columns, self.y), len(self.scale)
        if self.coupling is not None:
            gram = gram.at[:d, :d].add(self.coupling.matrix(turned(self.x)))
        return center(gram), diagonal_of(gram)[:d]


class _Solution(NamedTuple):
    coef: jax.Array
    root: jax.Array  # The Hessian's whitening, for gradients.
    error: jax.Array


def least_squares(
    x: jax.Array,
    y: jax.Array,
    weights: jax.Array,
    ridge: jax.Array,
    fit_intercept: bool,
    coupling: Coupling | None = None,
) -> tuple[Line, Info]:
    """Minimises ``sum_i weights_i |y_i - x_i @ w - b|² + ridge * |w|²``, plus any coupling.

    ``y`` has shape ``(n, k)``, and squares that fit a float. The ``Info``'s residual estimates the
    relative error of ``w``.
    """
    d, ones = x.shape[1], float(fit_intercept)
    rows, values, shares = jax.lax.stop_gradient((x, y, weights))
    # Starting from a row makes a column exactly zero if it is constant.
    shift, level = (ones * shards.first(v, shares) for v in (rows, values))
    few = evenly_spaced(len(x), _SAMPLE_ROWS)
    scale = unit_of(masked(shards.take(rows, few) - shift, shards.take(shares, few)), 0)
    fixed = _Problem(
        rows, values - level, shares, shift, scale, ones, jax.lax.stop_gradient(coupling)
    )
    (mean, scatter), squares = fixed.moments()
    penalty = penalty_for(ridge, scale)
    given = jax.lax.stop_gradient(penalty)

    root = jittered_whitening(scatter[:d, :d] + as_diagonal(given), 0.0)
    # Against the uncentred squares, the estimate sees what centring cancelled too.
    scaled = root * jnp.sqrt(squares + given)
    error = epsilon() * jnp.maximum(
        jnp.linalg.norm(scaled @ _probe(d) @ scaled), jnp.max(scaled**2)
    )
    first = _Solution(root.T @ (root @ scatter[:d, d:]), root, error)
    valid = jnp.isfinite(squares + given).all()
    retry = valid & ~(error <= epsilon() ** 0.5 / 2)
    fixed = fixed._replace(shift=shift + scale * mean[:d])
    found = rarely(retry, lambda: _in_eigenvectors(fixed, scatter[:d, :d], given), first)

    # A mean that is rounded as it joins the shift leaves the intercept a little to make up.
    level += mean[d:] + ((fixed.shift - shift) / scale - mean[:d]) @ found.coef
    problem = fixed._replace(x=x, y=y, weights=weights, coupling=coupling), penalty
    params = jnp.vstack([found.coef, level])
    params = differentiable_root(
        _stationarity, problem, params, _inverse_hessian, (found, shares, ones)
    )
    params, error = nan_unless(valid, (params, found.error))
    info = Info(
        converged=error <= _LARGEST_ERROR, num_steps=1 + retry.astype(jnp.int32), residual=error
    )
    return Line(params[:d], params[d], fixed.shift, scale), info


def _stationarity(params: jax.Array, data: tuple[_Problem, jax.Array]) -> jax.Array:
    """Half the gradient, from the rows: a Gram matrix's would square the condition number."""
    (x, y, weights, shift, scale, ones, coupling), penalty = data

    def objective(params: jax.Array) -> jax.Array:
        outputs = (x - shift) / scale @ params[:-1]
        loss = jnp.sum(
            weights @ (outputs + ones * params[-1] - y) ** 2 + penalty @ params[:-1] ** 2
        )
        return (loss if coupling is None else loss + coupling.value(outputs)) / 2

    return jax.grad(objective)(params)


def _inverse_hessian(
    _: Operator, b: jax.Array, at: tuple[_Solution, jax.Array, float]
) -> jax.Array:
    (_, root, error), weights, ones = at  # type: ignore[assignment]
    trusted = (error <= _LARGEST_GRADIENT_ERROR) | ~b.any()
    return nan_unless(trusted, jnp.vstack([root.T @ (root @ b[:-1]), ones * b[-1] / weights.sum()]))


def _probe(d: int) -> jax.Array:
    """A fixed vector that no design is likely to be orthogonal to."""
    return jnp.asarray(np.sin(np.arange(1, d + 1) ** 2.0) * 2**0.5, float)


def _in_eigenvectors(problem: _Problem, scatter: jax.Array, penalty: jax.Array) -> _Solution:
    """Makes the second pass. Only its last step takes the penalty, so a sweep shares the rest."""
    norms = one_if_zero(jnp.sqrt(jnp.abs(diagonal_of(scatter))))
    vectors = eigh(scatter / (norms * norms[:, None]))[1]
    values, directions, targets = _singular_pairs(
        problem.moments(vectors / norms[:, None])[0].scatter, vectors
    )
    relative = values / one_if_zero(values[0])
    resolved = relative > _RANK_CUTOFF * epsilon()
    null, penalty = masked(directions, ~resolved), penalty / norms**2

    # Along the null directions, these equations give the least norm in the data's units.
    logs = jnp.log(norms * problem.scale)
    units = jnp.exp(logs - logs.mean())
    like = units.clip(1 / _LIKE_UNITS, _LIKE_UNITS)
    root = whitening(null / like**2 @ null.T)
    # They agree with any ridge, unless the units were clipped. Then they must give way to it.
    firmness = jnp.where(penalty.any() & jnp.any(like != units), 0.1 * epsilon() ** 0.5, 1)
    design = (
        masked(values[:, None] * directions, resolved) + firmness * root.T @ root @ null / like**2
    )
    coef, root, error = _with_penalty(design, masked(targets, resolved), penalty)

    # Values that fade into rounding error, with no gap, are real directions that it has hidden.
    faint, unsettled = resolved & (relative < epsilon() ** 0.5), null**2 @ penalty < 50 * values**2
    hidden = faint.any() & jnp.any((relative > epsilon() / 2) & ~resolved & unsettled)
    return _Solution(coef / norms[:, None], root / norms, jnp.where(hidden, 1, error))


@uses_lapack
def _singular_pairs(scatter: jax.Array, vectors: jax.Array) -> tuple[jax.Array, ...]:
    """Gives the design's singular values and directions, and ``y`` along each direction."""
    d = len(vectors)
    lower, scale = scaled_cholesky(scatter[:d, :d], rounding_jitter(vectors))
    targets = solve_triangular(lower, scatter[:d, d:] / scale[:, None], lower=True)
    factor = lower.T * jnp.sqrt(jnp.abs(diagonal_of(scatter)[:d]))
    left, values, directions = jnp.linalg.svd(factor @ vectors.T)
    return values, directions, left.T @ targets


@uses_lapack
def _with_penalty(
    design: jax.Array, targets: jax.Array, penalty: jax.Array
) -> tuple[jax.Array, ...]:
    """Solves a square design, with a row added for each penalty, by orthogonal steps."""
    d, scale = len(penalty), jnp.sqrt(1 + penalty)
    stacked = jnp.concatenate([design, as_diagonal(jnp.sqrt(penalty))]) / scale
    q, upper = jnp.linalg.qr(stacked)
    inverse = solve_triangular(upper, jnp.eye(d))
    root = inverse.T / scale
    return root.T @ (q[:d].T @ targets), root, epsilon() * jnp.linalg.norm(inverse @ _probe(d))
