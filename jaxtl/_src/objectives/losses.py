"""Weighted losses. They take a model's outputs, so any model fits."""

from __future__ import annotations

import math
from typing import Literal

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.floats import epsilon
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.running.cores import core

_LIKELIHOODS = ("gaussian", "bernoulli", "categorical")


@same_row_order
@shardable
def weighted_risk(
    losses: ArrayLike, *, weights: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """The mean of ``weights * losses``: the sum is divided by the row count, not the weight total.

    Args:
        losses: One for each row, shape ``(n,)``. Sum over outputs first.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and the count, and may hold NaN.

    Example:
        >>> jaxtl.weighted_risk([1.0, 2.0, 9.0], weights=[4, 1, 1], mask=[True, True, False]).item()
        3.0
    """
    array = checks.vector("losses", checks.numeric("losses", losses, stay=True))
    keep = checks.mask(mask, len(array))
    weights = checks.optional_weights(weights, len(array), keep, allow_all_zero=True)
    padding = Padding.of(len(array))
    return risk(*padding((checks.finite("losses", array, keep), weights)), padding.mask(keep))


@same_row_order
@shardable
def weighted_nll(
    outputs: ArrayLike,
    y: ArrayLike,
    *,
    likelihood: Literal["gaussian", "bernoulli", "categorical"],
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The :func:`weighted_risk` of a negative log-likelihood. Class ids have no gradient.

    Args:
        outputs: Means for ``"gaussian"`` and logits for ``"bernoulli"``, shape ``(n,)`` or
            ``(n, k)``; logits of shape ``(n, C)`` for ``"categorical"``.
        y: Values, or zeros and ones, shaped like ``outputs``; ids ``0..C-1`` for
            ``"categorical"``.
        likelihood: The Gaussian has unit variance: ``(y - f)² / 2 + log(2π) / 2``. It and the
            Bernoulli are summed over outputs.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and the count, and may hold NaN.

    Example:
        >>> round(jaxtl.weighted_nll([0.0, 0.0], [0, 1], likelihood="bernoulli").item(), 4)
        0.6931
    """
    checks.choice("likelihood", likelihood, _LIKELIHOODS)
    f = checks.numeric("outputs", outputs, stay=True)
    if f.ndim not in (1, 2) or f.size == 0:
        raise ValueError(f"outputs has shape {f.shape}; pass shape (n,) or (n, k), with n > 0.")
    keep = checks.mask(mask, len(f))
    f = checks.finite("outputs", f, keep).reshape(len(f), -1)
    weights = checks.optional_weights(weights, len(f), keep, allow_all_zero=True)
    padding, data = Padding.of(len(f)), (f, _check_y(y, f, likelihood, keep), weights)
    return _weighted_nll(*padding(data), padding.mask(keep), likelihood=likelihood)


def _check_y(y: ArrayLike, f: jax.Array, likelihood: str, mask: jax.Array | None) -> jax.Array:
    n, k = f.shape
    if likelihood == "categorical":
        if k == 1:
            raise ValueError(
                "outputs has one column; pass a logit for each class, or likelihood='bernoulli'."
            )
        return checks.labels("y", y, n, k, mask)
    array = checks.numeric("y", y, "convert labels with jaxtl.encode_labels", stay=True)
    if array.shape != (n, k) and (array.shape, k) != ((n,), 1):
        raise ValueError(
            f"y has shape {array.shape} but outputs has {n} rows of {k}; pass the same shape."
        )
    if likelihood == "bernoulli":
        return checks.class_ids("y", array, 2, mask).reshape(n, k)
    return checks.finite("y", array, mask).reshape(n, k)


@core
def risk(losses: jax.Array, weights: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The weighted risk of checked input."""
    return nonempty(mask, losses @ (rows.row_shares(losses, mask) * weights))


def nonempty(mask: jax.Array | None, risk: jax.Array) -> jax.Array:
    """NaN if the mask keeps no row, since an empty fold must not score a perfect zero."""
    return risk if mask is None else nan_unless(mask.any(), risk)


def one_hot(ids: jax.Array, num_classes: int) -> jax.Array:
    """Booleans of shape ``(C, n)``, since CPUs vectorise along the last axis."""
    return jnp.arange(num_classes, dtype=float)[:, None] == ids


def one_hot_rows(ids: jax.Array, num_classes: int) -> jax.Array:
    """Floats of shape ``(n, C)``."""
    return one_hot(ids, num_classes).T.astype(float)


def bernoulli_nll(logits: jax.Array, y: jax.Array) -> jax.Array:
    """The loss of each logit, accurate relative to its own size."""
    return _softplus((1 - 2 * y) * logits)


@jax.custom_jvp
def _softplus(x: jax.Array) -> jax.Array:
    """``log(1 + exp(x))`` by the series of artanh: on a CPU, ``log1p`` can be far slower."""
    small = jnp.exp(-jnp.abs(x))
    s = small / (2 + small)  # At most 1/3, so each term gains a factor of nine.
    series = jnp.zeros_like(s)
    for k in reversed(range(math.ceil(math.log(epsilon(), 1 / 9)))):
        series = series * s**2 + 2 / (2 * k + 1)
    return jnp.maximum(x, 0) + s * series


_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def categorical_nll(logits: jax.Array, ids: jax.Array) -> jax.Array:
    """The loss of each column of ``(C, n)`` logits, accurate relative to its own size.

    The usual ``logsumexp - logit`` rounds the loss of a confident fit to zero, which stalls
    Newton's method.
    """
    true = one_hot(ids, len(logits))
    margins = logits - jnp.sum(logits, axis=0, where=true)
    top = jax.lax.stop_gradient(margins.max(axis=0))
    others = jnp.sum(jnp.exp(margins - top), axis=0, where=~true)
    return nan_unless(~jnp.isnan(ids), top + jnp.log1p(others + jnp.expm1(-top)))


@core
def _weighted_nll(
    f: jax.Array, y: jax.Array, weights: jax.Array, mask: jax.Array | None, *, likelihood: str
) -> jax.Array:
    if likelihood == "categorical":
        losses = categorical_nll(f.T, y)
    elif likelihood == "bernoulli":
        losses = bernoulli_nll(f, y).sum(axis=1)
    else:
        overflows = (weights == 0)[:, None] & (jnp.abs(y - f) > jnp.finfo(f.dtype).max ** 0.4)
        losses = 0.5 * jnp.sum(jnp.where(overflows, 0, y - f) ** 2 + math.log(2 * math.pi), axis=1)
    return risk(losses, weights, mask)
