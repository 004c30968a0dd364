"""Column statistics that make results independent of the features' units."""

import jax
import jax.numpy as jnp

from jaxtl._src.core import rows
from jaxtl._src.core.tracing import sqrt_or_zero


def bounds(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """An exact change of units, ``(x - shift) / scale``, that is not differentiated.

    It makes a constant column exactly zero and brings the others into [-1, 1], so that their
    squares neither overflow nor underflow.
    """
    x, keep = jax.lax.stop_gradient(x), rows.row_mask(x, mask)[:, None]
    low = jnp.min(x, axis=0, where=keep, initial=jnp.inf)
    high = jnp.max(x, axis=0, where=keep, initial=-jnp.inf)
    constant = low == high
    return jnp.where(constant, low, 0), jnp.where(constant, 1, jnp.maximum(-low, high))


def mean_and_deviation(
    x: jax.Array, mask: jax.Array | None, weights: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Each column's mean and standard deviation, exactly zero for a constant column.

    Any weights must be zero for the masked rows.
    """
    shift, scale = bounds(x, mask)
    shares = rows.row_shares(x, mask) if weights is None else weights / weights.sum()
    z = (x - shift) / scale
    mean = shares @ z
    return shift + scale * mean, scale * sqrt_or_zero(shares @ (z - mean) ** 2)


def mean_and_scale(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """What standardises ``x``. A constant column has scale one."""
    mean, deviation = mean_and_deviation(x, mask)
    return mean, jnp.where(deviation == 0, 1, deviation)
