"""Importance-weighted cross-validation of linear models over weightings and ridges.

Every candidate trains with its own weights, but all are validated with the full ratio: validating
with the weights being tuned would reward weights that merely shrink the loss.
"""

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.compiling import compiled, intensive
from jaxtl._src.experiments.folds import Folds
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.logistic_problem import LogisticProblem
from jaxtl._src.solvers.least_squares import center
from jaxtl._src.solvers.linear import ridge_path, whitening


@compiled
def squared_losses(
    x: jax.Array,
    targets: Targets,
    candidates: jax.Array,
    ratio: jax.Array,
    ridges: jax.Array,
    folds: Folds,
    counts: jax.Array,
) -> jax.Array:
    """Validation losses of least squares, shape ``(candidates, ridges)``, for standardised ``x``.

    The rows enter only through one Gram matrix for each weighting and chunk of a fold. One ``eigh``
    for each then serves every ridge, and a validation loss is a quadratic form.
    """
    d, y = x.shape[1], targets.values.reshape(len(x), -1)
    # A quadratic form in y itself would cancel to rounding error when the fit is close, so the
    # fits are taken relative to a rough one.
    order, owners = folds.chunks()
    real = jnp.where(order < 0, 0, counts[order])
    blocks = rows.with_ones(jnp.concatenate([x, y], axis=1))[order]
    pilot, residuals = _pilot_fit(blocks, real, d)
    blocks = blocks.at[..., d:-1].set(residuals)

    weightings = jnp.vstack([candidates, ratio])[:, order] * (real / real.sum())
    grams = jax.lax.map(
        lambda chunk: jax.vmap(rows.gram, (None, 0))(*chunk), (blocks, weightings.swapaxes(0, 1))
    )
    own, sizes = jax.nn.one_hot(owners, folds.num_folds).T, real.sum(axis=1) / real.sum()
    training = jnp.einsum("fg,gcij->cfij", (1 - own) / ((1 - own) @ sizes)[:, None], grams[:, :-1])
    validation = jnp.tensordot(own / (own @ sizes)[:, None] / folds.num_folds, grams[:, -1], 1)

    def score(training: jax.Array, validation: jax.Array) -> jax.Array:
        mean, scatter = center(training)
        cancelled = training[-1, -1] * mean[:d] @ mean[:d]
        coefs = ridge_path(scatter[:d, :d], scatter[:d, d:], ridges, pilot, cancelled)
        errors = jax.vmap(_error_map)(coefs, mean[d:] - mean[:d] @ coefs)
        return jnp.maximum(jnp.einsum("rik,ij,rjk->r", errors, validation, errors), 0)

    return jax.vmap(jax.vmap(score), (0, None))(training, validation).sum(axis=1)


def _pilot_fit(blocks: jax.Array, real: jax.Array, d: int) -> tuple[jax.Array, jax.Array]:
    """The slopes and residuals of a rough fit. Any slopes give the same losses, up to rounding."""
    data = jax.lax.stop_gradient(blocks).reshape(real.size, -1)
    mean, scatter = center(rows.gram(data, real.ravel() / real.sum()))
    root = whitening(scatter[:d, :d] + 1e-3 * jnp.eye(d))
    coef = root.T @ (root @ scatter[:d, d:])
    level = mean[d:] - mean[:d] @ coef
    return coef, blocks @ -_error_map(coef, level)


def _error_map(coef: jax.Array, level: jax.Array) -> jax.Array:
    """The matrix that takes a row ``(x, y, 1)`` to the error ``x @ coef + level - y``."""
    return jnp.concatenate([coef, -jnp.eye(len(level)), level[None]])


@intensive
def log_losses(
    x: jax.Array,
    y: Targets,
    candidates: jax.Array,
    ratio: jax.Array,
    ridges: jax.Array,
    folds: Folds,
    counts: jax.Array,
) -> jax.Array:
    """Validation log losses, shape ``(candidates, ridges)``; NaN where a fit did not converge."""
    num_classes = y.num_classes
    assert num_classes
    ids, (training, validation) = y.values, folds.shares(counts)
    order = jnp.argsort(-ridges)

    def score(training: jax.Array, validation: jax.Array) -> jax.Array:
        problem = LogisticProblem.create(x, ids, num_classes, training, jnp.ones(()))
        losses, info = problem.solve_path(
            ridges[order], lambda _, params: problem.losses(params) @ validation
        )
        return jnp.where(info.converged, losses, jnp.nan)

    def score_candidate(weights: jax.Array) -> jax.Array:
        return jax.vmap(score)(training * weights, validation * ratio).sum(axis=0)

    return jax.lax.map(score_candidate, candidates)[:, jnp.argsort(order)]
