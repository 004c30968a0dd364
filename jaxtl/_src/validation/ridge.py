"""Cross-validation of least squares over weightings and ridges, from Gram matrices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, rows, shards
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.solvers.least_squares import center
from jaxtl._src.solvers.linear import as_diagonal, ridge_path, whitening
from jaxtl._src.validation.folds import Folds


class RidgeFits(NamedTuple):
    """Each field leads with axes for the weighting, the fold and the ridge.

    Attributes:
        coefs: Shape ``(..., d + 1, k)``, with the intercept last.
        losses: The fold's part of the mean held-out loss, under each validating weighting.
    """

    coefs: jax.Array
    losses: jax.Array


def validate_ridges(
    x: jax.Array,
    y: jax.Array,
    training: jax.Array,
    validating: jax.Array,
    ridges: jax.Array,
    folds: Folds,
    counts: jax.Array,
) -> RidgeFits:
    """Fits standardised ``x`` to the columns of ``y``, with each row of weights in ``training``.

    The rows enter only through one Gram matrix for each weighting and chunk of a fold. One ``eigh``
    for each then serves every ridge, and a validation loss is a quadratic form.
    """
    d, (order, owners) = x.shape[1], folds.chunks()
    real = jnp.where(order < 0, 0, shards.take(counts, order))
    real /= real.sum()
    chunks = shards.take(rows.with_ones(jnp.concatenate([x, y], axis=1)), order)
    # A quadratic form in y itself would cancel to rounding error when the fit is close, so the
    # fits are taken relative to a rough one. Any gives the same losses, up to rounding.
    gram = blocks.gram(jax.lax.stop_gradient(chunks).reshape(real.size, -1), real.ravel())
    mean, scatter = center(jax.lax.stop_gradient(gram))
    root = whitening(scatter[:d, :d] + as_diagonal(jnp.full(d, 1e-3, float)))
    pilot = _with_intercept(root.T @ (root @ scatter[:d, d:]), mean)
    chunks = jnp.concatenate(
        [chunks[..., :d], chunks @ -_error_map(pilot), chunks[..., -1:]], axis=2
    )

    weightings = jnp.moveaxis(
        shards.take(jnp.vstack([training, validating]).T, order) * real[..., None], 2, 1
    )
    grams = jax.lax.map(
        lambda chunk: jax.vmap(blocks.gram, (None, 0))(*chunk), (chunks, weightings)
    )
    own = (jnp.arange(folds.num_folds, dtype=owners.dtype)[:, None] == owners).astype(float)
    sizes = (own @ real.sum(axis=1))[:, None]
    trained = jnp.einsum(
        "fg,gcij->cfij", divide_or_zero(1 - own, 1 - sizes), grams[:, : len(training)]
    )
    held_out = jnp.tensordot(own / sizes / folds.num_folds, grams[:, len(training) :], 1)

    def fit(trained: jax.Array, held_out: jax.Array) -> RidgeFits:
        mean, scatter = center(trained)
        cancelled = trained[-1, -1] * mean[:d] @ mean[:d]
        slopes = ridge_path(scatter[:d, :d], scatter[:d, d:], ridges, pilot[:d], cancelled)
        coefs = jax.vmap(_with_intercept, (0, None))(slopes, mean)
        errors = jax.vmap(_error_map)(coefs)
        losses = jnp.einsum("rik,vij,rjk->rv", errors, held_out, errors)
        return RidgeFits(coefs + pilot, jnp.maximum(losses, 0))

    return jax.vmap(jax.vmap(fit), (0, None))(trained, held_out)


def _with_intercept(slopes: jax.Array, mean: jax.Array) -> jax.Array:
    d = len(slopes)
    return jnp.vstack([slopes, mean[d:] - mean[:d] @ slopes])


def _error_map(coefs: jax.Array) -> jax.Array:
    """The matrix that takes a row ``(x, y, 1)`` to the error of its prediction."""
    return jnp.concatenate([coefs[:-1], -np.eye(coefs.shape[1], dtype=coefs.dtype), coefs[-1:]])
