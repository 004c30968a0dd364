"""Centres for a kernel that are no one's row, so that a model can be shared without its data."""

import jax
import jax.numpy as jnp

CROWD = 5  # The fewest rows that may lie behind a centre, or behind a level that a file names.


def neighbor_means(
    centers: jax.Array, x: jax.Array, real: jax.Array, scale: jax.Array
) -> jax.Array:
    """For each centre, the mean of the five ``real`` rows that are nearest in units of ``scale``.

    The choice of rows has no gradient.
    """
    a, b = jax.lax.stop_gradient((centers / scale, x / scale))
    closeness = jnp.where(real, 2 * a @ b.T - jnp.vecdot(b, b), -jnp.inf)
    nearest = jax.lax.top_k(closeness.astype(jnp.float32), min(CROWD, len(x)))[1]
    shares = real[nearest].astype(float)
    return jnp.einsum("ck,ckd->cd", shares, x[nearest]) / shares.sum(axis=1, keepdims=True)
