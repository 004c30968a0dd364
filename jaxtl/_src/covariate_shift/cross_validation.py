"""Importance-weighted cross-validation of linear models over weightings and ridges.

Every candidate trains with its own weights, but all are validated with the full ratio: validating
with the weights being tuned would reward weights that merely shrink the loss. The plain
loss is kept too, for where the ratio leaves too few rows to tell the ridges apart.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.design import Design
from jaxtl._src.base.floats import default_tolerance
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.logistic_objective import MAX_STEPS
from jaxtl._src.models.logistic_problem import LogisticProblem
from jaxtl._src.models.ridge_problem import RidgeProblem
from jaxtl._src.running.cores import core
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.least_squares import center
from jaxtl._src.solvers.linear import ridge_path, whitening
from jaxtl._src.validation.folds import Folds


@core
def squared_losses(
    x: jax.Array,
    targets: Targets,
    candidates: jax.Array,
    ratio: jax.Array,
    ridges: jax.Array,
    folds: Folds,
    counts: jax.Array,
) -> jax.Array:
    """Validation losses of least squares, for standardised ``x``.

    Their shape is ``(candidates, ridges, 2)``: weighted by the ratio, and then plain.
    The rows enter only through one Gram matrix for each weighting and chunk of a fold. One ``eigh``
    for each then serves every ridge, and a validation loss is a quadratic form.
    """
    if isinstance(x, Design):
        return iterated_losses(x, targets, candidates, ratio, ridges, folds, counts)
    d, y = x.shape[1], targets.values.reshape(len(x), -1)
    # A quadratic form in y itself would cancel to rounding error when the fit is close, so the
    # fits are taken relative to a rough one.
    order, owners = folds.chunks()
    real = jnp.where(order < 0, 0, counts[order])
    chunks = rows.with_ones(jnp.concatenate([x, y], axis=1))[order]
    pilot, residuals = _pilot_fit(chunks, real, d)
    chunks = chunks.at[..., d:-1].set(residuals)

    weightings = jnp.vstack([candidates, _validating(ratio)])[:, order] * (real / real.sum())
    each = jax.vmap(blocks.gram, (None, 0))
    grams = jax.lax.map(lambda chunk: each(*chunk), (chunks, weightings.swapaxes(0, 1)))
    own, sizes = jax.nn.one_hot(owners, folds.num_folds).T, real.sum(axis=1) / real.sum()
    training = jnp.einsum("fg,gcij->cfij", (1 - own) / ((1 - own) @ sizes)[:, None], grams[:, :-2])
    validation = jnp.tensordot(own / (own @ sizes)[:, None] / folds.num_folds, grams[:, -2:], 1)

    def score(training: jax.Array, validation: jax.Array) -> jax.Array:
        mean, scatter = center(training)
        cancelled = training[-1, -1] * mean[:d] @ mean[:d]
        coefs = ridge_path(scatter[:d, :d], scatter[:d, d:], ridges, pilot, cancelled)
        errors = jax.vmap(_error_map)(coefs, mean[d:] - mean[:d] @ coefs)
        return jnp.maximum(jnp.einsum("rik,vij,rjk->rv", errors, validation, errors), 0)

    return jax.vmap(jax.vmap(score), (0, None))(training, validation).sum(axis=1)


def _validating(ratio: jax.Array) -> jax.Array:
    return jnp.stack([ratio, jnp.ones_like(ratio)])


def _pilot_fit(chunks: jax.Array, real: jax.Array, d: int) -> tuple[jax.Array, jax.Array]:
    """The slopes and residuals of a rough fit. Any slopes give the same losses, up to rounding."""
    data = jax.lax.stop_gradient(chunks).reshape(real.size, -1)
    mean, scatter = center(blocks.gram(data, real.ravel() / real.sum()))
    root = whitening(scatter[:d, :d] + 1e-3 * jnp.eye(d))
    coef = root.T @ (root @ scatter[:d, d:])
    level = mean[d:] - mean[:d] @ coef
    return coef, chunks @ -_error_map(coef, level)


def _error_map(coef: jax.Array, level: jax.Array) -> jax.Array:
    """The matrix that takes a row ``(x, y, 1)`` to the error ``x @ coef + level - y``."""
    return jnp.concatenate([coef, -jnp.eye(len(level)), level[None]])


@core
def iterated_losses(
    x: Any,
    y: Targets,
    candidates: jax.Array,
    ratio: jax.Array,
    ridges: jax.Array,
    folds: Folds,
    counts: jax.Array,
) -> jax.Array:
    """The same by Newton's method: log losses, or a design's squared ones. NaN if unconverged."""
    training, validation = folds.shares(counts)
    order = jnp.argsort(-ridges)

    # From a warm start, the error left after a Newton step is about the square of that step.
    tol = default_tolerance() ** 0.5

    def pose(weights: jax.Array, ridge: jax.Array) -> Any:
        if y.num_classes:
            return LogisticProblem.create(x, y.values, y.num_classes, weights, ridge)
        return RidgeProblem.create(x, y.values, weights, ridge)

    def along_path(moves: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each fit starts from the last ridge's, moved as it moved for the last candidate."""

        def at_ridge(params: jax.Array, cell: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
            ridge, move = cell
            # The folds' Hessians are alike, so one preconditioner serves them all.
            pooled = jax.lax.stop_gradient(pose(training.mean(axis=0) * weights, ridge))
            guess = jax.lax.stop_gradient(jnp.mean(params + move, axis=0))
            inverse, diagonal = pooled.invert_classes(guess)

            def fit(shares: Any, held_out: Any, last: Any, move: Any) -> tuple[Any, Any]:
                problem = pose(shares * weights, ridge)
                project = jax.lax.stop_gradient(problem).project
                shared = lambda v: project(inverse(project(v))), diagonal
                direction = functools.partial(newton.conjugate, shared=shared)
                start = last + project(move)
                found, info = newton.minimize(problem, start, tol, MAX_STEPS, direction=direction)
                loss = jnp.where(
                    info.converged, _validating(ratio) @ (problem.losses(found) * held_out), jnp.nan
                )
                return jax.lax.stop_gradient(jnp.where(info.converged, found, last)), loss

            found, losses = jax.vmap(fit)(training, validation, params, move)
            return found, (found - params, losses.sum(axis=0))

        start = jax.vmap(lambda shares: pose(shares * weights, ridges[0]).start)(training)
        return jax.lax.scan(at_ridge, start, (ridges[order], moves))[1]

    moves = jnp.zeros((len(ridges), len(training), *pose(training[0], ridges[0]).start.shape))
    return jax.lax.scan(along_path, moves, candidates)[1][:, jnp.argsort(order)]
