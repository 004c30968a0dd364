"""Centres for a kernel that are no one's row, so that a model can be shared without its data."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import shards
from jaxtl._src.geometry.kernels import rough_squared_distances

CROWD = 5  # The fewest rows that may lie behind a centre, or behind a level that a file names.


def neighbor_means(
    centers: jax.Array, x: jax.Array, real: jax.Array, scale: jax.Array
) -> jax.Array:
    """For each centre, a mean of the ``real`` rows that are nearest in units of ``scale``.

    The mean of five is drawn toward the bulk of the rows, which would leave their edges with no
    centre. So it is moved out by as much as the mean of fifteen lies further in. No row has over a
    third of the weight. The choice of rows has no gradient.
    """
    a, b = jax.lax.stop_gradient((centers / scale, x / scale))
    closeness = -rough_squared_distances(a, b, real)
    nearest = jax.lax.top_k(closeness.astype(jnp.float32), min(3 * CROWD, len(x)))[1]
    wide = shards.take(real, nearest).astype(float)
    near = wide * (np.arange(wide.shape[1]) < CROWD).astype(wide.dtype)
    shares = 2 * near / near.sum(axis=1, keepdims=True) - wide / wide.sum(axis=1, keepdims=True)
    return jnp.einsum("ck,ckd->cd", shares, shards.take(x, nearest))
