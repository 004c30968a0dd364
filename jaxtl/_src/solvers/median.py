"""The median of a matrix's positive entries, by false position. On a CPU, a sort is far slower."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def middle_values(matrix: jax.Array, weights: jax.Array | None) -> jax.Array:
    """The two middle entries, or zeros if none is positive. Entry ``i, j`` counts ``w_i w_j``."""
    # Positive floats have the order of their bits, which a CPU compares several times faster. A TPU
    # cannot read those of a float64.
    floats, kind = matrix.dtype, jnp.int32 if matrix.dtype == jnp.float32 else matrix.dtype
    entries, never = (
        jnp.minimum(matrix, jnp.finfo(floats).max).view(kind),
        np.array(np.inf, floats).view(kind),
    )

    def tally(trial: jax.Array) -> jax.Array:
        """The amount at or above the trial value, the entry just below it, and the one above."""
        above = entries >= trial.view(kind)
        counts = (
            above.astype(jnp.int32)
            if weights is None
            else jnp.where(above, weights * weights[:, None], 0)
        )
        found = counts, jnp.where(above, 0, entries), jnp.where(above, entries, never)
        for axis in (1, 0):
            start = [np.array(v, a.dtype) for v, a in zip((0, 0, never), found, strict=True)]
            found = jax.lax.reduce([*found], start, _combine, [axis])
        return jnp.stack([found[0].astype(floats), found[1].view(floats), found[2].view(floats)])

    def with_trial(low: Any, high: Any, surplus: Any, lack: Any, excess: Any) -> jax.Array:
        share = surplus / (surplus + lack)
        trial = jnp.exp((1 - share) * jnp.log(low) + share * jnp.log(high))
        trial = jnp.where((trial > low) & (trial < high), trial, high)
        return jnp.stack([low, high, surplus, lack, excess, trial])

    def narrow(state: jax.Array) -> jax.Array:
        low, high, surplus, lack, last, trial = state
        amount, below, above = tally(trial)
        excess = 2 * amount - total
        damping = jnp.where(excess * last > 0, 0.5, 1)  # The Illinois rule, so that both ends move.
        raised, lowered = excess > 0, excess < 0
        return with_trial(
            jnp.where(raised, above, jnp.where(lowered, low, below)),
            jnp.where(raised, high, jnp.where(lowered, below, above)),
            jnp.where(raised, excess, surplus * damping),
            jnp.where(raised, lack * damping, -excess),
            excess,
        )

    ends = jnp.array([jnp.finfo(matrix.dtype).tiny, jnp.inf])
    (total, _, least), (_, largest, _) = jax.vmap(tally)(ends)
    start = with_trial(least, largest, total, total, 1 + 0 * total)
    end = jax.lax.while_loop(lambda state: (state[0] < state[1]) & (state[4] != 0), narrow, start)
    return jnp.minimum(end[:2], end[1])


def _combine(a: Any, b: Any) -> list[jax.Array]:
    return [a[0] + b[0], jax.lax.max(a[1], b[1]), jax.lax.min(a[2], b[2])]
