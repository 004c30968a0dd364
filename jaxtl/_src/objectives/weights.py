"""From densities and their ratios to row weights."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.floats import one_if_zero
from jaxtl._src.geometry import density
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.readers import any_weights


@public(returns=("ratio",), shardable=True, ratio=any_weights)
def flattened_weights(ratio: ArrayLike, *, tau: ArrayLike) -> jax.Array:
    """Flattens importance weights to ``ratio ** tau``, trading variance for bias.

    Where the ratio is zero its true slope is infinite, and the gradient is taken as zero; at
    ``tau = 1`` it is one.

    Args:
        ratio: Target density over source density at each row, shape ``(n,)``.
        tau: From 0 (no correction) to 1 (full correction).

    Returns:
        Weights of shape ``(n,)``.

    Example:
        >>> jaxtl.flattened_weights([4.0, 0.25], tau=0.5).tolist()
        [2.0, 0.5]
    """
    return flatten(ratio, tau)


@public(returns=("ratio",), shardable=True, ratio=any_weights)
def relative_weights(ratio: ArrayLike, *, alpha: ArrayLike) -> jax.Array:
    """Relative importance weights, ``ratio / ((1 - alpha) * ratio + alpha)``.

    They never exceed ``1 / (1 - alpha)``.

    Args:
        ratio: Target density over source density at each row, shape ``(n,)``.
        alpha: From 0 (no correction) to 1 (full correction). The RuLSIF paper and densratio call
            ``1 - alpha`` by this name.

    Returns:
        Weights of shape ``(n,)``.

    Example:
        >>> jaxtl.relative_weights([5.0, 1.0, 0.0], alpha=0.75).tolist()
        [2.5, 1.0, 0.0]
    """
    return relativize(ratio, alpha)


@public(check=limits.all_pairs, returns=("x",))
def density_weights(
    x: ArrayLike, x_unlabeled: ArrayLike, *, bandwidth: ArrayLike | None = None
) -> jax.Array:
    """Weights in proportion to the density of the inputs, which stress dense regions.

    The density is a kernel estimate over the labelled and unlabelled rows together.

    Args:
        x: The labelled rows, shape ``(n, d)``.
        x_unlabeled: Further rows from the same distribution, shape ``(m, d)``.
        bandwidth: As in :func:`kde_log_density`.

    Returns:
        Weights of shape ``(n,)``, with mean 1.

    Example:
        >>> weights = jaxtl.density_weights([0.0, 9.0], [0.0, 0.0], bandwidth=1.0)
        >>> [round(w, 3) for w in weights.tolist()]
        [1.5, 0.5]
    """
    width = density.scott_or_given(bandwidth, x, x_unlabeled)
    logs = density.log_density(x.rows, rows.pool(x, x_unlabeled), width)
    return x.total * jax.nn.softmax(logs, where=x.mask)


@public(returns=("logits",), shardable=True)
def ratio_from_logits(
    logits: ArrayLike, *, num_source: ArrayLike, num_target: ArrayLike
) -> jax.Array:
    """The ratio that a domain classifier implies: ``exp(logits) * num_source / num_target``.

    Args:
        logits: The log odds that each row is from the target, shape ``(n,)``.
        num_source: The number of source rows that the classifier was trained on.
        num_target: The number of target rows that it was trained on.

    Returns:
        Ratios of shape ``(n,)``, capped just below the largest finite float.

    Example:
        >>> jaxtl.ratio_from_logits([0.0], num_source=400, num_target=100).tolist()
        [4.0]
    """
    return finite_exp(logits + jnp.log(num_source / num_target))


@public(shardable=True)
def effective_sample_size(weights: ArrayLike) -> jax.Array:
    """How many equally weighted rows the weights are worth: ``sum(w)² / sum(w²)``.

    Args:
        weights: Non-negative, shape ``(n,)``.

    Example:
        >>> jaxtl.effective_sample_size([3.0, 3.0, 0.0]).item()
        2.0
    """
    return rows.effective_size(weights)


def flatten(ratio: jax.Array, tau: jax.Array) -> jax.Array:
    """Flattened weights from checked input."""
    at_zero = jnp.where(tau == 1, ratio, (tau == 0).astype(float))
    return jnp.where(ratio == 0, at_zero, one_if_zero(ratio) ** tau)


def relativize(ratio: jax.Array, alpha: jax.Array) -> jax.Array:
    """Relative weights from checked input."""
    mixture = (1 - alpha) * ratio + alpha
    return jnp.where(mixture == 0, 1, ratio / one_if_zero(mixture))


def finite_exp(log_ratio: jax.Array) -> jax.Array:
    """``exp`` that stops just short of overflow."""
    return jnp.exp(jnp.minimum(log_ratio, math.log(jnp.finfo(log_ratio.dtype).max) - 1))
