"""The median of a matrix's positive entries, by bisection. On a CPU, a sort is far slower."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def middle_values(matrix: jax.Array, weights: jax.Array | None) -> jax.Array:
    """The two middle entries, or zeros if none is positive. Entry ``i, j`` counts ``w_i w_j``."""
    # Positive floats have the order of their bits. A TPU cannot read those of a float64.
    bits = jax.lax.stop_gradient(matrix).astype(jnp.float32).view(jnp.int32)
    counts = jnp.ones(len(matrix)) if weights is None else weights

    def amount_from(least: Any) -> jax.Array:
        # On a CPU, a product is three times as quick as a sum.
        return (bits >= least).astype(float) @ counts @ counts

    def try_bit(found: jax.Array, bit: Any) -> tuple[jax.Array, None]:
        return jnp.where(2 * amount_from(found + bit) > total, found + bit, found), None

    total = amount_from(1)
    low, _ = jax.lax.scan(try_bit, jnp.int32(0), 2 ** np.arange(31, dtype=np.int32)[::-1])
    high = low + (2 * amount_from(low + 1) >= total).astype(jnp.int32)
    lower = matrix.max(where=bits <= low, initial=0)
    upper = matrix.min(where=bits >= high, initial=jnp.inf)
    return jnp.where(low > 0, jnp.stack([lower, upper]), 0)
