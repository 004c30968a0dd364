"""The median of a matrix's positive entries, by false position. On a CPU, a sort is far slower."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import reductions


def middle_values(matrix: jax.Array, weights: jax.Array | None) -> jax.Array:
    """The two middle entries, or zeros if none is positive. Entry ``i, j`` counts ``w_i w_j``."""
    matrix = jnp.minimum(matrix, jnp.finfo(matrix.dtype).max)

    def tally(trial: jax.Array) -> jax.Array:
        """The amount at or above the trial value, the entry just below it, and the one above."""
        above = matrix >= trial
        counts = (
            above.astype(jnp.int32)
            if weights is None
            else jnp.where(above, weights * weights[:, None], 0)
        )
        found = counts, jnp.where(above, 0, matrix), jnp.where(above, matrix, jnp.inf)
        for axis in (1, 0):
            start = [np.array(v, a.dtype) for v, a in zip((0, 0, np.inf), found, strict=True)]
            found = jax.lax.reduce([*found], start, _combine, [axis])
        return jnp.stack([v.astype(float) for v in found])

    def narrow(state: jax.Array) -> jax.Array:
        low, high, surplus, lack, last = state
        share = surplus / (surplus + lack)
        trial = jnp.exp((1 - share) * jnp.log(low) + share * jnp.log(high))
        amount, below, above = tally(jnp.where((trial > low) & (trial < high), trial, high))
        excess = 2 * amount - total
        damping = jnp.where(excess * last > 0, 0.5, 1)  # The Illinois rule, so that both ends move.
        raised = jnp.stack([above, high, excess, lack * damping, excess])
        lowered = jnp.stack([low, below, surplus * damping, -excess, excess])
        found = jnp.stack([below, above, surplus, lack, excess])
        return jnp.where(excess > 0, raised, jnp.where(excess < 0, lowered, found))

    total, _, least = tally(jnp.array(jnp.finfo(matrix.dtype).tiny))
    start = jnp.stack([least, reductions.largest(matrix), total, total, 1 + 0 * total])
    end = jax.lax.while_loop(lambda state: (state[0] < state[1]) & (state[4] != 0), narrow, start)
    return jnp.minimum(end[:2], end[1])


def _combine(a: Any, b: Any) -> list[jax.Array]:
    return [a[0] + b[0], jax.lax.max(a[1], b[1]), jax.lax.min(a[2], b[2])]
