"""A classifier's error rate on the target, from its confidence alone."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.nn import logsumexp

from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.log_probs import read_class_ids


@public(y_source=read_class_ids)
def estimate_error_rate(
    log_probs_source: ArrayLike,
    y_source: ArrayLike,
    log_probs_target: ArrayLike,
    *,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """Estimates a classifier's error rate on the target from its confidence (Garg et al. 2022).

    It finds the confidence below which the source's share of rows equals its error rate, and gives
    the target's share below that. The domains need not overlap, but a classifier that is
    confidently wrong on the target looks good. It is a count, so it has no gradient.

    Args:
        log_probs_source: Log probabilities or logits, shape ``(n_source, C)``, at rows that the
            classifier was **not trained on**.
        y_source: Class ids ``0..C-1``.
        log_probs_target: The same classifier's at the target's rows, shape ``(n_target, C)``.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.

    Example:
        >>> source = jnp.log(jnp.array([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.6, 0.4]]))
        >>> target = jnp.log(jnp.array([[0.55, 0.45], [0.1, 0.9]]))
        >>> jaxtl.estimate_error_rate(source, [0, 0, 1, 1], target).item()
        0.5
    """
    source, target = jax.lax.stop_gradient((log_probs_source, log_probs_target))
    errors = source.counts @ (source.rows.argmax(axis=1).astype(float) != y_source.values).astype(
        float
    )
    ordered = jnp.sort(source.masked(_confidence(source.rows), jnp.inf))
    below, up_to = (
        jnp.searchsorted(ordered, _confidence(target.rows), side).astype(float)
        for side in ("left", "right")
    )
    # Rows that tie at the threshold count in part, as the source's do.
    return target.shares @ jnp.where(
        up_to > below,
        divide_or_zero(errors - below, up_to - below).clip(0, 1),
        (below <= errors).astype(float),
    )


def _confidence(logits: jax.Array) -> jax.Array:
    """The log odds of the likeliest class, which do not round to 1 as its probability does."""
    others = jnp.arange(logits.shape[1]) != logits.argmax(axis=1, keepdims=True)
    return -logsumexp(logits - logits.max(axis=1, keepdims=True), axis=1, where=others)
