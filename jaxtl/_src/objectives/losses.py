"""Weighted losses. They take a model's outputs, so any model fits."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.floats import epsilon
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, reads
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.readers import any_weights
from jaxtl._src.inputs.targets import read_targets


@public(shardable=True, weights=any_weights)
def weighted_risk(
    losses: ArrayLike, *, weights: OrDefault = None, mask: ArrayLike | None = None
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
    return risk(losses, weights, mask)


def read_outputs(name: str, value: ArrayLike, call: Call) -> jax.Array:
    """Reads a model's outputs as columns."""
    f = checks.numeric(name, value, stay=True)
    if f.ndim not in (1, 2) or f.size == 0:
        raise ValueError(f"{name} has shape {f.shape}; pass shape (n,) or (n, k), with n > 0.")
    call.counted(len(f))
    return checks.finite(name, f, call["mask"]).reshape(len(f), -1)


def _are_probabilities(p: Any) -> Any:
    return (p >= 0) & (abs(p.sum(axis=1, keepdims=True) - 1) < 0.02)


def _read_y(name: str, value: ArrayLike, call: Call) -> jax.Array:
    (n, k), likelihood, mask = call["outputs"].shape, call["likelihood"], call["mask"]
    array = checks.numeric(name, value, checks.ENCODE, stay=True)
    if likelihood == "categorical":
        if k == 1:
            raise ValueError(
                "outputs has one column; pass a logit for each class, or likelihood='bernoulli'."
            )
        if array.shape != (n, k):
            return read_targets(name, value, n, mask, k).values
        return checks.require(
            name,
            checks.narrow(array),
            _are_probabilities,
            "pass probabilities that sum to 1 in each row",
            mask,
        )
    if array.shape != (n, k) and (array.shape, k) != ((n,), 1):
        raise ValueError(
            f"y has shape {array.shape} but outputs has {n} rows of {k}; pass the same shape."
        )
    if likelihood == "bernoulli":
        return checks.class_ids(name, array, 2, mask).reshape(n, k)
    return checks.finite(name, array, mask).reshape(n, k)


reads("likelihood")(partial(checks.choice, options=("gaussian", "bernoulli", "categorical")))


@public(shardable=True, outputs=read_outputs, y=_read_y, weights=any_weights)
def weighted_nll(
    outputs: ArrayLike,
    y: ArrayLike,
    *,
    likelihood: Literal["gaussian", "bernoulli", "categorical"],
    weights: OrDefault = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The :func:`weighted_risk` of a negative log-likelihood. Class ids have no gradient.

    Args:
        outputs: Means for ``"gaussian"`` and logits for ``"bernoulli"``, shape ``(n,)`` or
            ``(n, k)``; logits of shape ``(n, C)`` for ``"categorical"``.
        y: Values, or zeros and ones, shaped like ``outputs``; for ``"categorical"``, ids
            ``0..C-1``, or soft labels, which are probabilities of shape ``(n, C)``.
        likelihood: The Gaussian has unit variance: ``(y - f)² / 2 + log(2π) / 2``. It and the
            Bernoulli are summed over outputs.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and the count, and may hold NaN.

    Example:
        >>> round(jaxtl.weighted_nll([0.0, 0.0], [0, 1], likelihood="bernoulli").item(), 4)
        0.6931
    """
    if likelihood == "categorical" and y.ndim > 1:
        losses = -jnp.vecdot(y, jax.nn.log_softmax(outputs))
    elif likelihood == "categorical":
        losses = categorical_nll(outputs.T, y)
    elif likelihood == "bernoulli":
        losses = bernoulli_nll(outputs, y).sum(axis=1)
    else:
        errors = y - outputs
        overflows = (weights == 0)[:, None] & (jnp.abs(errors) > jnp.finfo(y.dtype).max ** 0.4)
        losses = jnp.sum(jnp.where(overflows, 0, errors) ** 2 + math.log(2 * math.pi), axis=1) / 2
    return risk(losses, weights, mask)


def risk(losses: jax.Array, weights: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The weighted risk of checked input. It is NaN if the mask keeps no row."""
    return losses @ (rows.row_shares(losses, mask) * weights)


def row_losses(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """Each column's squared error; or for class ids, its negative log-likelihood."""
    if y.ndim > 1:
        return jnp.sum((outputs - y) ** 2, axis=0)
    return bernoulli_nll(outputs[0], y) if len(outputs) == 1 else categorical_nll(outputs, y)


def one_hot(ids: jax.Array, num_classes: int) -> jax.Array:
    """Booleans of shape ``(C, n)``, since CPUs vectorise along the last axis."""
    return jnp.arange(num_classes, dtype=float)[:, None] == ids


def bernoulli_nll(logits: jax.Array, y: jax.Array) -> jax.Array:
    """The loss of each logit, accurate relative to its own size."""
    return softplus((1 - 2 * y) * logits)


@jax.custom_jvp
def softplus(x: jax.Array) -> jax.Array:
    """``log(1 + exp(x))`` by the series of artanh: on a CPU, ``log1p`` can be far slower."""
    small = jnp.exp(-jnp.abs(x))
    s = small / (2 + small)  # At most 1/3, so each term gains a factor of nine.
    terms = 2 / (2 * np.arange(math.ceil(math.log(epsilon(), 1 / 9)))[::-1] + 1)
    return jnp.maximum(x, 0) + s * jnp.polyval(terms.astype(x.dtype), s * s)


softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def categorical_nll(logits: jax.Array, ids: jax.Array) -> jax.Array:
    """The loss of each column of ``(C, n)`` logits, accurate relative to its own size.

    The usual ``logsumexp - logit`` rounds the loss of a confident fit to zero, which stalls
    Newton's method.
    """
    true = one_hot(ids, len(logits))
    margins = logits - jnp.sum(logits, axis=0, where=true)
    top = jax.lax.stop_gradient(margins.max(axis=0))
    others = jnp.sum(jnp.exp(margins - top), axis=0, where=~true)
    return top + jnp.log1p(others + jnp.expm1(-top))
