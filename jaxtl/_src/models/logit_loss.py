"""The logistic loss in terms of logits, which have a row for each class, or one row for two."""

import jax
import jax.numpy as jnp

from jaxtl._src.core.tracing import divide_or_zero, nan_unless
from jaxtl._src.models.classifier import ABSENT_LOGIT
from jaxtl._src.objectives.losses import bernoulli_nll, categorical_nll, one_hot


def losses(logits: jax.Array, ids: jax.Array) -> jax.Array:
    """The negative log-likelihood of each column."""
    return bernoulli_nll(logits[0], ids) if len(logits) == 1 else categorical_nll(logits, ids)


def curvatures(logits: jax.Array, ids: jax.Array) -> jax.Array:
    """The second derivative of the loss in each logit."""
    if len(logits) == 1:
        return jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits)
    p, true = jax.nn.softmax(logits, axis=0), one_hot(ids, len(logits))
    others = jnp.sum(p, axis=0, where=~true)  # 1 - p rounds to zero too soon.
    return p * jnp.where(true, others, 1 - p)


def best_constant(totals: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The best constant logits for each class's total weight, and which rows can be fitted.

    A class with no weight would need an infinite intercept, so its row is held.
    """
    totals = jax.lax.stop_gradient(totals)
    present = totals != 0
    logits = jnp.log(jnp.where(present, totals, 1))
    logits = jnp.where(present, logits - logits.mean(where=present), ABSENT_LOGIT)
    free = present & (present.sum() > 1)
    return (logits[1:] - logits[0], free[1:]) if len(totals) == 2 else (logits, free)


def project(v: jax.Array, free: jax.Array) -> jax.Array:
    """Keeps the free entries, less their mean over the classes.

    Adding one vector to every class changes no probability, so the minimum has sum zero.
    """
    if len(v) > 1:
        v = v - divide_or_zero(jnp.sum(v, axis=0, where=free), jnp.sum(free, axis=0, dtype=float))
    return jnp.where(free, v, 0)


def relative_change(change: jax.Array, logits: jax.Array, weights: jax.Array) -> jax.Array:
    """The root-mean-square change in the logits, relative to their size if that exceeds 1."""
    shares = weights / weights.sum() / len(logits)
    moved, size = (jnp.sum(v**2 @ shares) for v in (change, logits))
    return nan_unless(jnp.isfinite(size), jnp.sqrt(moved / jnp.maximum(size, 1)))
